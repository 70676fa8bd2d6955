"""Loading the libraries that build_ggml.py made."""

import contextlib
import ctypes
import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from sdrt.errors import GgmlError
from sdrt.host import library_file, unsupported

CData: TypeAlias = Any  # a C value, as cffi holds it

FOLDER = Path(__file__).resolve().parent.parent / "_native"
_log = logging.getLogger("sdrt.ggml")


def _load_declarations() -> Any:
    """Return the `ffi` of the module that the build generated from the headers."""
    path = FOLDER / "declarations.py"
    spec = importlib.util.spec_from_file_location("sdrt._declarations", path)
    if not path.exists() or not spec or not spec.loader:
        raise GgmlError(f"ggml is not built: {FOLDER} is empty. Run `make setup` in the checkout, or reinstall sdrt.")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


def _cpu_backend_file(variant: str) -> str:
    return library_file("ggml-cpu" if variant == "generic" else f"ggml-cpu-{variant}")


def _best_cpu_variant() -> str:
    """Return the built variant that ggml scores highest on this processor.

    Scoring runs none of a variant's wide instructions.
    """
    scores = {}
    for path in FOLDER.glob(_cpu_backend_file("*")):
        variant = path.stem.partition("ggml-cpu-")[2]
        scores[variant] = ctypes.CDLL(str(path)).ggml_backend_score()
    if any(scores.values()):
        return max(scores, key=lambda variant: scores[variant])
    if (FOLDER / _cpu_backend_file("generic")).exists():
        return "generic"
    raise GgmlError(
        f"this processor lacks instructions that every built CPU variant needs ({', '.join(scores)}). "
        "Run `python build_ggml.py` on this machine, or build with --cpu-variants all."
    )


class _Library:
    """Several shared libraries as one namespace, with functions called through the bridge's guards."""

    def __init__(self, bridge: str, *others: str) -> None:
        try:
            ctypes.CDLL(str(FOLDER / bridge))  # which on Windows looks beside it for the libraries that it needs
            self._libraries = [ffi.dlopen(str(FOLDER / name)) for name in (bridge, *others)]
        except OSError as error:
            raise GgmlError(f"{error}\nInstall the library named there, or run `make setup` again.") from None
        self._bridge = self._libraries[0]

    def __getattr__(self, name: str) -> Any:
        value = self._find(name)
        guard = self._bridge.sdrt_guarded(name.encode())
        if guard:
            value = self._raising(name, ffi.cast(ffi.typeof(value), guard))
        setattr(self, name, value)  # so that each name is looked up once
        return value

    def _find(self, name: str) -> Any:
        for library in self._libraries:
            with contextlib.suppress(AttributeError, ffi.error):
                return getattr(library, name)
        raise AttributeError(f"ggml has no function or constant named {name}")

    def _raising(self, name: str, guard: CData) -> Callable[..., Any]:
        """Wrap a guard, to raise an assertion which it caught as a GgmlError, and to log ggml's messages."""
        take_error = self._bridge.sdrt_take_error
        take_log = self._bridge.sdrt_take_log

        def call(*arguments: Any) -> Any:
            result = guard(*arguments)
            if logged := take_log():
                for line in text(logged).splitlines():
                    _log.debug("%s", line)
            if message := take_error():
                raise GgmlError(f"{name}: {text(message)}")
            return result

        return call


def text(string: CData) -> str:
    """Decode a C string."""
    return str(ffi.string(string).decode(errors="replace"))


def address_of(pointer: CData) -> int:
    return int(ffi.cast("uintptr_t", pointer))


if _reason := unsupported():
    raise GgmlError(_reason)
ffi = _load_declarations()
CPU_VARIANT = _best_cpu_variant()
lib = _Library(
    library_file("sdrt-bridge"),
    library_file("ggml-base"),
    library_file("ggml"),
    _cpu_backend_file(CPU_VARIANT),
)
lib.sdrt_install_handlers()
cpu_registry = lib.ggml_backend_load(bytes(FOLDER / _cpu_backend_file(CPU_VARIANT)))
