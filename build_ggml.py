#!/usr/bin/env python3
"""Fetch and build the pinned ggml, then sdrt's bridge and CPU kernels, into sdrt/_native."""

import argparse
import json
import sys
from pathlib import Path

import joblib
import platformdirs

from builder import declarations
from builder.backend import Backend
from builder.choice import BACKEND_NAMES, Wish, chosen_backend
from builder.ggml import GgmlBuilder
from builder.source import local_source, pinned_source
from builder.target import CROSS_TARGETS, Target
from builder.tools import ROOT, BuildError, cmake, cmake_build, copy_file, locked
from sdrt import host


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--backend",
        choices=BACKEND_NAMES,
        default="auto",
        help="beside the CPU's; auto adds CUDA, ROCm or MUSA where a card answers, Metal on Apple's processors, "
        "and Vulkan for Windows",
    )
    add(
        "--arch",
        help="GPU architectures, as in 86,90 or gfx1100 (default: those of the cards present)",
    )
    add(
        "--lean",
        action=argparse.BooleanOptionalAction,
        help="leave out ggml's GPU kernels that sdrt's replace: three times as quick (default: for CUDA from sm_80)",
    )
    add("--pip-toolkit", action="store_true", help="build CUDA with NVIDIA's wheels, even if a toolkit is installed")
    add(
        "--backend-only",
        action="store_true",
        help="add the backend to an --output that has the rest already",
    )
    add("--cpu-variants", default="native", help="native (default), all, or a list such as x64,haswell")
    add("--target", choices=CROSS_TARGETS, help="cross-compile for that platform")
    add("--source", type=Path, help="a local ggml tree to use in place of the pinned download")
    add(
        "--cache",
        type=Path,
        default=platformdirs.user_cache_path("sdrt") / "build",
        help="where builds of ggml are kept (default: %(default)s)",
    )
    add("--build-dir", type=Path, default=ROOT / "build", help="where sdrt's own code is compiled")
    add("--output", type=Path, default=ROOT / "sdrt/_native", help="where the libraries go")
    add("--fetch-only", action="store_true", help="unpack what vendor/ pins, and stop")
    add("-j", "--jobs", type=int, default=joblib.cpu_count())
    return parser.parse_args()


def clip_vocabulary(cache: Path, optional: bool) -> list[Path]:
    """Fetch the files of CLIP's vocabulary.

    They are `optional` in a build from a local tree, which may have no index to fetch them from.
    """
    try:
        return list(pinned_source("clip", cache).path.glob("clip-*"))
    except BuildError:
        if not optional:
            raise
    print(
        "CLIP's vocabulary could not be fetched; single-file checkpoints will need --tokenizer.",
        file=sys.stderr,
    )
    return []


def build_targets(
    ggml: GgmlBuilder,
    folder: Path,
    options: dict[str, str],
    targets: list[str],
) -> list[Path]:
    """Build targets of sdrt's own CMakeLists.txt, and return their libraries."""
    definitions = {"SDRT_GGML_SOURCE": str(ggml.source.path), **ggml.target.cmake_options(), **options}
    cmake_build(ROOT, folder, definitions, targets, ggml.jobs)
    return [folder / ggml.target.library_file(target) for target in targets]


def build_cpu(ggml: GgmlBuilder, variants: list[str], build_dir: Path) -> list[Path]:
    """Build ggml for the CPU, the cffi declarations, the bridge and sdrt's CPU kernels.

    Return their files, of which the first is ggml-base in the cache.
    """
    base, registry, *cpu_backends = ggml.cpu(variants)
    generated = build_dir / "generated"
    cffi_module = declarations.generate(ggml.source.path, [base, registry], generated, ggml.target)
    options = {
        "SDRT_GGML_LIBRARIES": str(base.parent),
        "SDRT_GENERATED": str(generated),
        "SDRT_CPU_VARIANTS": ";".join(variants),
    }
    targets = ["sdrt-bridge", *(f"sdrt-cpu-{variant}" for variant in variants)]
    sdrt_libraries = build_targets(ggml, build_dir / "cmake", options, targets)
    if {"icelake", "armv8.6_1"} & set(variants):
        sdrt_libraries += (build_dir / "cmake").glob(ggml.target.library_file("sdrt-tiles-*"))
    return [base, registry, *cpu_backends, cffi_module, *sdrt_libraries, *ggml.target.runtime_libraries(build_dir)]


def build_backend(
    ggml: GgmlBuilder,
    backend: Backend,
    ggml_folder: Path,
    build_dir: Path,
) -> list[Path]:
    """Build one of ggml's other backends and any getter of its stream, and return their files.

    The getter links against the ggml-base in `ggml_folder`. A JSON file says what the backend was built for.
    """
    libraries = ggml.backend(backend)
    if backend.bridge:
        options = {"SDRT_GGML_LIBRARIES": str(ggml_folder), **backend.paths, **backend.bridge}
        target = f"sdrt-{backend.bridge['SDRT_GPU']}"
        libraries += build_targets(ggml, build_dir / target, options, [target])
    facts = build_dir / libraries[0].with_suffix(".json").name
    facts.write_text(json.dumps(backend.facts()))
    return [*libraries, facts]


def build(arguments: argparse.Namespace) -> None:
    """Build all that the command line asks for, and copy it to --output."""
    cache = arguments.cache.resolve()
    build_dir = arguments.build_dir.resolve()
    output = arguments.output.resolve()
    if arguments.fetch_only:
        pinned_source("ggml", cache)
        pinned_source("clip", cache)
        return

    # A missing tool is reported before anything is fetched.
    target = CROSS_TARGETS.get(arguments.target, Target())
    if reason := host.unsupported():
        raise BuildError(reason)
    if arguments.target:
        build_dir /= arguments.target
        if output == ROOT / "sdrt/_native":
            raise BuildError("that would replace this machine's libraries. Give --target an --output of its own.")
    target.compilers()
    cmake()
    wish = Wish(arguments.backend, arguments.arch, arguments.lean, arguments.pip_toolkit)
    backend = chosen_backend(wish, cache, target)
    variants = target.cpu_variants(arguments.cpu_variants)
    source = local_source(arguments.source) if arguments.source else pinned_source("ggml", cache)
    ggml = GgmlBuilder(source, cache, arguments.jobs, target)

    files: list[Path] = []
    built = []
    ggml_folder = output  # where --backend-only finds ggml-base
    with locked(build_dir):
        if not arguments.backend_only:
            files += build_cpu(ggml, variants, build_dir)
            ggml_folder = files[0].parent
            files += source.path.glob("LICENSE")
            files += clip_vocabulary(cache, optional=bool(arguments.source))
            built.append(f"CPU ({', '.join(variants)})")
        if backend:
            files += build_backend(ggml, backend, ggml_folder, build_dir)
            built.append(backend.name)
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
