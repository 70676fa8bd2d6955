"""Element types: every type of ggml's, and the few more that model files hold."""

import functools
import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from sdrt.errors import DTypeError

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class DType:
    """Compares equal to its name, and to its NumPy type where it has one."""

    name: str
    ggml: int | None
    block_bytes: int
    block: int = 1
    numpy: Any = None

    @property
    def quantised(self) -> bool:
        return self.numpy is None

    @functools.cached_property
    def is_float(self) -> bool:
        return self.name[0] not in "iub" or self.name == "bf16" or self.quantised

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) // self.block * self.block_bytes

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self is other
        try:
            return self is as_dtype(other)
        except DTypeError:
            return False

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


def _plain(name: str, ggml: int | None, numpy: Any) -> DType:
    return DType(name, ggml, np.dtype(numpy).itemsize, 1, np.dtype(numpy))


F32 = _plain("f32", 0, np.float32)
F16 = _plain("f16", 1, np.float16)
BF16 = _plain("bf16", 30, ml_dtypes.bfloat16)
I8 = _plain("i8", 24, np.int8)
I32 = _plain("i32", 26, np.int32)
ACTIVATION_TYPES = (F32, F16, BF16, I32)

ALL_TYPES = (
    *ACTIVATION_TYPES,
    I8,
    _plain("i16", 25, np.int16),
    _plain("i64", 27, np.int64),
    _plain("f64", 28, np.float64),
    _plain("f8_e4m3", 43, ml_dtypes.float8_e4m3fn),
    _plain("f8_e5m2", None, ml_dtypes.float8_e5m2),
    _plain("bool", None, np.bool_),
    *(_plain(f"u{bits}", None, f"uint{bits}") for bits in (8, 16, 32, 64)),
    DType("q1_0", 41, 18, 128),
    DType("q2_0", 42, 18, 64),
    DType("q4_0", 2, 18, 32),
    DType("q4_1", 3, 20, 32),
    DType("q5_0", 6, 22, 32),
    DType("q5_1", 7, 24, 32),
    DType("q8_0", 8, 34, 32),
    DType("q8_1", 9, 36, 32),
    DType("q2_K", 10, 84, 256),
    DType("q3_K", 11, 110, 256),
    DType("q4_K", 12, 144, 256),
    DType("q5_K", 13, 176, 256),
    DType("q6_K", 14, 210, 256),
    DType("q8_K", 15, 292, 256),
    DType("iq1_s", 19, 50, 256),
    DType("iq1_m", 29, 56, 256),
    DType("iq2_xxs", 16, 66, 256),
    DType("iq2_xs", 17, 74, 256),
    DType("iq2_s", 22, 82, 256),
    DType("iq3_xxs", 18, 98, 256),
    DType("iq3_s", 21, 110, 256),
    DType("iq4_nl", 20, 18, 32),
    DType("iq4_xs", 23, 136, 256),
    DType("tq1_0", 34, 54, 256),
    DType("tq2_0", 35, 66, 256),
    DType("mxfp4", 39, 17, 32),
    DType("nvfp4", 40, 36, 64),
)
BY_GGML_ID = {dtype.ggml: dtype for dtype in ALL_TYPES if dtype.ggml is not None}
_BY_NAME = {dtype.name.lower(): dtype for dtype in ALL_TYPES}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL_TYPES if dtype.numpy is not None}


def as_dtype(value: Any) -> DType:
    """The type for one of ggml's names ("f16", "q4_K") or anything that NumPy takes as a type."""
    if isinstance(value, DType):
        return value
    if isinstance(value, str) and value.lower() in _BY_NAME:
        return _BY_NAME[value.lower()]
    try:
        if value is not None:
            return _BY_NUMPY[np.dtype(value).newbyteorder("=")]
    except (TypeError, ValueError, KeyError):
        pass
    raise DTypeError(f"{value!r} is not a type that sdrt knows; use f32, f16, bf16 or i32")


def activation_type(dtype: DType) -> DType:
    """The type that values of `dtype` have inside a graph."""
    return dtype if dtype in ACTIVATION_TYPES else F32 if dtype.is_float else I32


def promote(*dtypes: DType) -> DType:
    """Two different float types give F32. Types that only weights have, such as quantised ones, have no say."""
    found = {dtype for dtype in dtypes if dtype in ACTIVATION_TYPES}
    return found.pop() if len(found) == 1 else F32


def as_host_array(value: Any, what: str) -> NDArray[Any]:
    """`value` as a contiguous array of an activation type: F64 narrows to F32, and integers become I32."""
    try:
        array = np.asarray(value)
        dtype = as_dtype(array.dtype)
    except (RuntimeError, TypeError, ValueError):
        raise DTypeError(f"{what}: expected an array of real numbers, got {value!r:.80}") from None
    if dtype == "bool":
        raise DTypeError(f"{what}: got booleans; convert them, a mask with np.where(mask, 0, -np.inf)")
    narrow = array.astype(activation_type(dtype).numpy, order="C", copy=False)
    if not dtype.is_float and dtype is not I32 and not np.array_equal(narrow, array):
        raise DTypeError(f"{what}: integers must fit in 32 bits, got values from {array.min()} to {array.max()}")
    return narrow
