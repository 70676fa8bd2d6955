"""Ops as stock ggml nodes.

These run on every ggml device, and are the reference that kernels are tested against.
"""

from sdrt.runtime.compiler.lowering import arithmetic, movement, products
from sdrt.runtime.compiler.lowering.rules import LOWERINGS, can_lower

__all__ = ["LOWERINGS", "arithmetic", "can_lower", "movement", "products"]
