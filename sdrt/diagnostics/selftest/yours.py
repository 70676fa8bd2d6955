"""Checking and timing a kernel of one's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdrt.diagnostics.bench import median_seconds
from sdrt.diagnostics.selftest import poison
from sdrt.errors import KernelError
from sdrt.kernels.registry import Kernel
from sdrt.runtime.compiler.report import PlanReport
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.array import to_device
from sdrt.runtime.devices.device import Device
from sdrt.runtime.jit import jit
from sdrt.runtime.trees import leaves

_TOLERANCES = {None: 1e-4, "f32": 1e-4, "f16": 2e-3, "bf16": 1e-2}


@dataclass(frozen=True)
class KernelCheck:
    """What `check_kernel` has measured."""

    error: float  # relative, of the worst result
    seconds: float
    seconds_without: float | None  # None where nothing else can run the op

    def __str__(self) -> str:
        text = f"error {self.error:.1e}; {self.seconds * 1e6:.1f} us"
        if self.seconds_without:
            text += f", against {self.seconds_without * 1e6:.1f} us without it"
        return text


def check_kernel(
    kernel: Kernel,
    function: Callable[..., Any],
    *inputs: Any,
    reference: Callable[..., Any] | None = None,
    device: str | Device | None = None,
    precision: str | None = None,
    tolerance: float | None = None,
    repeats: int = 20,
) -> KernelCheck:
    """Run `function` on these arrays with `kernel`, and compare it with stock ggml on the CPU.

    A KernelError says that the kernel was not used, and why, or that the results differ. Its memory
    holds NaN beforehand, and on a GPU a replay is checked too.

    reference: a NumPy function of the inputs to compare with instead, for an op that has none of
        its own.
    tolerance: by default 1e-4, or 2e-3 and 1e-2 for the precisions f16 and bf16.
    """
    target = discovery.device(device or kernel.device)
    with_kernel = jit(function, target, precision=precision)
    without_kernel = jit(function, target, precision=precision, disable=kernel.full_name)
    _require_use(kernel, with_kernel.explain(*inputs))

    reference = reference or jit(function, "cpu", stock=True, disable=kernel.full_name)
    expected = list(leaves(reference(*inputs)))
    arrays = [to_device(x, target) for x in inputs]
    with_kernel(*arrays)
    errors = []
    for _ in range(2):  # on a GPU, a capture and then a replay
        poison(target)
        for result, wanted in zip(leaves(with_kernel(*arrays)), expected, strict=True):
            errors.append(_error(result, wanted))
    error = float(np.max(errors))
    limit = _TOLERANCES[precision] if tolerance is None else tolerance
    if not error <= limit:  # so that NaN fails
        raise KernelError(f"{kernel.full_name} differs from its reference by {error:.1e}, and the tolerance is {limit}")

    def seconds(run: Callable[..., Any]) -> float:
        def run_and_wait() -> None:
            run(*arrays)
            target.synchronize()

        return median_seconds([run_and_wait], repeats)[0]

    try:
        without_kernel.explain(*arrays)
    except KernelError:
        return KernelCheck(error, seconds(with_kernel), None)
    return KernelCheck(error, seconds(with_kernel), seconds(without_kernel))


def _require_use(kernel: Kernel, report: PlanReport) -> None:
    """Raise a KernelError that says why, if a plan does not use the kernel."""
    if any(step.kernel == kernel.full_name for step in report.steps):
        return
    reasons = [refusal.reason for refusal in report.refusals if refusal.kernel == kernel.full_name]
    why = "; ".join(dict.fromkeys(reasons)) or "its pattern is not in the graph"
    raise KernelError(f"{kernel.full_name} was not used: {why}")


def _error(got: Any, wanted: Any) -> float:
    """Return the relative error in the 2-norm, or a fifth of the largest value's if that is more.

    Integers, infinities and NaNs must be the same, or it is infinite.
    """
    is_whole = np.asarray(got).dtype.kind in "ib"
    got = np.asarray(got).astype(float)
    wanted = np.asarray(wanted).astype(float)
    if got.shape != wanted.shape:
        raise KernelError(f"the reference gives the shape {wanted.shape}, and the function {got.shape}")
    is_exact = np.full(got.shape, is_whole) | ~np.isfinite(wanted)
    if not np.array_equal(got[is_exact], wanted[is_exact], equal_nan=True):
        return math.inf
    sizes = np.abs(wanted[~is_exact])
    differences = np.abs(got[~is_exact] - wanted[~is_exact])
    overall = np.linalg.norm(differences) / (np.linalg.norm(sizes) or 1)
    return float(np.maximum(overall, differences.max(initial=0) / (sizes.max(initial=0) or 1) / 5))
