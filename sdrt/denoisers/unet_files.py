"""Stable Diffusion checkpoints, however they are stored, as the parts and configurations of a diffusers folder."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sdrt.denoisers.unet_schedulers import scheduler_config, yaml_parameters
from sdrt.nets.text_unet import TextUNet, TextUNetConfig
from sdrt.sampling.scheduler_keys import DIFFUSION_SCHEDULER
from sdrt.weights import known_keys, names, parts
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.known_keys import OFF, UNSET, fields_of
from sdrt.weights.names import Tensors, count, under
from sdrt.weights.parts import DENOISER_PREFIXES, HEAD_SIZE, Component
from sdrt.weights.vetting import Keys

CLIP_PREFIXES = (
    *("cond_stage_model.transformer.", "cond_stage_model.model."),
    *("conditioner.embedders.0.transformer.", "conditioner.embedders.0.model."),
    *("text_encoders.clip_l.transformer.", "te.text_model.", "te.0."),
)
SCHEDULER = Component(keys=DIFFUSION_SCHEDULER)

_PREFIXES = (*DENOISER_PREFIXES, "unet.")
_TRAINING_STATE = r"v_pred|ztsnr|logvar|betas|\w*alphas_cumprod\w*|posterior_\w+"
_CROSS_ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight"
_SIZE_CONDITIONS = {"sdxl": 6, "sdxl-refiner": 5}  # how many numbers join the pooled text

OTHER = Component(unused=_TRAINING_STATE)  # whatever in a single file belongs to no part
UNET_ONLY = {
    "act_fn": ("silu", "swish"),
    "time_embedding_type": ("positional",),
    "resnet_time_scale_shift": ("default",),
    "mid_block_scale_factor": (1,),
    **dict.fromkeys(["class_embed_type", "num_class_embeds"], UNSET),
}
KEYS = Keys(
    obeyed=f"{fields_of(TextUNetConfig)} use_linear_projection conv_in_kernel conv_out_kernel",
    harmless=f"{known_keys.TRAINING} upcast_attention addition_embed_type_num_heads class_embeddings_concat",
    only={
        **UNET_ONLY,
        **dict.fromkeys(["encoder_hid_dim", "encoder_hid_dim_type", "cross_attention_norm"], UNSET),
        **dict.fromkeys(["timestep_post_act", "time_embedding_act_fn"], UNSET),
        **dict.fromkeys(["reverse_transformer_layers_per_block", "num_attention_heads"], UNSET),
        **dict.fromkeys(["only_cross_attention", "mid_block_only_cross_attention", "dual_cross_attention"], OFF),
        "resnet_skip_time_act": OFF,
        "addition_embed_type": (None, "text_time"),
        "mid_block_type": ("UNetMidBlock2DCrossAttn",),
        "attention_type": ("default",),
        "resnet_out_scale_factor": (1,),
    },
    library=known_keys.DIFFUSERS,
)


@dataclass(frozen=True, kw_only=True)
class UNetComponent(Component):
    prefixes: Sequence[str] = _PREFIXES
    keys: Keys | None = field(default_factory=lambda: KEYS)
    unused: str = _TRAINING_STATE

    def build(self, config: Mapping[str, Any]) -> TextUNet:
        return TextUNet(config)

    def aliases(self, network: TextUNet, paths: Collection[str]) -> dict[str, list[str]]:
        config = network.config
        attending = [i for i, kind in enumerate(config.up_block_types) if "Attn" in kind]
        table = names.unet_table(len(config.block_out_channels), config.layers_per_block, attending)
        to_original = {ours: original for original, ours in table.items()}
        return {names.renamed(path, to_original): [path] for path in paths}


def recognise(checkpoint: Checkpoint, family: str, components: Mapping[str, Component]) -> Checkpoint | None:
    """Do `Family.recognise` for sd1, sd2, sdxl or sdxl-refiner."""
    if _family_of(checkpoint) != family:
        return None
    recognised = parts.sorted_parts(checkpoint, "unet", components)
    recognised = parts.recognised_parts(_with_stated_latent_scale(recognised), components)

    pooled_width = recognised.part("text_encoder_2").config.get("projection_dim", 1280)
    unet = parts.completed(recognised.parts["unet"], _in_our_names, lambda x: _unet_config(x, family, pooled_width))

    if "scheduler" in recognised.parts:
        scheduler = dict(recognised.parts["scheduler"].config)
    else:
        markers = {*recognised.part("other").tensors, *unet.tensors}  # a bare UNet has them among its own
        scheduler = scheduler_config(checkpoint, unet, markers, family)
    if family in ("sd1", "sd2"):  # diffusers' pipelines for these overrule what early exports got wrong
        scheduler |= {"steps_offset": 1, "clip_sample": False}
    if family == "sdxl-refiner":
        scheduler["requires_aesthetics_score"] = True
    if family == "sd2" and scheduler.get("prediction_type") == "v_prediction" and not checkpoint.parts["unet"].config:
        unet.config["sample_size"] = 96
    return replace(recognised, parts={**recognised.parts, "unet": unet, "scheduler": Part(scheduler)})


def _family_of(checkpoint: Checkpoint) -> str | None:
    unet = checkpoint.part("unet")
    tensors = _in_our_names(unet.tensors)
    if _CROSS_ATTENTION not in tensors:
        return None
    text_width = tensors[_CROSS_ATTENTION].shape[1]
    if "add_embedding.linear_1.weight" in tensors:
        return "sdxl-refiner" if text_width == 1280 or _says_refiner(checkpoint) else "sdxl"
    if text_width in (768, 1024):
        return "sd1" if text_width == 768 else "sd2"
    has_linear_projection = tensors["mid_block.attentions.0.proj_in.weight"].ndim == 2
    return "sd2" if unet.config.get("use_linear_projection", has_linear_projection) else "sd1"


def _says_refiner(checkpoint: Checkpoint) -> bool:
    """A folder or a converted file states it. A single file has OpenCLIP as its first encoder, and no second."""
    facts = checkpoint.part("scheduler").config | checkpoint.index
    tensors = checkpoint.part("unet").tensors
    has_open_clip_alone = under(tensors, "conditioner.embedders.0.model.") and not under(
        tensors, "conditioner.embedders.1."
    )
    return bool(facts.get("requires_aesthetics_score") or has_open_clip_alone)


def _with_stated_latent_scale(checkpoint: Checkpoint) -> Checkpoint:
    """Give the VAE the scale of the .yaml beside a single file, unless it states its own."""
    training = yaml_parameters(checkpoint)
    if "scale_factor" not in training:
        return checkpoint
    vae = checkpoint.part("vae")
    vae = replace(vae, config={"scaling_factor": training["scale_factor"], **vae.config})
    return replace(checkpoint, parts={**checkpoint.parts, "vae": vae})


def _in_our_names(tensors: Tensors) -> Tensors:
    return names.unet_names(under(tensors, *_PREFIXES, ""))


def _block_types(tensors: Tensors, direction: str) -> list[str]:
    plain = f"{direction.title()}Block2D"
    levels = range(count(tensors, "down_blocks"))
    return [f"CrossAttn{plain}" if count(tensors, f"{direction}_blocks.{i}.attentions") else plain for i in levels]


def encoder_sizes(tensors: Tensors) -> dict[str, Any]:
    """Read the sizes of the way down, which a ControlNet has too."""
    widths = parts.stage_widths(tensors, "down_blocks")
    stages = [*(f"down_blocks.{i}" for i in range(len(widths) - 1)), "mid_block"]
    depths = [count(tensors, f"{stage}.attentions.0.transformer_blocks") or 1 for stage in stages]
    return {
        "in_channels": tensors["conv_in.weight"].shape[1],
        "block_out_channels": widths,
        "down_block_types": _block_types(tensors, "down"),
        "layers_per_block": count(tensors, "down_blocks.0.resnets"),
        "transformer_layers_per_block": depths,
    }


def _unet_config(tensors: Tensors, family: str, pooled_width: int) -> dict[str, Any]:
    """Infer the configuration that diffusers would have for these tensors."""
    sizes = encoder_sizes(tensors)
    widths = sizes["block_out_channels"]
    config = {
        "_class_name": "UNet2DConditionModel",
        "sample_size": 128 if family in _SIZE_CONDITIONS else 64,
        **sizes,
        "out_channels": len(tensors["conv_out.weight"]),
        "up_block_types": _block_types(tensors, "up"),
        "cross_attention_dim": tensors[_CROSS_ATTENTION].shape[1],
        "attention_head_dim": [8 if family == "sd1" else max(width // HEAD_SIZE, 1) for width in widths],
        "use_linear_projection": family != "sd1",
    }
    if "time_embedding.cond_proj.weight" in tensors:
        config["time_cond_proj_dim"] = tensors["time_embedding.cond_proj.weight"].shape[1]
    if family in _SIZE_CONDITIONS:
        added_width = tensors["add_embedding.linear_1.weight"].shape[1]
        sizes_width = max(added_width - pooled_width, 0)  # a mismatch is reported later
        config["addition_embed_type"] = "text_time"
        config["projection_class_embeddings_input_dim"] = added_width
        config["addition_time_embed_dim"] = sizes_width // _SIZE_CONDITIONS[family]
    return config
