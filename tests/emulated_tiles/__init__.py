"""Importing this before sdrt gives it a processor with AMX, made of plain C++: `pytest -p emulated_tiles`."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_KERNELS = _HERE.parents[1] / "sdrt/kernels/cpu"
_FEATURES = [f"-D__{name}__" for name in ("AVX512F", "AVX512BW", "AVX512VNNI", "AVX512BF16", "F16C")]
_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wno-psabi", *_FEATURES]
_INCLUDES = [f"-I{_HERE}", f"-I{_KERNELS.parents[1] / 'ggml/bridge'}"]
_TILES = [*_KERNELS.glob("tiles/*.cpp"), _KERNELS / "interpreter.cpp", "-DSDRT_TILES"]
_SOURCES = {"cpu": list(_KERNELS.glob("*.cpp")), "avx512": _TILES, "amx": [*_TILES, "-D__AMX_TILE__"]}

_folder = tempfile.TemporaryDirectory()


@functools.cache
def _compiled(name):
    target = Path(_folder.name, f"{name}.so")
    subprocess.run(["c++", *_FLAGS, *_INCLUDES, *_SOURCES[name], "-o", target], check=True)
    return str(target)


class _Library(ctypes.CDLL):
    def __init__(self, name, *arguments, **options):
        ours = re.search(r"libsdrt-(?:tiles-)?(cpu|avx512|amx)\b", str(name))
        super().__init__(_compiled(ours[1]) if ours else name, *arguments, **options)


ctypes.CDLL = _Library

from sdrt.kernels.cpu import native  # noqa: E402

native._best_tile_unit = lambda: 2
