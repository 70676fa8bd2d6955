"""FLUX.2-klein, 4B and 9B, distilled and base."""

import math
from typing import Any, ClassVar

from sdrt.errors import ModelError
from sdrt.families import flux_files
from sdrt.families.flow import LlmFlowFamily
from sdrt.families.llm_prompts import CHAT
from sdrt.families.running import Compile
from sdrt.nets.flux import Flux
from sdrt.sampling.noise import Array
from sdrt.settings import Settings
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.named_files import Embeddings
from sdrt.weights.names import Tensors


class Klein(LlmFlowFamily):
    name = "flux2-klein"
    transformer_type, layouts = Flux, flux_files.layouts(2)
    signatures: ClassVar = [
        {"double_stream_modulation_img.lin"},
        {"double_stream_modulation_img.linear"},
        {"shared_mod.img"},
    ]
    template = CHAT + "<think>\n\n</think>\n\n"

    @classmethod
    def sizes(cls, tensors: Tensors) -> dict[str, Any]:
        if (found := flux_files.sizes(tensors))["guided"]:
            raise ModelError("it takes guidance as an input, as FLUX.2-dev does, which sdrt does not run. Use klein.")
        return found | {"version": 2, "axes_dims_rope": [found["head_size"] // 4] * 4, "rope_theta": 2000}

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        base = "base" in checkpoint.name.lower()  # it has the shapes of the distilled one
        self.defaults |= {"steps": 50, "cfg_scale": 4} if base else {"steps": 4, "cfg_scale": 1}

    def depths(self) -> list[int]:
        """After each of the first three quarters of 36 layers. Some files leave the last quarter out."""
        quarter = 9 if self.llm.config.layers >= 27 else self.llm.config.layers // 4
        return [quarter, 2 * quarter, 3 * quarter]

    def conditions(self, prompt: str, settings: Settings, embeddings: Embeddings) -> tuple[Array, ...]:
        return (self.encode_text(*self.tokens(prompt), self.depths(), self.max_tokens),)

    def shift(self, settings: Settings, tokens: int) -> float:
        """Its makers fitted the logarithm at 200 steps and at 10."""
        many, few = 0.00016927 * tokens + 0.45666666, 8.73809524e-5 * tokens + 1.89833333
        usual = many if tokens > 4300 else few + (many - few) * (settings.steps - 10) / 190
        return math.exp(settings.flow_shift or usual)
