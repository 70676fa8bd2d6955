"""Finding a Qwen's vision tower: in its language model's file, or in llama.cpp's mmproj."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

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
    {"merger.ln_q": "merger.norm", "merger.mlp.0": "merger.up", "merger.mlp.2": "merger.down"},
    within("blocks.#.mlp.", "blocks.#.mlp.", {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}),
    # llama.cpp's, which numbers the deepstack's mergers by the layers that they follow
    {"v.patch_embd": "patch_in", "v.position_embd": "positions", "v.patch_embd.weight.1": "second_frame"},
    {"v.post_ln": "merger.norm", "mm.0": "merger.up", "mm.2": "merger.down"},
    within("v.blk.#.", "blocks.#.", {"attn_qkv": "q k v", "attn_out": "out", "ln1": "norm1", "ln2": "norm2"}),
    within("v.blk.#.", "blocks.#.mlp.", {"ffn_gate": "gate", "ffn_up": "up", "ffn_down": "down"}),
    within("v.blk.#.attn_", "blocks.#.", {"q": "q", "k": "k", "v": "v"}),
    within("v.deepstack.#.", "deepstack.#.", {"norm": "norm", "fc1": "up", "fc2": "down"}),
)
_DEEPSTACK = re.compile(r"(?<=^deepstack\.)\d+")
_USUAL_WINDOW = 112  # pixels
_USUAL_PERIOD = 8  # of the layers that see past it
_USUAL_DEEPSTACKS = {27: [8, 16, 24], 24: [5, 11, 17]}  # by the number of layers


@dataclass(frozen=True, kw_only=True)
class VisionComponent(Component):
    """A model may lack it, and then takes no references."""

    flag: str = "llm_vision"
    remedy: ClassVar = "It has no vision tower, so give its language model's mmproj with --llm_vision"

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


def vision_mismatches(networks: Mapping[str, Any], present: Collection[str]) -> Iterator[str]:
    """Say so if a model's tower does not go with its language model."""
    if "vision" in present and "text_encoder" in present:
        tower = networks["vision"].config
        llm = networks["text_encoder"].config
        if tower.out_width != llm.width or bool(tower.window) != (llm.kind == "qwen2_5_vl"):
            yield "its vision tower is that of another language model; check --llm_vision"


def _vision_part(their_tensors: Tensors, source: Part) -> Part:
    """Bring a tower into our names, and size it. `source` has what its file states."""
    tensors = _LAYOUTS.renamed(their_tensors)
    stated = source.config.get("vision_config", {})
    is_windowed = "blocks.0.mlp.gate.weight" in tensors
    activation = "silu" if is_windowed else "gelu_pytorch_tanh"
    numbers = sorted({int(match[0]) for match in map(_DEEPSTACK.search, tensors) if match})
    if is_windowed == bool(numbers) or stated.get("hidden_act", activation) != activation:
        raise ModelError("its vision tower is neither Qwen3-VL's nor Qwen2.5-VL's; check --llm_vision")
    tensors = {_DEEPSTACK.sub(lambda old: str(numbers.index(int(old[0]))), name): x for name, x in tensors.items()}
    patch = tensors["patch_in.weight"].shape[-1]
    tensors["patch_in.weight"] = _summed_over_frames(tensors["patch_in.weight"], tensors.pop("second_frame", None))

    layers = count(tensors, "blocks")
    config = {
        "width": len(tensors["patch_in.weight"]),
        "inner": len(tensors["blocks.0.mlp.up.weight"]),
        "layers": layers,
        "heads": source.metadata.get("clip.vision.attention.head_count") or stated.get("num_heads", VisionConfig.heads),
        "patch": patch,
        "out_width": len(tensors["merger.down.weight"]),
    }
    if is_windowed:
        period = source.metadata.get("clip.vision.n_wa_pattern", _USUAL_PERIOD)
        config["global_layers"] = stated.get("fullatt_block_indexes", list(range(period - 1, layers, period)))
        config["window"] = stated.get("window_size", _USUAL_WINDOW) // patch
        return Part(config | {"deepstack_layers": []}, tensors)

    is_from_llama_cpp = "v.post_ln.weight" in their_tensors
    deepstack = numbers if is_from_llama_cpp else stated.get("deepstack_visual_indexes", _USUAL_DEEPSTACKS.get(layers))
    if not deepstack:
        raise ModelError(f"its vision tower has {layers} layers, and no configuration; give its folder with --llm")
    table_side = math.isqrt(len(tensors["positions.weight"]))
    return Part(config | {"deepstack_layers": deepstack, "table_side": table_side}, tensors)


def _summed_over_frames(weight: Weight, second_frame: Weight | None) -> Weight:
    """The first layer reads two frames, and a picture is shown twice. llama.cpp stores the frames apart."""

    def summed() -> Any:
        values = weight.numpy().astype(np.float32)
        return values.sum(2) if second_frame is None else values + second_frame.numpy().astype(np.float32)

    return derived_weight(weight, (len(weight), 3 * weight.shape[-1] ** 2), F32, summed)
