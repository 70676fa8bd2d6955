"""Converting between F32 and ggml's quantised types, with ggml's own routines."""

import numpy as np
from numpy.typing import NDArray

from sdrt.ggml.library import ffi, lib

# ggml makes these types only from activations, and so has no decoder for them. Each block starts
# with a scale of the type given here, and has its 8-bit codes after the header.
_SCALE_TYPES = {lib.GGML_TYPE_Q8_1: np.float16, lib.GGML_TYPE_Q8_K: np.float32}
_HEADER_BYTES = 4


def dequantise(raw: NDArray[np.uint8], ggml_type: int) -> NDArray[np.float32]:
    """Decode whole blocks of bytes to a flat array of values."""
    block_size = lib.ggml_blck_size(ggml_type)
    blocks = np.ascontiguousarray(raw).reshape(-1, lib.ggml_type_size(ggml_type))
    if ggml_type in _SCALE_TYPES:
        headers = blocks[:, :_HEADER_BYTES].copy()
        scales = headers.view(_SCALE_TYPES[ggml_type])[:, :1].astype(np.float32)
        codes = blocks[:, _HEADER_BYTES : _HEADER_BYTES + block_size].view(np.int8)
        return (codes * scales).ravel()
    values = np.empty(len(blocks) * block_size, np.float32)
    decode = lib.ggml_get_type_traits(ggml_type).to_float
    decode(ffi.from_buffer(blocks), ffi.from_buffer("float[]", values), values.size)
    return values


def quantise(rows: NDArray[np.float32], ggml_type: int) -> NDArray[np.uint8]:
    """Encode a matrix whose rows are whole blocks, and return its bytes."""
    rows = np.ascontiguousarray(rows, np.float32)
    height, width = rows.shape
    raw = np.empty(height * lib.ggml_row_size(ggml_type, width), np.uint8)
    source = ffi.from_buffer("float[]", rows)
    lib.ggml_quantize_chunk(ggml_type, source, ffi.from_buffer(raw), 0, height, width, ffi.NULL)
    return raw


def has_product(ggml_type: int) -> bool:
    """Tell whether stock ggml can multiply by a weight of this type."""
    return bool(lib.ggml_get_type_traits_cpu(ggml_type).vec_dot)
