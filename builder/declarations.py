"""The cffi declarations and the list of guarded functions, generated from the headers."""

import re
from collections.abc import Sequence
from pathlib import Path

from builder.target import Target
from builder.tools import ROOT, BuildError, run

# cffi knows the types of these already, so empty files stand in for them.
_SYSTEM_HEADERS = ("stdbool.h", "stddef.h", "stdint.h", "stdio.h")
# It is in no header, but in each GPU backend's own build of bridge/stream.cu.
_STREAM_GETTER = "void * sdrt_backend_stream(ggml_backend_t backend);"
# A function's name and its parameters, which may have brackets of their own.
_PROTOTYPE = re.compile(r"\b((?:ggml|sdrt)_\w+)\s*\(((?:[^()]|\([^()]*\))*)\)\s*;")


def generate(ggml: Path, libraries: Sequence[Path], folder: Path, target: Target) -> Path:
    """Write the Python module that cffi loads without parsing C, and return its path.

    Beside it goes guarded.inc for the bridge, with a line for each function of the bridge and of
    `libraries`.
    """
    try:
        import cffi
    except ImportError:
        raise BuildError("cffi is not installed. Run `make setup`, or `pip install cffi`.") from None

    folder.mkdir(parents=True, exist_ok=True)
    text = _preprocess(ggml, folder, target)
    ffi = cffi.FFI()
    ffi.cdef(text + _STREAM_GETTER, override=True)  # the headers repeat some typedefs
    ffi.set_source("declarations", None)
    module = Path(ffi.compile(tmpdir=str(folder)))
    guards = "".join(f"GUARD({name})\n" for name in _guarded_functions(text, libraries, target))
    _write_if_changed(folder / "guarded.inc", guards)
    return module


def _guarded_functions(declarations: str, libraries: Sequence[Path], target: Target) -> list[str]:
    """Return the names of the declared functions that were built and are not variadic."""
    built = set(re.findall(r" T _?(\w+)", run([f"{target.prefix}nm", "-g", *libraries])))
    names = set()
    for name, parameters in _PROTOTYPE.findall(declarations):
        is_built = name.startswith("sdrt_") or name in built
        if is_built and "..." not in parameters:
            names.add(name)
    return sorted(names)


def _preprocess(ggml: Path, folder: Path, target: Target) -> str:
    """Reduce ggml's and the bridge's headers to the plain C that cffi can parse."""
    empty_headers = folder / "empty"
    empty_headers.mkdir(exist_ok=True)
    for name in _SYSTEM_HEADERS:
        (empty_headers / name).touch()
    headers = folder / "headers.h"
    headers.write_text('#include "ggml-cpu.h"\n#include "bridge.h"\n')
    flags = ["-E", "-P", "-dD", "-w", "-nostdinc", "-D__attribute__(x)="]
    flags += [f"-I{path}" for path in (empty_headers, ggml / "include", ROOT / "sdrt/ggml/bridge")]
    text = run([target.compilers()[0], *flags, headers])

    # Of the macros, only ggml's whole numbers are kept.
    constants = "".join(re.findall(r"^#define GGML_\w+ +\d+\n", text, re.MULTILINE))
    code = re.sub(r"^#.*\n|^\s*static const [^;]*;", "", text, flags=re.MULTILINE)
    return constants + code.replace("sizeof(int32_t)", "4")


def _write_if_changed(path: Path, text: str) -> None:
    """Write a file only if it would differ, so that what includes it is not compiled again."""
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
