"""A graph on the tensors of a GGUF: the first feed-forward layer of a llama.cpp model, still quantised.

python examples/gguf_script.py [MODEL.gguf]
"""

import sys
import tempfile

import numpy as np

import sdrt
from sdrt import ops

rng = np.random.default_rng(0)


def write_sample(path: str) -> str:
    """Write a small GGUF with one random feed-forward layer, and return its path."""
    shapes = {"gate": (512, 256), "up": (512, 256), "down": (256, 512)}
    layer = {f"blk.0.ffn_{name}.weight": sdrt.quantise(rng.normal(0, 0.05, x), "q8_0") for name, x in shapes.items()}
    sdrt.save_weights(path, layer | {"blk.0.ffn_norm.weight": np.ones(256)}, {"general.architecture": "llama"})
    return path


with tempfile.TemporaryDirectory() as folder:
    path = sys.argv[1] if sys.argv[1:] else write_sample(f"{folder}/sample.gguf")
    tensors = sdrt.load_weights(path)
norm = tensors["blk.0.ffn_norm.weight"]
gate = tensors["blk.0.ffn_gate.weight"]
up = tensors["blk.0.ffn_up.weight"]
down = tensors["blk.0.ffn_down.weight"]


@sdrt.jit
def feed_forward(x: sdrt.Tensor) -> sdrt.Tensor:
    normed = ops.rms_norm(x, norm)
    hidden = ops.silu(ops.linear(normed, gate)) * ops.linear(normed, up)
    return x + ops.linear(hidden, down)


x = rng.normal(size=(1, len(norm)))
print(tensors.metadata["general.architecture"], gate)
print(feed_forward.explain(x).listing())
print(np.asarray(feed_forward(x))[0, :4])
