"""Checking each variant of each kernel against NumPy, for `sdrt selftest` and the tests."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.diagnostics.selftest.case import Case
from sdrt.diagnostics.selftest.reference import evaluate
from sdrt.errors import KernelError
from sdrt.ggml.library import lib
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight, reshaped
from sdrt.kernels import tuner
from sdrt.kernels.registry import is_built_in, registered_kernels
from sdrt.runtime.devices.device import Device
from sdrt.runtime.jit import jit
from sdrt.weights.retype import retyped, storage_type

_LIMITS = {"f32": 1e-5, "f16": 2e-3, "bf16": 1e-2}
# Rounding to 16 bits first moves some values across an 8-bit step, which NumPy's F64 does not.
_QUANTISED_LIMIT = 2e-2
_SAGE_LIMIT = 1e-3  # 1 - cosine, and the square of the error in length


@dataclass(frozen=True)
class Outcome:
    """How one variant did on a case."""

    variant: str  # that of each autotuned kernel
    error: float  # relative, in the 2-norm; for Sage, 1 - cosine
    limit: float
    result: Any = None  # None where this variant cannot run on this device
    refusal: str = ""  # and why

    @property
    def failed(self) -> bool:
        return self.result is not None and not self.error <= self.limit


class NotUsedError(KernelError):
    """The plan did not take the kernels that a case is about."""


def poison(device: Device) -> None:
    """Fill the workspace with NaN."""
    device.synchronize()
    for span in device.arena.spans:
        lib.ggml_backend_buffer_clear(span.buffer, 0xFF)


def _random_weight(random: np.random.Generator, shape: Shape, matrix_type: str, vector_type: str) -> Weight:
    fan_in = np.prod(shape[1:])
    values = Weight(random.standard_normal(shape) / np.sqrt(fan_in))
    if len(shape) == 1:
        return Weight(values.numpy().astype(storage_type(vector_type).numpy))
    if len(shape) == 3:  # a stack of matrices is quantised as one
        values = reshaped(values, (shape[0] * shape[1], shape[2]))
    return reshaped(retyped("layers.0.weight", values, storage_type(matrix_type)), shape)


def prepared(case: Case, stored: str) -> tuple[Callable[..., Tensor], list[Any]]:
    """Return a case's function with random weights of the type `stored` bound, and random inputs."""
    random = np.random.default_rng(zlib.crc32(repr(case.inputs).encode()))
    inputs = [random.standard_normal(shape, np.float32) * case.gain + case.offset for shape in case.inputs]
    weights = []
    for number, shape in enumerate(case.weights):
        matrix_type = case.stored if case.stored and number < case.stored_count else stored
        weights.append(_random_weight(random, shape, matrix_type, stored))
    return lambda *tensors: case.function(*tensors, *weights), inputs


def precision_of(case: Case, precision: str) -> str:
    if case.precision:
        return case.precision
    return "f16" if case.precise and precision != "f32" else precision


def options_of(case: Case) -> dict[str, Any]:
    return {"precise": case.precise, "attention": case.attention, "convolution": case.convolution}


def _quantises(case: Case, kind: str, precision: str) -> bool:
    return case.quantises and (precision != "f32" or kind == "cpu")


def expected_result(case: Case, kind: str, precision: str, stored: str | None = None) -> NDArray[Any]:
    precision = precision_of(case, precision)
    return evaluate(*prepared(case, stored or precision), _quantises(case, kind, precision)).ravel()


def check(
    case: Case,
    device: Device,
    precision: str,
    stored: str | None = None,
    alone: bool = False,
    expected: NDArray[Any] | None = None,
) -> Iterator[Outcome]:
    """Run a case in each variant that its kernels have, and yield the outcomes.

    The workspace holds NaN before the run that counts. With `alone`, stock ggml may do the work of
    the kernels that come before the case's subject.
    """
    precision = precision_of(case, precision)
    function, inputs = prepared(case, stored or precision)
    if expected is None:
        expected = expected_result(case, device.kind, precision, stored)
    if case.attention != "exact":
        limit = _SAGE_LIMIT
    elif _quantises(case, device.kind, precision):
        limit = _QUANTISED_LIMIT
    else:
        limit = _LIMITS[precision]
    wanted = [case.subject] if alone else case.kernels.split()

    number = 0
    variants = 1  # the first run tells how many there are
    while number < variants:
        run = jit(function, device, precision=precision, capture=False, fold=False, **options_of(case))
        names = [step.kernel for step in run.explain(*inputs).steps if step.kernel]
        others = [each.full_name for each in registered_kernels(device.kind) if not is_built_in(each.prepare)]
        installed = [name for name in others if name in names]  # which are checked in place of ours
        used = [name.split(".")[1] for name in names]
        if used[-len(wanted) :] != wanted and not installed:
            raise NotUsedError(f"it ran on {used or 'stock ggml'} instead of {wanted}")

        with tuner.forcing(number) as choices:
            try:
                run(*inputs)
                poison(device)
                result = np.asarray(run(*inputs))
            except KernelError as error:
                if not choices or choices[-1].variants == 1:
                    raise
                outcome = Outcome(_names(choices), 0.0, 0.0, refusal=str(error))
            else:
                outcome = Outcome(
                    ", ".join(installed) or _names(choices), _error(case, result, expected), limit, result
                )
        yield outcome
        number += 1
        variants = max([variants, *(choice.variants for choice in choices)])


def _names(choices: list[tuner.ForcedChoice]) -> str:
    return ", ".join(choice.name for choice in choices)


def _error(case: Case, result: NDArray[Any], expected: NDArray[Any]) -> float:
    got = result.astype(float).ravel()
    expected_length = np.linalg.norm(expected)
    if case.attention == "exact":
        return float(np.linalg.norm(got - expected) / expected_length)
    length = np.linalg.norm(got)
    cosine = got @ expected / (length * expected_length)
    return float(max(1 - cosine, (length / expected_length - 1) ** 2))
