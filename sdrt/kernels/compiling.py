"""Compiling a Triton function into a kernel for an architecture, which needs no card."""

import functools
import json
import os
import re
import struct
import threading
from pathlib import Path
from typing import Any, NamedTuple

from sdrt.errors import KernelError
from sdrt.kernels import binaries, compile_workers, source_hash, triton_start
from sdrt.kernels.binaries import Binary

_DAMAGED_CACHE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error)
_locks: dict[Any, threading.Lock] = {}
_recompile_lock = threading.Lock()


class Parameter(NamedTuple):
    """What the compiler may assume about one argument."""

    name: str
    type: str  # Triton's spelling, or "constexpr"
    value: Any = None
    multiple_of_16: bool = False
    under_2_gib: bool = False  # AMD's buffer loads reach all that it points to


class _Request(NamedTuple):
    """What to compile."""

    function: Any
    parameters: tuple[Parameter, ...]
    architecture: str
    warps: int
    stages: int
    registers: int

    @property
    def options(self) -> dict[str, int]:
        limit = {"maxnreg": self.registers} if self.registers else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **limit}

    def settle_hashes(self) -> None:
        """This must come before anything else hashes a request."""
        for value in (self.function, *(each.value for each in self.parameters if callable(each.value))):
            source_hash.settle(value)

    def source(self) -> Any:
        """Put the function and its parameters as Triton's compiler takes them."""
        from triton.compiler import ASTSource
        from triton.experimental.gluon._runtime import GluonASTSource

        signature = {}
        constants = {}
        hints: dict[tuple[int], list[list[Any]]] = {}
        for position, parameter in enumerate(self.parameters):
            signature[parameter.name] = parameter.type
            if parameter.type == "constexpr":
                constants[parameter.name] = parameter.value
            if parameter.multiple_of_16:
                hints.setdefault((position,), []).append(["tt.divisibility", 16])
            if parameter.under_2_gib:
                hints.setdefault((position,), []).append(["tt.pointer_range", 32])
        source_type = GluonASTSource if self.function.is_gluon() else ASTSource
        return source_type(self.function, signature, constants, hints)

    def facts(self) -> tuple[Any, ...]:
        """List all that the compiled kernel depends on."""
        import triton
        from triton._C.libtriton import get_cache_invalidating_env_vars

        variables = sorted(get_cache_invalidating_env_vars().items()), os.environ.get("TRITON_PTXAS_PATH")
        return triton.__version__, self.source().hash(), self.architecture, self.options, variables


def wave_size(architecture: str) -> int:
    """Return the number of threads in a warp, or in AMD's wavefront."""
    return 64 if architecture.startswith("gfx9") else 32


def compile_for(
    function: Any, parameters: tuple[Parameter, ...], architecture: str, warps: int, stages: int, registers: int = 0
) -> Binary:
    """Compile a `@triton.jit` function for an architecture, unless that is on disk already."""
    request = _Request(function, parameters, architecture, warps, stages, registers)
    request.settle_hashes()
    with _locks.setdefault(request, threading.Lock()):  # a second thread with this request waits for the first
        return _read_or_compiled(request)


@functools.cache
def _read_or_compiled(request: _Request) -> Binary:
    facts = request.facts()
    return binaries.kept(facts, lambda: compile_workers.call(_compiled_if_the_same, request, facts))


def _compiled_if_the_same(request: _Request, facts: tuple[Any, ...]) -> Binary:
    """A worker imports the function for itself, from files that may have changed."""
    request.settle_hashes()
    if request.facts() != facts:
        raise KernelError(f"the source of {request.function.__name__} has changed since it was imported")
    return _compiled(request)


def _compiled(request: _Request) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget

    triton_start.hash_library()
    triton_start.make_cache_writable()
    source, architecture, options = request.source(), request.architecture, request.options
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
