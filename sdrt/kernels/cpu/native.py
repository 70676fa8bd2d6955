"""The compiled kernels, in the variant that ggml chose for this processor."""

import ctypes

from sdrt import host
from sdrt.ggml.library import CPU_VARIANT, FOLDER

library = ctypes.CDLL(str(FOLDER / host.library_file(f"sdrt-cpu-{CPU_VARIANT}")))
library.sdrt_attention_workspace.restype = ctypes.c_int64
library.sdrt_linear_workspace.restype = ctypes.c_int64
library.sdrt_winograd_workspace.restype = ctypes.c_int64
