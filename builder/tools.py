"""Finding and running the compiler and CMake."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(Exception):
    """A failure whose message tells the user what to do."""


def find_program(name: str) -> str | None:
    """Look beside this interpreter first: pip puts cmake and ninja there."""
    return shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]))


def compiler(variable: str, default: str) -> str:
    name = os.environ.get(variable) or default
    if found := find_program(name.split()[0]):
        return found
    raise BuildError(
        f"no compiler named {name!r} was found. Install a C and C++ compiler (Debian, Ubuntu: "
        f"`apt install build-essential`; Fedora: `dnf install gcc-c++`), or set {variable} to yours."
    )


def cmake() -> str:
    if found := find_program("cmake"):
        return found
    raise BuildError("cmake was not found. Install it with `pip install cmake` or `apt install cmake`.")


def run(command: Sequence[str | Path], *, shown: str = "(?!)") -> str:
    """Run a command. Only lines that start as `shown` are printed, unless it fails: GCC warns of much in ggml."""
    lines = []
    with subprocess.Popen(
        command, text=True, errors="replace", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if re.match(shown, line):
                print(line, end="", flush=True)
    if process.returncode:
        errors = "".join([line for line in lines if "error" in line][:20])
        raise BuildError(f"this command failed: {' '.join(map(str, command))}\n{errors}...\n{''.join(lines)[-4000:]}")
    return "".join(lines)


def cmake_build(source: Path, folder: Path, options: Mapping[str, str], targets: Sequence[str], jobs: int) -> None:
    """Configure `source` in `folder` and build `targets`, carrying on from an interrupted build."""
    record = folder / "CMakeCache.txt"
    if record.exists() and f"CMAKE_HOME_DIRECTORY:INTERNAL={source}\n" not in record.read_text():
        shutil.rmtree(folder)  # configured from another checkout, which CMake refuses to reuse
    ninja = find_program("ninja")
    generator = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja and not (folder / "Makefile").exists() else []
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    run([cmake(), "-S", source, "-B", folder, *generator, "-DCMAKE_BUILD_TYPE=Release", *definitions])
    run([cmake(), "--build", folder, "--parallel", str(jobs), "--target", *targets], shown=r"\[ *\d+[/%]")


def copy_file(source: Path, folder: Path) -> Path:
    """Copy by renaming, so that a process which has the old library mapped keeps running."""
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{source.name}.{os.getpid()}"
    shutil.copy(source, partial)
    return partial.replace(folder / source.name)


def sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other builds out of `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
