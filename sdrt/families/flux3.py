"""FLUX.3 klein, base and distilled, which draws and edits."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.llm import CHAT
from sdrt.encoders.llm_files import QWEN3_VOCABULARY, LlmComponent
from sdrt.encoders.qwen_vl import QwenVlEncoder
from sdrt.errors import SettingError
from sdrt.families.base import Family, register_family
from sdrt.nets.flux3 import Flux3, Flux3Config
from sdrt.nets.running import Compile
from sdrt.pictures.references import USUAL_AREA, Reference, ReferenceRule, cropped, resized, shrunk
from sdrt.sampling.defaults import Default
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.noise import Array
from sdrt.sampling.shifts import shift_by_size
from sdrt.text.emphasis import Span
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.known_keys import fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count
from sdrt.weights.vetting import Keys

_USUAL_SCHEDULER = {"shift": 6.93}  # where the model states none
_DEPTHS = 8  # at which the language model is read, evenly over eight ninths of its layers
_PADDED_MULTIPLE = 80
# Of a lone reference with its padding.
_MAX_AREA = 4 * USUAL_AREA
_MAX_SIDE = 4096
_KEYS = Keys(
    obeyed=f"{fields_of(Flux3Config)} in_channels cond_in_channels num_attention_heads joint_attention_dim "
    "timestep_channels mlp_ratio",
    only={"eps": (1e-6,)},
    counted={
        "num_layers": "early_layers",
        "num_single_layers": "joint_layers",
        "attention_head_dim": "head_size",
        "flow_map": "flow_map",
    },
    library=known_keys.DIFFUSERS,
)
_BLOCK = {
    # The makers'
    **{"q_proj": "attn.q", "k_proj": "attn.k", "v_proj": "attn.v", "attn_out": "attn.out"},
    **{
        "norm.query_norm": "attn.q_norm",
        "norm.key_norm": "attn.k_norm",
        "mlp_in": "mlp.gate mlp.up",
        "mlp_out": "mlp.down",
    },
    # diffusers'
    **within("attn.", "attn.", flow.DIFFUSERS_ATTENTION),
    **{"ff.linear_in": "mlp.gate mlp.up", "ff.linear_out": "mlp.down"},
}


def _layouts() -> Layouts:
    table = {
        **{"txt_in": "txt.embed", "context_embedder": "txt.embed"},
        **{"final_layer.image.linear": "img_out", "final_layer.image.adaLN_modulation.1": "final_shift final_scale"},
        **{"proj_out": "img_out", "norm_out.linear": "final_scale final_shift"},
        **within("txt_mode_blocks.#.", "txt.blocks.#.", _BLOCK),
        **within("single_blocks.#.", "joint_blocks.#.", _BLOCK),
        **within("single_transformer_blocks.#.", "joint_blocks.#.", _BLOCK),
    }
    for ours, original, diffusers in [("time_in", "time_in", ""), ("next_time_in", "ref_time_in", "target_")]:
        table |= within(f"{original}.", f"{ours}.", {"in_layer": "linear_1", "out_layer": "linear_2"})
        table |= within(f"{diffusers}timestep_embedder.", f"{ours}.", {"linear_1": "linear_1", "linear_2": "linear_2"})
    for ours, theirs in {"txt": "txt", "img": "image", "ref": "image_cond"}.items():
        for linear in ("lin", "linear"):
            table[f"early_stream_modulations.{theirs}.{linear}"] = f"{ours}.early_mod"
            table[f"single_stream_modulations.{theirs}.{linear}"] = f"{ours}.joint_mod"
        for embedders, blocks in [("emb_in", "content_mode_blocks"), ("x_embedders", "mode_blocks")] * (ours != "txt"):
            table[f"{embedders}.{theirs}"] = f"{ours}.embed"
            table |= within(f"{blocks}.{theirs}.#.", f"{ours}.blocks.#.", _BLOCK)
    return Layouts(table)


def _sizes(tensors: Tensors) -> dict[str, Any]:
    width, text_width = tensors["txt.embed.weight"].shape
    head_size = len(tensors["joint_blocks.0.attn.q_norm.weight"])
    return {
        "width": width,
        "inner": len(tensors["joint_blocks.0.mlp.up.weight"]),
        "head_size": head_size,
        "early_layers": count(tensors, "img.blocks"),
        "joint_layers": count(tensors, "joint_blocks"),
        "text_width": text_width,
        "channels": len(tensors["img_out.weight"]),
        "frequencies": tensors["time_in.linear_1.weight"].shape[1],
        "flow_map": "next_time_in.linear_1.weight" in tensors,
        "axes_dims_rope": [head_size // 4] * 4,
    }


@register_family
class Flux3Klein(Family):
    name = "flux3-klein"
    components: ClassVar = {
        "transformer": flow.TransformerComponent(
            network=Flux3,
            layouts=_layouts(),
            signatures=[{"emb_in.image_cond"}, {"x_embedders.image_cond"}, {"ref.early_mod"}],
            sizes=_sizes,
            keys=_KEYS,
            unused=r"repa_projectors\..*",
        ),
        "vae": flow.FLUX2_VAE,
        "text_encoder": LlmComponent(sees=True),
        "tokenizer": QWEN3_VOCABULARY,
        "scheduler": flow.SCHEDULER,
    }
    index_keys = ("prompt_upsampler", "prompt_upsampler_processor")  # which rewrite prompts, and are not run

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return flow.recognise(checkpoint, cls.components)

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        self.llm = QwenVlEncoder(self.networks["text_encoder"], self.configs["tokenizer"], compile, CHAT)
        self.encoders = [self.llm]
        self.prompt_widths = [self.transformer.config.text_width]
        self.size_multiple = self.codec.reduction
        self.reference_rule = ReferenceRule(self._fit_references)
        self.defaults = flow.DEFAULTS | {"steps": 50, "cfg_scale": 3.5}
        self.stated_defaults = flow.stated_defaults(self.configs["scheduler"])
        if self.transformer.config.flow_map:
            source = "since it takes the next sigma, as the distilled version does"
            self.stated_defaults |= {"steps": Default(16, source), "cfg_scale": Default(1, source)}

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        return flow.llm_mismatches(self.networks, present, "qwen3_vl", _DEPTHS)

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip", "guidance"}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        stride = math.ceil(self.networks["text_encoder"].config.layers / (_DEPTHS + 1))
        depths = [stride * number for number in range(1, _DEPTHS + 1)]
        return PromptEmbeds(self.llm.padded_states(spans, depths, _PADDED_MULTIPLE))

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        return self.editor(settings, embeddings, [])

    def editor(self, settings: Settings, embeddings: Sequence[PromptEmbeds], references: Sequence[Array]) -> Denoiser:
        is_flow_map = self.transformer.config.flow_map
        if is_flow_map and settings.sampling_method != "euler":
            raise SettingError("this model predicts a whole step at once, so its sampling_method must be euler")
        grids = tuple(latent.shape[1:] for latent in references)
        branches = [(self.transformer.embed_text(prompt.states[0], *references), grids) for prompt in embeddings]
        scheduler = flow.scheduler_or(self.configs["scheduler"], _USUAL_SCHEDULER)
        shift = settings.flow_shift or shift_by_size(scheduler, math.prod(self.latent_shape(settings)[1:]))
        return replace(self.transformer.denoiser(branches, shift), takes_next_sigma=is_flow_map)

    def _fit_references(self, pictures: Sequence[Image.Image]) -> list[Reference]:
        if len(pictures) == 1:
            return [_padded(pictures[0], self.size_multiple)]
        shrunken = [shrunk(picture, USUAL_AREA) for picture in pictures]
        return [Reference(cropped(picture, self.size_multiple)) for picture in shrunken]


def _padded(picture: Image.Image, multiple: int) -> Reference:
    """Pad a picture by reflection, so that an edit can keep its size. A very large one is shrunk first."""
    scale = min(1, math.sqrt(_MAX_AREA / (picture.width * picture.height)), _MAX_SIDE / max(picture.size))
    while True:
        width, height = (round(side * scale) for side in picture.size)
        columns = -width % multiple
        rows = -height % multiple
        if (width + columns) * (height + rows) <= _MAX_AREA:
            break
        scale *= 0.995
    left = columns // 2
    top = rows // 2
    pixels = np.asarray(resized(picture, (width, height)))
    pixels = np.pad(pixels, [(top, rows - top), (left, columns - left), (0, 0)], "reflect")
    return Reference(Image.fromarray(pixels), (left, top, left + width, top + height))
