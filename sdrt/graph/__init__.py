"""Tensors, ops and tracing: a plain Python graph in NumPy's axis order, which knows no device.

The ops are built on `Tensor`, so tensor.py cannot import them. Its operators and methods are
connected to them here, which Python runs before it hands out any module of this package.
"""

from sdrt.graph.ops import indexing, pointwise, products, reductions, shapes
from sdrt.graph.tensor import METHOD_OPS

METHOD_OPS.update(
    abs=pointwise.abs,
    add=pointwise.add,
    cast=shapes.cast,
    divide=pointwise.divide,
    index=indexing.index,
    matmul=products.matmul,
    mean=reductions.mean,
    multiply=pointwise.multiply,
    power=pointwise.power,
    reshape=shapes.reshape,
    subtract=pointwise.subtract,
    sum=reductions.sum,
    swapaxes=shapes.swapaxes,
    transpose=shapes.transpose,
)
