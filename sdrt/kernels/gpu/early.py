"""Starting a kernel while those before it still run (programmatic dependent launch), on NVIDIA's cards from sm_90 on.

Kernels of a few rows take microseconds, and between them the memory would be idle. Started early, a product fetches
its weights meanwhile. On other cards these functions do nothing.
"""

import os
from typing import Any

import triton.language as tl

# One thread asks for all the bytes, from a multiple of 16.
_PREFETCH = """{
.reg .pred is_first; .reg .u32 thread; .reg .u64 start;
mov.u32 thread, %tid.x; setp.eq.u32 is_first, thread, 0; and.b64 start, $1, -16; mov.u32 $0, 0;
@is_first cp.async.bulk.prefetch.L2.global [start], $2;
}"""


def _is_supported(semantic: Any) -> bool:
    architecture = semantic.builder.options.arch
    return bool(architecture.startswith("sm") and int(architecture.removeprefix("sm")) >= 90)


@tl.core.builtin
def wait_for_inputs(_semantic: Any = None) -> None:
    """Let the next kernel start, and wait for those before this one. Nothing may be read or written until then."""
    mode = os.environ.get("EARLY", "2")
    if _is_supported(_semantic) and mode != "0":
        if mode == "2":
            tl.extra.cuda.gdc_launch_dependents(_semantic=_semantic)
        tl.extra.cuda.gdc_wait(_semantic=_semantic)
        if mode == "1":
            tl.extra.cuda.gdc_launch_dependents(_semantic=_semantic)


@tl.core.builtin
def prefetch(start: tl.tensor, nbytes: tl.tensor, _semantic: Any = None) -> None:
    """Begin to bring a multiple of 16 bytes into the L2 cache. This may come before `wait_for_inputs`."""
    if _is_supported(_semantic) and os.environ.get("PF", "1") != "0":
        tl.core.inline_asm_elementwise(_PREFETCH, "=r,l,r", [start, nbytes], tl.int32, False, 1, _semantic=_semantic)
