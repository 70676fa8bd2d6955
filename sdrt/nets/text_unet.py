"""Stable Diffusion's UNet, which attends to a prompt (Rombach and others, 2022): diffusers' UNet2DConditionModel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt import nn, ops
from sdrt.graph.node import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding, from_tokens, multi_head, to_tokens
from sdrt.nets.unet import UNet, UNetConfig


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
    def __init__(self, width: int, source_width: int, heads: int) -> None:
        self.to_q, self.heads = nn.Linear(width, width, bias=False), heads
        self.to_k, self.to_v = (nn.Linear(source_width, width, bias=False) for _ in range(2))
        self.to_out = [nn.Linear(width, width)]

    def __call__(self, x: Tensor, source: Tensor) -> Tensor:
        return self.to_out[0](multi_head(self.to_q(x), self.to_k(source), self.to_v(source), self.heads))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        self.net = {"0.proj": nn.Linear(width, 8 * width), "2": nn.Linear(4 * width, width)}

    def __call__(self, x: Tensor) -> Tensor:
        return self.net["2"](ops.glu(self.net["0.proj"](x), "gelu"))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int) -> None:
        self.norm1, self.attn1 = nn.LayerNorm(width), Attention(width, width, heads)
        self.norm2, self.attn2 = nn.LayerNorm(width), Attention(width, context_width, heads)
        self.norm3, self.ff = nn.LayerNorm(width), FeedForward(width)

    def __call__(self, x: Tensor, context: Tensor) -> Tensor:
        with block("transformer"):
            h = self.norm1(x)
            x += self.attn1(h, h)
            x += self.attn2(self.norm2(x), context)
            return x + self.ff(self.norm3(x))


class PixelTransformer(nn.Module):
    def __init__(self, c: TextUNetConfig, level: int) -> None:
        width = c.block_out_channels[level]
        heads, depth = (
            x if isinstance(x, int) else x[level] for x in (c.attention_head_dim, c.transformer_layers_per_block)
        )
        self.norm = nn.GroupNorm(c.norm_num_groups, width, 1e-6)
        self.proj_in, self.proj_out = nn.Linear(width, width), nn.Linear(width, width)  # 1×1 convolutions in SD 1
        self.transformer_blocks = [TransformerBlock(width, c.cross_attention_dim, heads) for _ in range(depth)]

    def __call__(self, x: Tensor, context: Tensor) -> Tensor:
        h = self.proj_in(to_tokens(self.norm(x)))
        for layer in self.transformer_blocks:
            h = layer(h, context)
        return from_tokens(self.proj_out(h) + to_tokens(x), *x.shape[2:])


class TextUNet(UNet):
    def __init__(self, config: Mapping[str, Any]) -> None:
        added = config.get("addition_embed_type") == "text_time"
        self.config = c = from_json(TextUNetConfig, config)
        c.check_blocks("CrossAttn")
        super().__init__(c, lambda level: PixelTransformer(c, level), [PixelTransformer(c, -1)])
        self.add_embedding = (
            TimeEmbedding(c.projection_class_embeddings_input_dim or 0, c.time_width) if added else None
        )

    def __call__(self, x: Tensor, timestep: Tensor, given: Mapping[str, Tensor]) -> Tensor:
        """`given` has the context (batch, tokens, width); for SDXL also the pooled text and six sizes; and for a
        latent consistency model, the guidance."""
        c = self.config
        waves = c.waves(timestep, c.block_out_channels[0])
        if self.time_embedding.cond_proj and c.time_cond_proj_dim:
            guidance = ops.timestep_embedding(given["guidance"] * 1000, c.time_cond_proj_dim, shift=1, cos_first=False)
            waves += self.time_embedding.cond_proj(guidance)
        embedding = self.time_embedding(waves)
        if self.add_embedding and c.addition_time_embed_dim:
            sizes = c.waves(given["sizes"], c.addition_time_embed_dim).reshape(len(x), -1)
            embedding += self.add_embedding(ops.concat([given["pooled"], sizes], 1))
        return self.body(x, embedding, given["context"])
