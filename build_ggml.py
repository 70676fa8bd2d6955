#!/usr/bin/env python3
"""Fetch and build the pinned ggml, then sdrt's bridge and CPU kernels, and put them where sdrt loads them from."""

import argparse
import dataclasses
import os
import re
import sys
from pathlib import Path

from builder import cuda, declarations, musa, portable, rocm
from builder.backend import Backend
from builder.ggml import X86_VARIANTS, GgmlBuilder, cpu_variants
from builder.source import Source, local_source, pinned_source
from builder.tools import ROOT, BuildError, cmake, cmake_build, compiler, copy_file, locked

VENDORS = {"cuda": cuda, "rocm": rocm, "musa": musa}
PORTABLE = {"vulkan": portable.vulkan, "metal": portable.metal, "rpc": portable.rpc}


def parse_arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sdrt/build"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    backends = ["auto", "cpu", *VENDORS, *PORTABLE]
    add("--backend", choices=backends, default="auto", help="beside the CPU's; auto adds CUDA where a card answers")
    add("--arch", help="GPU architectures, as in 86,90 or gfx1100 (default: those of the cards present)")
    add("--lean", action="store_true", help="leave out ggml's CUDA kernels that sdrt's replace: three times as quick")
    add("--backend-only", action="store_true", help="add the backend to an --output that has the rest already")
    add("--cpu-variants", default="native", help=f"native (default), all, or a list of {','.join(X86_VARIANTS)}")
    add("--source", type=Path, help="a local ggml tree to use in place of the pinned download")
    add("--cache", type=Path, default=cache, help="where builds of ggml are kept (default: %(default)s)")
    add("--build-dir", type=Path, default=ROOT / "build", help="where sdrt's own code is compiled")
    add("--output", type=Path, default=ROOT / "sdrt/_native", help="where the libraries go")
    add("--fetch-only", action="store_true", help="unpack what vendor/ pins, and stop")
    add("-j", "--jobs", type=int, default=cores)
    arguments = parser.parse_args()
    if arguments.cpu_variants not in ("native", "all") and set(arguments.cpu_variants.split(",")) - set(X86_VARIANTS):
        parser.error(f"--cpu-variants takes native, all or a list of {','.join(X86_VARIANTS)}")
    return arguments


def chosen_backend(name: str, named_architectures: str | None, cache: Path) -> Backend | None:
    if name == "cpu" or name in PORTABLE:
        return PORTABLE[name]() if name in PORTABLE else None
    vendor = VENDORS.get(name, cuda)
    architectures = named_architectures.split(",") if named_architectures else vendor.cards()
    form, example = vendor.ARCHITECTURE
    if not all(re.fullmatch(form, each) for each in architectures):
        raise BuildError(f"--arch {named_architectures} names no architecture of that backend. Write it as {example}.")
    if not architectures and name != "auto":
        raise BuildError(f"no {name} card answered. Install its driver, or name the architectures: --arch {example}.")
    return vendor.backend(architectures, cache) if architectures else None


def vocabulary(cache: Path, optional: bool) -> list[Path]:
    """A build from a local tree may have no index to fetch it from."""
    try:
        return list(pinned_source("clip", cache).path.glob("clip-*"))
    except BuildError:
        if not optional:
            raise
    print("CLIP's vocabulary could not be fetched; single-file checkpoints will need --tokenizer.", file=sys.stderr)
    return []


def build_ours(source: Source, folder: Path, options: dict[str, str], targets: list[str], jobs: int) -> list[Path]:
    cmake_build(ROOT, folder, {"SDRT_GGML_SOURCE": str(source.path), **options}, targets, jobs)
    return [folder / f"lib{target}.so" for target in targets]


def build(arguments: argparse.Namespace) -> None:
    cache, folder, output = arguments.cache.resolve(), arguments.build_dir.resolve(), arguments.output.resolve()
    if arguments.fetch_only:
        pinned_source("ggml", cache), pinned_source("clip", cache)
        return
    compiler("CC", "cc"), compiler("CXX", "c++"), cmake()
    backend = chosen_backend(arguments.backend, arguments.arch, cache)
    if backend and arguments.lean:
        backend = dataclasses.replace(backend, options={**backend.options, "SDRT_LEAN": "ON"})
    source = local_source(arguments.source) if arguments.source else pinned_source("ggml", cache)
    ggml, variants = GgmlBuilder(source, cache, arguments.jobs), cpu_variants(arguments.cpu_variants)

    with locked(folder):
        files, built, core = [], [], output
        if not arguments.backend_only:
            files, built = ggml.cpu(variants), [f"CPU ({', '.join(variants)})"]
            core, generated = files[0].parent, folder / "generated"
            files.append(declarations.generate(source.path, files[:2], generated))
            options = {"SDRT_GGML_LIBRARIES": str(core), "SDRT_GENERATED": str(generated)}
            targets = ["sdrt-bridge", *(f"sdrt-cpu-{name}" for name in variants)]
            options["SDRT_CPU_VARIANTS"] = ";".join(variants)
            files += build_ours(source, folder / "cmake", options, targets, arguments.jobs)
            files += [*source.path.glob("LICENSE"), *vocabulary(cache, optional=bool(arguments.source))]
        if backend:
            files, built = files + ggml.backend(backend), [*built, backend.name]
        if backend and backend.bridge:
            options = {"SDRT_GGML_LIBRARIES": str(core), **backend.paths, **backend.bridge}
            target = f"sdrt-{backend.bridge['SDRT_GPU']}"
            files += build_ours(source, folder / target, options, [target], arguments.jobs)
        for file in files:
            copy_file(file, output)
    print(f"Built {' and '.join(built) or 'nothing'} into {output}")


def main() -> int:
    try:
        build(parse_arguments())
    except (BuildError, OSError) as error:
        print(f"build_ggml.py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
