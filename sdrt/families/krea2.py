"""Krea 2, Raw and Turbo."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

from sdrt.codecs.qwen_vae import QwenVaeComponent
from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.llm_files import QWEN3_VOCABULARY, LlmComponent
from sdrt.encoders.qwen_vl import AFTER_PREAMBLE, DESCRIBE_IMAGE, QwenVlEncoder
from sdrt.families.base import Family, register_family
from sdrt.nets.krea2 import Krea2, Krea2Config
from sdrt.nets.running import Compile
from sdrt.sampling.defaults import Default
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.shifts import constant_shift
from sdrt.text.emphasis import Span
from sdrt.weights import known_keys
from sdrt.weights.catalogue import noted_match
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.known_keys import fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count
from sdrt.weights.vetting import Keys

_USUAL_SCHEDULER = {"use_dynamic_shifting": True, "max_image_seq_len": 6400}  # for a single file, which states none
_RAW = {"steps": 28, "cfg_scale": 5.5}  # its makers' guidance of 4.5 counts from 0
_TURBO = {"steps": 8, "cfg_scale": 1}
_TURBO_SHIFT = math.exp(1.15)
_KEYS = Keys(
    obeyed=f"{fields_of(Krea2Config)} in_channels num_attention_heads intermediate_size timestep_embed_dim text_*",
    counted={
        "num_layers": "layers",
        "attention_head_dim": "head_size",
        "num_key_value_heads": "shared_heads",
        "num_text_layers": "depths",
        "num_layerwise_text_blocks": "depth_layers",
        "num_refiner_text_blocks": "token_layers",
    },
    library=known_keys.DIFFUSERS,
)

_MLP = {"gate": "gate", "up": "up", "down": "down"}
_ORIGINAL_BLOCK = {
    **within("attn.w", "attn.", {"q": "q", "k": "k", "v": "v", "o": "out"}),
    **within("attn.", "attn.", {"gate": "gate", "qknorm.qnorm": "q_norm", "qknorm.knorm": "k_norm"}),
    **within("mlp.", "mlp.", _MLP),
    **{"prenorm": "norm1", "postnorm": "norm2", "mod.lin": "mod_table"},
}
_DIFFUSERS_BLOCK = {
    **within("attn.", "attn.", {**flow.DIFFUSERS_ATTENTION, "to_gate": "gate"}),
    **within("ff.", "mlp.", _MLP),
    **{"norm1": "norm1", "norm2": "norm2", "scale_shift_table": "mod_table"},
}
_LINEARS = {"linear_1": "linear_1", "linear_2": "linear_2"}
_LAYOUTS = Layouts(
    # The makers'
    {"first": "img_in", "tmlp.0": "time_in.linear_1", "tmlp.2": "time_in.linear_2", "tproj.1": "mod"},
    {"txtmlp.0": "text_norm", "txtmlp.1": "text_in.linear_1", "txtmlp.3": "text_in.linear_2"},
    {"last.linear": "img_out", "last.norm": "final_norm", "last.modulation.lin": "final_table"},
    {"txtfusion.projector": "depth_mix"},
    within("txtfusion.layerwise_blocks.#.", "depth_blocks.#.", _ORIGINAL_BLOCK),
    within("txtfusion.refiner_blocks.#.", "token_blocks.#.", _ORIGINAL_BLOCK),
    within("blocks.#.", "blocks.#.", _ORIGINAL_BLOCK),
    # diffusers'
    {"time_mod_proj": "mod", "txt_in.norm": "text_norm", "text_fusion.projector": "depth_mix"},
    within("time_embed.", "time_in.", _LINEARS),
    within("txt_in.", "text_in.", _LINEARS),
    within("final_layer.", "", {"linear": "img_out", "norm": "final_norm", "scale_shift_table": "final_table"}),
    within("text_fusion.layerwise_blocks.#.", "depth_blocks.#.", _DIFFUSERS_BLOCK),
    within("text_fusion.refiner_blocks.#.", "token_blocks.#.", _DIFFUSERS_BLOCK),
    within("transformer_blocks.#.", "blocks.#.", _DIFFUSERS_BLOCK),
)


def _sizes(tensors: Tensors) -> dict[str, Any]:
    width, state_width = tensors["text_in.linear_1.weight"].shape
    head_size = tensors["blocks.0.attn.q_norm.weight"].size
    text_head_size = tensors["depth_blocks.0.attn.q_norm.weight"].size
    return {
        "width": width,
        "inner": len(tensors["blocks.0.mlp.up.weight"]),
        "head_size": head_size,
        "shared_heads": len(tensors["blocks.0.attn.k.weight"]) // head_size,
        "layers": count(tensors, "blocks"),
        "channels": len(tensors["img_out.weight"]),
        "frequencies": tensors["time_in.linear_1.weight"].shape[1],
        "state_width": state_width,
        "depths": tensors["depth_mix.weight"].size,
        "text_inner": len(tensors["depth_blocks.0.mlp.up.weight"]),
        "text_head_size": text_head_size,
        "text_shared_heads": len(tensors["depth_blocks.0.attn.k.weight"]) // text_head_size,
        "depth_layers": count(tensors, "depth_blocks"),
        "token_layers": count(tensors, "token_blocks"),
        "axes_dims_rope": [head_size * share // 8 for share in (2, 3, 3)],
    }


@register_family
class Krea2Family(Family):
    name = "krea2"
    components: ClassVar = {
        "transformer": flow.TransformerComponent(
            network=Krea2,
            layouts=_LAYOUTS,
            signatures=[{"txtfusion.projector"}, {"text_fusion.projector"}, {"depth_mix"}],
            sizes=_sizes,
            keys=_KEYS,
            stored_less_one=r"(transformer_blocks|text_fusion|txt_in|final_layer)\..*norm.*\.weight"
            r"|(.*\.(prenorm|postnorm|qnorm|knorm)|txtmlp\.0|last\.norm)\.(scale|weight)",
            vectors=r".*_table",
        ),
        "vae": QwenVaeComponent(),
        "text_encoder": LlmComponent(sees=True),
        "tokenizer": QWEN3_VOCABULARY,
        "scheduler": flow.SCHEDULER,
    }
    index_keys = ("text_encoder_select_layers", "patch_size")

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return flow.recognise(checkpoint, cls.components)

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        # Weights would have next to no effect, since the transformer norms each token's state.
        network = self.networks["text_encoder"]
        self.llm = QwenVlEncoder(
            network, self.configs["tokenizer"], compile, AFTER_PREAMBLE, DESCRIBE_IMAGE, weighted=False
        )
        self.encoders = [self.llm]
        self.prompt_widths = [self.transformer.config.text_width]
        self.size_multiple = self.codec.reduction * self.transformer.patch
        self.defaults = flow.DEFAULTS | _RAW

        scheduler = self.configs["scheduler"]
        self.stated_defaults = flow.stated_defaults(scheduler) | flow.defaults_of_version(scheduler, _TURBO, _RAW)
        match = noted_match(scheduler)
        is_turbo = scheduler.get("is_distilled", match and match.card.name == "krea2-turbo")
        if is_turbo and not constant_shift(scheduler):
            self.stated_defaults |= {"shift": Default(_TURBO_SHIFT, "as Turbo has it")}

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        depths = self._depths()
        yield from flow.llm_mismatches(self.networks, present, "qwen3_vl", len(depths))
        if "text_encoder" in present and not all(
            0 <= depth < self.networks["text_encoder"].config.layers for depth in depths
        ):
            yield f"its text encoder lacks the states after {max(depths)} layers; check --llm"
        if self.configs["scheduler"].get("sdrt_patch_size", Krea2.patch) != Krea2.patch:
            yield f"its model_index.json has another patch_size than {Krea2.patch}, which sdrt does not run"

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip", "guidance"}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        return PromptEmbeds(self.llm.states(spans, self._depths()))

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        branches = [self.transformer.branch(prompt) for prompt in embeddings]
        return self.transformer.denoiser(branches, settings.flow_shift or self._shift(settings))

    def _depths(self) -> list[int]:
        """Say after how many layers the states are read: by default after the second, and then after every third."""
        usual = range(2, 3 * self.networks["transformer"].config.depths, 3)
        return [int(depth) for depth in self.configs["scheduler"].get("sdrt_text_encoder_select_layers", usual)]

    def _shift(self, settings: Settings) -> float:
        if "shift" in self.stated_defaults:
            return _TURBO_SHIFT
        return flow.shift_for(settings, self.size_multiple, self.configs["scheduler"], _USUAL_SCHEDULER)
