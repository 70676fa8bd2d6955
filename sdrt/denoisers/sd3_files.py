"""The layouts of Stable Diffusion 3's transformer, original and diffusers', and its sizes."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sdrt.denoisers import flow, flux_files
from sdrt.nets.sd3 import Sd3, Sd3Config
from sdrt.weights import known_keys
from sdrt.weights.known_keys import fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count
from sdrt.weights.parts import HEAD_SIZE
from sdrt.weights.vetting import Keys

_KEYS = Keys(
    obeyed=f"{fields_of(Sd3Config)} in_channels out_channels num_attention_heads joint_attention_dim "
    "caption_projection_dim pooled_projection_dim",
    harmless="sample_size",
    only={"patch_size": (2,), "qk_norm": ("rms_norm", None)},
    counted={"num_layers": "layers", "attention_head_dim": "head_size", "pos_embed_max_size": "table_side"},
    library=known_keys.DIFFUSERS,
)

_ORIGINAL_ATTENTION = {"qkv": "q k v", "proj": "out", "ln_q": "q_norm", "ln_k": "k_norm"}
_ORIGINAL_STREAM = {
    **{"adaLN_modulation.1": "mod", "mlp.fc1": "mlp.up", "mlp.fc2": "mlp.down"},
    **within("attn.", "attn.", _ORIGINAL_ATTENTION),
    **within("attn2.", "attn2.", _ORIGINAL_ATTENTION),
}
_ORIGINAL = {
    **{"x_embedder.proj": "img_in", "pos_embed": "positions.weight", "context_embedder": "txt_in"},
    **within("t_embedder.mlp.", "time_in.", {"0": "linear_1", "2": "linear_2"}),
    **within("y_embedder.mlp.", "vector_in.", {"0": "linear_1", "2": "linear_2"}),
    **within("joint_blocks.#.x_block.", "blocks.#.img.", _ORIGINAL_STREAM),
    **within("joint_blocks.#.context_block.", "blocks.#.txt.", _ORIGINAL_STREAM),
    **{"final_layer.linear": "img_out", "final_layer.adaLN_modulation.1": "final_shift final_scale"},
}
_DIFFUSERS = {
    **{"pos_embed.proj": "img_in", "pos_embed.pos_embed": "positions.weight"},
    **flux_files.diffusers_ends("time_text_embed"),
    **flux_files.diffusers_double_blocks("blocks", "mlp.up"),
    **within("transformer_blocks.#.attn2.", "blocks.#.img.attn2.", flow.DIFFUSERS_ATTENTION),
}


def _sizes(tensors: Tensors) -> dict[str, Any]:
    width, text_width = tensors["txt_in.weight"].shape
    layers = count(tensors, "blocks")
    norm = tensors.get("blocks.0.img.attn.q_norm.weight")
    return {
        "width": width,
        "inner": len(tensors["blocks.0.img.mlp.up.weight"]),
        "head_size": HEAD_SIZE if norm is None else len(norm),
        "layers": layers,
        "text_width": text_width,
        "pooled_width": tensors["vector_in.linear_1.weight"].shape[1],
        "channels": len(tensors["img_out.weight"]),
        "table_side": math.isqrt(len(tensors["positions.weight"])),
        "normed": norm is not None,
        "dual_attention_layers": [i for i in range(layers) if f"blocks.{i}.img.attn2.q.weight" in tensors],
    }


@dataclass(frozen=True, kw_only=True)
class _Sd3Component(flow.TransformerComponent):
    def layouts_for(self, names: Collection[str]) -> Layouts:
        """The last block's text has only a shift and a scale, in one order or the other."""
        last = max(count(names, blocks) for blocks in ("joint_blocks", "transformer_blocks", "blocks")) - 1
        modulation = {
            f"joint_blocks.{last}.context_block.adaLN_modulation.1": "text_shift text_scale",
            f"transformer_blocks.{last}.norm1_context.linear": "text_scale text_shift",
        }
        return self.layouts.extended(within("", f"blocks.{last}.", modulation))

    def shape_of(self, name: str, tensors: Tensors) -> tuple[int, ...]:
        """The convolution that embeds patches is a matrix, and the table has a row for each position."""
        width = len(tensors["txt_in.weight"])
        shapes = {"img_in.weight": (width, tensors[name].size // width)}
        shapes["positions.weight"] = (tensors[name].size // width, width)
        return shapes.get(name, tensors[name].shape)


TRANSFORMER = _Sd3Component(
    network=Sd3,
    layouts=Layouts(_ORIGINAL, _DIFFUSERS),
    signatures=[
        {"joint_blocks.0.x_block.attn.qkv", "y_embedder.mlp.0"},
        {"pos_embed.proj", "time_text_embed.text_embedder.linear_1"},
        {"positions", "vector_in.linear_1"},
    ],
    sizes=_sizes,
    keys=_KEYS,
)
