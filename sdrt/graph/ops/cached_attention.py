"""Causal attention over a cache, whose length is known only when the graph runs."""

from typing import Any

import numpy as np

from sdrt.errors import ShapeError
from sdrt.graph.dtypes import promote
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.elementwise import astype, where
from sdrt.graph.ops.sequences import attention
from sdrt.graph.ops.shapes import broadcast_to, concat
from sdrt.graph.tensor import Tensor


def _reference(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, length: Tensor, *, scale: float
) -> Tensor:
    tokens, capacity = len(q), len(keys)
    in_use = length > np.arange(capacity)
    sees = [broadcast_to(astype(in_use, "f32"), (tokens, capacity)), np.tri(tokens, dtype=np.float32)]
    # A mask alone would let a NaN through from a row that is not in use.
    k, v = (concat([where(in_use[:, None, None], old, 0.0), new]) for old, new in ((keys, k), (values, v)))
    return attention(q.swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1), concat(sees, 1) > 0, scale).swapaxes(0, 1)


_CACHED_ATTENTION = declare("sdrt.cached_attention", "q k v keys values length", _reference)


def cached_attention(q: Any, k: Any, v: Any, keys: Any, values: Any, length: Any, scale: float | None = None) -> Tensor:
    """Attend from new tokens to the first `length` rows of `keys` and `values`, and causally to their own k and v.

    Unlike those of `attention`, the shapes are (tokens, heads, size). q may have a multiple of the others' heads.
    `length` may be traced.
    """
    name = "cached_attention"
    q, k, v, keys, values = operands = [checks.floats(name, x) for x in (q, k, v, keys, values)]
    if (
        any(x.ndim != 3 for x in operands)
        or (k.shape[1:], v.shape[1:]) != (keys.shape[1:], values.shape[1:])
        or (k.shape[:2], keys.shape[:2]) != (v.shape[:2], values.shape[:2])
        or q.shape[::2] != k.shape[::2]
        or q.shape[1] % k.shape[1]
    ):
        shapes = ", ".join(str(x.shape) for x in operands)
        raise ShapeError(f"{name}: the shapes {shapes} must agree as (tokens, heads, size)")
    length = checks.tensor(name, np.asarray(length) if isinstance(length, int) else length)
    if length.size != 1 or length.dtype != "i32":
        raise ShapeError(f"{name}: length must be one integer, got {length}")
    scale = q.shape[-1] ** -0.5 if scale is None else checks.number(name, "scale", scale)
    shape, dtype = (*q.shape[:2], v.shape[2]), promote(*(x.dtype for x in operands))
    return checks.apply(_CACHED_ATTENTION, [*operands, length.reshape(1)], shape, dtype, scale=scale)
