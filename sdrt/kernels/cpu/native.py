"""The compiled kernels: those in the variant that ggml chose for this processor, and those for BF16."""

import ctypes
import functools
import os

from sdrt import host
from sdrt.errors import SettingError
from sdrt.ggml.library import CPU_VARIANT, FOLDER

# Each has the instructions of those before it.
_TILE_UNITS = ("off", "neon") if host.machine() == "aarch64" else ("off", "avx512", "amx")

library = ctypes.CDLL(str(FOLDER / host.library_file(f"sdrt-cpu-{CPU_VARIANT}")))
library.sdrt_attention_workspace.restype = ctypes.c_int64
library.sdrt_linear_workspace.restype = ctypes.c_int64
library.sdrt_winograd_workspace.restype = ctypes.c_int64


@functools.cache
def _best_tile_unit() -> int:
    best = library.sdrt_bf16_instructions()
    while best and not (FOLDER / host.library_file(f"sdrt-tiles-{_TILE_UNITS[best]}")).exists():  # an old compiler
        best -= 1
    return best if best < 2 or host.allow_amx() else 1


def tile_unit() -> str:
    """Name what multiplies BF16 here: "amx", "avx512", "neon" or nothing. $SDRT_CPU_BF16 may hold it to less."""
    most = os.environ.get("SDRT_CPU_BF16") or _TILE_UNITS[-1]
    if most not in _TILE_UNITS:
        raise SettingError(f"SDRT_CPU_BF16 must be one of {', '.join(_TILE_UNITS)}; got {most!r:.80}")
    return _TILE_UNITS[min(_best_tile_unit(), _TILE_UNITS.index(most))].removeprefix("off")


def has_amx() -> bool:
    return tile_unit() == "amx"


def tile_library() -> ctypes.CDLL:
    return _tile_library(tile_unit())


@functools.cache
def _tile_library(unit: str) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(FOLDER / host.library_file(f"sdrt-tiles-{unit}")))
    loaded.sdrt_tile_attention_workspace.restype = ctypes.c_int64
    return loaded
