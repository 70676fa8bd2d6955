"""16-bit products by cuBLASLt or hipBLASLt, which take the same calls and number their constants differently."""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from sdrt.errors import KernelError
from sdrt.ggml import vendors
from sdrt.graph.dtypes import BF16, F16
from sdrt.kernels.call import Call
from sdrt.kernels.formats import ALIGNMENT, aligned
from sdrt.kernels.match import DeviceInfo, Pointer

_USABLE = 32 << 20
WORKSPACE = _USABLE + ALIGNMENT
_TYPES = {F16: 2, BF16: 14}
_F32 = 0
_PLAIN, _ADDS_BIAS, _APPLIES_GELU = 1, 4, 32  # endings
_MAX_WORKSPACE = 1  # of a preference


class Vendor(NamedTuple):
    title: str
    libraries: tuple[str, ...]
    compute_f32: int
    transposed: int
    transpose_a: int  # this and the next two are attributes of a product
    ending: int
    bias: int
    least_alignments: tuple[int, ...]  # attributes of a preference


VENDORS = {
    "cuda": Vendor("cuBLASLt", ("libcublasLt.so.13", "libcublasLt.so.12"), 68, 1, 3, 7, 8, (5, 6, 7, 8)),
    "rocm": Vendor("hipBLASLt", ("libhipblaslt.so.1", "libhipblaslt.so.0"), 2, 112, 0, 2, 3, ()),
}


class _Library:
    def __init__(self, vendor: Vendor, library: ctypes.CDLL) -> None:
        self.vendor, self._library = vendor, library

    def call(self, name: str, *arguments: Any) -> None:
        full_name = f"{self.vendor.title[:-2].lower()}Lt{name}"
        if status := self._library[full_name](*arguments):
            raise KernelError(f"{full_name} failed with status {status}")

    def create(self, name: str, *arguments: Any) -> c_void_p:
        self.call(f"{name}Create", byref(made := c_void_p()), *arguments)
        return made

    def set(self, kind: str, target: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def _library(kind: str) -> _Library | None:
    library = vendors.loaded_first(VENDORS[kind].libraries)
    return _Library(VENDORS[kind], library) if library else None


def available(device: DeviceInfo) -> bool:
    return _library(device.kind) is not None


@functools.cache
def _handle(blas: _Library, driver: object) -> c_void_p:
    return blas.create("")


class Sizes(NamedTuple):
    rows: int
    width: int
    depth: int
    weight_stride: int
    adds: bool  # to what the result holds


@functools.lru_cache(1024)
def _plan(blas: _Library, driver: object, kind: int, sizes: Sizes, ending: int) -> tuple[c_void_p, list[c_void_p], Any]:
    """In column-major terms the result is transposed: weight' @ x."""
    (rows, width, depth, stride, _), product = sizes, blas.create("MatmulDesc", blas.vendor.compute_f32, _F32)
    blas.set("MatmulDesc", product, blas.vendor.transpose_a, c_int(blas.vendor.transposed))
    blas.set("MatmulDesc", product, blas.vendor.ending, c_int(ending))
    if ending & _ADDS_BIAS:
        blas.set("MatmulDesc", product, blas.vendor.bias, c_void_p(256))  # the choice looks at its alignment
    shapes = ((depth, width, stride), (depth, rows, depth), (width, rows, width))
    layouts = [blas.create("MatrixLayout", kind, *map(c_int64, shape)) for shape in shapes]
    preference, best, found = blas.create("MatmulPreference"), (ctypes.c_uint64 * 12)(), c_int()
    blas.set("MatmulPreference", preference, _MAX_WORKSPACE, c_size_t(_USABLE))
    for attribute in blas.vendor.least_alignments:
        blas.set("MatmulPreference", preference, attribute, c_int(16))
    blas.call(
        "MatmulAlgoGetHeuristic",
        _handle(blas, driver),
        product,
        *layouts,
        layouts[2],
        preference,
        1,
        best,
        byref(found),
    )
    blas.call("MatmulPreferenceDestroy", preference)
    if not found.value:
        raise KernelError(f"{blas.vendor.title} has no way to multiply {sizes}")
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
        blas = _library(call.match.device.kind)
        assert blas
        product, (of_weight, of_x, of_out), algorithm = _plan(blas, call.driver, *self._key)
        weight, x, out = (c_void_p(call.address(pointer)) for pointer in self._pointers)
        workspace = c_void_p(aligned(call.address(self._workspace)))  # ggml aligns to 128 bytes, and this needs 256
        if self._bias:
            blas.set("MatmulDesc", product, blas.vendor.bias, c_void_p(call.address(self._bias)))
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
        blas.call(
            "Matmul",
            _handle(blas, call.driver),
            product,
            *operands,
            algorithm,
            workspace,
            c_size_t(_USABLE),
            c_void_p(call.stream),
        )
