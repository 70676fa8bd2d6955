"""A transformer block as a module: traced once, with its activations kept on the device between calls."""

import numpy as np

import sdrt
from sdrt import nn, ops


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.norm1 = nn.RMSNorm(width)
        self.norm2 = nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, 8 * width)
        self.down = nn.Linear(4 * width, width)

    def __call__(self, x: sdrt.Tensor) -> sdrt.Tensor:
        batch, tokens, _ = x.shape
        qkv = self.qkv(self.norm1(x)).reshape(batch, tokens, 3, self.heads, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)  # each (batch, heads, tokens, head size)
        attended = ops.attention(q, k, v).swapaxes(1, 2).reshape(x.shape)
        x = x + self.out(attended)
        hidden = ops.glu(self.up(self.norm2(x)), "silu")
        return x + self.down(hidden)


rng = np.random.default_rng(0)
block = Block(width=128, heads=4)
# With a file, this would be block.load(sdrt.load_weights("model.gguf"), prefix="layers.0.")
block.load({name: rng.normal(0, 0.1, weight.shape) for name, weight in block.named_weights().items()})

run = sdrt.jit(block)
x = sdrt.to_device(rng.normal(size=(1, 50, 128)))
for _ in range(4):
    x = run(x)
print(run.explain(x))
print("standard deviation:", np.asarray(x).std())
