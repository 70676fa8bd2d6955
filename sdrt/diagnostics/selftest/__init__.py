"""Running each kernel, in each of its ways, against NumPy: `sdrt selftest`, and the tests."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdrt.diagnostics.selftest.case import Case
from sdrt.diagnostics.selftest.reference import evaluate
from sdrt.errors import KernelError
from sdrt.ggml.library import lib
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight, reshaped
from sdrt.kernels import tuner
from sdrt.runtime.devices.device import Device
from sdrt.runtime.jit import jit
from sdrt.weights.retype import retyped, storage_type

_LIMITS = {"f32": 1e-5, "f16": 2e-3, "bf16": 1e-2}
# Rounding to 16 bits first moves some values across an 8-bit step, which NumPy's F64 does not.
_QUANTISED_LIMIT = 2e-2
_SAGE_LIMIT = 1e-3  # 1 - cosine, and the square of the error in length


@dataclass(frozen=True)
class Outcome:
    way: str
    error: float  # relative, in the 2-norm; for Sage, 1 - cosine
    limit: float
    result: Any = None  # None where this way cannot run on this device
    refusal: str = ""

    @property
    def failed(self) -> bool:
        return self.result is not None and not self.error <= self.limit


class NotUsedError(KernelError):
    """The plan did not take the kernels that a case is about."""


def poison(device: Device) -> None:
    """Fill the workspace with NaN."""
    device.synchronize()
    assert device.arena.span
    lib.ggml_backend_buffer_clear(device.arena.span.buffer, 0xFF)


def _weight(random: np.random.Generator, shape: Shape, kind: str, vector_kind: str) -> Weight:
    values = Weight(random.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))
    if len(shape) == 1:
        return Weight(values.numpy().astype(storage_type(vector_kind).numpy))
    matrix = reshaped(values, (shape[0] * shape[1], shape[2])) if len(shape) == 3 else values
    return reshaped(retyped("layers.0.weight", matrix, storage_type(kind)), shape)


def prepared(case: Case, stored: str) -> tuple[Callable[..., Tensor], list[Any]]:
    """The function with its weights bound, and its inputs."""
    random = np.random.default_rng(zlib.crc32(repr(case.inputs).encode()))
    inputs = [random.standard_normal(shape, np.float32) * case.gain + case.offset for shape in case.inputs]
    weights = [
        _weight(random, shape, case.stored if case.stored and i < case.packed else stored, stored)
        for i, shape in enumerate(case.weights)
    ]
    return lambda *given: case.function(*given, *weights), inputs


def check(
    case: Case, device: Device, precision: str, stored: str | None = None, alone: bool = False
) -> Iterator[Outcome]:
    """An outcome for each way that the kernels have. The workspace holds NaN before the run that counts.

    With `alone`, stock ggml may do the work of the kernels that come before the case's subject.
    """
    precision = "f16" if case.precise and precision != "f32" else precision
    function, inputs = prepared(case, stored or precision)
    quantises = case.quantises and (precision != "f32" or device.kind == "cpu")
    want, way, ways = evaluate(function, inputs, quantises).ravel(), 0, 1
    limit = _QUANTISED_LIMIT if quantises else _LIMITS[precision]
    while way < ways:
        run = jit(function, device, precision=precision, precise=case.precise, attention=case.attention, capture=False)
        used = [step.kernel.split(".")[1] for step in run.explain(*inputs).steps if step.kernel]
        if used[-len(wanted := [case.subject] if alone else case.kernels.split()) :] != wanted:
            raise NotUsedError(f"it ran on {used or 'stock ggml'} instead of {wanted}")
        with tuner.forcing(way) as forced:
            try:
                run(*inputs)
                poison(device)
                outcome: tuple[Any, ...] = _judged(case, limit, np.asarray(run(*inputs)), want)
            except KernelError as error:
                if not forced or forced[-1][1] == 1:
                    raise
                outcome = 0.0, 0.0, None, str(error)
        way, ways = way + 1, max([ways, *(count for _, count in forced)])
        yield Outcome(", ".join(name for name, _ in forced), *outcome)


def _judged(case: Case, limit: float, result: Any, want: Any) -> tuple[float, float, Any]:
    got = result.astype(float).ravel()
    if case.attention != "exact":
        lengths = np.linalg.norm(got), np.linalg.norm(want)
        return max(1 - got @ want / np.prod(lengths), (lengths[0] / lengths[1] - 1) ** 2), _SAGE_LIMIT, result
    return float(np.linalg.norm(got - want) / np.linalg.norm(want)), limit, result
