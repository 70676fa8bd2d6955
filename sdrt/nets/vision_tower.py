"""The vision towers of Qwen3-VL and Qwen2.5-VL, which turn a picture into tokens for their language models.

The older one attends within windows in most layers. It has RMS norms, gated MLPs, and no table of positions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight
from sdrt.nets.blocks import QKV, FeedForward, attend, patch_grid, patchify, split_heads, swiglu
from sdrt.nets.config import from_json
from sdrt.nets.positions import Rope, grid

_EPS = 1e-6
_MERGED = 2  # patches along each side of a token
# By which Qwen2.5-VL standardises red, green and blue.
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class VisionConfig:
    width: int = 1152
    inner: int = 4304
    layers: int = 27
    heads: int = 16
    patch: int = 16
    table_side: int = 48  # of the square of learned positions
    out_width: int = 4096
    deepstack_layers: Sequence[int] = (8, 16, 24)  # after each, features go to an early layer of the language model
    window: int = 0  # Qwen2.5-VL's, in patches along each side
    global_layers: Sequence[int] = ()  # which see past the window

    def norm(self, width: int) -> nn.RMSNorm | nn.LayerNorm:
        return nn.RMSNorm(width, _EPS) if self.window else nn.LayerNorm(width, _EPS)

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch * _MERGED


class VisionBlock(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        self.head_size = config.width // config.heads
        self.norm1 = config.norm(config.width)
        self.norm2 = config.norm(config.width)
        self.q, self.k, self.v, self.out = (nn.Linear(config.width, config.width) for _ in range(4))
        self.mlp = FeedForward(config.width, config.inner, swiglu if config.window else None, bias=True)

    def __call__(self, x: Tensor, rope: Rope, mask: Tensor | None) -> Tensor:
        with block("vision"):
            h = self.norm1(x)
            q, k, v = (split_heads(layer(h), self.head_size) for layer in (self.q, self.k, self.v))
            x = x + self.out(attend(QKV(rope(q), rope(k), v), mask=mask))
            return x + self.mlp(self.norm2(x))


class Merger(nn.Module):
    """Makes a token of each square of patches. It norms the patches before it joins them, or the token afterwards."""

    def __init__(self, config: VisionConfig, norms_patches: bool) -> None:
        joined_width = config.width * _MERGED**2
        self.norms_patches = norms_patches
        self.norm = config.norm(config.width if norms_patches else joined_width)
        self.up = nn.Linear(joined_width, joined_width)
        self.down = nn.Linear(joined_width, config.out_width)

    def __call__(self, x: Tensor, rows: int, columns: int) -> Tensor:
        if self.norms_patches:
            x = self.norm(x)
        x = x.reshape(rows // _MERGED, _MERGED, columns // _MERGED, -1).swapaxes(1, 2)
        x = x.reshape(rows * columns // _MERGED**2, -1)
        if not self.norms_patches:
            x = self.norm(x)
        return self.down(ops.gelu(self.up(x)))


class VisionTower(nn.Module):
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(VisionConfig, values)
        self.patch_in = nn.Linear(3 * config.patch**2, config.width, bias=not config.window)
        if not config.window:
            self.positions = nn.Embedding(config.table_side**2, config.width)
        self.blocks = [VisionBlock(config) for _ in range(config.layers)]
        self.merger = Merger(config, norms_patches=True)
        self.deepstack = [Merger(config, norms_patches=False) for _ in config.deepstack_layers]

    def __call__(self, pixels: Tensor) -> list[Tensor]:
        """Return a picture's tokens, and then the features to add to them after each of the first layers.

        `pixels` are (3, height, width), from -1 to 1.
        """
        config = self.config
        rows, columns = patch_grid(pixels.shape, config.patch)
        positions = grid(range(rows), range(columns))
        window_mask = None
        if config.window:
            mean, std = (Weight(np.reshape(values, (3, 1, 1))) for values in (_CLIP_MEAN, _CLIP_STD))
            x = self.patch_in(patchify((pixels / 2 + 0.5 - mean) / std, config.patch))
            windows = positions // config.window
            window_mask = Weight(np.where((windows[:, None] == windows).all(-1), 0, -np.inf), "mask")
        else:
            x = self.patch_in(patchify(pixels, config.patch)) + self._resized_positions(rows, columns)
        axis_dims = config.width // config.heads // 2
        rope = Rope(positions, [axis_dims, axis_dims], 10000, interleaved=False)

        mergers = dict(zip(config.deepstack_layers, self.deepstack, strict=True))
        features = []
        for number, vision_block in enumerate(self.blocks):
            x = vision_block(x, rope, None if number in config.global_layers else window_mask)
            if number in mergers:
                features.append(mergers[number](x, rows, columns))
        return [self.merger(x, rows, columns), *features]

    def _resized_positions(self, rows: int, columns: int) -> Tensor:
        """Resize the table bilinearly, with its corners kept in place."""
        side = self.config.table_side
        table = self.positions.weight.astype("f32").reshape(side, -1)
        by_row = (_interpolation(rows, side) @ table).reshape(rows, side, -1)
        return (_interpolation(columns, side) @ by_row).reshape(rows * columns, -1)


def _interpolation(new_size: int, size: int) -> Weight:
    distances = np.linspace(0, size - 1, new_size)[:, None] - np.arange(size)
    return Weight(np.maximum(1 - np.abs(distances), 0), "interpolation")
