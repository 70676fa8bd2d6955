"""Launching a Triton function without PyTorch, through the driver table."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from sdrt.errors import KernelError
from sdrt.ggml.driver import Driver
from sdrt.ggml.library import ffi
from sdrt.graph.dtypes import DType
from sdrt.kernels import compiling
from sdrt.kernels.call import Call
from sdrt.kernels.compiling import Parameter, wave_size
from sdrt.kernels.formats import Layout
from sdrt.kernels.match import DeviceInfo, Match, Pointer
from sdrt.kernels.tensor_maps import TensorMap

_TRITON_TYPES = {
    "f32": "fp32",
    "f16": "fp16",
    "bf16": "bf16",
    "i8": "i8",
    "i32": "i32",
    "f8_e4m3": "fp8e4nv",
    "int8": "i8",
    "fp8": "fp8e4nv",
    "fp8_e5m2": "fp8e5",
}
_C_TYPES = {"i32": "int32_t *", "i64": "int64_t *", "fp32": "float *"}
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_HIP_THREADS_PER_AXIS = 2**32 - 1


class SharedMemoryError(KernelError):
    """A config needs more shared memory than the card has."""


def pointer_type(dtype: DType) -> str:
    """Spell a pointer to such values as Triton does. Quantised blocks are bytes."""
    return "*" + _TRITON_TYPES.get(dtype.name, "u8")


class TritonLaunch:
    """One launch of a `@triton.jit` function, for `prepare` to return, alone or in a list.

    Arguments are `match.pointer(...)`, `match.scratch(...)`, Python numbers, None, and the
    function's constants. Triton's own scratch memory is added to the workspace, unless `scratch`
    has room for it.
    """

    def __init__(
        self,
        match: Match,
        function: Any,
        grid: Sequence[int],
        /,
        *arguments: Any,
        num_warps: int = 4,
        num_stages: int = 3,
        maxnreg: int = 0,
        scratch: Pointer | None = None,
        **named: Any,
    ) -> None:
        if not hasattr(function, "params"):
            raise KernelError(f"{function!r} is not a Triton function; decorate it with @triton.jit")
        bound = function.signature.bind(*arguments, **named)
        bound.apply_defaults()
        values = list(bound.arguments.values())
        parameters = tuple(map(functools.partial(_specialise, match), function.params, values))
        self._grid = _checked_grid(function, grid, _grid_limits(match.device, num_warps))

        architecture = match.device.architecture
        self.binary = compiling.compile_for(function, parameters, architecture, num_warps, num_stages, maxnreg)
        if self.binary.shared_memory > match.device.shared_memory:
            raise SharedMemoryError(
                f"{function.__name__} needs {self.binary.shared_memory} bytes of shared memory, "
                f"and the card has {match.device.shared_memory}; use smaller tiles or fewer stages"
            )

        self._arguments = [
            value if isinstance(value, Pointer | TensorMap) else ffi.new(_C_TYPES[parameter.type], value)
            for parameter, value in zip(parameters, values, strict=True)
            if parameter.type != "constexpr"
        ]
        # Triton appends two pointers to every function: its own scratch, and its profiler's.
        null = ffi.new("uintptr_t *")
        scratch_bytes = self.binary.scratch_per_program * math.prod(self._grid)
        if scratch_bytes:
            self._arguments += [scratch or match.scratch(scratch_bytes), null]
        else:
            self._arguments += [null, null]

    def load(self, device: DeviceInfo, driver: Driver, stream: int) -> Any:
        """Return the kernel, which is loaded the first time."""
        return driver.load(self.binary.image, self.binary.name, self.binary.shared_memory)

    def __call__(self, call: Call) -> None:
        assert call.driver
        binary = self.binary
        values = []
        for value in self._arguments:
            if isinstance(value, TensorMap):
                values += value.arguments(call)
            else:
                values.append(ffi.new("uintptr_t *", call.address(value)) if isinstance(value, Pointer) else value)
        function = self.load(call.match.device, call.driver, call.stream)
        call.driver.launch(function, self._grid, binary.threads, binary.shared_memory, call.stream, values)


def launcher_outside_graphs(
    driver: Driver, device: DeviceInfo, stream: int, function: Any, parameters: tuple[Parameter, ...], warps: int
) -> Callable[..., None]:
    """Compile and load a Triton function. Returns launch(programs, *arguments), whose pointers are addresses."""
    binary = compiling.compile_for(function, parameters, device.architecture, warps, 1)
    loaded = driver.load(binary.image, binary.name, binary.shared_memory)
    c_types = [_C_TYPES.get(each.type, "uintptr_t *") for each in parameters if each.type != "constexpr"]
    null = ffi.new("uintptr_t *")  # for the two pointers that Triton appends

    def launch(programs: int, *arguments: int) -> None:
        values = [ffi.new(c_type, value) for c_type, value in zip(c_types, arguments, strict=True)]
        driver.launch(loaded, [programs], binary.threads, binary.shared_memory, stream, [*values, null, null])

    return launch


def _largest_bytes(match: Match, pointer: Pointer) -> int:
    """Return a bound on the size of what a pointer points into."""
    if pointer.target is None:
        return match.workspace_bytes
    tensor = match[pointer.target] if isinstance(pointer.target, str) else match.outputs[pointer.target]
    arrangement = match.format(pointer.target)
    count = arrangement.size(tensor.shape) if isinstance(arrangement, Layout) and arrangement.size else tensor.size
    return 4 * count


def _grid_limits(device: DeviceInfo, warps: int) -> tuple[int, ...]:
    """Return the most programs along each axis. HIP limits their threads too."""
    if device.kind != "rocm":
        return _GRID_LIMITS
    threads = warps * wave_size(device.architecture)
    return _HIP_THREADS_PER_AXIS // threads, *_GRID_LIMITS[1:]


def _checked_grid(function: Any, grid: Sequence[int], limits: tuple[int, ...]) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in grid)
    within_limits = all(0 < size <= limit for size, limit in zip(sizes, limits, strict=False))
    if not 1 <= len(sizes) <= 3 or not within_limits:
        raise KernelError(f"{function.__name__}: the grid {sizes} must have 1 to 3 sizes within {limits}")
    return sizes


def _specialise(match: Match, declared: Any, value: Any) -> Parameter:
    """Return what the compiler may assume about a value for one of a function's parameters."""
    name = declared.name
    if declared.is_constexpr or value is None or isinstance(value, bool):
        return Parameter(name, "constexpr", value)
    may_specialise = not declared.do_not_specialize
    if isinstance(value, TensorMap):
        return Parameter(name, value.triton_type(pointer_type(value.pointer.dtype).removeprefix("*")))
    if isinstance(value, Pointer):
        under_2_gib = match.device.kind == "rocm" and may_specialise and _largest_bytes(match, value) < 2**31
        return Parameter(
            name, pointer_type(value.dtype), multiple_of_16=value.offset % 16 == 0, under_2_gib=under_2_gib
        )
    if isinstance(value, numbers.Integral):
        integer = int(value)
        if may_specialise and integer == 1:
            return Parameter(name, "constexpr", 1)
        width = "i32" if -(2**31) <= integer < 2**31 else "i64"
        return Parameter(name, width, multiple_of_16=may_specialise and integer % 16 == 0)
    if isinstance(value, numbers.Real):
        return Parameter(name, "fp32")
    raise KernelError(f"Triton argument {name} must be match.pointer(...), a number or None, got {value!r}")
