"""PuLID for FLUX.1 (Guo and others, 2024), in its makers' names: the picture attends to tokens for a person's face."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.layers import multi_head_attention

_DOUBLE_INTERVAL = 2  # a layer follows the first double block, and every second one after it
_SINGLE_INTERVAL = 4
_HEAD_SIZE = 128


class CrossAttention(nn.Module):
    def __init__(self, width: int, face_width: int, inner: int) -> None:
        self.heads = inner // _HEAD_SIZE
        self.norm1 = nn.LayerNorm(face_width)
        self.norm2 = nn.LayerNorm(width)
        self.to_q = nn.Linear(width, inner, bias=False)
        self.to_kv = nn.Linear(face_width, 2 * inner, bias=False)
        self.to_out = nn.Linear(inner, width, bias=False)

    def __call__(self, image: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        [attended] = multi_head_attention(self.to_q(self.norm2(image))[None], keys, values, self.heads)
        return self.to_out(attended)


class Pulid(nn.Module):
    def __init__(self, double_blocks: int, single_blocks: int, width: int, face_width: int, inner: int) -> None:
        self.double_layers = math.ceil(double_blocks / _DOUBLE_INTERVAL)
        layers = self.double_layers + math.ceil(single_blocks / _SINGLE_INTERVAL)
        self.pulid_ca = [CrossAttention(width, face_width, inner) for _ in range(layers)]

    def embed_face(self, tokens: Tensor) -> list[list[Tensor]]:
        """Return each layer's keys and values, which are the same at every step."""
        embedded = []
        for layer in self.pulid_ca:
            with block("pulid"):
                embedded.append(list(ops.split(layer.to_kv(layer.norm1(tokens[None])), 2, axis=-1)))
        return embedded


class Face(NamedTuple):
    """A person, as an argument of the transformer."""

    network: Pulid
    embedded: Sequence[Sequence[Tensor]]
    weight: Any  # an array of one value

    def after_double(self, number: int, image: Tensor) -> Tensor:
        if number % _DOUBLE_INTERVAL:
            return image
        with block("pulid"):
            return self._added_to(image, number // _DOUBLE_INTERVAL)

    def after_single(self, number: int, x: Tensor, text_tokens: int) -> Tensor:
        if number % _SINGLE_INTERVAL:
            return x
        with block("pulid"):
            text, image = ops.split(x, [text_tokens])
            return ops.concat([text, self._added_to(image, self.network.double_layers + number // _SINGLE_INTERVAL)])

    def _added_to(self, image: Tensor, layer: int) -> Tensor:
        return image + self.weight * self.network.pulid_ca[layer](image, *self.embedded[layer])
