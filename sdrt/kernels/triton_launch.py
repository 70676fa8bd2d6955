"""Compiling a Triton function without PyTorch, and launching it through the driver table."""

import functools
import json
import math
import numbers
import re
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sdrt.errors import KernelError
from sdrt.ggml.library import ffi
from sdrt.graph.dtypes import DType
from sdrt.kernels import binaries, source_hash, triton_start
from sdrt.kernels.binaries import Binary
from sdrt.kernels.call import Call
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
_DAMAGED_CACHE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error)
_compile_locks: dict[Any, threading.Lock] = {}
_recompile_lock = threading.Lock()


class SharedMemoryError(KernelError):
    """A config needs more shared memory than the card has."""


class Parameter(NamedTuple):
    """What the compiler may assume about one argument."""

    name: str
    type: str  # Triton's spelling, or "constexpr"
    value: Any = None
    multiple_of_16: bool = False
    under_2_gib: bool = False  # AMD's buffer loads reach all that it points to


def pointer_type(dtype: DType) -> str:
    """Spell a pointer to such values as Triton does. Quantised blocks are bytes."""
    return "*" + _TRITON_TYPES.get(dtype.name, "u8")


def wave_size(architecture: str) -> int:
    """Return the number of threads in a warp, or in AMD's wavefront."""
    return 64 if architecture.startswith("gfx9") else 32


@functools.cache
def compile_for(
    function: Any, parameters: tuple[Parameter, ...], architecture: str, warps: int, stages: int, registers: int = 0
) -> Binary:
    """Compile a `@triton.jit` function for an architecture. Triton keeps the result on disk too."""
    import triton
    from triton.experimental.gluon._runtime import GluonASTSource

    signature = {}
    constants = {}
    hints: dict[tuple[int], list[list[Any]]] = {}
    for position, parameter in enumerate(parameters):
        signature[parameter.name] = parameter.type
        if parameter.type == "constexpr":
            constants[parameter.name] = parameter.value
        if parameter.multiple_of_16:
            hints.setdefault((position,), []).append(["tt.divisibility", 16])
        if parameter.under_2_gib:
            hints.setdefault((position,), []).append(["tt.pointer_range", 32])
    source_type = GluonASTSource if function.is_gluon() else triton.compiler.ASTSource
    source = source_type(function, signature, constants, hints)
    facts = (triton.__version__, source.hash(), architecture, warps, stages, registers)
    options = {"num_warps": warps, "num_stages": stages} | ({"maxnreg": registers} if registers else {})
    return binaries.kept(facts, lambda: _compiled(source, architecture, options))


def _compiled(source: Any, architecture: str, options: dict[str, int]) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget

    triton_start.hash_library()
    triton_start.make_cache_writable()
    if architecture.startswith("gfx"):
        target = GPUTarget("hip", architecture, wave_size(architecture))
    else:
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    try:
        compiled = triton.compile(source, target, options)
        _check_whole_elf(compiled.kernel)
    except _DAMAGED_CACHE_ERRORS:
        with _recompile_lock, triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile = True
            _delete_damaged_indexes(triton.knobs.cache.dir)
            compiled = triton.compile(source, target, options)

    metadata = compiled.metadata
    assembly = compiled.asm["amdgcn" if target.backend == "hip" else "ptx"]
    return Binary(
        image=compiled.kernel,
        name=metadata.name,
        threads=metadata.num_warps * target.warp_size,
        shared_memory=metadata.shared,
        scratch_per_program=getattr(metadata, "global_scratch_size", 0),
        has_matrix_instructions=bool(re.search(r"v_wmma|v_mfma|mma[._]", assembly)),
        spilled_registers=sum(map(int, re.findall(r"\.vgpr_spill_count: +(\d+)", assembly))),
    )


def _check_whole_elf(image: bytes) -> None:
    """Refuse an image that is cut short. A driver is not told its length, and would read past the end."""
    magic, segments_start, sections_start = struct.unpack_from("<4s28xQQ", image)
    segment_bytes, segments, section_bytes, sections = struct.unpack_from("<4H", image, 54)
    segments_end = segments_start + segment_bytes * segments
    sections_end = sections_start + section_bytes * sections
    if magic != b"\x7fELF" or max(segments_end, sections_end) > len(image):
        raise ValueError("not a whole ELF file")


def _delete_damaged_indexes(cache: str) -> None:
    """Delete the cache's unreadable indexes. Triton reads one even when it is told to compile."""
    for index in Path(cache).glob("*/__grp__*"):
        try:
            json.loads(index.read_bytes())
        except (OSError, ValueError):
            index.unlink(missing_ok=True)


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

        for value in (function, *(parameter.value for parameter in parameters if callable(parameter.value))):
            source_hash.settle(value)
        request = (function, parameters, match.device.architecture, num_warps, num_stages, maxnreg)
        # A second thread with the same request waits for the first one's result.
        with _compile_locks.setdefault(request, threading.Lock()):
            self.binary = compile_for(*request)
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

    def __call__(self, call: Call) -> None:
        assert call.driver
        binary = self.binary
        values = []
        for value in self._arguments:
            if isinstance(value, TensorMap):
                values += value.arguments(call)
            else:
                values.append(ffi.new("uintptr_t *", call.address(value)) if isinstance(value, Pointer) else value)
        function = call.driver.load(binary.image, binary.name, binary.shared_memory)
        call.driver.launch(function, self._grid, binary.threads, binary.shared_memory, call.stream, values)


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
