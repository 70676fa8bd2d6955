"""FLUX.2-klein, 4B and 9B, distilled and base."""

import math
from typing import Any, ClassVar

from sdrt.declarations.settings import Settings
from sdrt.encoders.llm import CHAT
from sdrt.errors import ModelError
from sdrt.families import flux_files
from sdrt.families.flow import LlmFlowFamily
from sdrt.nets.flux import Flux
from sdrt.nets.running import Compile
from sdrt.sampling.defaults import Default
from sdrt.sampling.noise import Array
from sdrt.sampling.shifts import constant_shift, dynamic_shift
from sdrt.text.emphasis import Span
from sdrt.weights import known_keys
from sdrt.weights.catalogue import Match, match_card
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.names import Tensors

_DISTILLED = {"steps": 4, "cfg_scale": 1}
_BASE = {"steps": 50, "cfg_scale": 4}
_WIDTH_9B = 4096
_PADDED_TOKENS = 512


class Klein(LlmFlowFamily):
    name = "flux2-klein"
    transformer_type, layouts = Flux, flux_files.layouts(2)
    signatures: ClassVar = [
        {"double_stream_modulation_img.lin"},
        {"double_stream_modulation_img.linear"},
        {"shared_mod.img"},
    ]
    config_keys: ClassVar = {**LlmFlowFamily.config_keys, "transformer": known_keys.FLUX}
    template = CHAT + "<think>\n\n</think>\n\n"

    @classmethod
    def sizes(cls, tensors: Tensors) -> dict[str, Any]:
        if (found := flux_files.sizes(tensors))["guided"]:
            raise ModelError("it takes guidance as an input, as FLUX.2-dev does, which sdrt does not run. Use klein.")
        return found | {"version": 2, "axes_dims_rope": [found["head_size"] // 4] * 4, "rope_theta": 2000}

    @classmethod
    def likely_card(cls, checkpoint: Checkpoint) -> Match | None:
        """The base models' indexes leave is_distilled out."""
        if checkpoint.index.get("_class_name") != "Flux2KleinPipeline" or checkpoint.index.get("is_distilled"):
            return None
        size = "9b" if checkpoint.parts["transformer"].config["width"] == _WIDTH_9B else "4b"
        return match_card(f"flux2-klein-base-{size}", "its model_index.json")

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.defaults |= _DISTILLED
        if (distilled := self.scheduler_config.get("is_distilled")) is not None:  # both versions have the same shapes
            source = f"since its model_index.json says that it is {'distilled' if distilled else 'not distilled'}"
            stated = _DISTILLED if distilled else _BASE
            self.stated_defaults |= {name: Default(value, source) for name, value in stated.items()}

    def depths(self) -> list[int]:
        """After each of the first three quarters of 36 layers. Some files leave the last quarter out."""
        quarter = 9 if self.llm.config.layers >= 27 else self.llm.config.layers // 4
        return [quarter, 2 * quarter, 3 * quarter]

    def conditions(self, spans: list[Span], settings: Settings) -> tuple[Array, ...]:
        return (self.encode_text(spans, self.depths(), _PADDED_TOKENS),)

    def shift(self, settings: Settings, tokens: int) -> float:
        """Its makers fitted the logarithm at 200 steps and at 10."""
        many, few = 0.00016927 * tokens + 0.45666666, 8.73809524e-5 * tokens + 1.89833333
        usual = many if tokens > 4300 else few + (many - few) * (settings.steps - 10) / 190
        if settings.flow_shift:
            return math.exp(settings.flow_shift)
        return constant_shift(self.scheduler_config) or dynamic_shift(self.scheduler_config, usual)
