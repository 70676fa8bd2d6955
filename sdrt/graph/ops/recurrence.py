"""Linear attention by the gated delta rule (Yang and others, 2024).

Internal: only Qwen3.5 has it.
"""

import functools

import numpy as np

from sdrt.errors import ShapeError
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight

_GATED_DELTA = declare("gated_delta", "q k v log_decay rate state")
_HEAD_SIZES = (16, 32, 64, 128)  # ggml's GPU kernels end the process on any other


@functools.lru_cache(1)
def _zero_state(heads: int, size: int) -> Weight:
    return Weight(np.zeros((heads, size, size), np.float32), "state")


def gated_delta(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
    """Run the gated delta rule over a sequence.

    q, k and v are (tokens, heads, size), and the two gates (tokens, heads). Each head starts from
    the state S = 0, and computes for each token:

        S *= exp(log_decay)
        S += outer(k, rate * (v - S.T @ k))
        result = S.T @ q / sqrt(size)
    """
    if not q.shape == k.shape == v.shape or v.shape[2] not in _HEAD_SIZES:
        raise ShapeError(f"gated_delta: {q.shape}, {k.shape} and {v.shape} must agree, and end in one of {_HEAD_SIZES}")
    _, heads, size = v.shape
    return checks.apply(_GATED_DELTA, [q, k, v, log_decay, rate, _zero_state(heads, size)], v.shape)
