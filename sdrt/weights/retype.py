"""Storing weights in another type, on conversion or at load."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError, SettingError
from sdrt.graph.dtypes import BF16, F16, F32, DType, as_dtype
from sdrt.graph.weight import Weight, derived_weight

TYPE_NAMES = ("f32", "f16", "bf16", "q8_0", "q6_K", "q5_K", "q5_1", "q5_0", "q4_K", "q4_1", "q4_0", "q3_K", "q2_K")
_ROWS_PER_TASK = 64


def storage_type(name: Any) -> DType:
    if str(name).lower() not in map(str.lower, TYPE_NAMES):
        raise SettingError(f"the weight type must be one of {', '.join(TYPE_NAMES)}; got {name!r}")
    return as_dtype(str(name))


def retyped(name: str, weight: Weight, wanted: DType) -> Weight:
    """Vectors stay F32. Matrices whose rows are whole blocks are quantised, unless they embed; the rest get 16 bits."""
    if not weight.dtype.is_float or not weight.size:
        return weight
    if weight.ndim < 2:
        wanted = F32
    elif wanted.quantised and (weight.ndim > 2 or "embedding" in name or weight.shape[1] % wanted.block):
        wanted = BF16 if weight.dtype is BF16 else F16
    if wanted is weight.dtype:
        return weight
    return derived_weight(weight, weight.shape, wanted, functools.partial(_encode, weight, wanted))


def _encode(weight: Weight, dtype: DType) -> NDArray[Any]:
    values = weight.numpy()
    if not dtype.quantised:
        try:
            with np.errstate(over="raise"):
                return values.astype(dtype.numpy)
        except FloatingPointError:
            raise ModelError(f"{weight.name} has values too large for {dtype}. Use the type bf16 or f32.") from None

    from sdrt.ggml.quants import quantise

    def encode_rows(start: int) -> NDArray[np.uint8]:
        rows = values[start : start + _ROWS_PER_TASK].astype(np.float32)
        if not np.isfinite(rows).all():
            raise ModelError(f"{weight.name} has values that are not finite. Download the model again.")
        assert dtype.ggml is not None
        return quantise(rows, dtype.ggml)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return np.concatenate(list(pool.map(encode_rows, range(0, len(values), _ROWS_PER_TASK))))
