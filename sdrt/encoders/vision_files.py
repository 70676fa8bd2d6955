"""Finding Qwen3-VL's vision tower: in its language model's file, or in llama.cpp's mmproj."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.dtypes import F32
from sdrt.graph.weight import Weight, derived_weight
from sdrt.nets.vision_tower import VisionConfig, VisionTower
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count, under
from sdrt.weights.parts import Component

_PREFIXES = ("model.visual.", "visual.")
_MERGER = {"norm": "norm", "linear_fc1": "up", "linear_fc2": "down"}
_LAYOUTS = Layouts(
    # transformers'
    {"patch_embed.proj": "patch_in", "pos_embed": "positions"},
    within("blocks.#.", "blocks.#.", {"attn.qkv": "q k v", "attn.proj": "out"}),
    within("blocks.#.mlp.", "blocks.#.mlp.", {"linear_fc1": "up", "linear_fc2": "down"}),
    within("merger.", "merger.", _MERGER),
    within("deepstack_merger_list.#.", "deepstack.#.", _MERGER),
    # llama.cpp's, which numbers the deepstack's mergers by the layers that they follow
    {"v.patch_embd": "patch_in", "v.position_embd": "positions", "v.patch_embd.weight.1": "second_frame"},
    {"v.post_ln": "merger.norm", "mm.0": "merger.up", "mm.2": "merger.down"},
    within("v.blk.#.", "blocks.#.", {"attn_qkv": "q k v", "attn_out": "out", "ln1": "norm1", "ln2": "norm2"}),
    within("v.blk.#.", "blocks.#.mlp.", {"ffn_up": "up", "ffn_down": "down"}),
    within("v.deepstack.#.", "deepstack.#.", {"norm": "norm", "fc1": "up", "fc2": "down"}),
)
_DEEPSTACK = re.compile(r"(?<=^deepstack\.)\d+")
_USUAL_DEEPSTACKS = {27: [8, 16, 24], 24: [5, 11, 17]}  # by the number of layers


@dataclass(frozen=True, kw_only=True)
class VisionComponent(Component):
    """A model may lack it, and then takes no references."""

    flag: str = "llm_vision"

    @staticmethod
    def is_in(part: Part) -> bool:
        return bool(under(part.tensors, *_PREFIXES))

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part | None:
        part = checkpoint.part(name)
        if "deepstack_layers" in part.config:  # one of ours
            return part
        source = part if part.tensors else checkpoint.part("text_encoder")
        tensors = under(source.tensors, *_PREFIXES) or part.tensors
        return _vision_part(tensors, source) if tensors else None

    def build(self, config: Mapping[str, Any]) -> VisionTower | None:
        return VisionTower(config) if config else None


def _vision_part(their_tensors: Tensors, source: Part) -> Part:
    """Bring a tower into our names, and size it. `source` has what its file states."""
    tensors = _LAYOUTS.renamed(their_tensors)
    stated = source.config.get("vision_config", {})
    numbers = sorted({int(match[0]) for match in map(_DEEPSTACK.search, tensors) if match})
    if not numbers or stated.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise ModelError("its vision tower is not Qwen3-VL's; check --llm_vision")
    tensors = {_DEEPSTACK.sub(lambda old: str(numbers.index(int(old[0]))), name): x for name, x in tensors.items()}
    patch = tensors["patch_in.weight"].shape[-1]
    tensors["patch_in.weight"] = _summed_over_frames(tensors["patch_in.weight"], tensors.pop("second_frame", None))

    layers = count(tensors, "blocks")
    is_from_llama_cpp = "v.post_ln.weight" in their_tensors
    table_size, width = tensors["positions.weight"].shape
    config = {
        "width": width,
        "inner": len(tensors["blocks.0.mlp.up.weight"]),
        "layers": layers,
        "heads": source.metadata.get("clip.vision.attention.head_count") or stated.get("num_heads", VisionConfig.heads),
        "patch": patch,
        "table_side": math.isqrt(table_size),
        "out_width": len(tensors["merger.down.weight"]),
        "deepstack_layers": numbers if is_from_llama_cpp else stated.get("deepstack_visual_indexes"),
    }
    if not config["deepstack_layers"] and layers not in _USUAL_DEEPSTACKS:
        raise ModelError(f"its vision tower has {layers} layers, and no configuration; give its folder with --llm")
    config["deepstack_layers"] = config["deepstack_layers"] or _USUAL_DEEPSTACKS[layers]
    return Part(config, tensors)


def _summed_over_frames(weight: Weight, second_frame: Weight | None) -> Weight:
    """The first layer reads two frames, and a picture is shown twice. llama.cpp stores the frames apart."""

    def summed() -> Any:
        values = weight.numpy().astype(np.float32)
        return values.sum(2) if second_frame is None else values + second_frame.numpy().astype(np.float32)

    return derived_weight(weight, (len(weight), 3 * weight.shape[-1] ** 2), F32, summed)
