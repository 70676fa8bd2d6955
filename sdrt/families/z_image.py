"""Z-Image and Z-Image Turbo."""

from typing import Any, ClassVar

from sdrt.declarations.settings import Settings
from sdrt.encoders.llm import CHAT
from sdrt.families.flow import LlmFlowFamily
from sdrt.nets.running import Compile
from sdrt.nets.z_image import ZImage
from sdrt.sampling.defaults import Default
from sdrt.sampling.shifts import constant_shift, dynamic_shift, mu_by_size
from sdrt.weights import known_keys
from sdrt.weights.catalogue import Match, match_card, noted_match
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count

_TURBO_SHIFT = 3
_BASE_SHIFT = 6
_ENDS = {
    **dict.fromkeys(["x_embedder", "all_x_embedder.2-1"], "image_in"),
    "cap_embedder.0": "text_norm",
    "cap_embedder.1": "text_in",
    "t_embedder.mlp.0": "time_in.linear_1",
    "t_embedder.mlp.2": "time_in.linear_2",
}
_FINAL = {"linear": "image_out", "adaLN_modulation.1": "final_scale"}
_ATTENTION = {"qkv": "q k v", "out": "out", "q_norm": "q_norm", "k_norm": "k_norm"}
_DIFFUSERS_ATTENTION = {
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "out",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}
_BLOCK = {
    **within("attention.", "attn.", _ATTENTION | _DIFFUSERS_ATTENTION),
    **within("feed_forward.", "mlp.", {"w1": "gate", "w2": "down", "w3": "up"}),
    "adaLN_modulation.0": "mod",
}


class ZImageFamily(LlmFlowFamily):
    name = "z-image"
    transformer_type = ZImage
    layouts = Layouts(
        _ENDS,
        *(within(prefix, "", _FINAL) for prefix in ("final_layer.", "all_final_layer.2-1.")),
        *(within(f"{name}.#.", f"{name}.#.", _BLOCK) for name in ("layers", "noise_refiner", "context_refiner")),
    )
    signatures: ClassVar = [{"noise_refiner.0.ffn_norm2", text} for text in ("cap_embedder.1", "text_in")]
    config_keys: ClassVar = {**LlmFlowFamily.config_keys, "transformer": known_keys.Z_IMAGE}
    template = CHAT
    weights_have_effect = False  # its first layer norms each token's state

    @classmethod
    def sizes(cls, tensors: Tensors) -> dict[str, Any]:
        size = len(tensors["layers.0.attn.q_norm.weight"])
        return {
            **dict(zip(("width", "text_width"), tensors["text_in.weight"].shape, strict=True)),
            **dict(zip(("time_width", "time_inner"), tensors["time_in.linear_2.weight"].shape, strict=True)),
            "inner": len(tensors["layers.0.mlp.up.weight"]),
            "head_size": size,
            "layers": count(tensors, "layers"),
            "refiner_layers": count(tensors, "noise_refiner"),
            "channels": len(tensors["image_out.weight"]),
            "axes_dims": [size * share // 8 for share in (2, 3, 3)],
        }

    @classmethod
    def likely_card(cls, checkpoint: Checkpoint) -> Match | None:
        """Turbo has the base model's shapes, but another shift."""
        if checkpoint.parts.get("scheduler", Part()).config.get("shift") == _TURBO_SHIFT:
            return match_card("z-image-turbo", "its scheduler's shift")
        return None

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.defaults |= {"steps": 50, "cfg_scale": 5}
        if not self.scheduler_config.get("use_dynamic_shifting"):
            self.stated_defaults["shift"] = self._constant_shift()

    def _constant_shift(self) -> Default:
        if stated := constant_shift(self.scheduler_config):
            return Default(stated, "from its scheduler")
        match = noted_match(self.scheduler_config)
        if match and (published := constant_shift(match.card.parts.get("scheduler", {}))):
            return Default(published, match.source)
        return Default(_BASE_SHIFT, f"usual for {self.name}")

    def depths(self) -> list[int]:
        return [self.llm.config.layers - 1]

    def shift(self, settings: Settings, tokens: int) -> float:
        if settings.flow_shift:
            return settings.flow_shift
        if constant := self.stated_defaults.get("shift"):
            return float(constant.value)
        return dynamic_shift(self.scheduler_config, mu_by_size(self.scheduler_config, tokens))
