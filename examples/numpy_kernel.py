"""A NumPy function takes over a built-in op on the CPU."""

import numpy as np

import sdrt
from sdrt import ops


@sdrt.numpy_kernel("example.softmax", "softmax", supports=lambda match: match["x"].ndim == 2)
def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


print(sdrt.check_kernel(softmax, ops.softmax, np.random.default_rng(0).normal(size=(64, 300))))
print(sdrt.jit(ops.softmax, "cpu").explain(np.ones((2, 3, 4))))  # three axes, so it is refused
