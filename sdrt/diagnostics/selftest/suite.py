"""Checking many cases, while workers compile their kernels and compute what is expected."""

import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import joblib
from numpy.typing import NDArray

from sdrt import host
from sdrt.diagnostics.selftest import Outcome, check, expected_result, options_of, precision_of, prepared
from sdrt.diagnostics.selftest.case import Case
from sdrt.graph.dtypes import F32, as_dtype
from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Tensor
from sdrt.kernels import tuner
from sdrt.kernels.compile_workers import BYTES_PER_WORKER
from sdrt.kernels.match import DeviceInfo
from sdrt.kernels.triton_start import TRITON_KINDS
from sdrt.runtime.compiler.assemble import assemble
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.program import KernelStep
from sdrt.runtime.compiler.rewrite import rewrite
from sdrt.runtime.devices.device import Device
from sdrt.runtime.plan import with_cpu

_NUMPY_THREADS = 3


def check_all(cases: Sequence[Case], device: Device, precision: str) -> Generator[Iterator[Outcome], None, None]:
    """Yield each case's outcomes. Workers that compile are processes, since a fifth of Triton's work holds the GIL."""
    backend, most = "threading", _NUMPY_THREADS
    if device.kind in TRITON_KINDS:
        backend, most = "loky", max(host.available_ram() // BYTES_PER_WORKER, 1)
    count = min(most, host.cpu_count(), len(cases) or 1)
    workers = joblib.Parallel(count, backend, return_as="generator", batch_size=1, initializer=host.block_ctrl_c)

    devices = [each.info for each in with_cpu(device)]
    results = workers(joblib.delayed(_work_ahead)(case, devices, precision) for case in cases)
    try:
        for case, expected in zip(cases, results, strict=True):
            yield check(case, device, precision, expected=expected)
    finally:
        with warnings.catch_warnings(action="ignore"):  # that work is left undone, as after Ctrl-C
            results.close()


def _work_ahead(case: Case, devices: Sequence[DeviceInfo], precision: str) -> NDArray[Any]:
    """Compile each variant of a case into the cache on disk, and return what is expected."""
    kind = devices[0].kind
    kernels = _kernels_for(case, devices, precision) if kind in TRITON_KINDS else []
    with tuner.compiling_ahead(kernels, every_variant=True):
        return expected_result(case, kind, precision)


def _kernels_for(case: Case, devices: Sequence[DeviceInfo], precision: str) -> list[object]:
    """Prepare a case's kernels for a device that this process has not opened."""
    precision = precision_of(case, precision)
    function, arrays = prepared(case, precision)
    inputs = [Tensor(array.shape, F32) for array in arrays]
    options = Options(precision=as_dtype(precision), **options_of(case))
    whole = rewrite(Graph(inputs, [function(*inputs)]), devices, options)
    [program] = assemble(whole, [whole], devices, None)
    return [step.prepared for step in program.steps if isinstance(step, KernelStep)]
