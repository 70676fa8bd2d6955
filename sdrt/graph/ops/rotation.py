"""The rotation that activations get before they meet a ConvRot weight. `linear` and `embedding` add it themselves."""

import functools
import weakref
from collections.abc import Hashable

import sdrt
from sdrt.graph.node import declare
from sdrt.graph.ops import checks
from sdrt.graph.scaled import hadamard
from sdrt.graph.tensor import Tensor, key_of
from sdrt.graph.weight import Weight


@functools.cache
def _matrix(group: int) -> Weight:
    return Weight(hadamard(group), f"rotation by {group}")


def _by_product(x: Tensor, *, group: int) -> Tensor:
    return sdrt.ops.linear(x.reshape(-1, group), _matrix(group)).reshape(x.shape)


_ROTATE = declare("rotate", "x", _by_product)
_traced: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def rotate(x: Tensor, group: int) -> Tensor:
    """Layers that read one value share its rotation."""
    if not group:
        return x
    if (result := _traced.get((key_of(x), group))) is None:
        _traced[key_of(x), group] = result = checks.apply(_ROTATE, [x], x.shape, group=group)
    return result
