"""The compiled kernels, in the variant that ggml chose for this processor."""

import ctypes

from sdrt.ggml.library import CPU_VARIANT, FOLDER

library = ctypes.CDLL(str(FOLDER / f"libsdrt-cpu-{CPU_VARIANT}.so"))
for name in ("winograd", "linear", "attention"):
    getattr(library, f"sdrt_{name}_workspace").restype = ctypes.c_int64
