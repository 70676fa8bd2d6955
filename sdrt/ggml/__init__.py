"""ggml's C API, as cffi sees it.

`lib` has the functions and constants of ggml.h, ggml-alloc.h, ggml-backend.h and ggml-cpu.h. An
assertion that fails while building or allocating a graph raises GgmlError; one that fails on a CPU
compute thread still ends the process.
"""

from sdrt.ggml.library import ffi, lib

__all__ = ["ffi", "lib"]
