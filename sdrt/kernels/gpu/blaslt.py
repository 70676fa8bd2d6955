"""16-bit products by cuBLASLt or hipBLASLt, which take the same calls and number their constants differently."""

import ctypes
import functools
import itertools
import logging
import subprocess
import sys
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from sdrt import host
from sdrt.errors import KernelError
from sdrt.ggml import vendors
from sdrt.ggml.driver import Driver
from sdrt.graph.dtypes import BF16, F16
from sdrt.kernels.call import Call
from sdrt.kernels.formats import ALIGNMENT, aligned
from sdrt.kernels.match import DeviceInfo, Pointer

_USABLE_WORKSPACE = 32 << 20
WORKSPACE = _USABLE_WORKSPACE + ALIGNMENT

# The constants that both libraries number alike.
_DATA_TYPES = {F16: 2, BF16: 14}
_DATA_TYPE_F32 = 0
_EPILOGUE_DEFAULT = 1
_EPILOGUE_BIAS = 4
_EPILOGUE_GELU = 32
_PREF_MAX_WORKSPACE_BYTES = 1


class Vendor(NamedTuple):
    """One library's names, and its own values of the constants that are called alike in the headers."""

    title: str
    prefix: str  # of its functions
    libraries: tuple[str, ...]
    compute_32f: int
    op_t: int
    desc_transa: int
    desc_epilogue: int
    desc_bias_pointer: int
    pref_min_alignments: tuple[int, ...]


VENDORS = {
    "cuda": Vendor(
        title="cuBLASLt",
        prefix="cublasLt",
        libraries=("libcublasLt.so.13", "libcublasLt.so.12"),
        compute_32f=68,
        op_t=1,
        desc_transa=3,
        desc_epilogue=7,
        desc_bias_pointer=8,
        pref_min_alignments=(5, 6, 7, 8),
    ),
    "rocm": Vendor(
        title="hipBLASLt",
        prefix="hipblasLt",
        libraries=("libhipblaslt.so.1", "libhipblaslt.so.0"),
        compute_32f=2,
        op_t=112,
        desc_transa=0,
        desc_epilogue=2,
        desc_bias_pointer=3,
        pref_min_alignments=(),
    ),
}


