"""CLIP's text encoder (Radford and others, 2021): transformers' CLIPTextModel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sdrt import nn, ops
from sdrt.errors import ModelError
from sdrt.graph.node import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import multi_head

_ACTIVATIONS = {"quick_gelu": ops.quick_gelu, "gelu": ops.gelu}


@dataclass(frozen=True)
class ClipConfig:
    vocab_size: int = 49408
    max_position_embeddings: int = 77
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5
    projection_dim: int = 512
    pruned_layers: int = 0  # last layers that the file leaves out, because the model never runs them


class Layer(nn.Module):
    def __init__(self, c: ClipConfig) -> None:
        width, self.config = c.hidden_size, c
        self.layer_norm1, self.layer_norm2 = (nn.LayerNorm(width, c.layer_norm_eps) for _ in range(2))
        self.self_attn = {f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")}
        self.mlp = {"fc1": nn.Linear(width, c.intermediate_size), "fc2": nn.Linear(c.intermediate_size, width)}

    def __call__(self, x: Tensor) -> Tensor:
        with block("clip"):
            h = self.layer_norm1(x)
            q, k, v = (self.self_attn[f"{name}_proj"](h) for name in "qkv")
            x += self.self_attn["out_proj"](multi_head(q, k, v, self.config.num_attention_heads, causal=True))
            return x + self.mlp["fc2"](_ACTIVATIONS[self.config.hidden_act](self.mlp["fc1"](self.layer_norm2(x))))


class Clip(nn.Module):
    def __init__(self, config: Mapping[str, Any], normed: bool = True, projected: bool = False) -> None:
        """`normed`: its states pass through the final norm. `projected`: its pooled vector is projected."""
        self.config, self.normed = (c := from_json(ClipConfig, config)), normed
        if c.hidden_act not in _ACTIVATIONS:
            raise ModelError(
                f"the text encoder's activation is {c.hidden_act!r}; sdrt runs {' and '.join(_ACTIVATIONS)}"
            )
        self.embeddings = {
            "token_embedding": nn.Embedding(c.vocab_size, c.hidden_size),
            "position_embedding": nn.Embedding(c.max_position_embeddings, c.hidden_size),
        }
        self.encoder = {"layers": [Layer(c) for _ in range(c.num_hidden_layers)]}
        self.final_layer_norm = nn.LayerNorm(c.hidden_size, c.layer_norm_eps) if normed or projected else None
        self.text_projection = nn.Linear(c.hidden_size, c.projection_dim, bias=False) if projected else None

    def __call__(
        self, ids: Tensor, keep: Tensor, learned: Tensor, end: Tensor, depth: int
    ) -> tuple[Tensor, Tensor | None]:
        """The states after `depth` layers, and the pooled vector, which is read at position `end` of the first row.

        Where `keep` is 0, the vector in `learned` takes the token's place.
        """
        tokens, positions = self.embeddings.values()
        states = [tokens(ids) * keep[..., None] + learned + positions.weight]
        for layer in self.encoder["layers"]:
            states.append(layer(states[-1]))
        if not self.final_layer_norm:
            return states[depth], None
        last = self.final_layer_norm(states[-1][0][end])
        pooled = self.text_projection(last) if self.text_projection else last
        return self.final_layer_norm(states[depth]) if self.normed else states[depth], pooled
