"""Finding Qwen-Image's VAEs in files, which have diffusers' names or Wan's."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight, derived_weight
from sdrt.nets.qwen_vae import QwenVae, QwenVaeConfig
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.known_keys import fields_of
from sdrt.weights.names import Tensors, count
from sdrt.weights.parts import Component
from sdrt.weights.vetting import Keys

KEYS = Keys(
    obeyed=f"{fields_of(QwenVaeConfig)} base_dim decoder_base_dim z_dim dim_mult num_res_blocks temperal_downsample "
    "is_residual in_channels input_channels out_channels scale_factor_*",
    harmless=f"{known_keys.TRAINING} clip_output",
    only={"attn_scales": ([],), "patch_size": (None, 1)},
    library=known_keys.DIFFUSERS,
)
_RENAMES = {  # in order
    r"^conv1\.": "quant_conv.",
    r"^conv2\.": "post_quant_conv.",
    r"(?<=coder\.)conv1\.": "conv_in.",
    r"\.head\.0\.": ".norm_out.",
    r"\.head\.2\.": ".conv_out.",
    r"\.middle\.0\.": ".mid_block.resnets.0.",
    r"\.middle\.2\.": ".mid_block.resnets.1.",
    r"\.(middle\.1|mid_block\.attentions\.0)\.": ".mid_block.",
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
    r"\.resample\.1\.": ".resample.",
    r"\.gamma$": ".weight",
}
_IN_A_LEVEL = re.compile(
    r"(?P<unit>(?P<half>\w+)\.(down_blocks|up_blocks|downsamples|upsamples)\..*?)"
    r"\.(?P<layer>(norm\d|conv\d|conv_shortcut|resample|time_conv)\.\w+)"
)
_STATISTICS = ("latents_mean", "latents_std")


@dataclass(frozen=True, kw_only=True)
class QwenVaeComponent(Component):
    flag: str = "vae"
    prefixes: Sequence[str] = ("first_stage_model.", "vae.")
    keys: Keys | None = field(default_factory=lambda: KEYS)
    unused: str = r".*\.time_conv\..*"  # which a single frame skips

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        return qwen_vae_part(checkpoint.part(name))

    def build(self, config: Mapping[str, Any]) -> QwenVae:
        return QwenVae(config)


def qwen_vae_part(part: Part) -> Part:
    """Bring a part into our names, and size it. Its configuration is empty if it is not such a VAE."""
    named = part if "encoder_widths" in part.config else in_our_names(part)
    has_frames_side_by_side = "patch_size" in named.config  # as in a file that sdrt converted for Wan

    def for_a_picture(weight: Weight, name: str) -> Weight:
        is_causal = has_frames_side_by_side and re.search(r"\.conv(\d|_in|_out)\.weight$", name)
        return _last_frame(weight, weight.shape[1] // 3) if is_causal or weight.ndim == 5 else weight

    config = {key: value for key, value in named.config.items() if key != "patch_size"}
    return replace(named, config=config, tensors={name: for_a_picture(x, name) for name, x in named.tensors.items()})


def in_our_names(part: Part) -> Part:
    """Do as `qwen_vae_part` does for a file of others', but leave its filters their frames."""
    tensors = _by_level({_renamed(name): weight for name, weight in part.tensors.items()})
    if "decoder.norm_out.weight" not in tensors or "decoder.mid_block.to_qkv.weight" not in tensors:
        return Part({}, tensors)
    config = _sizes(tensors)
    usual = tomllib.loads(resources.files(__package__).joinpath("qwen_latents.toml").read_text("utf-8"))
    statistics = {**usual.get(str(config["channels"]), {}), **part.config}
    if any(len(statistics.get(key, ())) != config["channels"] for key in _STATISTICS):
        raise ModelError(f"its vae has {config['channels']} channels, whose means are not known; check --vae")
    return Part(config | {key: statistics[key] for key in _STATISTICS}, tensors)


def _renamed(name: str) -> str:
    for theirs, ours in _RENAMES.items():
        name = re.sub(theirs, ours, name)
    return name


def _last_frame(weight: Weight, channels: int) -> Weight:
    """A causal convolution sees zeros before the first frame, so only its last slice in time counts.

    That is along an axis of its own, or else the last so many `channels`.
    """
    last = np.s_[:, :, -1] if weight.ndim == 5 else np.s_[:, -channels:]
    shape = np.broadcast_to(0, weight.shape)[last].shape
    return derived_weight(weight, shape, weight.dtype, lambda: weight.numpy()[last])


def _by_level(tensors: Tensors) -> Tensors:
    """Number the resnets by their level. Files count them straight through or by level, and a resampler ends one."""
    matches = {name: match for name in tensors if (match := _IN_A_LEVEL.fullmatch(name))}
    resamplers = {match["unit"] for match in matches.values() if match["layer"].startswith("resample")}

    def place(unit: str) -> tuple[int, bool, list[int]]:
        first, *others = map(int, re.findall(r"\d+", unit))
        return first, unit in resamplers, others

    our_units = {}
    for half in ("encoder", "decoder"):
        level = resnet = 0
        for unit in sorted({match["unit"] for match in matches.values() if match["half"] == half}, key=place):
            if unit in resamplers:
                our_units[unit] = f"{half}.levels.{level}"
                level += 1
                resnet = 0
            else:
                our_units[unit] = f"{half}.levels.{level}.resnets.{resnet}"
                resnet += 1
    our_names = {name: f"{our_units[match['unit']]}.{match['layer']}" for name, match in matches.items()}
    return {our_names.get(name, name): weight for name, weight in tensors.items()}


def _sizes(tensors: Tensors) -> dict[str, Any]:
    levels = range(count(tensors, "decoder.levels"))
    encoder_widths, decoder_widths = (
        [len(tensors[f"{half}.levels.{i}.resnets.0.conv1.weight"]) for i in levels] for half in ("encoder", "decoder")
    )
    return {
        "encoder_widths": encoder_widths,
        "decoder_widths": decoder_widths,
        "depth": count(tensors, "encoder.levels.0.resnets"),
        "channels": tensors["decoder.conv_in.weight"].shape[1],
        "pixel_channels": len(tensors["decoder.conv_out.weight"]),
        "has_shortcuts": len(tensors["decoder.levels.0.resample.weight"]) == decoder_widths[0],
        "halves_time": [f"encoder.levels.{i}.time_conv.weight" in tensors for i in levels[:-1]],
    }
