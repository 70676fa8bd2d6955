"""PhotoMaker (Li and others, 2023), in its makers' names: a person's photographs change a few of a prompt's tokens."""

from typing import Any

from sdrt import nn, ops
from sdrt.graph.tensor import Tensor
from sdrt.nets.clip import ClipVision
from sdrt.nets.ip_adapter import Perceiver

_HEAD_SIZE = 128


class Mlp(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        self.layernorm = nn.LayerNorm(inputs)
        self.fc1 = nn.Linear(inputs, width)
        self.fc2 = nn.Linear(width, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.fc2(ops.gelu(self.fc1(self.layernorm(x))))


class Fusion(nn.Module):
    def __init__(self, width: int) -> None:
        self.mlp1 = Mlp(2 * width, width)
        self.mlp2 = Mlp(width, width)
        self.layer_norm = nn.LayerNorm(width)

    def __call__(self, words: Tensor, person: Tensor) -> Tensor:
        x = words + self.mlp1(ops.concat([words, person], axis=-1))
        return self.layer_norm(x + self.mlp2(x))


class FaceResampler(nn.Module):
    """Version 2 makes tokens of a face's embedding, and lets them attend to CLIP's states."""

    def __init__(self, face_width: int, hidden: int, tokens: int, image_width: int, width: int, depth: int) -> None:
        self.face_width = face_width
        self.tokens = tokens
        self.token_proj: dict[str, Any] = {"0": nn.Linear(face_width, hidden), "2": nn.Linear(hidden, tokens * width)}
        self.token_norm = nn.LayerNorm(width)
        self.perceiver_resampler = Perceiver(image_width, width, width, width, depth, _HEAD_SIZE)

    def __call__(self, face: Tensor, states: Tensor) -> Tensor:
        hidden = ops.gelu(self.token_proj["0"](face))
        tokens = self.token_norm(self.token_proj["2"](hidden).reshape(1, self.tokens, -1))
        return (tokens + self.perceiver_resampler.resample(tokens, states))[0]


class PhotoMaker(nn.Module):
    def __init__(self, vision: ClipVision, width: int, resampler: FaceResampler | None) -> None:
        self.vision_model = vision
        self.visual_projection_2 = nn.Linear(vision.config.hidden_size, width - vision.config.projection_dim, False)
        self.qformer_perceiver = resampler
        self.fuse_module = Fusion(width)
        self.tokens_per_picture = resampler.tokens if resampler else 1

    def __call__(self, words: Tensor, pixels: Tensor, face: Tensor | None) -> Tensor:
        """Fuse one picture into the states of `tokens_per_picture` words. Version 2 needs its `face`'s embedding."""
        vision = self.vision_model
        states = vision.states(pixels)
        if self.qformer_perceiver:
            assert face is not None
            return self.fuse_module(words, self.qformer_perceiver(face, states))
        pooled = vision.post_layernorm(states[:, 0])
        person = ops.concat([vision.visual_projection(pooled), self.visual_projection_2(pooled)], axis=-1)
        return self.fuse_module(words, person)
