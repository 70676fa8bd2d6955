"""CLIP's encoders (Radford and others, 2021): transformers' CLIPTextModel and CLIPVisionModelWithProjection."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sdrt import nn, ops
from sdrt.errors import ModelError
from sdrt.graph.blocks import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import multi_head_attention, to_tokens

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"quick_gelu": ops.quick_gelu, "gelu": ops.gelu}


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
    image_size: int = 224  # this and the next are the image encoder's
    patch_size: int = 14


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def __call__(self, x: Tensor, causal: bool) -> Tensor:
        q = self.q_proj(x)
        k = self.k_proj(x)
        v = self.v_proj(x)
        return self.out_proj(multi_head_attention(q, k, v, self.heads, causal))


class Layer(nn.Module):
    def __init__(self, config: ClipConfig) -> None:
        self.layer_norm1 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.layer_norm2 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = Attention(config.hidden_size, config.num_attention_heads)
        self.mlp = {
            "fc1": nn.Linear(config.hidden_size, config.intermediate_size),
            "fc2": nn.Linear(config.intermediate_size, config.hidden_size),
        }
        self.activation = _ACTIVATIONS[config.hidden_act]

    def __call__(self, x: Tensor, causal: bool = True) -> Tensor:
        with block("clip"):
            x = x + self.self_attn(self.layer_norm1(x), causal)
            h = self.mlp["fc1"](self.layer_norm2(x))
            return x + self.mlp["fc2"](self.activation(h))


class Clip(nn.Module):
    """Encodes rows of token ids.

    normed: its hidden states pass through the final norm.
    projected: its pooled vector is projected.
    """

    def __init__(self, values: Mapping[str, Any], normed: bool = True, projected: bool = False) -> None:
        self.config = config = from_json(ClipConfig, values)
        self.normed = normed
        if config.hidden_act not in _ACTIVATIONS:
            known = " and ".join(_ACTIVATIONS)
            raise ModelError(f"the text encoder's activation is {config.hidden_act!r}; sdrt runs {known}")

        width = config.hidden_size
        self.embeddings = {
            "token_embedding": nn.Embedding(config.vocab_size, width),
            "position_embedding": nn.Embedding(config.max_position_embeddings, width),
        }
        self.encoder = {"layers": [Layer(config) for _ in range(config.num_hidden_layers)]}
        self.final_layer_norm = nn.LayerNorm(width, config.layer_norm_eps) if normed or projected else None
        self.text_projection = nn.Linear(width, config.projection_dim, bias=False) if projected else None

    def __call__(
        self, ids: Tensor, keep: Tensor, learned: Tensor, end: Tensor, depth: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return the hidden states after `depth` layers, and the pooled vector.

        Where `keep` is 0, the vector in `learned` takes the token's place (textual inversion).
        The pooled vector is read at position `end` of the first row.
        """
        x = self.embeddings["token_embedding"](ids)  # (rows, tokens, width)
        x = x * keep[..., None] + learned
        x = x + self.embeddings["position_embedding"].weight

        hidden_states = [x]
        for layer in self.encoder["layers"]:
            x = layer(x)
            hidden_states.append(x)
        states = hidden_states[depth]
        if not self.final_layer_norm:
            return states, None

        pooled = self.final_layer_norm(x[0][end])
        if self.text_projection:
            pooled = self.text_projection(pooled)
        if self.normed:
            states = self.final_layer_norm(states)
        return states, pooled


class ClipVision(nn.Module):
    """Encodes pictures of `image_size` pixels each way."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(ClipConfig, values)
        width = config.hidden_size
        patch = config.patch_size
        self.embeddings: dict[str, Any] = {
            "class_embedding": nn.placeholder(width),
            "patch_embedding": nn.Conv2d(3, width, patch, stride=patch, bias=False),
            "position_embedding": nn.Embedding((config.image_size // patch) ** 2 + 1, width),
        }
        self.pre_layrnorm = nn.LayerNorm(width, config.layer_norm_eps)  # so spelt in the files
        self.encoder = {"layers": [Layer(config) for _ in range(config.num_hidden_layers)]}
        self.post_layernorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.visual_projection = nn.Linear(width, config.projection_dim, bias=False)

    def states(self, pixels: Tensor, depth: int | None = None) -> Tensor:
        """Return one picture's states after the layers up to `depth`."""
        patches = to_tokens(self.embeddings["patch_embedding"](pixels))
        x = ops.concat([self.embeddings["class_embedding"].reshape(1, 1, -1), patches], axis=1)
        x = self.pre_layrnorm(x + self.embeddings["position_embedding"].weight)
        for layer in self.encoder["layers"][:depth]:
            x = layer(x, causal=False)
        return x

    def __call__(self, pixels: Tensor, pooled: bool) -> Tensor:
        """Return one picture's `pooled` vector, or else its states before the last layer."""
        if pooled:
            return self.visual_projection(self.post_layernorm(self.states(pixels)[:, 0]))
        return self.states(pixels, -1)
