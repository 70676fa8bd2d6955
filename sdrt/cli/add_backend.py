"""`sdrt add-backend`: building a GPU backend into an installed sdrt."""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sdrt.cli import common
from sdrt.errors import SdrtError

_PACKAGE = Path(__file__).resolve().parents[1]


def add_to(commands: common.Commands) -> None:
    summary = "build a GPU backend into this installation"
    add = common.add_command(commands, "add-backend", summary, run).add_argument
    add("backend", choices=["cuda", "rocm", "musa", "vulkan", "metal", "rpc"])
    add("--arch", help="as in 86,90 or gfx1100 (default: those of the cards present)")
    add("--no-lean", action="store_true", help="also build the kernels of ggml's that sdrt's replace")
    add(
        "--no-packages",
        action="store_true",
        help="do not install Triton and the other packages of its kernels",
    )


def run(arguments: argparse.Namespace) -> None:
    """Build the backend, and then install the packages that its kernels need."""
    from sdrt.ggml import gpu_backends

    flags = ["--backend", arguments.backend, f"--arch={arguments.arch or ''}"]
    _build([*flags, "--no-lean"] if arguments.no_lean else flags)
    packages = _packages_of_extra(gpu_backends.facts(arguments.backend).extra)
    if packages and not arguments.no_packages:
        failure = f"it was built, but its kernels need {' '.join(packages)}"
        _run_python(["-m", "pip", "install", *packages], failure)


def _build(flags: list[str]) -> None:
    output = _PACKAGE / "_native"
    if not os.access(output, os.W_OK):
        raise SdrtError(f"cannot write to {output}. Install sdrt in an environment of your own.")
    with tempfile.TemporaryDirectory() as scratch:
        root = _PACKAGE.parent  # a checkout has the builder at its root
        packaged_builder = _PACKAGE / "_build"
        if packaged_builder.exists():  # a wheel's is copied out, since it unpacks ggml beside itself
            root = Path(scratch, "sdrt")
            shutil.copytree(packaged_builder, root)
        _run_python(
            [root / "build_ggml.py", *flags, "--backend-only", f"--output={output}"], "the backend was not built"
        )


def _packages_of_extra(extra: str | None) -> list[str]:
    """Return what `pip install sdrt[extra]` would add."""
    packages = []
    for requirement in importlib.metadata.requires("sdrt") or ():
        package, _, marker = requirement.partition(";")
        if f'"{extra}"' in marker:
            packages.append(package.strip())
    return packages


def _run_python(arguments: list[str | Path], failure: str) -> None:
    if subprocess.run([sys.executable, *arguments]).returncode:
        raise SdrtError(f"{failure}; the cause is printed above.")
