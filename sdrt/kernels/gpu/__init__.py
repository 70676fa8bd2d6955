"""GPU kernels in Triton, registered by importing this package.

An op's module holds its host code, which chooses formats and lists the configs to autotune. Its
Triton functions are beside it in `*_kernels.py`, unless they are short. Those of `rows` and
`linear` are generated.

A "program" is Triton's word for a thread block, and an SM is one of the card's multiprocessors. In
a product, the result is (M, N) and the sum runs over K.
"""

from sdrt.kernels.gpu import (
    attention,
    cached_attention,
    convolution,
    elementwise,
    extreme,
    group_norm,
    int8_rows,
    join_channels,
    linear,
    matmul,
    q8,
    requantise,
    rows,
    sage,
)
from sdrt.kernels.gpu.hopper import projected_sage, quantising_linear

__all__ = [
    "attention",
    "cached_attention",
    "convolution",
    "elementwise",
    "extreme",
    "group_norm",
    "int8_rows",
    "join_channels",
    "linear",
    "matmul",
    "projected_sage",
    "q8",
    "quantising_linear",
    "requantise",
    "rows",
    "sage",
]
