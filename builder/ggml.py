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

_HASWELL = {"sse4_2", "avx", "f16c", "fma", "avx2", "bmi2"}
_SKYLAKEX = _HASWELL | {"avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw"}
X86_VARIANTS = {
    "x64": set(),
    "haswell": _HASWELL,
    "skylakex": _SKYLAKEX,
    "icelake": _SKYLAKEX | {"avx512vbmi", "avx512_vnni"},
}

_COMMON = {
    "BUILD_SHARED_LIBS": "ON",
    "GGML_BACKEND_DL": "ON",
    "GGML_NATIVE": "OFF",
    "GGML_CCACHE": "OFF",
    "CMAKE_C_FLAGS": "-fexceptions",  # the bridge turns assertions into exceptions, which unwind through ggml's C
}


def cpu_variants(choice: str) -> list[str]:
    """The variants for `native`, `all` or a comma-separated list. Other processors than x86 have one."""
    if platform.machine() != "x86_64":
        return ["generic"]
    if choice == "all":
        return list(X86_VARIANTS)
    if choice != "native":
        return choice.split(",")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, needs in X86_VARIANTS.items() if needs <= flags][-1:]


@dataclass(frozen=True)
class GgmlBuilder:
    source: Source
    cache: Path
    jobs: int

    def cpu(self, variants: Sequence[str]) -> list[Path]:
        """The core libraries and the CPU backends."""
        generic = variants == ["generic"]
        options = {"GGML_CPU_ALL_VARIANTS": "OFF" if generic else "ON", "GGML_LLAMAFILE": "ON"}
        backends = ["ggml-cpu"] if generic else [f"ggml-cpu-{name}" for name in variants]
        return self._build("cpu", options, {}, ["ggml-base", "ggml", *backends])

    def backend(self, backend: Backend) -> list[Path]:
        return self._build(backend.name, {"GGML_CPU": "OFF", **backend.options}, backend.paths, [backend.target])

    def folder(self, name: str, options: Mapping[str, str]) -> Path:
        key = json.dumps([self.source.digest, platform.machine(), _COMMON, options], sort_keys=True)
        return self.cache / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    def _build(self, name: str, options: Mapping[str, str], paths: Mapping[str, str], targets: list[str]) -> list[Path]:
        folder = self.folder(name, options)
        with locked(folder):
            if missing := [target for target in targets if not _is_sound(folder / f"lib{target}.so")]:
                print(f"Building {', '.join(missing)} in {folder}", flush=True)
                settings = {**_COMMON, **options, **paths, "SDRT_GGML_SOURCE": str(self.source.path)}
                cmake_build(ROOT / "vendor", folder / "build", settings, missing, self.jobs)
                for target in missing:
                    library = copy_file(folder / f"build/lib/lib{target}.so", folder)
                    library.with_suffix(".sha256").write_text(sha256(library))
                shutil.rmtree(folder / "build")
        return [folder / f"lib{target}.so" for target in targets]


def _is_sound(library: Path) -> bool:
    digest = library.with_suffix(".sha256")
    return library.exists() and digest.exists() and digest.read_bytes() == sha256(library).encode()