class _Library:
    """A loaded library, whose functions are called without their prefix."""

    def __init__(self, vendor: Vendor, library: ctypes.CDLL) -> None:
        self.vendor = vendor
        self._library = library

    def call(self, name: str, *arguments: Any) -> None:
        full_name = self.vendor.prefix + name
        status = self._library[full_name](*arguments)
        if status:
            raise KernelError(f"{full_name} failed with status {status}")

    def create(self, kind: str, *arguments: Any) -> c_void_p:
        created = c_void_p()
        self.call(f"{kind}Create", byref(created), *arguments)
        return created

    def set_attribute(self, kind: str, target: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def _library(kind: str) -> _Library | None:
    names = VENDORS[kind].libraries
    if kind == "rocm":  # ggml does not load it, and one of another ROCm would bring a second runtime
        runtime = _hip_runtime()
        names = tuple(str(runtime.with_name(name)) for name in names) if runtime else ()
    library = vendors.loaded_first(names)
    return _Library(VENDORS[kind], library) if library else None


def _hip_runtime() -> Path | None:
    """Return the file of the HIP runtime that is in use."""
    runtime = vendors.loaded_first(vendors.HIP.libraries)
    return host.file_of_function(runtime.hipInit) if runtime else None


def available(device: DeviceInfo) -> bool:
    if _library(device.kind) is None:
        return False
    return device.kind != "rocm" or _survives(device.architecture)


@functools.cache
def _survives(architecture: str) -> bool:
    """Try hipBLASLt in another process. Where it fails, or has no kernels for a card, it exits or aborts."""
    script = "import sys; from sdrt.kernels.gpu import blaslt; blaslt.try_hipblaslt(*sys.argv[1:])"
    command = [sys.executable, "-P", "-c", script, str(_hip_runtime()), architecture]
    trial = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if trial.returncode:
        logging.getLogger("sdrt").debug("hipBLASLt is not used: %s%s", trial.stdout, trial.stderr)
    return not trial.returncode


def try_hipblaslt(runtime: str, architecture: str) -> None:
    """Plan a product on the first card of an architecture, with the hipBLASLt beside a HIP runtime."""
    ctypes.CDLL(runtime)
    cards = (Driver(vendors.HIP, index) for index in itertools.count())
    driver = next(card for card in cards if card.architecture() == architecture)
    driver.activate()
    _plan(_library("rocm"), driver, _DATA_TYPES[F16], Sizes(256, 256, 256, 256, False), _EPILOGUE_DEFAULT)


@functools.cache
def _handle(blas: _Library, driver: object) -> c_void_p:
    """Create the library's handle, once for each card's driver."""
    return blas.create("")


class Sizes(NamedTuple):
    """The sizes of (m, k) @ (n, k).T."""

    m: int
    n: int
    k: int
    weight_stride: int
    accumulates: bool  # the product is added to what the result holds: beta is 1


class _MatmulPlan(NamedTuple):
    descriptor: c_void_p
    weight_layout: c_void_p
    x_layout: c_void_p
    out_layout: c_void_p
    algorithm: Any


@functools.lru_cache(1024)
def _plan(
    blas: _Library,
    driver: object,
    data_type: int,
    sizes: Sizes,
    epilogue: int,
) -> _MatmulPlan:
    """Describe a product, and ask the library's heuristic for an algorithm.

    The library is column-major, and in its terms the result is transposed: weight.T @ x.
    """
    vendor = blas.vendor
    descriptor = blas.create("MatmulDesc", vendor.compute_32f, _DATA_TYPE_F32)
    blas.set_attribute("MatmulDesc", descriptor, vendor.desc_transa, c_int(vendor.op_t))
    blas.set_attribute("MatmulDesc", descriptor, vendor.desc_epilogue, c_int(epilogue))
    if epilogue & _EPILOGUE_BIAS:  # the heuristic looks only at the pointer's alignment
        blas.set_attribute("MatmulDesc", descriptor, vendor.desc_bias_pointer, c_void_p(256))

    def layout(rows: int, columns: int, stride: int) -> c_void_p:
        return blas.create("MatrixLayout", data_type, c_int64(rows), c_int64(columns), c_int64(stride))

    weight_layout = layout(sizes.k, sizes.n, sizes.weight_stride)
    x_layout = layout(sizes.k, sizes.m, sizes.k)
    out_layout = layout(sizes.n, sizes.m, sizes.n)

    preference = blas.create("MatmulPreference")
    blas.set_attribute("MatmulPreference", preference, _PREF_MAX_WORKSPACE_BYTES, c_size_t(_USABLE_WORKSPACE))
    for attribute in vendor.pref_min_alignments:
        blas.set_attribute("MatmulPreference", preference, attribute, c_int(16))

    algorithm = (ctypes.c_uint64 * 12)()  # one result of the heuristic, which starts with the algorithm
    result_count = c_int()
    blas.call(
        "MatmulAlgoGetHeuristic",
        _handle(blas, driver),
        descriptor,
        weight_layout,  # A
        x_layout,  # B
        out_layout,  # C
        out_layout,  # D
        preference,
        1,
        algorithm,
        byref(result_count),
    )
    blas.call("MatmulPreferenceDestroy", preference)
    if not result_count.value:
        raise KernelError(f"{vendor.title} has no algorithm to multiply {sizes}")
    return _MatmulPlan(descriptor, weight_layout, x_layout, out_layout, algorithm)


class Launch:
    """Computes out = x @ weight.T + bias, and then perhaps GELU's tanh form."""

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
        self._x = x
        self._weight = weight
        self._out = out
        self._sizes = sizes
        self._workspace = workspace
        self._bias = bias
        self._data_type = _DATA_TYPES[x.dtype]
        flags = (_EPILOGUE_BIAS if bias else 0) | (_EPILOGUE_GELU if gelu else 0)
        self._epilogue = flags or _EPILOGUE_DEFAULT

    def load(self, device: DeviceInfo, driver: object, stream: int) -> _MatmulPlan:
        """Return the plan, which is made the first time."""
        return _plan(_library(device.kind), driver, self._data_type, self._sizes, self._epilogue)

    def __call__(self, call: Call) -> None:
        blas = _library(call.match.device.kind)
        assert blas
        plan = self.load(call.match.device, call.driver, call.stream)
        weight = c_void_p(call.address(self._weight))
        x = c_void_p(call.address(self._x))
        out = c_void_p(call.address(self._out))
        # ggml aligns to 128 bytes, and the workspace needs 256.
        workspace = c_void_p(aligned(call.address(self._workspace)))
        if self._bias:
            bias = c_void_p(call.address(self._bias))
            blas.set_attribute("MatmulDesc", plan.descriptor, blas.vendor.desc_bias_pointer, bias)
        alpha = c_float(1)
        beta = c_float(self._sizes.accumulates)
        blas.call(
            "Matmul",
            _handle(blas, call.driver),
            plan.descriptor,
            byref(alpha),
            weight,  # A
            plan.weight_layout,
            x,  # B
            plan.x_layout,
            byref(beta),
            out,  # C
            plan.out_layout,
            out,  # D
            plan.out_layout,
            plan.algorithm,
            workspace,
            c_size_t(_USABLE_WORKSPACE),
            c_void_p(call.stream),
        )
