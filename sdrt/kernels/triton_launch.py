"""Compiling a Triton function without PyTorch, and launching it through the driver table."""

import functools
import json
import math
import numbers
import re
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sdrt.errors import KernelError
from sdrt.ggml.library import ffi
from sdrt.kernels import triton_start
from sdrt.kernels.call import Call
from sdrt.kernels.match import Match, Pointer

_ELEMENT_TYPES = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "i8", "i32": "i32", "f8_e4m3": "fp8e4nv"}
_ELEMENT_TYPES |= {"int8": "i8", "fp8": "fp8e4nv", "fp8_e5m2": "fp8e5"}
_C_TYPES = {"i32": "int32_t *", "i64": "int64_t *", "fp32": "float *"}
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_compiling: dict[Any, threading.Lock] = {}
_recompiling = threading.Lock()


class SharedMemoryError(KernelError):
    """A configuration needs more shared memory than the card has."""


class Parameter(NamedTuple):
    """What the compiler may assume about one argument."""

    name: str
    type: str  # Triton's spelling, or "constexpr"
    value: Any = None
    multiple_of_16: bool = False


@dataclass(frozen=True)
class Binary:
    image: bytes
    name: str
    threads: int
    shared_memory: int
    scratch_per_program: int = 0
    has_matrix_instructions: bool = False


def wave_size(architecture: str) -> int:
    return 64 if architecture.startswith("gfx9") else 32


@functools.cache
def compile_for(function: Any, parameters: tuple[Parameter, ...], architecture: str, warps: int, stages: int) -> Binary:
    """Triton keeps the result on disk too."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton_start.hash_library()
    source = triton.compiler.ASTSource(
        function,
        {item.name: item.type for item in parameters},
        {item.name: item.value for item in parameters if item.type == "constexpr"},
        {(i,): [["tt.divisibility", 16]] for i, item in enumerate(parameters) if item.multiple_of_16},
    )
    if architecture.startswith("gfx"):
        target = GPUTarget("hip", architecture, wave_size(architecture))
    else:
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    compile = functools.partial(triton.compile, source, target, {"num_warps": warps, "num_stages": stages})
    try:
        compiled = _whole(compile())
    except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error):  # a damaged entry of that cache
        with _recompiling, triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile = True
            _forget_damaged(triton.knobs.cache.dir)
            compiled = compile()
    facts, text = compiled.metadata, compiled.asm["amdgcn" if target.backend == "hip" else "ptx"]
    scratch, matrices = getattr(facts, "global_scratch_size", 0), bool(re.search(r"v_wmma|v_mfma|mma[._]", text))
    return Binary(compiled.kernel, facts.name, facts.num_warps * target.warp_size, facts.shared, scratch, matrices)


def _whole(compiled: Any) -> Any:
    """A driver is not told an image's length, and would read past the end of one that is cut short."""
    magic, *starts = struct.unpack_from("<4s28xQQ", compiled.kernel)
    entry, entries, section, sections = struct.unpack_from("<4H", compiled.kernel, 54)
    if magic != b"\x7fELF" or max(starts[0] + entry * entries, starts[1] + section * sections) > len(compiled.kernel):
        raise ValueError("not a whole ELF file")
    return compiled


def _forget_damaged(cache: str) -> None:
    """Triton reads an entry's index even when it is told to compile."""
    for index in Path(cache).glob("*/__grp__*"):
        try:
            json.loads(index.read_bytes())
        except (OSError, ValueError):
            index.unlink(missing_ok=True)


class TritonLaunch:
    """One launch of a `@triton.jit` function, for `prepare` to return, alone or in a list.

    Arguments are `match.pointer(...)`, `match.scratch(...)`, Python numbers, None, and the function's constants.
    Triton's own scratch memory is added to the workspace, unless `scratch` has room for it.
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
        scratch: Pointer | None = None,
        **named: Any,
    ) -> None:
        if not hasattr(function, "params"):
            raise KernelError(f"{function!r} is not a Triton function; decorate it with @triton.jit")
        bound = function.signature.bind(*arguments, **named)
        bound.apply_defaults()
        values = list(bound.arguments.values())
        parameters = tuple(_describe(*pair) for pair in zip(function.params, values, strict=True))
        self._grid = tuple(int(size) for size in grid)
        if not 0 < len(self._grid) <= 3 or not all(
            0 < n <= most for n, most in zip(self._grid, _GRID_LIMITS, strict=False)
        ):
            raise KernelError(
                f"{function.__name__}: the grid {self._grid} must have 1 to 3 sizes within {_GRID_LIMITS}"
            )
        request = (function, parameters, match.device.architecture, num_warps, num_stages)
        with _compiling.setdefault(request, threading.Lock()):  # a second thread waits for the first one's result
            self._binary = compile_for(*request)
        if self._binary.shared_memory > match.device.shared_memory:
            raise SharedMemoryError(
                f"{function.__name__} needs {self._binary.shared_memory} bytes of shared memory, and the card has "
                f"{match.device.shared_memory}; use smaller tiles or fewer stages"
            )
        self._arguments = [
            value if isinstance(value, Pointer) else ffi.new(_C_TYPES[item.type], value)
            for item, value in zip(parameters, values, strict=True)
            if item.type != "constexpr"
        ]
        # Triton appends two pointers to every function: its own scratch, and its profiler's.
        nbytes, null = self._binary.scratch_per_program * math.prod(self._grid), ffi.new("uintptr_t *")
        self._arguments += [(scratch or match.scratch(nbytes)) if nbytes else null, null]

    def __call__(self, call: Call) -> None:
        assert call.driver
        binary = self._binary
        values = [ffi.new("uintptr_t *", call.address(a)) if isinstance(a, Pointer) else a for a in self._arguments]
        function = call.driver.load(binary.image, binary.name, binary.shared_memory)
        call.driver.launch(function, self._grid, binary.threads, binary.shared_memory, call.stream, values)


def _describe(declared: Any, value: Any) -> Parameter:
    name = declared.name
    if declared.is_constexpr or value is None or isinstance(value, bool):
        return Parameter(name, "constexpr", value)
    if isinstance(value, Pointer):
        return Parameter(name, "*" + _ELEMENT_TYPES.get(value.dtype.name, "u8"), None, value.offset % 16 == 0)
    if isinstance(value, numbers.Integral):
        whole, special = int(value), not declared.do_not_specialize
        if whole == 1 and special:
            return Parameter(name, "constexpr", 1)
        return Parameter(name, "i32" if -(2**31) <= whole < 2**31 else "i64", None, special and whole % 16 == 0)
    if isinstance(value, numbers.Real):
        return Parameter(name, "fp32")
    raise KernelError(f"Triton argument {name} must be match.pointer(...), a number or None, got {value!r}")
