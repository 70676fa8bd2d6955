"""Telling what a file holds from the names of its tensors, so that one in the wrong place is named for what it is."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_LACKING = "sdrt does not run those."


class FileKind(NamedTuple):
    name: str  # the argument that takes it, where there is one
    description: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.description}. {self.remedy}"


MODEL = FileKind("model", "a model", "Give it with -m.")
# The first pattern that any tensor's name has decides.
_KINDS = {
    r"^lora_controlnet$": FileKind("", "a Control-LoRA", f"{_LACKING} Use the full ControlNet."),
    r"^lllite_unet_": FileKind("", "a ControlNet-LLLite", f"{_LACKING} Use a full ControlNet."),
    r"^ip_adapter\..*lora|^image_proj\.(perceiver_resampler|proj\.0)\.": FileKind(
        "", "an IP-Adapter for faces", f"{_LACKING} Use a plain or a Plus one."
    ),
    r"^ip_adapter\.\d+\.to_k_ip": FileKind("ip_adapter", "an IP-Adapter", "Give it with --ip-adapter."),
    r"(^|\.)fuse_module\.mlp1\.": FileKind("photo_maker", "PhotoMaker", "Give it with --photo-maker."),
    r"^id_embeds$": FileKind("pm_id_embed_path", "PhotoMaker's faces", "Give it with --pm-id-embed-path."),
    r"^pulid_ca\.0\.": FileKind("pulid_weights", "PuLID", "Give it with --pulid-weights."),
    r"^pulid_id$": FileKind("pulid_id_embedding", "a face for PuLID", "Give it with --pulid-id-embedding."),
    r"^(model\.|ema\.)?model\.\d+\.cv2\.0\.2\.bias": FileKind("ad_model", "a detector", "Give it with --ad-model."),
    r"lora|lokr_|hada_": FileKind("lora", "a LoRA", "Name it in the prompt as <lora:name:1>, with --lora-model-dir."),
    r"^(emb_params|string_to_param\..*|clip_g)$": FileKind(
        "embedding", "an embedding", "Give its folder with --embd-dir."
    ),
    r"^(model\.)?diffusion_model\.": MODEL,
    r"(?s)\A(?=.*^(unet|transformer)\.)(?=.*^vae\.)": MODEL,  # as sdrt converts one, with all its parts
    r"^controlnet_(single_)?blocks\.": FileKind("", "a ControlNet for FLUX, SD 3 or Qwen-Image", _LACKING),
    r"(^|\.)(controlnet_mid_block|middle_block_out)\.|^control_layers\.": FileKind(
        "control_net", "a ControlNet", "Give it with --control-net."
    ),
    r"^(adapter\.)?body\.0\.(resnets\.0\.)?block1\.": FileKind("", "a T2I-Adapter", f"{_LACKING} Use a ControlNet."),
    r"(?i:\.rdb1\.conv1\.)|^(params(_ema)?\.)?body\.2\.weight": FileKind(
        "upscale_model", "an upscaler", "Give it with --upscale-model."
    ),
    r"(^|\.)(conv_after_body|residual_group)\.": FileKind(
        "", "a transformer upscaler, such as SwinIR, HAT or DAT", f"{_LACKING} Use an ESRGAN."
    ),
    r"^(\w*decoder\.)?(layers\.)?3\.conv\.4\.bias": FileKind("taesd", "a tiny VAE", "Give it with --taesd."),
    r"^(vae\.)?decoder\.(conv_in|conv1)\.": FileKind("vae", "a VAE", "Give it with --vae."),
    r"^((text_encoder\.)?encoder\.block|enc\.blk)\.0\.|position_bias\.|^blocks\.0\.pos_embedding\.": FileKind(
        "text_encoder", "a T5 text encoder", "Give it with --t5xxl."
    ),
    r"^(text_encoder\.)?(text_model\.)?(embeddings\.)?token_embedding\.": FileKind(
        "text_encoder", "a text encoder", "Give it with --clip_l or --clip_g."
    ),
    r"^(vision_model\.)?embeddings\.class_embedding": FileKind(
        "clip_vision", "CLIP's image encoder", "Give it with --clip_vision."
    ),
    r"embed_tokens\.|^token_embd\.": FileKind(
        "text_encoder", "a language model", "Give it with --llm, as a text encoder."
    ),
    r"^v\.blk\.0\.": FileKind("text_encoder", "a vision tower", "Give it with --llm_vision."),
    r"(^|\.)((double|joint|transformer|input|down)_blocks|noise_refiner)\.0\.": MODEL,
}


def kind_of(names: Iterable[str]) -> FileKind | None:
    """Say what a file with these tensors is, if that is known."""
    lines = "\n".join(names)
    return next((kind for pattern, kind in _KINDS.items() if re.search(pattern, lines, re.MULTILINE)), None)
