"""The flags of stable-diffusion.cpp that sdrt accepts with no effect, and those that it lacks."""

import argparse
import logging
from collections.abc import Callable
from typing import Any

from sdrt.errors import SettingError

# sdrt decides these by itself, or they change no picture. They are in many pasted commands.
IDLE_SWITCHES = """
    --diffusion-fa --fa --vae-tiling --offload-to-cpu --vae-conv-direct --diffusion-conv-direct --mmap --color
    --stream-layers --eager-load --control-net-cpu --force-sdxl-vae-conv-scale --disable-prefetch
    --temporal-tiling
""".split()  # noqa: SIM905
IDLE_VALUES = """
    --vae-tile-size --vae-tile-overlap --vae-relative-tile-size --lora-apply-mode --upscale-tile-size
    --hires-upscale-tile-size --params-backend --split-mode --flash-attn --conv-direct --batched-cfg
    --conditioning-cache-size --linear-scale --attn-scale --auto-fit --extra-tiling-args
""".split()  # noqa: SIM905
_CHROMA_MASKS = ("chroma_use_dit_mask", "chroma_use_t5_mask", "chroma_t5_mask_pad")
_TIME_ZERO = "qwen_image_zero_cond_t"

_MISSING = {
    "Its video models are Wan's, without VACE, sound or references": """
        --control-video --motion-module --audio-vae --embeddings-connectors --vace-strength --ref-video
        --ref-video-audio --ref-audio
    """,
    "Its two experts share one sampler, and differ only in their steps and their CFG scale": """
        --high-noise-img-cfg-scale --high-noise-guidance --high-noise-slg-scale --high-noise-skip-layer-start
        --high-noise-skip-layer-end --high-noise-eta --high-noise-skip-layers
    """,
    "It does not run the models that need it": """
        --uncond-diffusion-model --qwen-image-layers --timestep-shift --img-cfg-scale
    """,
    "It follows the model's own files": """
        --vae-format --ref-image-args --increase-ref-index --disable-auto-resize-ref-image
    """,
    "It converts by --type alone": "--tensor-type-rules --imat-in --imat-out --convert-name",
    "Its samplers take --eta and --sigmas alone": "--extra-sample-args",
    "Its step caches take --cache-option alone": "--scm-mask --scm-policy",
    "Its previews show the clean estimate": "--preview-noisy",
    "Use `sdrt inspect`": "--metadata-format --metadata-raw --metadata-brief --metadata-all",
    "Write --llm": "--qwen2vl",
    "Write --llm_vision": "--qwen2vl_vision",
    "Write --attention sage": "--sage-attn",
    "Write -v": "--log-level",
    "It has --canny, and crops pictures about their centre": "--image-preprocess",
}
MISSING = {flag: remedy for remedy, flags in _MISSING.items() for flag in flags.split()}


def add_idle_flags(add: Callable[..., Any]) -> None:
    text = "accepted, with no effect"
    add(*IDLE_SWITCHES, dest="idle_switch", action="store_true", help=text)
    add(*IDLE_VALUES, dest="idle_value", nargs="?", metavar="", help=text)
    add("--model-args", action="append", help="that for Qwen-Image-Edit 2511 is accepted")
    older = {"--chroma-disable-dit-mask": _CHROMA_MASKS[0], "--qwen-image-zero-cond-t": f"{_TIME_ZERO}=true"}
    for flag, meaning in older.items():
        add(flag, dest="model_args", action="append_const", const=meaning, help="likewise")


def check_model_args(arguments: argparse.Namespace, model: Any) -> None:
    """Refuse any of --model-args that the loaded `model` would not follow."""
    for entry in filter(None, ",".join(getattr(arguments, "model_args", None) or ()).split(",")):
        key, _, value = entry.strip().partition("=")
        if key in _CHROMA_MASKS and model.name == "chroma":
            raise SettingError(f"sdrt masks Chroma's text as its makers do, and cannot follow {key}; leave it out")
        if key in _CHROMA_MASKS:
            logging.getLogger("sdrt").warning("%s has no effect on this model", key)
        elif key != _TIME_ZERO:
            raise SettingError(f"sdrt lacks stable-diffusion.cpp's --model-args {key!r:.80}; leave it out")
        elif getattr(model, "references_at_time_zero", False) != (value.lower() in ("true", "1", "on")):
            raise SettingError(
                f"{key} is for Qwen-Image-Edit 2511, which sdrt tells by its file's name or contents. "
                "Leave it out, or put qwen-image-edit-2511 in that name."
            )
