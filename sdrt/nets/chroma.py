"""Chroma (Lodestone Rock): FLUX.1's blocks, with all their modulation from one small network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sdrt import nn, ops
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight
from sdrt.nets.blocks import BlockModulation, Modulation
from sdrt.nets.flux import Flux, FluxConfig, FluxState, StreamModulations
from sdrt.nets.layers import TimeEmbedding


@dataclass(frozen=True)
class ChromaConfig(FluxConfig):
    frequencies: int = 64
    approximator_width: int = 5120
    approximator_layers: int = 5

    @property
    def blocks_project_modulation(self) -> bool:
        return False


class Approximator(nn.Module):
    """Makes each vector of modulation from the time and the vector's number."""

    def __init__(self, config: ChromaConfig) -> None:
        width = config.approximator_width
        self.frequencies = config.frequencies
        self.in_proj = nn.Linear(config.frequencies, width)
        self.norms = [nn.RMSNorm(width, 1e-6) for _ in range(config.approximator_layers)]
        self.layers = [TimeEmbedding(width, width) for _ in range(config.approximator_layers)]
        self.out_proj = nn.Linear(width, config.width)

    def __call__(self, sigma: Tensor, vectors: int) -> Tensor:
        size = self.frequencies // 4
        time = ops.broadcast_to(ops.timestep_embedding(1000 * sigma, size), (vectors, size))
        guidance = _sinusoids(np.zeros(vectors), size)
        numbers = _sinusoids(1000 * np.arange(vectors), 2 * size)
        x = self.in_proj(ops.concat([time, guidance, numbers], axis=-1))
        for norm, layer in zip(self.norms, self.layers, strict=True):
            x = x + layer(norm(x))
        return self.out_proj(x)


def _sinusoids(values: np.ndarray, size: int) -> Weight:
    """The angles reach 343,000, so each step is rounded to F32, as it was in training."""
    exponents = np.float32(-math.log(10000)) * np.arange(size // 2, dtype=np.float32) / (size // 2)
    frequencies = np.exp(exponents, dtype=np.float64).astype(np.float32)
    angles = values.astype(np.float32)[:, None] * frequencies
    return Weight(np.concatenate([np.cos(angles), np.sin(angles)], -1), "sinusoids")


class Chroma(Flux):
    """Its condition is a table of vectors: the single blocks', the image's, the text's, and the last layer's."""

    config_class = ChromaConfig
    config: ChromaConfig

    def add_conditioning(self) -> None:
        self.approximator = Approximator(self.config)

    def condition(self, sigma: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, None]:
        return self.approximator(sigma, 3 * self.config.single_layers + 12 * self.config.double_layers + 2), None

    def single_modulation(self, state: FluxState, number: int) -> Modulation:
        return Modulation.split(_side_by_side(state.condition, 3 * number, 3))

    def double_modulation(self, state: FluxState, number: int) -> StreamModulations:
        image = 3 * self.config.single_layers + 6 * number
        text = image + 6 * self.config.double_layers
        return StreamModulations(*(BlockModulation.split(_side_by_side(state.condition, i, 6)) for i in (text, image)))

    def final_modulation(self, state: FluxState) -> tuple[Tensor, Tensor]:
        return state.condition[-1:], state.condition[-2:-1]


def _side_by_side(table: Tensor, first: int, count: int) -> Tensor:
    return table[first : first + count].reshape(1, -1)
