"""Stable Diffusion's UNet (Rombach and others, 2022): diffusers' UNet2DConditionModel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding, from_tokens, multi_head_attention, to_tokens
from sdrt.nets.unet import UNet, UNetConfig, UNetState


@dataclass(frozen=True)
class TextUNetConfig(UNetConfig):
    in_channels: int = 4
    out_channels: int = 4
    block_out_channels: Sequence[int] = (320, 640, 1280, 1280)
    down_block_types: Sequence[str] = ("CrossAttnDownBlock2D",) * 3 + ("DownBlock2D",)
    up_block_types: Sequence[str] = ("UpBlock2D",) + ("CrossAttnUpBlock2D",) * 3
    cross_attention_dim: int = 1280
    attention_head_dim: int | Sequence[int] = 8  # despite its name, the number of heads
    transformer_layers_per_block: int | Sequence[int] = 1
    addition_time_embed_dim: int | None = None  # this and the next are SDXL's
    projection_class_embeddings_input_dim: int | None = None


class Attention(nn.Module):
    """Attends from `x` to `context`. It is self-attention where the two are the same."""

    def __init__(self, width: int, context_width: int, heads: int) -> None:
        self.heads = heads
        self.to_q = nn.Linear(width, width, bias=False)
        self.to_k = nn.Linear(context_width, width, bias=False)
        self.to_v = nn.Linear(context_width, width, bias=False)
        self.to_out = [nn.Linear(width, width)]

    def __call__(self, x: Tensor, context: Tensor) -> Tensor:
        q = self.to_q(x)
        k = self.to_k(context)
        v = self.to_v(context)
        return self.to_out[0](multi_head_attention(q, k, v, self.heads))


class FeedForward(nn.Module):
    """A GEGLU layer. One projection gives both the values and their gates."""

    def __init__(self, width: int) -> None:
        self.net = {
            "0.proj": nn.Linear(width, 8 * width),
            "2": nn.Linear(4 * width, width),
        }

    def __call__(self, x: Tensor) -> Tensor:
        hidden = ops.glu(self.net["0.proj"](x), "gelu")
        return self.net["2"](hidden)


class TransformerBlock(nn.Module):
    """Self-attention, cross-attention to the prompt, and a feed-forward layer."""

    def __init__(self, width: int, context_width: int, heads: int) -> None:
        self.norm1 = nn.LayerNorm(width)
        self.attn1 = Attention(width, width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.attn2 = Attention(width, context_width, heads)
        self.norm3 = nn.LayerNorm(width)
        self.ff = FeedForward(width)

    def __call__(self, x: Tensor, context: Tensor) -> Tensor:
        with block("transformer"):
            h = self.norm1(x)
            x = x + self.attn1(h, h)
            x = x + self.attn2(self.norm2(x), context)
            return x + self.ff(self.norm3(x))


def _at_level(setting: int | Sequence[int], level: int) -> int:
    return setting if isinstance(setting, int) else setting[level]


class SpatialTransformer(nn.Module):
    """Transformer blocks with a token for each pixel: diffusers' Transformer2DModel."""

    def __init__(self, config: TextUNetConfig, level: int) -> None:
        width = config.block_out_channels[level]
        heads = _at_level(config.attention_head_dim, level)
        depth = _at_level(config.transformer_layers_per_block, level)
        self.norm = nn.GroupNorm(config.norm_num_groups, width, 1e-6)
        self.proj_in = nn.Linear(width, width)  # this and the next are 1×1 convolutions in SD 1
        self.proj_out = nn.Linear(width, width)
        self.transformer_blocks = [TransformerBlock(width, config.cross_attention_dim, heads) for _ in range(depth)]

    def __call__(self, x: Tensor, context: Tensor) -> Tensor:
        _, _, height, width = x.shape
        h = self.proj_in(to_tokens(self.norm(x)))  # (batch, pixels, channels)
        for transformer_block in self.transformer_blocks:
            h = transformer_block(h, context)
        h = self.proj_out(h) + to_tokens(x)
        return from_tokens(h, height, width)


class TextUNet(UNet):
    """Denoises latents, with cross-attention to a prompt."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(TextUNetConfig, values)
        config.check_blocks("CrossAttn")
        super().__init__(
            config,
            make_attention=lambda level: SpatialTransformer(config, level),
            mid_attentions=[SpatialTransformer(config, -1)],
        )
        self.add_embedding = None
        if values.get("addition_embed_type") == "text_time":  # SDXL
            in_features = config.projection_class_embeddings_input_dim or 0
            self.add_embedding = TimeEmbedding(in_features, config.time_width)

    def embed(self, sample: Tensor, timestep: Tensor, conditions: Mapping[str, Tensor]) -> UNetState:
        """Embed the sample, the timestep and the conditions, which are:

        context: the prompt's states, as (batch, tokens, width).
        pooled, sizes: for SDXL, the pooled text and six sizes for each sample.
        guidance: for a latent consistency model.
        """
        config = self.config
        sinusoids = config.sinusoids(timestep, config.block_out_channels[0])
        if self.time_embedding.cond_proj and config.time_cond_proj_dim:
            guidance = conditions["guidance"] * 1000
            guidance = ops.timestep_embedding(guidance, config.time_cond_proj_dim, shift=1, cos_first=False)
            sinusoids = sinusoids + self.time_embedding.cond_proj(guidance)
        embedding = self.time_embedding(sinusoids)

        if self.add_embedding and config.addition_time_embed_dim:
            sizes = config.sinusoids(conditions["sizes"], config.addition_time_embed_dim)
            sizes = sizes.reshape(len(sample), -1)
            added = ops.concat([conditions["pooled"], sizes], axis=1)
            embedding = embedding + self.add_embedding(added)
        return self.embed_sample(sample, embedding, conditions["context"])
