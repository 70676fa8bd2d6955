"""The rotation that activations get before they meet a matrix of 8-bit codes. `linear` adds it."""

import functools
import weakref
from collections.abc import Hashable

import sdrt
from sdrt.graph.dtypes import I8
from sdrt.graph.node import declare
from sdrt.graph.ops import checks
from sdrt.graph.scaled import ScaledWeight, hadamard
from sdrt.graph.tensor import Tensor, key_of
from sdrt.graph.weight import Weight


@functools.cache
def _matrix(group: int) -> Weight:
    return Weight(hadamard(group), f"rotation by {group}")


def _by_product(x: Tensor, *, group: int, codes: str) -> Tensor:
    return sdrt.ops.linear(x.reshape(-1, group), _matrix(group)).reshape(x.shape) if group else x


_ROTATE = declare("rotate", "x", _by_product)
_traced: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def rotate(x: Tensor, weight: ScaledWeight) -> Tensor:
    """Layers that read one value share its rotation. Even by no group, it marks where a kernel may quantise."""
    key = key_of(x), weight.group, weight.codes.dtype is I8
    if (result := _traced.get(key)) is None:
        _traced[key] = result = checks.apply(_ROTATE, [x], x.shape, group=weight.group, codes="i8" if key[2] else "f8")
    return result
