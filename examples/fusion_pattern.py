"""One kernel for several ops: relu(x)² * gate. The plan says where it fused, and why it did not."""

import numpy as np

import sdrt
from sdrt import Pattern, ops

PATTERN = Pattern("multiply", Pattern("square", Pattern("relu", "x")), "gate")


@sdrt.numpy_kernel("example.gated_square", PATTERN)
def gated_square(x: np.ndarray, gate: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) ** 2 * gate


def function(x: sdrt.Tensor, gate: sdrt.Tensor) -> sdrt.Tensor:
    fused = gate * ops.square(ops.relu(x))
    shared = ops.relu(fused - 1)  # used twice, so the second match is refused
    return ops.square(shared) * gate + shared


x, gate = np.random.default_rng(0).normal(size=(2, 64, 300))
print(sdrt.check_kernel(gated_square, function, x, gate))
plan = sdrt.jit(function, "cpu").explain(x, gate)
print(plan.listing(), plan.graphviz(), sep="\n\n")
