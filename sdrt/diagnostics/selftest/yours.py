"""Checking and timing a kernel of one's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdrt.diagnostics.bench import median_seconds
from sdrt.diagnostics.selftest import poison
from sdrt.errors import KernelError
from sdrt.kernels.registry import Kernel
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.array import to_device
from sdrt.runtime.devices.device import Device
from sdrt.runtime.jit import jit
from sdrt.runtime.trees import leaves

_TOLERANCES = {None: 1e-4, "f32": 1e-4, "f16": 2e-3, "bf16": 1e-2}


@dataclass(frozen=True)
class KernelCheck:
    error: float  # relative, in the 2-norm, of the worst result
    seconds: float
    seconds_without: float | None  # None where nothing else can run the op

    def __str__(self) -> str:
        without = f", against {self.seconds_without * 1e6:.1f} us without it" if self.seconds_without else ""
        return f"error {self.error:.1e}; {self.seconds * 1e6:.1f} us{without}"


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

    A KernelError says that the kernel was not used, and why, or that the results differ. Its memory holds NaN
    beforehand, and on a GPU a replay is checked too.

    reference: a NumPy function of the inputs to compare with instead, for an op that has none of its own.
    tolerance: by default 1e-4, or 2e-3 and 1e-2 for the precisions f16 and bf16.
    """
    target = discovery.device(device or kernel.device)
    ours, without = (jit(function, target, precision=precision, disable=x) for x in ((), kernel.full_name))
    report = ours.explain(*inputs)
    if kernel.full_name not in {step.kernel for step in report.steps}:
        reasons = dict.fromkeys(x.reason for x in report.refusals if x.kernel == kernel.full_name)
        raise KernelError(f"{kernel.full_name} was not used: {'; '.join(reasons) or 'its pattern is not in the graph'}")
    wanted = list(leaves((reference or jit(function, "cpu", stock=True, disable=kernel.full_name))(*inputs)))
    given, errors = [to_device(x, target) for x in inputs], []
    ours(*given)
    for _ in range(2):
        poison(target)
        errors += [_error(*pair) for pair in zip(leaves(ours(*given)), wanted, strict=True)]
    limit = _TOLERANCES[precision] if tolerance is None else tolerance
    if not (error := float(np.max(errors))) <= limit:
        raise KernelError(f"{kernel.full_name} differs from its reference by {error:.1e}, and the tolerance is {limit}")

    def seconds(run: Callable[..., Any]) -> float:
        def finished() -> None:
            run(*given)
            target.synchronize()

        return median_seconds([finished], repeats)[0]

    try:
        without.explain(*given)
    except KernelError:
        return KernelCheck(error, seconds(ours), None)
    return KernelCheck(error, seconds(ours), seconds(without))


def _error(got: Any, wanted: Any) -> float:
    got, wanted = np.asarray(got).astype(float), np.asarray(wanted).astype(float)
    if got.shape != wanted.shape:
        raise KernelError(f"the reference gives the shape {wanted.shape}, and the function {got.shape}")
    return float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1))
