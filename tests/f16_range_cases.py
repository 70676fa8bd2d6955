"""Products whose operands are past F16's range, as those of trained models are. Other platforms run them too."""

import numpy as np

import sdrt
from sdrt import ops

_BATCH = np.array([1e6, 1e-6], np.float32).reshape(2, 1, 1, 1)  # two samples that no one scale suits
CASES = {
    "linear": (lambda x, weight: ops.linear(x * _BATCH, weight * 1e5), [(2, 1, 40, 64), (48, 64)]),
    "matmul": (lambda a, b: (a * _BATCH) @ (b * 1e5), [(2, 3, 40, 24), (2, 3, 24, 33)]),
    "conv2d": (lambda x, weight: ops.conv2d(x * _BATCH, weight, padding=1, groups=2), [(2, 8, 9, 9), (16, 4, 3, 3)]),
    "attention": (
        lambda q, k, v: ops.attention(q / _BATCH, k * _BATCH, v * _BATCH),
        [(2, 4, 40, 64), (2, 2, 50, 64), (2, 2, 50, 64)],
    ),
}


def error(name, device):
    """The largest on a device against the CPU, relative to each sample's largest value."""
    function, shapes = CASES[name]
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    got, want = (np.asarray(sdrt.jit(function, each, stock=True, capture=False)(*arrays)) for each in (device, "cpu"))
    return np.max(np.abs(got - want) / np.abs(want).max((1, 2, 3), keepdims=True))
