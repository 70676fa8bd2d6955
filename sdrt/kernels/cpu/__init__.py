"""CPU kernels: C++ on ggml's thread pool, registered by importing this package."""

from sdrt.kernels.cpu import attention, convolution, group_norm, int8_rows, linear, rows, tiles

__all__ = ["attention", "convolution", "group_norm", "int8_rows", "linear", "rows", "tiles"]
