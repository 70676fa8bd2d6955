"""sdrt add-backend"""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import sdrt
from sdrt.cli import common
from sdrt.errors import SdrtError

_PACKAGE = Path(sdrt.__file__).resolve().parent


def add_to(commands: common.Commands) -> None:
    add = common.add_command(commands, "add-backend", "build a GPU backend into this installation", run).add_argument
    add("backend", choices=["cuda", "rocm", "musa", "vulkan", "metal", "rpc"])
    add("--arch", help="as in 86,90 or gfx1100 (default: those of the cards present)")
    add("--no-packages", action="store_true", help="do not install Triton and the other packages of its kernels")


def run(arguments: argparse.Namespace) -> None:
    if not os.access(output := _PACKAGE / "_native", os.W_OK):
        raise SdrtError(f"cannot write to {output}. Install sdrt in an environment of your own.")
    flags = ["--backend", arguments.backend, "--backend-only", f"--output={output}", f"--arch={arguments.arch or ''}"]
    with tempfile.TemporaryDirectory() as scratch:
        # A wheel carries the builder, which unpacks ggml beside itself. A checkout is its own.
        carried = _PACKAGE / "_build"
        root = Path(shutil.copytree(carried, Path(scratch, "sdrt"))) if carried.exists() else _PACKAGE.parent
        _run([root / "build_ggml.py", *flags], "the backend was not built")
    needs = (line.partition(";") for line in importlib.metadata.requires("sdrt") or ())
    packages = [name.strip() for name, _, marker in needs if arguments.backend in marker]
    if packages and not arguments.no_packages:
        _run(["-m", "pip", "install", *packages], f"it was built, but its kernels need {' '.join(packages)}")


def _run(words: list[str | Path], failure: str) -> None:
    if subprocess.run([sys.executable, *words]).returncode:
        raise SdrtError(f"{failure}; the cause is printed above.")
