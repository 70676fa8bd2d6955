"""Converting between F32 and ggml's quantised types, with ggml's own routines."""

import numpy as np
from numpy.typing import NDArray

from sdrt.ggml.library import ffi, lib

# Types that ggml makes only from activations, and so has no decoder for: the type of the scale, and where codes start.
_SCALED_BYTES = {lib.GGML_TYPE_Q8_1: (np.float16, 4), lib.GGML_TYPE_Q8_K: (np.float32, 4)}


def dequantise(raw: NDArray[np.uint8], ggml_type: int) -> NDArray[np.float32]:
    """The values in whole blocks of bytes, flat."""
    block, block_bytes = lib.ggml_blck_size(ggml_type), lib.ggml_type_size(ggml_type)
    blocks = np.ascontiguousarray(raw).reshape(-1, block_bytes)
    if ggml_type in _SCALED_BYTES:
        scale_type, start = _SCALED_BYTES[ggml_type]
        scales = blocks[:, :start].copy().view(scale_type)[:, :1].astype(np.float32)
        return (blocks[:, start : start + block].view(np.int8) * scales).ravel()
    values = np.empty(len(blocks) * block, np.float32)
    decode = lib.ggml_get_type_traits(ggml_type).to_float
    decode(ffi.from_buffer(blocks), ffi.from_buffer("float[]", values), values.size)
    return values


def quantise(rows: NDArray[np.float32], ggml_type: int) -> NDArray[np.uint8]:
    """The bytes of a matrix whose rows are whole blocks."""
    rows = np.ascontiguousarray(rows, np.float32)
    raw = np.empty(len(rows) * lib.ggml_row_size(ggml_type, rows.shape[1]), np.uint8)
    lib.ggml_quantize_chunk(ggml_type, ffi.from_buffer("float[]", rows), ffi.from_buffer(raw), 0, *rows.shape, ffi.NULL)
    return raw


def has_product(ggml_type: int) -> bool:
    """Whether stock ggml can multiply by a weight of this type."""
    return bool(lib.ggml_get_type_traits_cpu(ggml_type).vec_dot)
