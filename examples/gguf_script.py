"""A graph on the tensors of a GGUF: the first feed-forward layer of a llama.cpp model, still quantised.

python examples/gguf_script.py [MODEL.gguf]
"""

import sys
import tempfile

import gguf
import numpy as np

import sdrt
from sdrt import ops

rng = np.random.default_rng(0)


def write_sample(path: str) -> str:
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("blk.0.ffn_norm.weight", np.ones(256, np.float32))
    for name, shape in {"gate": (512, 256), "up": (512, 256), "down": (256, 512)}.items():
        writer.add_tensor(f"blk.0.ffn_{name}.weight", gguf.quantize(rng.normal(0, 0.05, shape), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


with tempfile.TemporaryDirectory() as folder:
    tensors = sdrt.load_weights(sys.argv[1] if sys.argv[1:] else write_sample(f"{folder}/sample.gguf"))
norm, gate, up, down = (tensors[f"blk.0.ffn_{name}.weight"] for name in ("norm", "gate", "up", "down"))


@sdrt.jit
def feed_forward(x: sdrt.Tensor) -> sdrt.Tensor:
    h = ops.rms_norm(x, norm)
    return x + ops.linear(ops.silu(ops.linear(h, gate)) * ops.linear(h, up), down)


x = rng.normal(size=(1, len(norm)))
print(gate, feed_forward.explain(x).listing(), np.asarray(feed_forward(x))[0, :4], sep="\n")
