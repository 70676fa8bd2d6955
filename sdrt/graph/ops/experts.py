"""The product of a mixture of experts."""

from typing import Any

from sdrt.errors import ShapeError
from sdrt.graph.dtypes import promote
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.gathering import clamped
from sdrt.graph.ops.indexing import embedding
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight, reshaped


def _reference(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Copy each chosen matrix out, and multiply by it."""
    experts, height, width = weights.shape
    shape = (experts, height * width)
    table = reshaped(weights, shape) if isinstance(weights, Weight) else weights.reshape(shape)
    chosen = embedding(ids, table).reshape(*ids.shape, height, width)
    product = x[..., None, :] @ chosen.swapaxes(-1, -2)
    return product[..., 0, :].astype(promote(x.dtype, weights.dtype))


_EXPERT_LINEAR = declare("sdrt.expert_linear", "x weights ids", _reference)


def expert_linear(x: Any, weights: Any, ids: Any) -> Tensor:
    """Multiply by the experts that `ids` of (..., k) choose among `weights` of (experts, out, in).

    x is (..., 1, in), or (..., k, in) with a row for each choice. The result is (..., k, out).
    Ids out of range are clamped.
    """
    x, weights = (checks.floats("expert_linear", each) for each in (x, weights))
    ids = checks.tensor("expert_linear", ids)
    if (
        weights.ndim != 3
        or not ids.ndim
        or x.shape not in [(*ids.shape[:-1], k, weights.shape[2]) for k in (1, ids.shape[-1])]
    ):
        raise ShapeError(
            f"expert_linear: x of shape {x.shape} does not fit weights of {weights.shape} and ids of {ids.shape}"
        )
    inputs = [x, weights, clamped("expert_linear", ids, len(weights) - 1)]
    return checks.apply(_EXPERT_LINEAR, inputs, (*ids.shape, weights.shape[1]), promote(x.dtype, weights.dtype))
