"""Storing weights in another type, on conversion or at load."""

import functools
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError, SettingError
from sdrt.graph.dtypes import BF16, F16, F32, I8, DType, as_dtype
from sdrt.graph.scaled import E4M3, GROUPS, INT8, SCALED_TYPES, Codes, ScaledWeight, rotated
from sdrt.graph.weight import Weight, derived_weight, row_runs, rows_of

TYPE_NAMES = "f32 f16 bf16 int8 fp8 q8_0 q6_K q5_K q5_1 q5_0 q4_K q4_1 q4_0 q3_K q2_K".split()  # noqa: SIM905
_SCALED = {dtype.name: dtype for dtype in SCALED_TYPES.values()}
# The matrices of repeated blocks, and the language models' large vocabularies. The rest are small and sensitive.
_QUANTISABLE = re.compile(r".*\.\d+\..*|embed_tokens\.weight")


def storage_type(name: Any) -> DType:
    if str(name).lower() not in map(str.lower, TYPE_NAMES):
        raise SettingError(f"the weight type must be one of {', '.join(TYPE_NAMES)}; got {name!r}")
    return _SCALED.get(str(name).lower()) or as_dtype(str(name))


def retyped(name: str, weight: Weight, wanted: DType) -> Weight:
    """Vectors become F32. What cannot or should not be quantised gets 16 bits."""
    if not weight.dtype.is_float or not weight.size:
        return weight
    if weight.ndim < 2 or weight.shape[:-1] == (1,):  # a learned token is a vector too
        wanted = F32
    elif wanted.quantised:
        unit = min(GROUPS) if wanted.name in _SCALED else wanted.block
        if weight.ndim > 2 or weight.shape[1] % unit or not _QUANTISABLE.fullmatch(name):
            wanted = BF16 if weight.dtype is BF16 else F16
    return _stored_as(weight, wanted)


def _stored_as(weight: Weight, dtype: DType) -> Weight:
    if dtype is weight.dtype:
        return weight
    if dtype.name in _SCALED:
        return _with_row_scales(weight, I8 if dtype is INT8 else E4M3)
    if weight.ndim < 2:
        return derived_weight(weight, weight.shape, dtype, lambda: _encoded(weight, dtype, weight.numpy()))

    def make() -> NDArray[Any]:
        return _by_rows(weight, slice(0, len(weight)), lambda _, values: _encoded(weight, dtype, values))

    return derived_weight(weight, weight.shape, dtype, make, lambda *ends: _stored_as(rows_of(weight, *ends), dtype))


def _by_rows(weight: Weight, rows: slice, encode: Callable[[slice, NDArray[Any]], NDArray[Any]]) -> NDArray[Any]:
    """Runs of rows are decoded and encoded on all cores. `encode` is told which of the weight's rows it has."""
    part = rows_of(weight, rows.start, rows.stop, read_once=True)

    def one(run: slice) -> NDArray[Any]:
        return encode(slice(rows.start + run.start, rows.start + run.stop), rows_of(part, run.start, run.stop).numpy())

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return np.concatenate(list(pool.map(one, row_runs(part.shape))))


def _encoded(weight: Weight, dtype: DType, values: NDArray[Any]) -> NDArray[Any]:
    if dtype.quantised:
        from sdrt.ggml.quants import quantise

        assert dtype.ggml is not None
        return quantise(_finite(weight, values), dtype.ggml)
    try:
        with np.errstate(over="raise"):
            return values.astype(dtype.numpy)
    except FloatingPointError:
        raise ModelError(f"{weight.name} has values too large for {dtype}. Use the type bf16 or f32.") from None


def _finite(weight: Weight, values: NDArray[Any]) -> NDArray[np.float32]:
    if not np.isfinite(values := values.astype(np.float32)).all():
        raise ModelError(f"{weight.name} has values that are not finite. Download the model again.")
    return values


def _with_row_scales(weight: Weight, dtype: DType) -> ScaledWeight:
    """INT8 is rotated in the largest groups that fit."""
    group = next(size for size in GROUPS if weight.shape[1] % size == 0) if dtype is I8 else 0
    known = np.zeros(len(weight), np.float32)  # making codes gives their scales too

    def encode(rows: slice, values: NDArray[Any]) -> NDArray[Any]:
        values = rotated(_finite(weight, values), group)
        known[rows] = np.maximum(np.abs(values).max(1) / (127 if dtype is I8 else 448), 1e-30)
        values /= known[rows, None]
        return (np.rint(values) if dtype is I8 else values).astype(dtype.numpy)

    def scales(rows: slice) -> NDArray[np.float32]:
        if not known[rows].all():
            _by_rows(weight, rows, encode)
        return known[rows]

    return ScaledWeight(
        weight, weight.shape, Codes(dtype, functools.partial(_by_rows, weight, encode=encode), scales), group
    )
