"""16-bit products by cuBLASLt, which ggml's CUDA backend has loaded already."""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from sdrt.errors import KernelError
from sdrt.graph.dtypes import BF16, F16
from sdrt.kernels.call import Call
from sdrt.kernels.formats import ALIGNMENT, aligned
from sdrt.kernels.match import Pointer

_USABLE = 32 << 20
WORKSPACE = _USABLE + ALIGNMENT
_TYPES = {F16: 2, BF16: 14}
_COMPUTE_F32, _F32 = 68, 0
_TRANSPOSE_A, _ENDING, _BIAS = 3, 7, 8  # attributes of a product
_PLAIN, _ADDS_BIAS, _APPLIES_GELU = 1, 4, 32  # endings
_MAX_WORKSPACE, _LEAST_ALIGNMENTS = 1, (5, 6, 7, 8)  # of a preference


@functools.cache
def _library() -> ctypes.CDLL | None:
    with open("/proc/self/maps") as maps:
        paths = [line.split(maxsplit=5)[-1].strip() for line in maps if "/libcublasLt.so" in line]
    return ctypes.CDLL(paths[0]) if paths else None


def available() -> bool:
    return _library() is not None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise KernelError(f"cublasLt{name} failed with status {status}")


def _create(name: str, *arguments: Any) -> c_void_p:
    _call(f"{name}Create", byref(made := c_void_p()), *arguments)
    return made


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def _handle(driver: object) -> c_void_p:
    return _create("")


class Sizes(NamedTuple):
    rows: int
    width: int
    depth: int
    weight_stride: int
    adds: bool  # to what the result holds


@functools.lru_cache(1024)
def _plan(driver: object, kind: int, sizes: Sizes, ending: int) -> tuple[c_void_p, list[c_void_p], Any]:
    """In column-major terms the result is transposed: weight' @ x."""
    (rows, width, depth, stride, _), product = sizes, _create("MatmulDesc", _COMPUTE_F32, _F32)
    _set("MatmulDesc", product, _TRANSPOSE_A, c_int(1))
    _set("MatmulDesc", product, _ENDING, c_int(ending))
    if ending & _ADDS_BIAS:
        _set("MatmulDesc", product, _BIAS, c_void_p(256))  # the choice looks at its alignment
    shapes = ((depth, width, stride), (depth, rows, depth), (width, rows, width))
    layouts = [_create("MatrixLayout", kind, *map(c_int64, shape)) for shape in shapes]
    preference, best, found = _create("MatmulPreference"), (ctypes.c_uint64 * 12)(), c_int()
    _set("MatmulPreference", preference, _MAX_WORKSPACE, c_size_t(_USABLE))
    for attribute in _LEAST_ALIGNMENTS:
        _set("MatmulPreference", preference, attribute, c_int(16))
    _call("MatmulAlgoGetHeuristic", _handle(driver), product, *layouts, layouts[2], preference, 1, best, byref(found))
    _call("MatmulPreferenceDestroy", preference)
    if not found.value:
        raise KernelError(f"cuBLASLt has no way to multiply {sizes}")
    return product, layouts, best


class Product:
    """out = x @ weight.T + bias, and then perhaps GELU's tanh form."""

    def __init__(
        self,
        x: Pointer,
        weight: Pointer,
        out: Pointer,
        sizes: Sizes,
        workspace: Pointer,
        bias: Pointer | None = None,
        gelu: bool = False,
    ) -> None:
        self._pointers, self._workspace, self._bias = (weight, x, out), workspace, bias
        self._key = _TYPES[x.dtype], sizes, _ADDS_BIAS * bool(bias) + _APPLIES_GELU * gelu or _PLAIN

    def __call__(self, call: Call) -> None:
        product, (of_weight, of_x, of_out), algorithm = _plan(call.driver, *self._key)
        weight, x, out = (c_void_p(call.address(pointer)) for pointer in self._pointers)
        workspace = c_void_p(aligned(call.address(self._workspace)))  # ggml aligns to 128 bytes, and this needs 256
        if self._bias:
            _set("MatmulDesc", product, _BIAS, c_void_p(call.address(self._bias)))
        operands = (
            byref(c_float(1)),
            weight,
            of_weight,
            x,
            of_x,
            byref(c_float(self._key[1].adds)),
            out,
            of_out,
            out,
            of_out,
        )
        _call(
            "Matmul",
            _handle(call.driver),
            product,
            *operands,
            algorithm,
            workspace,
            c_size_t(_USABLE),
            c_void_p(call.stream),
        )
