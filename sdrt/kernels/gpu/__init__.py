"""GPU kernels in Triton, registered by importing this package."""

from sdrt.kernels.gpu import attention, convolution, group_norm, int8_rows, linear, matmul, q8, rows, sage

__all__ = ["attention", "convolution", "group_norm", "int8_rows", "linear", "matmul", "q8", "rows", "sage"]
