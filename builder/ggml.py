"""Building ggml's libraries into a cache keyed by ggml's source and options, and by nothing of sdrt's."""

import hashlib
import json
import platform
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from builder.backend import Backend
from builder.source import Source
from builder.tools import ROOT, cmake_build, copy_file, locked, sha256

# The flags of /proc/cpuinfo that each variant needs, from the oldest variant to the newest.
_HASWELL = {"sse4_2", "avx", "f16c", "fma", "avx2", "bmi2"}
_SKYLAKEX = _HASWELL | {"avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw"}
X86_VARIANTS = {
    "x64": set(),
    "haswell": _HASWELL,
    "skylakex": _SKYLAKEX,
    "icelake": _SKYLAKEX | {"avx512vbmi", "avx512_vnni"},
}

_COMMON_OPTIONS = {
    "BUILD_SHARED_LIBS": "ON",
    "GGML_BACKEND_DL": "ON",
    "GGML_NATIVE": "OFF",
    "GGML_CCACHE": "OFF",
    # The bridge turns assertions into exceptions, which unwind through ggml's C.
    "CMAKE_C_FLAGS": "-fexceptions",
}


def cpu_variants(choice: str) -> list[str]:
    """Return the variants for `native`, `all` or a comma-separated list.

    Other processors than x86 have one.
    """
    if platform.machine() != "x86_64":
        return ["generic"]
    if choice == "all":
        return list(X86_VARIANTS)
    if choice != "native":
        return choice.split(",")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    supported = [name for name, needs in X86_VARIANTS.items() if needs <= flags]
    return [supported[-1]]


@dataclass(frozen=True)
class GgmlBuilder:
    """Builds ggml's libraries, or finds them in the cache."""

    source: Source
    cache: Path
    jobs: int

    def cpu(self, variants: Sequence[str]) -> list[Path]:
        """Return the paths of ggml-base, of ggml, and then of each variant's CPU backend."""
        generic = variants == ["generic"]
        options = {"GGML_CPU_ALL_VARIANTS": "OFF" if generic else "ON", "GGML_LLAMAFILE": "ON"}
        backends = ["ggml-cpu"] if generic else [f"ggml-cpu-{name}" for name in variants]
        return self._build("cpu", options, {}, ["ggml-base", "ggml", *backends])

    def backend(self, backend: Backend) -> list[Path]:
        """Return the path of another backend's library, in a list."""
        options = {"GGML_CPU": "OFF", **backend.options}
        return self._build(backend.name, options, backend.paths, [backend.target])

    def folder(self, name: str, options: Mapping[str, str]) -> Path:
        """Return the cache's folder for a build with these options."""
        key = json.dumps([self.source.digest, platform.machine(), _COMMON_OPTIONS, options], sort_keys=True)
        return self.cache / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    def _build(
        self,
        name: str,
        options: Mapping[str, str],
        paths: Mapping[str, str],
        targets: list[str],
    ) -> list[Path]:
        """Build those of `targets` that the cache lacks, and return the paths of all."""
        folder = self.folder(name, options)
        with locked(folder):
            missing = [target for target in targets if not _is_intact(folder / f"lib{target}.so")]
            if missing:
                print(f"Building {', '.join(missing)} in {folder}", flush=True)
                definitions = {**_COMMON_OPTIONS, **options, **paths}
                definitions["SDRT_GGML_SOURCE"] = str(self.source.path)
                cmake_build(ROOT / "vendor", folder / "build", definitions, missing, self.jobs)
                for target in missing:
                    library = copy_file(folder / f"build/lib/lib{target}.so", folder)
                    library.with_suffix(".sha256").write_text(sha256(library))
                shutil.rmtree(folder / "build")
        return [folder / f"lib{target}.so" for target in targets]


def _is_intact(library: Path) -> bool:
    """Tell whether a cached library matches the digest that was written beside it."""
    digest = library.with_suffix(".sha256")
    return library.exists() and digest.exists() and digest.read_bytes() == sha256(library).encode()
