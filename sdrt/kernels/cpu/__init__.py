"""CPU kernels: C++ on ggml's thread pool, registered by importing this package."""

from sdrt.kernels.cpu import attention, convolution, elementwise, group_norm, int8_rows, linear, ordering, rows, tiles

__all__ = ["attention", "convolution", "elementwise", "group_norm", "int8_rows", "linear", "ordering", "rows", "tiles"]
