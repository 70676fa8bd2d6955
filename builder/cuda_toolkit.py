"""Finding a CUDA toolkit, or fetching NVIDIA's wheels of one."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from builder.tools import BuildError, find_program, locked, run

WHEELS_RELEASE = "13.0"
_WHEELS = f"cuda-toolkit[nvcc,cudart,cccl,cublas,nvml,crt,nvvm]=={WHEELS_RELEASE}.2"
_NVCC_IN_WHEELS = "nvidia/cu13/bin/nvcc"


class Toolkit(NamedTuple):
    nvcc: str
    root: Path
    release: str  # as in 13.0
    is_fetched: bool  # into the cache, which a build must not depend on once it is done

    @property
    def major(self) -> int:
        return int(self.release.split(".")[0])

    def architectures(self) -> list[str]:
        """List what it compiles for, as in ["75", "80"]."""
        return re.findall(r"sm_(\d+)", run([self.nvcc, "--list-gpu-code"]))

    def find_file(self, name: str, package: str) -> Path:
        """Find a header or library in the toolkit, in NVIDIA's pip packages or in /usr.

        `package` is the pip package that has it.
        """
        wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*"))]
        for prefix in (self.root, *wheels, Path("/usr")):
            for folder in ("include", "lib64", "lib", "lib/x86_64-linux-gnu"):
                path = prefix / folder / name
                if path.exists():
                    return path
        requirement = f"{package}-cu12" if self.major == 12 else f"'{package}=={self.major}.*'"
        raise BuildError(
            f"the CUDA toolkit in {self.root} lacks {name}. Install it with `pip install {requirement}`, "
            "or build with --pip-toolkit."
        )


def installed() -> Toolkit | None:
    """Return the toolkit that CUDA_HOME names, or else one on PATH or in /usr/local/cuda."""
    if home := os.environ.get("CUDA_HOME"):
        nvcc = find_program(f"{home}/bin/nvcc")
        if not nvcc:
            raise BuildError(
                f"CUDA_HOME is {home}, which has no bin/nvcc. Install the CUDA Toolkit 12 or later there, "
                "or unset CUDA_HOME to have one fetched with pip."
            )
    else:
        nvcc = find_program("nvcc") or find_program("/usr/local/cuda/bin/nvcc")
    return _describe(nvcc, is_fetched=False) if nvcc else None


def fetched(cache: Path) -> Toolkit:
    """Install NVIDIA's wheels in the cache, unless they are there."""
    parent = cache / "toolkits"
    folder = parent / f"cuda-{WHEELS_RELEASE}"
    with locked(parent):
        if not folder.exists():
            print(f"Fetching the CUDA {WHEELS_RELEASE} toolkit from NVIDIA's wheels: 1.1 GB in {folder}", flush=True)
            partial = parent / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            try:
                run([sys.executable, "-m", "pip", "install", "--no-warn-conflicts", "--target", partial, _WHEELS])
            except BuildError as error:
                raise BuildError(f"{error}\nCheck pip's index, or install the CUDA Toolkit 12 or later.") from None
            # CMake and nvcc look for these names, which a wheel cannot hold, since they are links.
            root = (partial / _NVCC_IN_WHEELS).parents[1]
            (root / "lib64").symlink_to("lib")
            (root / "lib/libcudart.so").symlink_to("libcudart.so.13")
            partial.rename(folder)
    return _describe(str(folder / _NVCC_IN_WHEELS), is_fetched=True)


def _describe(nvcc: str, is_fetched: bool) -> Toolkit:
    release = _parse(r"release (\d+\.\d+)", run([nvcc, "--version"]))
    dry_run = run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull])
    root = Path(_parse(r"#\$ TOP=(.*)", dry_run)).resolve()
    behind_wrapper = root / "bin/nvcc"
    return Toolkit(str(behind_wrapper) if behind_wrapper.exists() else nvcc, root, release, is_fetched)


def _parse(pattern: str, text: str) -> str:
    """Return the group of `pattern` in nvcc's output."""
    if match := re.search(pattern, text):
        return match[1].strip()
    raise BuildError(f"nvcc's answer was not understood. Reinstall the CUDA Toolkit, or use --pip-toolkit.\n{text}")
