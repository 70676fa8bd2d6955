"""Attention, and the ways of telling it where and when."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ShapeError
from sdrt.graph.dtypes import promote
from sdrt.graph.node import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.pointwise import clip, cos, exp, sin, tanh
from sdrt.graph.ops.reductions import softmax
from sdrt.graph.ops.shapes import broadcast_to, cast, concat, split, stack
from sdrt.graph.tensor import Tensor

_LOWEST = -1e38  # three of these still fit in F32


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    *,
    scale: float,
    causal: bool,
    cap: float | None = None,
) -> Tensor:
    (batch, heads, queries, _), (_, shared, keys, _) = q.shape, k.shape
    grouped = (batch, shared, heads // shared * queries, -1)
    scores = ((q * scale).reshape(grouped) @ k.swapaxes(2, 3)).reshape(batch, heads, queries, keys)
    if cap is not None:
        scores = cap * tanh(scores / cap)
    later = np.triu(np.full((queries, keys), -np.inf, np.float32), 1) if causal else None
    sees_a_key = None
    if mask is not None:
        bias, sees_a_key = _finite_mask(mask, slopes, later)
        scores += bias
    elif later is not None:
        scores += later
    if sinks is not None:
        scores = concat([scores, broadcast_to(sinks[:, None, None], (batch, heads, queries, 1))], -1)
    result = (softmax(scores)[..., :keys].reshape(grouped) @ v).reshape(batch, heads, queries, -1)
    return result if sees_a_key is None else result * sees_a_key


def _finite_mask(mask: Tensor, slopes: Tensor | None, later: NDArray[np.float32] | None) -> tuple[Tensor, Tensor]:
    """The mask with no -inf for softmax to fail on, and for each query 0 if all its keys are hidden, or else 1."""
    mask = cast(mask, "f32")
    quarter = mask / 4  # which is above _LOWEST wherever it is finite
    hidden = quarter - clip(quarter, _LOWEST)  # -inf where the mask is, and 0 elsewhere
    if later is not None:
        hidden += later
    bias = clip(mask, _LOWEST)
    if slopes is not None:
        bias = clip(bias * slopes[:, None, None], _LOWEST)
    return bias + clip(hidden, 2 * _LOWEST), clip(exp(hidden).sum(-1, keepdims=True), high=1)


def _rope(x: Tensor, cosine: Tensor, sine: Tensor, *, interleaved: bool) -> Tensor:
    width = 2 * cosine.shape[-1]
    a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else split(x[..., :width], 2, -1)
    turned = stack([a * cosine - b * sine, a * sine + b * cosine], -1 if interleaved else -2)
    turned = turned.reshape(*x.shape[:-1], width)
    return turned if width == x.shape[-1] else concat([turned, x[..., width:]], -1)


_ATTENTION, _ROPE = declare("attention", "q k v mask slopes sinks", _attention), declare("rope", "x cos sin", _rope)


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    scale: float | None = None,
    causal: bool = False,
    *,
    cap: float | None = None,
    slopes: Any = None,
    sinks: Any = None,
) -> Tensor:
    """softmax(scale * q @ k.T + mask) @ v, on shapes (..., heads, tokens, size).

    k and v may have fewer heads, each serving a run of query heads. With `causal`, query i sees keys 0 to i.
    With a `cap`, scores are cap * tanh(scores / cap) before the mask. `slopes` multiply the mask, as in ALiBi, and
    `sinks` are scores that add to softmax's denominator only; each has a value for each head.
    A query whose keys are all masked with -inf gives zeros.
    """
    q, k, v = (checks.floats("attention", x) for x in (q, k, v))
    heads, shared = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k))
    matching = q.ndim == k.ndim >= 2 and q.shape[:-3] == k.shape[:-3] and q.shape[-1] == k.shape[-1]
    if not matching or k.shape[:-1] != v.shape[:-1] or heads % shared:
        raise ShapeError(
            f"attention: q {q.shape}, k {k.shape} and v {v.shape} must agree as (..., heads, tokens, size)"
        )
    if mask is not None:
        mask, scores = checks.floats("attention", mask), (*q.shape[:-1], k.shape[-2])
        if checks.broadcast("attention", mask.shape, scores) != scores:
            raise ShapeError(f"attention: a mask of shape {mask.shape} does not broadcast to the scores' {scores}")
        if q.ndim > 4 and mask.ndim > 3:
            mask = broadcast_to(mask, q.shape[:-3] + mask.shape[-3:])
        mask = _four_axes(mask)
    scale = q.shape[-1] ** -0.5 if scale is None else checks.number("attention", "scale", scale)
    inputs = [_four_axes(x) for x in (q, k, v)]
    shape, dtype = (*inputs[0].shape[:3], v.shape[-1]), promote(q.dtype, k.dtype, v.dtype)
    by_head = [
        checks.optional_floats("attention", *pair, (heads,), q) for pair in (("slopes", slopes), ("sinks", sinks))
    ]
    capped = {} if cap is None else {"cap": checks.number("attention", "cap", cap, least=1e-30)}
    result = checks.apply(
        _ATTENTION, [*inputs, mask, *by_head], shape, dtype, scale=scale, causal=bool(causal), **capped
    )
    return result.reshape(*q.shape[:-1], -1)


def _four_axes(x: Tensor) -> Tensor:
    return x.reshape(-1, *(1, 1, 1, *x.shape)[-3:])


def rope(x: Any, cos: Any, sin: Any, interleaved: bool = False) -> Tensor:
    """Rotate pairs of channels by angles whose cosines and sines broadcast to (..., pairs).

    Channel i pairs with i + pairs, or with its neighbour if `interleaved`. Channels past 2 * pairs are left alone.
    """
    x, cos, sin = (checks.floats("rope", value) for value in (x, cos, sin))
    fits = x.shape and cos.shape and cos.shape == sin.shape and 2 * cos.shape[-1] <= x.shape[-1]
    if not fits or checks.broadcast("rope", x.shape[:-1], cos.shape[:-1], of=[x, cos]) != x.shape[:-1]:
        raise ShapeError(f"rope: cos {cos.shape} and sin {sin.shape} must be equal and fit the pairs of {x.shape}")
    return checks.apply(_ROPE, [x, cos, sin], x.shape, promote(x.dtype), interleaved=bool(interleaved))


def timestep_embedding(
    t: Any, size: int, max_period: float = 10000, shift: float = 0, cos_first: bool = True
) -> Tensor:
    """Cosines and sines of t * max_period ** (-i / (size / 2 - shift)), on a new last axis."""
    t, size = checks.tensor("timestep_embedding", t), checks.integer("timestep_embedding", "size", size, least=2)
    span = size // 2 - checks.number("timestep_embedding", "shift", shift)
    if size % 2 or span <= 0:
        raise ShapeError(f"timestep_embedding: size must be even and more than twice the shift, got {size} and {shift}")
    rate = math.log(checks.number("timestep_embedding", "max_period", max_period, least=1)) / span
    angles = cast(t, "f32")[..., None] * np.exp(-rate * np.arange(size // 2))
    return concat([cos(angles), sin(angles)] if cos_first else [sin(angles), cos(angles)], -1)
