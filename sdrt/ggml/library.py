"""Loading the libraries that build_ggml.py made."""

import ctypes
import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from sdrt.errors import GgmlError

CData: TypeAlias = Any

FOLDER = Path(__file__).resolve().parent.parent / "_native"


def _declarations() -> Any:
    path = FOLDER / "declarations.py"
    spec = importlib.util.spec_from_file_location("sdrt._declarations", path)
    if not path.exists() or not spec or not spec.loader:
        raise GgmlError(f"ggml is not built: {FOLDER} is empty. Run `make setup` in the checkout, or reinstall sdrt.")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


def _best_cpu_variant() -> str:
    """The variant that ggml scores highest on this processor. Scoring runs none of a variant's wide instructions."""
    scores = {
        path.stem.removeprefix("libggml-cpu-"): ctypes.CDLL(str(path)).ggml_backend_score()
        for path in FOLDER.glob("libggml-cpu-*.so")
    }
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    if (FOLDER / "libggml-cpu.so").exists():
        return "generic"
    raise GgmlError(
        f"this processor lacks instructions that every built CPU variant needs ({', '.join(scores)}). "
        "Run `python build_ggml.py` on this machine, or build with --cpu-variants all."
    )


class _Library:
    """Looks names up in the loaded libraries, and routes functions through the bridge's guards."""

    def __init__(self, *names: str) -> None:
        try:
            self._libraries = [ffi.dlopen(str(FOLDER / name)) for name in names]
        except OSError as error:
            raise GgmlError(f"{error}\nInstall the library named there, or run `make setup` again.") from None

    def __getattr__(self, name: str) -> Any:
        for library in self._libraries:
            try:
                found = getattr(library, name)
            except (AttributeError, ffi.error):
                continue
            guarded = self._libraries[0].sdrt_guarded(name.encode())
            setattr(self, name, self._checked(name, ffi.cast(ffi.typeof(found), guarded)) if guarded else found)
            return getattr(self, name)
        raise AttributeError(f"ggml has no function or constant named {name}")

    def _checked(self, name: str, function: CData) -> Callable[..., Any]:
        take_error = self._libraries[0].sdrt_take_error

        def call(*arguments: Any) -> Any:
            result = function(*arguments)
            if message := take_error():
                raise GgmlError(f"{name}: {text(message)}")
            return result

        return call


def text(string: CData) -> str:
    return str(ffi.string(string).decode(errors="replace"))


def address_of(pointer: CData) -> int:
    return int(ffi.cast("uintptr_t", pointer))


ffi = _declarations()
CPU_VARIANT = _best_cpu_variant()
_CPU_BACKEND = "libggml-cpu.so" if CPU_VARIANT == "generic" else f"libggml-cpu-{CPU_VARIANT}.so"
lib = _Library("libsdrt-bridge.so", "libggml-base.so", "libggml.so", _CPU_BACKEND)
lib.sdrt_install_handlers(logging.getLogger("sdrt").isEnabledFor(logging.DEBUG))
cpu_registry = lib.ggml_backend_load(bytes(FOLDER / _CPU_BACKEND))
