"""Storing weights in another type, on conversion or at load."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt import host
from sdrt.errors import ModelError, SettingError
from sdrt.graph.dtypes import BF16, F16, F32, I8, DType, as_dtype
from sdrt.graph.scaled import E4M3, GROUPS, INT8, SCALED_TYPES, Codes, ScaledWeight, largest_group, rotated
from sdrt.graph.weight import Derivation, Weight, derived_weight, row_runs, rows_of
from sdrt.weights.balancing import balance_of

TYPE_NAMES = "f32 f16 bf16 int8 fp8 q8_0 q6_K q5_K q5_1 q5_0 q4_K q4_1 q4_0 q3_K q2_K".split()  # noqa: SIM905
_SCALED = {dtype.name: dtype for dtype in SCALED_TYPES.values()}
_LARGEST_CODE = {I8: 127, E4M3: 448}
# The matrices of repeated blocks, and the language models' large vocabularies. The rest are small
# and sensitive. So is a UNet's `proj_out`: it reads a stream that no norm has tamed, where a few huge
# channels would round the others to zero. And so is Chroma's approximator, which modulates every block.
_QUANTISABLE = re.compile(
    r"(?!approximator\.|.*attentions\.\d+\.proj_out\.|.*\.position_bias\.).*\.\d+\..*|embed_tokens\.weight"
)
# For rows that are no whole blocks of 256: the type with blocks of 32 that is nearest in size, and errs about as much.
_WITH_SMALL_BLOCKS = {"q6_K": "q8_0", "q5_K": "q5_1", "q4_K": "q4_1", "q3_K": "q4_0", "q2_K": "q4_0"}


def storage_type(name: Any) -> DType:
    """Look up a value of --type, in any letter case."""
    lower_case = str(name).lower()
    if lower_case not in map(str.lower, TYPE_NAMES):
        raise SettingError(f"the weight type must be one of {', '.join(TYPE_NAMES)}; got {name!r}")
    return _SCALED.get(lower_case) or as_dtype(str(name))


def retyped(name: str, weight: Weight, wanted: DType, for_a_file: bool = False) -> Weight:
    """Convert or quantise a weight to `wanted`. The work is done when its values are read.

    Vectors become F32. What cannot or should not be quantised gets 16 bits.
    """
    if not weight.dtype.is_float or not weight.size:
        return weight
    if weight.ndim < 2 or weight.shape[:-1] == (1,):  # a learned token is a vector too
        return _stored_as(weight, F32)
    if wanted.name in _WITH_SMALL_BLOCKS and weight.shape[1] % wanted.block:
        wanted = as_dtype(_WITH_SMALL_BLOCKS[wanted.name])
    if wanted.quantised and (not is_quantisable(name, weight, wanted) or _loses_columns(weight, wanted, for_a_file)):
        return _stored_as(weight, BF16 if weight.dtype is BF16 else F16)
    return _stored_as(weight, wanted)


def quantise(values: Any, type: str) -> Weight:
    """Make a weight of another type, such as "q8_0" or "f16", from a weight or an array.

    The work is done when its values are read. A type with blocks needs rows of whole blocks.
    """
    weight = values if isinstance(values, Weight) else Weight(values)
    dtype = storage_type(type)
    is_scaled = dtype.name in _SCALED
    block = _block_of(dtype)
    if not weight.dtype.is_float or (is_scaled and weight.ndim != 2) or (1, *weight.shape)[-1] % block:
        needed = f"{'a matrix' if is_scaled else 'floats'} whose rows are a multiple of {block} long"
        raise SettingError(f"{dtype} needs {needed}, and {weight} is not that. Choose another type.")
    return _stored_as(weight, dtype)


def is_quantisable(name: str, weight: Weight, dtype: DType) -> bool:
    return weight.ndim == 2 and weight.shape[1] % _block_of(dtype) == 0 and bool(_QUANTISABLE.fullmatch(name))


def _loses_columns(weight: Weight, dtype: DType, for_a_file: bool) -> bool:
    """Say whether a type would drown faint columns. FP8 has their range, and INT8 a balance, which no file holds."""
    is_narrow = for_a_file if dtype is INT8 else dtype.name not in _SCALED
    return is_narrow and dtype is not weight.dtype and balance_of(weight) is not None


def _block_of(dtype: DType) -> int:
    return min(GROUPS) if dtype.name in _SCALED else dtype.block


def _stored_as(weight: Weight, dtype: DType) -> Weight:
    if dtype is weight.dtype:
        return weight
    if dtype.name in _SCALED:
        return with_row_scales(weight, I8 if dtype is INT8 else E4M3)
    if weight.ndim < 2:
        return derived_weight(weight, weight.shape, dtype, lambda: _encoded(weight, dtype, weight.numpy()))

    def encode_all() -> NDArray[Any]:
        all_rows = slice(0, len(weight))
        return _encode_rows(weight, all_rows, lambda _, values: _encoded(weight, dtype, values))

    def pick_rows(start: int, stop: int) -> Weight:
        return _stored_as(rows_of(weight, start, stop), dtype)

    return derived_weight(weight, weight.shape, dtype, encode_all, pick_rows)


def _encode_rows(weight: Weight, rows: slice, encode: Callable[[slice, NDArray[Any]], NDArray[Any]]) -> NDArray[Any]:
    """Decode these rows and encode them again, in runs, on all cores.

    `encode` gets each run's place among the weight's rows, and its values.
    """
    part = rows_of(weight, rows.start, rows.stop, read_once=True)

    def encode_run(run: slice) -> NDArray[Any]:
        values = rows_of(part, run.start, run.stop).numpy()
        return encode(slice(rows.start + run.start, rows.start + run.stop), values)

    with ThreadPoolExecutor(host.cpu_count()) as pool:
        return np.concatenate(list(pool.map(encode_run, row_runs(part.shape))))


def _encoded(weight: Weight, dtype: DType, values: NDArray[Any]) -> NDArray[Any]:
    """Convert some of a weight's values to a float type, or to the blocks of one of ggml's."""
    if dtype.quantised:
        from sdrt.ggml import quants

        assert dtype.ggml is not None
        return quants.quantise(_finite_f32(weight, values), dtype.ggml)
    try:
        with np.errstate(over="raise"):
            return values.astype(dtype.numpy)
    except FloatingPointError:
        raise ModelError(f"{weight.name} has values too large for {dtype}. Use the type bf16 or f32.") from None


def _finite_f32(weight: Weight, values: NDArray[Any]) -> NDArray[np.float32]:
    values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise ModelError(f"{weight.name} has values that are not finite. Download the model again.")
    return values


def with_row_scales(weight: Weight, dtype: DType) -> ScaledWeight:
    """Quantise to INT8 or FP8 with a scale for each row. INT8 is balanced, and rotated in the largest groups."""
    group = largest_group(weight.shape[1]) if dtype is I8 else 0
    balance = balance_of(weight) if dtype is I8 else None
    row_scales = np.zeros(len(weight), np.float32)  # each is 0 until its row has been encoded

    def encode(rows: slice, values: NDArray[Any]) -> NDArray[Any]:
        values = _finite_f32(weight, values)
        values = rotated(values if balance is None else values / balance, group)
        largest = np.abs(values).max(axis=1)
        row_scales[rows] = np.maximum(largest / _LARGEST_CODE[dtype], 1e-30)
        values /= row_scales[rows, None]
        if dtype is I8:
            values = np.rint(values)
        return values.astype(dtype.numpy)

    def codes(rows: slice) -> NDArray[Any]:
        return _encode_rows(weight, rows, encode)

    def scales(rows: slice) -> NDArray[np.float32]:
        if not row_scales[rows].all():
            _encode_rows(weight, rows, encode)
        return row_scales[rows]

    factors = None if balance is None else Weight(balance, weight.name)
    result = ScaledWeight(weight, weight.shape, Codes(dtype, codes, scales), group, factors)
    result.derivation = (weight.derivation or Derivation(weight))._replace(group=group, balance=balance)
    return result
