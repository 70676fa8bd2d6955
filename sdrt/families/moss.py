"""MOSS-Image, Base and SFT."""

from typing import Any, ClassVar

from sdrt.declarations.settings import Settings
from sdrt.encoders.llm import CHAT
from sdrt.families.flow import LlmFlowFamily
from sdrt.nets.moss import Moss
from sdrt.nets.running import Compile
from sdrt.sampling.shifts import constant_shift
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count

_SKIPPED_BLOCK = 22
_ENDS = {
    "video_embedder": "image_in",
    "time_embedding.0": "time_in.linear_1",
    "time_embedding.2": "time_in.linear_2",
    "shared_block_modulation": "modulation",
    "text_embedder.proj": "text_in",
    "video_head_modulation": "final_modulation",
    "final_norm_video": "final_norm",
    "final_linear_video": "image_out",
}
_NORMS = {"norm1": "norm1", "norm2": "norm2", "q_norm": "attn.q_norm", "k_norm": "attn.k_norm"}
_LAYERS = {
    "qkv": "attn.q attn.k attn.v",
    **{x: f"attn.{x}" for x in "qkv"},
    **dict.fromkeys(["o", "proj"], "attn.out"),
    "ffn_up_gate": "mlp.up mlp.gate",
    **{f"ffn_{x}": f"mlp.{x}" for x in ("up", "gate", "down")},
}


class MossImage(LlmFlowFamily):
    name = "moss-image"
    transformer_type = Moss
    layouts = Layouts(
        _ENDS,
        within("text_embedder.blocks.#.", "text_layers.#.", _NORMS | _LAYERS),
        within("layers.#.", "layers.#.", _NORMS),
        within("layers.#.proj.", "layers.#.", _LAYERS),
    )
    signatures: ClassVar = [
        {"shared_block_modulation", "layers.0.proj.ffn_up_gate"},
        {"modulation", "final_modulation"},
    ]
    config_keys: ClassVar = {
        **LlmFlowFamily.config_keys,
        "transformer": known_keys.MOSS,
        "scheduler": known_keys.MOSS_SCHEDULER,
    }
    vocabulary_source = "OpenMOSS-Team/MOSS-Image-Base", "tokenizer/tokenizer.json"
    llm_kind = "qwen3_5"
    template = CHAT + "<think>\n"

    @classmethod
    def sizes(cls, tensors: Tensors) -> dict[str, Any]:
        return {
            "width": len(tensors["image_in.weight"]),
            "inner": len(tensors["layers.0.mlp.up.weight"]),
            "head_size": len(tensors["layers.0.attn.q_norm.weight"]),
            "layers": count(tensors, "layers"),
            "text_layers": count(tensors, "text_layers"),
            "text_width": tensors["text_in.weight"].shape[1],
            "channels": len(tensors["image_out.weight"]),
            "frequencies": tensors["time_in.linear_1.weight"].shape[1],
        }

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.defaults |= {"steps": 50, "cfg_scale": 3, "scheduler": "moss"}

    def depths(self) -> list[int]:
        return [self.llm.config.layers]

    def shift(self, settings: Settings, tokens: int) -> float:
        return settings.flow_shift or constant_shift(self.scheduler_config) or 5

    def negative_arguments(self) -> tuple[Any, ...]:
        return (_SKIPPED_BLOCK,)
