"""Finding Wan's transformers and their schedulers in files, which have diffusers' names or their makers'."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sdrt.denoisers import flow
from sdrt.errors import ModelError
from sdrt.graph.module import Module
from sdrt.nets.wan import Wan, WanConfig
from sdrt.sampling.scheduler_keys import DIFFUSION_SCHEDULER, FLOW_SCHEDULER
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.known_keys import OFF, UNSET, fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count, under
from sdrt.weights.parts import DENOISER_PREFIXES, Component
from sdrt.weights.vetting import Keys

UNIPC = "UniPCMultistepScheduler"
SCHEDULER = Component(
    keys=Keys(
        obeyed=f"{DIFFUSION_SCHEDULER.obeyed} {FLOW_SCHEDULER.obeyed} flow_shift",
        harmless=f"{DIFFUSION_SCHEDULER.harmless} {FLOW_SCHEDULER.harmless}",
        only={
            **FLOW_SCHEDULER.only,
            "_class_name": (UNIPC, "FlowMatchEulerDiscreteScheduler"),
            "prediction_type": ("flow_prediction",),
            "use_flow_sigmas": (True,),
            **dict.fromkeys(["thresholding", "use_dynamic_shifting"], OFF),
        },
        library=known_keys.DIFFUSERS,
    )
)
_KEYS = Keys(
    obeyed=f"{fields_of(WanConfig)} in_channels out_channels num_attention_heads text_dim freq_dim ffn_dim",
    harmless="rope_max_seq_len",
    only={
        "patch_size": ([1, 2, 2],),
        "cross_attn_norm": (True,),
        "qk_norm": ("rms_norm_across_heads",),
        "eps": (1e-6,),
        **dict.fromkeys(["image_dim", "added_kv_proj_dim", "pos_embed_seq_len"], UNSET),
    },
    counted={"num_layers": "layers"},
    library=known_keys.DIFFUSERS,
)
_MAKERS_ATTENTION = {"q": "q", "k": "k", "v": "v", "o": "out", "norm_q": "q_norm", "norm_k": "k_norm"}
_LAYOUTS = Layouts(
    {"patch_embedding": "img_in"},
    # diffusers'
    {"proj_out": "img_out", "scale_shift_table": "final_modulation", "condition_embedder.time_proj": "time_mod"},
    within("condition_embedder.time_embedder.", "time_in.", {"linear_1": "linear_1", "linear_2": "linear_2"}),
    within("condition_embedder.text_embedder.", "text_in_", {"linear_1": "1", "linear_2": "2"}),
    within("blocks.#.attn1.", "blocks.#.attn.", flow.DIFFUSERS_ATTENTION),
    within("blocks.#.attn2.", "blocks.#.cross.", flow.DIFFUSERS_ATTENTION),
    within("blocks.#.ffn.", "blocks.#.mlp.", {"net.0.proj": "up", "net.2": "down"}),
    within("blocks.#.", "blocks.#.", {"norm2": "cross_norm", "scale_shift_table": "modulation"}),
    # the makers'
    {"head.head": "img_out", "head.modulation": "final_modulation", "time_projection.1": "time_mod"},
    within("time_embedding.", "time_in.", {"0": "linear_1", "2": "linear_2"}),
    within("text_embedding.", "text_in_", {"0": "1", "2": "2"}),
    within("blocks.#.self_attn.", "blocks.#.attn.", _MAKERS_ATTENTION),
    within("blocks.#.cross_attn.", "blocks.#.cross.", _MAKERS_ATTENTION),
    within("blocks.#.", "blocks.#.", {"ffn.0": "mlp.up", "ffn.2": "mlp.down", "norm3": "cross_norm"}),
)
_IMAGE_EMBEDDER = ("img_emb.", "condition_embedder.image_embedder.")


def _sizes(tensors: Tensors) -> dict[str, Any]:
    if any(name.startswith(_IMAGE_EMBEDDER) for name in tensors):
        raise ModelError("it is Wan 2.1's image-to-video model, which sdrt does not run. Use Wan 2.2's I2V or TI2V.")
    width, in_channels = tensors["img_in.weight"].shape
    channels = len(tensors["img_out.weight"])
    return {
        "width": width,
        "inner": len(tensors["blocks.0.mlp.up.weight"]),
        "layers": count(tensors, "blocks"),
        "text_width": tensors["text_in_1.weight"].shape[1],
        "frequencies": tensors["time_in.linear_1.weight"].shape[1],
        "channels": channels,
        "extra_channels": in_channels - channels,
    }


@dataclass(frozen=True, kw_only=True)
class WanComponent(flow.TransformerComponent):
    def shape_of(self, name: str, tensors: Tensors) -> tuple[int, ...]:
        """The convolution that cuts patches is a linear layer."""
        weight = tensors[name]
        return (len(weight), weight.size // len(weight)) if name == "img_in.weight" else super().shape_of(name, tensors)


@dataclass(frozen=True, kw_only=True)
class HighNoiseComponent(WanComponent):
    """The expert for the first steps, which only some models have. It is never within another part's file."""

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        given = checkpoint.part(name)
        if not given.tensors:
            return given
        part = replace(given, tensors=under(given.tensors, *DENOISER_PREFIXES, ""))
        if not self.is_in(part):
            raise ModelError("its high-noise expert is some other network; check --high-noise-diffusion-model")
        return super().recognise(name, replace(checkpoint, parts={name: part}))

    def build(self, config: Mapping[str, Any]) -> Any:
        network: Module | None = super().build(config) if config else None
        return network


TRANSFORMER = WanComponent(
    network=Wan,
    layouts=_LAYOUTS,
    signatures=[
        {"patch_embedding", "blocks.0.attn1.norm_q", "condition_embedder.time_proj"},
        {"patch_embedding", "blocks.0.self_attn.norm_q", "time_projection.1"},
        {"img_in", "time_mod", "blocks.0.cross.q_norm"},
    ],
    sizes=_sizes,
    keys=_KEYS,
    vectors=".*modulation",
    stated_keys=("attention_head_dim",),
)
HIGH_NOISE_TRANSFORMER = replace(
    HighNoiseComponent(**vars(TRANSFORMER)), flag="high_noise_diffusion_model", prefixes=()
)
