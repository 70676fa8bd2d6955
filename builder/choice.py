"""Choosing the backend to build, from the command line and the cards present."""

import dataclasses
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from builder import cuda, musa, portable, rocm, vulkan
from builder.backend import OR_THE_CPU, Backend
from builder.target import Target
from builder.tools import BuildError
from sdrt import host

VENDORS = {"cuda": cuda, "rocm": rocm, "musa": musa}
PORTABLE = {"metal": portable.metal, "rpc": portable.rpc}
BACKEND_NAMES = ["auto", "cpu", *VENDORS, "vulkan", *PORTABLE]


class Wish(NamedTuple):
    """What the command line asks for."""

    backend: str = "auto"
    arch: str | None = None
    lean: bool | None = None  # None leaves it to the cards
    pip_toolkit: bool = False


def chosen_backend(wish: Wish, cache: Path, target: Target) -> Backend | None:
    """Return the backend to build beside the CPU's, if any."""
    if target.prefix:
        possible = ["vulkan", "cpu", "rpc"] if target.system == "Windows" else ["cpu", "rpc"]
        wish = Wish(possible[0]) if wish.backend == "auto" else wish
        if wish.backend not in possible:
            raise BuildError(f"{wish.backend} cannot be cross-compiled. Build it on that platform.")
    if wish.backend == "cpu":
        return None
    if wish.backend == "vulkan":
        return vulkan.backend(target, cache)
    if wish.backend in PORTABLE:
        return PORTABLE[wish.backend]()
    if wish.backend == "auto" and not wish.arch:
        return _for_the_cards_present(wish, cache)

    name = wish.backend
    if name == "auto":  # MUSA's architectures look like CUDA's, so it has to be named
        name = "rocm" if str(wish.arch).startswith("gfx") else "cuda"
    vendor = VENDORS[name]
    architectures = wish.arch.split(",") if wish.arch else vendor.cards()
    example = vendor.ARCHITECTURE_EXAMPLE
    if not architectures:
        raise BuildError(f"no {name} card answered. Install its driver, or name the architectures: --arch {example}.")
    if wish.arch and not all(re.fullmatch(vendor.ARCHITECTURE_PATTERN, each) for each in architectures):
        raise BuildError(f"--arch {wish.arch} names no architecture that ggml has for {name}. Write it as {example}.")
    return _backend(vendor, architectures, wish, cache)


def _for_the_cards_present(wish: Wish, cache: Path) -> Backend | None:
    """Take the first vendor whose driver answers. If a GPU is left unused, say why."""
    if sys.platform == "darwin" and host.machine() == "aarch64":
        return portable.metal()
    for vendor in VENDORS.values():
        architectures = vendor.cards()
        if not architectures:
            continue
        try:
            return _backend(vendor, architectures, wish, cache)
        except BuildError as error:
            if not rocm.INTEGRATED.issuperset(architectures):
                raise BuildError(f"{error} {OR_THE_CPU}") from None
            print(f"Building for the CPU alone, and not for its integrated GPU: {error}", file=sys.stderr)
            return None
    for gpu in host.gpu_makers()[:1]:
        print(
            f"Building for the CPU alone, though there is a GPU by {gpu.name}. To use it, install its driver "
            f"and build with `--backend {gpu.backend}`.",
            file=sys.stderr,
        )
    return None


def _backend(vendor: ModuleType, architectures: list[str], wish: Wish, cache: Path) -> Backend:
    if vendor is cuda:
        backend = cuda.backend(architectures, cache, wish.pip_toolkit)
        is_lean = cuda.has_sdrt_kernels(architectures) if wish.lean is None else wish.lean
    else:  # sdrt's kernels have never run there, so ggml's stay
        backend = vendor.backend(architectures)
        is_lean = bool(wish.lean) and vendor is rocm
    options = {**backend.options, "SDRT_LEAN": "ON"} if is_lean else backend.options
    return dataclasses.replace(backend, options=options, architectures=architectures)
