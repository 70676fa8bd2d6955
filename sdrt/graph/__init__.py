"""Tensors, ops and tracing: a plain Python graph in NumPy's axis order, which knows no device.

The ops are built on `Tensor`, so tensor.py cannot import them. Its operators and methods are
connected to them here, which Python runs before it hands out any module of this package.
"""

from sdrt.graph.ops import elementwise, indexing, ordering, pointwise, products, reductions, shapes
from sdrt.graph.tensor import METHOD_OPS

METHOD_OPS.update(
    abs=pointwise.abs,
    add=pointwise.add,
    argmax=ordering.argmax,
    cast=elementwise.astype,
    divide=pointwise.divide,
    equal=elementwise.equal,
    floor_divide=elementwise.floor_divide,
    index=indexing.index,
    less=elementwise.less,
    less_equal=elementwise.less_equal,
    logical_and=elementwise.logical_and,
    logical_not=elementwise.logical_not,
    logical_or=elementwise.logical_or,
    logical_xor=elementwise.logical_xor,
    matmul=products.matmul,
    max=ordering.max,
    mean=reductions.mean,
    min=ordering.min,
    multiply=pointwise.multiply,
    not_equal=elementwise.not_equal,
    power=pointwise.power,
    remainder=elementwise.remainder,
    reshape=shapes.reshape,
    subtract=pointwise.subtract,
    sum=reductions.sum,
    swapaxes=shapes.swapaxes,
    transpose=shapes.transpose,
)
