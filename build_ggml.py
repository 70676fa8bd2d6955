#!/usr/bin/env python3
"""Fetch and build the pinned ggml, then sdrt's bridge and CPU kernels, and put them where sdrt loads them from."""

import argparse
import os
import re
import sys
from pathlib import Path

from builder import cuda, declarations
from builder.ggml import X86_VARIANTS, GgmlBuilder, cpu_variants
from builder.source import local_source, pinned_source
from builder.tools import ROOT, BuildError, cmake, cmake_build, compiler, copy_file, locked


def parse_arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sdrt/build"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--backend", choices=["auto", "cpu", "cuda"], default="auto", help="auto adds CUDA where a card answers")
    add("--arch", help="CUDA architectures, as in 86,90 (default: those of the cards present)")
    add("--cpu-variants", default="native", help=f"native (default), all, or a list of {','.join(X86_VARIANTS)}")
    add("--source", type=Path, help="a local ggml tree to use in place of the pinned download")
    add("--cache", type=Path, default=cache, help="where builds of ggml are kept (default: %(default)s)")
    add("--build-dir", type=Path, default=ROOT / "build", help="where sdrt's own code is compiled")
    add("--output", type=Path, default=ROOT / "sdrt/_native", help="where the libraries go")
    add("--fetch-only", action="store_true", help="unpack what vendor/ pins, and stop")
    add("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    if arguments.arch and not re.fullmatch(r"\d+[af]?(,\d+[af]?)*", arguments.arch):
        parser.error(f"--arch takes compute capabilities without the dot, as in 86,90; got {arguments.arch!r}")
    if arguments.cpu_variants not in ("native", "all") and set(arguments.cpu_variants.split(",")) - set(X86_VARIANTS):
        parser.error(f"--cpu-variants takes native, all or a list of {','.join(X86_VARIANTS)}")
    return arguments


def cuda_architectures(backend: str, named: str | None) -> list[str]:
    """What to build CUDA for; empty for a CPU build."""
    if backend == "cpu":
        return []
    architectures = named.split(",") if named else cuda.cards()
    if backend == "cuda" and not architectures:
        raise BuildError(
            "no CUDA card answered. Install the NVIDIA driver, or name the card's architecture: --arch 90."
        )
    return architectures


def vocabulary(cache: Path, optional: bool) -> list[Path]:
    """A build from a local tree may have no index to fetch it from."""
    try:
        return list(pinned_source("clip", cache).path.glob("clip-*"))
    except BuildError:
        if not optional:
            raise
    print("CLIP's vocabulary could not be fetched; single-file checkpoints will need --tokenizer.", file=sys.stderr)
    return []


def build(arguments: argparse.Namespace) -> None:
    cache, folder, output = arguments.cache.resolve(), arguments.build_dir.resolve(), arguments.output.resolve()
    if arguments.fetch_only:
        pinned_source("ggml", cache), pinned_source("clip", cache)
        return
    compiler("CC", "cc"), compiler("CXX", "c++"), cmake()
    architectures = cuda_architectures(arguments.backend, arguments.arch)
    toolkit = cuda.find_toolkit(cache) if architectures else None
    source = local_source(arguments.source) if arguments.source else pinned_source("ggml", cache)
    variants = cpu_variants(arguments.cpu_variants)

    ggml = GgmlBuilder(source, cache, arguments.jobs)
    libraries = ggml.cpu(variants)
    targets = ["sdrt-bridge", *(f"sdrt-cpu-{name}" for name in variants)]
    options = {
        "SDRT_GGML_SOURCE": str(source.path),
        "SDRT_GGML_LIBRARIES": str(libraries[0].parent),
        "SDRT_GENERATED": str(folder / "generated"),
        "SDRT_CPU_VARIANTS": ";".join(variants),
        "SDRT_CUDA": "ON" if toolkit else "OFF",
    }
    if toolkit:
        libraries += ggml.cuda(toolkit, architectures)
        targets.append("sdrt-cuda")
        options |= {**toolkit.options, "CMAKE_CUDA_ARCHITECTURES": architectures[0]}

    with locked(folder):
        module = declarations.generate(source.path, libraries[:2], folder / "generated")
        cmake_build(ROOT, folder / "cmake", options, targets, arguments.jobs)
        ours = [folder / f"cmake/lib{target}.so" for target in targets]
        for file in [
            *libraries,
            *ours,
            module,
            *source.path.glob("LICENSE"),
            *vocabulary(cache, optional=bool(arguments.source)),
        ]:
            copy_file(file, output)
    backends = [f"CPU ({', '.join(variants)})", *(f"CUDA sm_{name}" for name in architectures)]
    print(f"Built {' and '.join(backends)} into {output}")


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
