"""Finding and running the compiler and CMake, and handling the files that they make."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import filelock

from builder.progress import Progress

ROOT = Path(__file__).resolve().parent.parent


class BuildError(Exception):
    """A failure whose message tells the user what to do."""


def find_program(name: str) -> str | None:
    """Find a program beside this interpreter, where pip puts cmake and ninja, or else on PATH."""
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", "")]
    return shutil.which(name, path=os.pathsep.join(folders))


def compiler(variable: str, default: str) -> str:
    """Find the compiler that an environment variable such as CC names, or else `default`."""
    name = os.environ.get(variable) or default
    if path := find_program(name.split()[0]):
        return path
    raise BuildError(
        f"no compiler named {name!r} was found. Install a C and C++ compiler (Debian, Ubuntu: "
        f"`apt install build-essential`; Fedora: `dnf install gcc-c++`), or set {variable} to yours."
    )


def cmake() -> str:
    """Find CMake."""
    if path := find_program("cmake"):
        return path
    raise BuildError("cmake was not found. Install it with `pip install cmake` or `apt install cmake`.")


def run(command: Sequence[str | Path], *, after_line: Callable[[], None] = lambda: None) -> str:
    """Run a command, and return its output.

    GCC warns of much in ggml, so the output is shown only if the command fails.
    """
    lines = []
    with subprocess.Popen(
        command, text=True, errors="replace", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            after_line()
    output = "".join(lines)
    if process.returncode:
        command_line = " ".join(map(str, command))
        first_errors = "".join([line for line in lines if "error" in line][:20])
        raise BuildError(f"this command failed: {command_line}\n{first_errors}...\n{output[-4000:]}")
    return output


def cmake_build(
    source: Path,
    folder: Path,
    options: Mapping[str, str],
    targets: Sequence[str],
    jobs: int,
) -> None:
    """Configure `source` in `folder` and build `targets`, carrying on from an interrupted build."""
    cmake_cache = folder / "CMakeCache.txt"
    home_line = f"CMAKE_HOME_DIRECTORY:INTERNAL={source}\n"
    if cmake_cache.exists() and home_line not in cmake_cache.read_text():
        shutil.rmtree(folder)  # configured from another checkout, which CMake refuses to reuse

    flags = []
    ninja = find_program("ninja")
    if ninja and not (folder / "Makefile").exists():
        flags += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    flags += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    flags += [f"-D{name}={value}" for name, value in options.items()]
    run([cmake(), "-S", source, "-B", folder, *flags])

    progress = Progress(folder, targets)
    run([cmake(), "--build", folder, "--parallel", str(jobs), "--target", *targets], after_line=progress.report)


def copy_file(source: Path, folder: Path) -> Path:
    """Copy a file into a folder, and return its new path.

    The copy is renamed into place, so that a process which has the old library mapped keeps
    running.
    """
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{source.name}.{os.getpid()}"
    shutil.copy(source, partial)
    return partial.replace(folder / source.name)


def sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def locked(folder: Path) -> filelock.BaseFileLock:
    """Return a lock that keeps other builds out of `folder`. Taking it makes the folder."""
    return filelock.FileLock(folder / ".lock")
