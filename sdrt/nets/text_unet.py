"""Stable Diffusion's UNet (Rombach and others, 2022): diffusers' UNet2DConditionModel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class ImagePrompt(NamedTuple):
    """A prompt's states with an IP-Adapter's tokens, which each cross-attention layer attends to apart."""

    text: Tensor
    tokens: Tensor
    strength: Tensor
    projections: Mapping["Attention", Mapping[str, nn.Linear]]  # to the keys and values of each layer


class Attention(nn.Module):
    """Attends from `x` to `context`. It is self-attention where the two are the same."""

    def __init__(self, width: int, context_width: int, heads: int) -> None:
        self.heads = heads
        self.to_q = nn.Linear(width, width, bias=False)
        self.to_k = nn.Linear(context_width, width, bias=False)
        self.to_v = nn.Linear(context_width, width, bias=False)
        self.to_out = [nn.Linear(width, width)]

    def __call__(self, x: Tensor, context: Tensor | ImagePrompt) -> Tensor:
        q = self.to_q(x)
        text = context.text if isinstance(context, ImagePrompt) else context
        attended = multi_head_attention(q, self.to_k(text), self.to_v(text), self.heads)
        if isinstance(context, ImagePrompt):
            k = context.projections[self]["to_k_ip"](context.tokens)
            v = context.projections[self]["to_v_ip"](context.tokens) * context.strength
            attended = attended + multi_head_attention(q, k, v, self.heads)
        return self.to_out[0](attended)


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


def added_embedding(values: Mapping[str, Any], config: TextUNetConfig) -> TimeEmbedding | None:
    """Make the layers that embed SDXL's pooled text and sizes."""
    if values.get("addition_embed_type") != "text_time":
        return None
    return TimeEmbedding(config.projection_class_embeddings_input_dim or 0, config.time_width)


def embed_conditions(network: Any, timestep: Tensor, conditions: Mapping[str, Tensor]) -> Tensor:
    """Embed the timestep and what joins it, with the layers of a `TextUNet` or a ControlNet."""
    config = network.config
    sinusoids = config.sinusoids(timestep, config.block_out_channels[0])
    if network.time_embedding.cond_proj:
        guidance = conditions["guidance"] * 1000
        guidance = ops.timestep_embedding(guidance, config.time_cond_proj_dim, shift=1, cos_first=False)
        sinusoids = sinusoids + network.time_embedding.cond_proj(guidance)
    embedding = network.time_embedding(sinusoids)

    if network.add_embedding and config.addition_time_embed_dim:
        pooled = conditions["pooled"]
        sizes = config.sinusoids(conditions["sizes"], config.addition_time_embed_dim)
        added = ops.concat([pooled, sizes.reshape(len(pooled), -1)], axis=1)
        embedding = embedding + network.add_embedding(added)
    return embedding


class TextUNet(UNet):
    """Denoises latents, with cross-attention to a prompt."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(TextUNetConfig, values)
        config.check_blocks("CrossAttn")
        super().__init__(config, lambda level: SpatialTransformer(config, level), [SpatialTransformer(config, -1)])
        self.add_embedding = added_embedding(values, config)

    def embed(self, sample: Tensor, timestep: Tensor, conditions: Mapping[str, Tensor]) -> UNetState:
        """Embed the sample, the timestep and the conditions, which are:

        context: the prompt's states, as (batch, tokens, width).
        pooled, sizes: for SDXL, the pooled text and six sizes for each sample.
        guidance: for a latent consistency model.
        """
        return self.embed_sample(sample, embed_conditions(self, timestep, conditions), conditions["context"])

    def cross_attentions(self) -> list[Attention]:
        """List the layers that attend to the prompt, in the order of IP-Adapters' files: down, up and middle."""
        stacks = [*self.down_blocks, *self.up_blocks, self.mid_block]
        transformers: list[Any] = [each for stack in stacks for each in stack.attentions]
        return [each.attn2 for transformer in transformers for each in transformer.transformer_blocks]
