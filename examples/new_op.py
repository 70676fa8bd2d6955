"""An op that sdrt lacks, with two results. On a GPU the plan falls back to its CPU kernel."""

import numpy as np

import sdrt
from sdrt import ops

top = sdrt.define_op("top", lambda x, k: [((len(x), k), x.dtype), ((len(x), k), "i32")])


@sdrt.numpy_kernel("example.top", top)
def top_on_cpu(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    indices = np.argsort(-x)[:, :k]
    return np.take_along_axis(x, indices, 1), indices


def route(scores: sdrt.Tensor) -> tuple[sdrt.Tensor, sdrt.Tensor]:
    values, experts = top(scores, k=2)
    return ops.softmax(values), experts


scores = np.random.default_rng(0).normal(size=(3, 8))
weights, experts = sdrt.jit(route)(scores)
print(np.asarray(weights))
print(np.asarray(experts))
print(sdrt.check_kernel(top_on_cpu, lambda x: top(x, k=8)[0], scores, reference=lambda x: -np.sort(-x)))
