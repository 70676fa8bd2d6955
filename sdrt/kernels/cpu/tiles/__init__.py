"""Products, convolutions and attention in BF16, for processors with AMX, or with AVX-512's or NEON's BF16.

They serve a plan whose precision is BF16. Sums, and all that is no operand of a product, stay in F32.
"""

from sdrt.kernels.cpu.tiles import attention, convolution, linear

__all__ = ["attention", "convolution", "linear"]
