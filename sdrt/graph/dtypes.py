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
    """An element type. It compares equal to its name, and to its NumPy type where it has one."""

    name: str
    ggml: int | None  # its number in `enum ggml_type`
    block_bytes: int
    block: int = 1  # how many values share those bytes
    numpy: Any = None

    @property
    def quantised(self) -> bool:
        return self.numpy is None

    @functools.cached_property
    def is_float(self) -> bool:
        """Whether its values are real numbers, as those of quantised types are."""
        return not self.name.startswith(("i", "u", "b")) or self.name == "bf16" or self.quantised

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
    """Make a type that is not quantised."""
    return DType(name, ggml, block_bytes=np.dtype(numpy).itemsize, numpy=np.dtype(numpy))


F32 = _plain("f32", 0, np.float32)
F16 = _plain("f16", 1, np.float16)
BF16 = _plain("bf16", 30, ml_dtypes.bfloat16)
I8 = _plain("i8", 24, np.int8)
I32 = _plain("i32", 26, np.int32)
BOOL = _plain("bool", None, np.bool_)
ACTIVATION_TYPES = (F32, F16, BF16, I32)  # and BOOL, which devices hold as I32

ALL_TYPES = (
    *ACTIVATION_TYPES,
    I8,
    _plain("i16", 25, np.int16),
    _plain("i64", 27, np.int64),
    _plain("f64", 28, np.float64),
    _plain("f8_e4m3", 43, ml_dtypes.float8_e4m3fn),
    _plain("f8_e5m2", None, ml_dtypes.float8_e5m2),
    BOOL,
    *(_plain(f"u{bits}", None, f"uint{bits}") for bits in (8, 16, 32, 64)),
    DType("q1_0", ggml=41, block_bytes=18, block=128),
    DType("q2_0", ggml=42, block_bytes=18, block=64),
    DType("q4_0", ggml=2, block_bytes=18, block=32),
    DType("q4_1", ggml=3, block_bytes=20, block=32),
    DType("q5_0", ggml=6, block_bytes=22, block=32),
    DType("q5_1", ggml=7, block_bytes=24, block=32),
    DType("q8_0", ggml=8, block_bytes=34, block=32),
    DType("q8_1", ggml=9, block_bytes=36, block=32),
    DType("q2_K", ggml=10, block_bytes=84, block=256),
    DType("q3_K", ggml=11, block_bytes=110, block=256),
    DType("q4_K", ggml=12, block_bytes=144, block=256),
    DType("q5_K", ggml=13, block_bytes=176, block=256),
    DType("q6_K", ggml=14, block_bytes=210, block=256),
    DType("q8_K", ggml=15, block_bytes=292, block=256),
    DType("iq1_s", ggml=19, block_bytes=50, block=256),
    DType("iq1_m", ggml=29, block_bytes=56, block=256),
    DType("iq2_xxs", ggml=16, block_bytes=66, block=256),
    DType("iq2_xs", ggml=17, block_bytes=74, block=256),
    DType("iq2_s", ggml=22, block_bytes=82, block=256),
    DType("iq3_xxs", ggml=18, block_bytes=98, block=256),
    DType("iq3_s", ggml=21, block_bytes=110, block=256),
    DType("iq4_nl", ggml=20, block_bytes=18, block=32),
    DType("iq4_xs", ggml=23, block_bytes=136, block=256),
    DType("tq1_0", ggml=34, block_bytes=54, block=256),
    DType("tq2_0", ggml=35, block_bytes=66, block=256),
    DType("mxfp4", ggml=39, block_bytes=17, block=32),
    DType("nvfp4", ggml=40, block_bytes=36, block=64),
)
BY_GGML_ID = {dtype.ggml: dtype for dtype in ALL_TYPES if dtype.ggml is not None}
_BY_NAME = {dtype.name.lower(): dtype for dtype in ALL_TYPES}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL_TYPES if dtype.numpy is not None}


def as_dtype(value: Any) -> DType:
    """Look up a type by ggml's name ("f16", "q4_K"), or by anything that NumPy takes as a type."""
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
    """Return the type that values of `dtype` have inside a graph."""
    if dtype in ACTIVATION_TYPES or dtype is BOOL:
        return dtype
    return F32 if dtype.is_float else I32


def device_type(dtype: DType) -> DType:
    """Return the type in which a device holds a graph's arguments and results."""
    return I32 if dtype is BOOL else activation_type(dtype)


def promote(*dtypes: DType) -> DType:
    """Return the type of a result computed from operands of these types.

    Two different float types give F32. Types that only weights have, such as quantised ones, have
    no say.
    """
    distinct = {dtype for dtype in dtypes if dtype in ACTIVATION_TYPES}
    return distinct.pop() if len(distinct) == 1 else F32


def as_host_array(value: Any, what: str) -> NDArray[Any]:
    """Convert `value` to a contiguous array of an activation type. Errors call it `what`.

    F64 narrows to F32, and integers become I32.
    """
    try:
        array = np.asarray(value)
        dtype = as_dtype(array.dtype)
    except (RuntimeError, TypeError, ValueError):
        raise DTypeError(f"{what}: expected an array of real numbers, got {value!r:.80}") from None
    narrow = array.astype(activation_type(dtype).numpy, order="C", copy=False)
    if not dtype.is_float and dtype is not I32 and not np.array_equal(narrow, array):
        raise DTypeError(f"{what}: integers must fit in 32 bits, got values from {array.min()} to {array.max()}")
    return narrow
