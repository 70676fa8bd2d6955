"""Attention, rotary position embeddings (RoPE) and timestep embeddings."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ShapeError
from sdrt.graph.dtypes import BOOL, Shape, promote
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.elementwise import additive_mask
from sdrt.graph.ops.pointwise import clip, cos, exp, sin, tanh
from sdrt.graph.ops.reductions import softmax
from sdrt.graph.ops.shapes import broadcast_to, cast, concat, split, stack
from sdrt.graph.tensor import Tensor

_LOWEST = -1e38  # three of these still fit in F32
MAX_SCORES = 1 << 28  # at a time, which in F32 any device can hold in one buffer


def _attention_reference(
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
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    count = max(MAX_SCORES // (batch * heads * (keys + 1)), 1)
    results = []
    for first in range(0, queries, count):
        rows = slice(first, first + count)
        some = q[:, :, rows]
        own_mask = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
        causal_mask = np.triu(np.full((some.shape[2], keys), -np.inf, np.float32), first + 1) if causal else None
        results.append(_attend(some * scale, k, v, own_mask, slopes, sinks, causal_mask, cap))
    return concat(results, 2)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    causal_mask: NDArray[np.float32] | None,
    cap: float | None,
) -> Tensor:
    batch, heads, queries, _ = q.shape
    _, kv_heads, keys, _ = k.shape
    # The query heads that share a key head are stacked as rows of one matrix.
    grouped_shape = (batch, kv_heads, heads // kv_heads * queries, -1)

    scores = (q.reshape(grouped_shape) @ k.swapaxes(2, 3)).reshape(batch, heads, queries, keys)
    if cap is not None:
        scores = cap * tanh(scores / cap)

    sees_a_key = None
    if mask is not None:
        bias, sees_a_key = _finite_mask(mask, slopes, causal_mask)
        scores += bias
    elif causal_mask is not None:
        scores += causal_mask
    if sinks is not None:
        sink_scores = broadcast_to(sinks[:, None, None], (batch, heads, queries, 1))
        scores = concat([scores, sink_scores], -1)

    probabilities = softmax(scores)[..., :keys]
    result = (probabilities.reshape(grouped_shape) @ v).reshape(batch, heads, queries, -1)
    return result if sees_a_key is None else result * sees_a_key


def _finite_mask(
    mask: Tensor,
    slopes: Tensor | None,
    causal_mask: NDArray[np.float32] | None,
) -> tuple[Tensor, Tensor]:
    """Join the masks into a bias that has no -inf for softmax to fail on.

    Return it, and for each query 0 if all its keys are hidden, or else 1.
    """
    mask = cast(mask, "f32")
    quarter = mask / 4  # which is above _LOWEST wherever it is finite
    hidden = quarter - clip(quarter, _LOWEST)  # -inf where the mask is, and 0 elsewhere
    if causal_mask is not None:
        hidden += causal_mask
    bias = clip(mask, _LOWEST)
    if slopes is not None:
        bias = clip(bias * slopes[:, None, None], _LOWEST)
    bias += clip(hidden, 2 * _LOWEST)
    visible_keys = exp(hidden).sum(-1, keepdims=True)
    return bias, clip(visible_keys, high=1)


def _rope_reference(x: Tensor, cosine: Tensor, sine: Tensor, *, interleaved: bool) -> Tensor:
    width = 2 * cosine.shape[-1]
    if interleaved:
        real = x[..., 0:width:2]
        imaginary = x[..., 1:width:2]
    else:
        real, imaginary = split(x[..., :width], 2, -1)
    rotated_real = real * cosine - imaginary * sine
    rotated_imaginary = real * sine + imaginary * cosine
    pairs = stack([rotated_real, rotated_imaginary], -1 if interleaved else -2)
    rotated = pairs.reshape(*x.shape[:-1], width)
    return rotated if width == x.shape[-1] else concat([rotated, x[..., width:]], -1)


_ATTENTION = declare("attention", "q k v mask slopes sinks", _attention_reference)
_ROPE = declare("rope", "x cos sin", _rope_reference)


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
    """Compute softmax(scale * q @ k.T + mask) @ v, on shapes (..., heads, tokens, size).

    k and v may have fewer heads, each serving a run of query heads. With `causal`, query i sees
    keys 0 to i. With a `cap`, scores are cap * tanh(scores / cap) before the mask. `slopes`
    multiply the mask, as in ALiBi, and `sinks` are scores that add to softmax's denominator only;
    each has a value for each head. A query whose keys are all masked with -inf gives zeros.
    A boolean mask is True where a key counts.
    """
    q, k, v = (checks.floats("attention", x) for x in (q, k, v))
    heads = _head_count(q)
    keys_fit = q.ndim == k.ndim >= 2 and q.shape[:-3] == k.shape[:-3] and q.shape[-1] == k.shape[-1]
    values_fit = k.shape[:-1] == v.shape[:-1]
    if not keys_fit or not values_fit or heads % _head_count(k):
        raise ShapeError(
            f"attention: q {q.shape}, k {k.shape} and v {v.shape} must agree as (..., heads, tokens, size)"
        )
    if mask is not None:
        mask = _checked_mask(mask, scores_shape=(*q.shape[:-1], k.shape[-2]))
    scale = q.shape[-1] ** -0.5 if scale is None else checks.number("attention", "scale", scale)
    qkv = [_four_axes(x) for x in (q, k, v)]
    slopes = checks.optional_floats("attention", "slopes", slopes, (heads,), q)
    sinks = checks.optional_floats("attention", "sinks", sinks, (heads,), q)
    attrs = {"scale": scale, "causal": bool(causal)}
    if cap is not None:
        attrs["cap"] = checks.number("attention", "cap", cap, least=1e-30)

    shape = (*qkv[0].shape[:3], v.shape[-1])
    dtype = promote(q.dtype, k.dtype, v.dtype)
    result = checks.apply(_ATTENTION, [*qkv, mask, slopes, sinks], shape, dtype, **attrs)
    return result.reshape(*q.shape[:-1], -1)


def _head_count(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _checked_mask(value: Any, scores_shape: Shape) -> Tensor:
    """Check that a mask broadcasts to the scores, and return it with four axes."""
    mask = checks.tensor("attention", value)
    mask = additive_mask(mask) if mask.dtype is BOOL else checks.floats("attention", mask)
    if checks.broadcast("attention", mask.shape, scores_shape) != scores_shape:
        raise ShapeError(f"attention: a mask of shape {mask.shape} does not broadcast to the scores' {scores_shape}")
    if len(scores_shape) > 4 and mask.ndim > 3:  # merged batch axes do not broadcast
        mask = broadcast_to(mask, scores_shape[:-3] + mask.shape[-3:])
    return _four_axes(mask)


def _four_axes(x: Tensor) -> Tensor:
    """Merge the axes before the last three into one, or add axes of size one in front."""
    last_three = (1, 1, 1, *x.shape)[-3:]
    return x.reshape(-1, *last_three)


def rope(x: Any, cos: Any, sin: Any, interleaved: bool = False) -> Tensor:
    """Rotate pairs of channels by angles whose cosines and sines broadcast to (..., pairs).

    Channel i pairs with i + pairs, or with its neighbour if `interleaved`. Channels past 2 * pairs
    are left alone.
    """
    x, cos, sin = (checks.floats("rope", value) for value in (x, cos, sin))
    fits = x.shape and cos.shape and cos.shape == sin.shape and 2 * cos.shape[-1] <= x.shape[-1]
    if not fits or checks.broadcast("rope", x.shape[:-1], cos.shape[:-1], of=[x, cos]) != x.shape[:-1]:
        raise ShapeError(f"rope: cos {cos.shape} and sin {sin.shape} must be equal and fit the pairs of {x.shape}")
    dtype = promote(x.dtype)
    return checks.apply(_ROPE, [x, cos, sin], x.shape, dtype, interleaved=bool(interleaved))


def timestep_embedding(
    t: Any, size: int, max_period: float = 10000, shift: float = 0, cos_first: bool = True
) -> Tensor:
    """Embed timesteps as sinusoids, on a new last axis of `size`.

    It holds the cosines and the sines of t * max_period ** (-i / (size / 2 - shift)), for i below
    size / 2.
    """
    t = checks.tensor("timestep_embedding", t)
    size = checks.integer("timestep_embedding", "size", size, least=2)
    span = size // 2 - checks.number("timestep_embedding", "shift", shift)
    if size % 2 or span <= 0:
        raise ShapeError(f"timestep_embedding: size must be even and more than twice the shift, got {size} and {shift}")
    max_period = checks.number("timestep_embedding", "max_period", max_period, least=1)
    decay = math.log(max_period) / span
    frequencies = np.exp(-decay * np.arange(size // 2))
    angles = cast(t, "f32")[..., None] * frequencies
    if cos_first:
        return concat([cos(angles), sin(angles)], -1)
    return concat([sin(angles), cos(angles)], -1)
