"""Packing weights into the panels that gemm.h multiplies by."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.graph.dtypes import BF16, F16, F32, DType, Shape
from sdrt.graph.tensor import Tensor
from sdrt.kernels.cpu.native import library
from sdrt.kernels.formats import Layout

PANEL_WIDTH: int = library.sdrt_panel_width()
WEIGHT_TYPES = (F32, F16, BF16)


def _pack(dtype: DType, weight: NDArray[Any]) -> NDArray[Any]:
    """Rearrange (out, in, *taps) as (panel, tap, in, PANEL_WIDTH), padding the last panel with zeros."""
    flat = weight.astype(dtype.numpy, copy=False).reshape(*weight.shape[:2], -1)
    padding = -len(flat) % PANEL_WIDTH
    if padding:
        flat = np.pad(flat, [(0, padding), (0, 0), (0, 0)])
    return flat.reshape(-1, PANEL_WIDTH, *flat.shape[1:]).transpose(0, 3, 2, 1)


def _packed_size(shape: Shape) -> int:
    padding = -shape[0] % PANEL_WIDTH
    return (shape[0] + padding) * math.prod(shape[1:])


def panels(weight: Tensor) -> Layout:
    """Return the layout of a weight in panels: in its own type, or in F32 if it is quantised."""
    dtype = weight.dtype if weight.dtype in WEIGHT_TYPES else F32
    return Layout(f"panels of {PANEL_WIDTH}", dtype, functools.partial(_pack, dtype), _packed_size)
