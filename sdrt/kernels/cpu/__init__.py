"""CPU kernels: C++ on ggml's thread pool, registered by importing this package."""

from sdrt.kernels.cpu import convolution, group_norm, int8_rows

__all__ = ["convolution", "group_norm", "int8_rows"]
