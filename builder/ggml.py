"""Building ggml's libraries into a cache keyed by ggml's source and options, and by nothing of sdrt's."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from builder.backend import Backend
from builder.source import Source
from builder.target import Target
from builder.tools import ROOT, cmake_build, copy_file, locked, sha256

_COMMON_OPTIONS = {
    "BUILD_SHARED_LIBS": "ON",
    "GGML_BACKEND_DL": "ON",
    "GGML_NATIVE": "OFF",
    "GGML_CCACHE": "OFF",
    # The bridge turns assertions into exceptions, which unwind through ggml's C.
    "CMAKE_C_FLAGS": "-fexceptions",
}


@dataclass(frozen=True)
class GgmlBuilder:
    """Builds ggml's libraries, or finds them in the cache."""

    source: Source
    cache: Path
    jobs: int
    target: Target = field(default_factory=Target)

    def cpu(self, variants: Sequence[str]) -> list[Path]:
        """Return the paths of ggml-base, of ggml, and then of each variant's CPU backend."""
        generic = variants == ["generic"]
        options = {"GGML_CPU_ALL_VARIANTS": "OFF" if generic else "ON", "GGML_LLAMAFILE": "ON"}
        if self.target.system == "Darwin":  # where ggml would add these by itself
            options |= {"GGML_METAL": "OFF", "GGML_BLAS": "OFF"}
        backends = ["ggml-cpu"] if generic else [f"ggml-cpu-{name}" for name in variants]
        return self._build("cpu", options, {}, ["ggml-base", "ggml", *backends])

    def backend(self, backend: Backend) -> list[Path]:
        """Return the path of another backend's library, in a list."""
        options = {"GGML_CPU": "OFF", **backend.options}
        return self._build(backend.name, options, backend.paths, [backend.target])

    def folder(self, name: str, options: Mapping[str, str]) -> Path:
        """Return the cache's folder for a build with these options."""
        key = json.dumps([self.source.digest, self.target.machine, _COMMON_OPTIONS, options], sort_keys=True)
        return self.cache / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    def _build(
        self,
        name: str,
        options: Mapping[str, str],
        paths: Mapping[str, str],
        targets: list[str],
    ) -> list[Path]:
        """Build those of `targets` that the cache lacks, and return the paths of all."""
        options = {**self.target.cmake_options(), **options}
        folder = self.folder(name, options)
        files = {target: self.target.library_file(target) for target in targets}
        with locked(folder):
            missing = [target for target in targets if not _is_intact(folder / files[target])]
            if missing:
                print(f"Building {', '.join(missing)} in {folder}", flush=True)
                definitions = {**_COMMON_OPTIONS, **options, **paths}
                definitions["SDRT_GGML_SOURCE"] = str(self.source.path)
                cmake_build(ROOT / "vendor", folder / "build", definitions, missing, self.jobs)
                for target in missing:
                    library = copy_file(folder / "build/lib" / files[target], folder)
                    library.with_suffix(".sha256").write_text(sha256(library))
                shutil.rmtree(folder / "build")
        return [folder / file for file in files.values()]


def _is_intact(library: Path) -> bool:
    """Tell whether a cached library matches the digest that was written beside it."""
    digest = library.with_suffix(".sha256")
    return library.exists() and digest.exists() and digest.read_bytes() == sha256(library).encode()
