"""The cffi declarations and the list of guarded functions, generated from the headers."""

import ctypes
import re
from collections.abc import Sequence
from pathlib import Path

from builder.tools import ROOT, BuildError, compiler, run

_SYSTEM_HEADERS = ("stdbool.h", "stddef.h", "stdint.h", "stdio.h")  # cffi knows their types already
_STREAM_GETTER = "void * sdrt_backend_stream(ggml_backend_t backend);"  # in each GPU backend's own bridge


def generate(ggml: Path, libraries: Sequence[Path], folder: Path) -> Path:
    """Write guarded.inc for the bridge, and the Python module that cffi loads without parsing C."""
    try:
        import cffi
    except ImportError:
        raise BuildError("cffi is not installed. Run `make setup`, or `pip install cffi`.") from None

    folder.mkdir(parents=True, exist_ok=True)
    text = _preprocess(ggml, folder)
    ffi = cffi.FFI()
    ffi.cdef(text + _STREAM_GETTER, override=True)  # the headers repeat some typedefs
    ffi.set_source("declarations", None)
    module = Path(ffi.compile(tmpdir=str(folder)))

    loaded = [ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL) for path in libraries]
    functions = re.findall(r"\b((?:ggml|sdrt)_\w+)\s*\(((?:[^()]|\([^()]*\))*)\)\s*;", text)
    names = {name for name, arguments in functions if "..." not in arguments}
    built = sorted(name for name in names if name.startswith("sdrt_") or any(hasattr(lib, name) for lib in loaded))
    _write_if_changed(folder / "guarded.inc", "".join(f"GUARD({name})\n" for name in built))
    return module


def _preprocess(ggml: Path, folder: Path) -> str:
    for name in _SYSTEM_HEADERS:
        (folder / "empty").mkdir(exist_ok=True)
        (folder / "empty" / name).touch()
    headers = folder / "headers.h"
    headers.write_text('#include "ggml-cpu.h"\n#include "bridge.h"\n')
    paths = [f"-I{path}" for path in (folder / "empty", ggml / "include", ROOT / "sdrt/ggml/bridge")]
    text = run([compiler("CC", "cc"), "-E", "-P", "-dD", "-w", "-nostdinc", "-D__attribute__(x)=", *paths, headers])
    constants = "".join(re.findall(r"^#define GGML_\w+ +\d+\n", text, re.MULTILINE))
    code = re.sub(r"^#.*\n|^\s*static const [^;]*;", "", text, flags=re.MULTILINE)
    return constants + code.replace("sizeof(int32_t)", "4")


def _write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
