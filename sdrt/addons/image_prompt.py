"""An IP-Adapter and the CLIP image encoder that it reads: finding them in files, and encoding a picture."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from sdrt.errors import ModelError
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight
from sdrt.nets.clip import ClipVision
from sdrt.nets.ip_adapter import IpAdapter, Projection, Resampler
from sdrt.nets.running import Runnable
from sdrt.nets.text_unet import TextUNet
from sdrt.pictures.arrays import to_pixels
from sdrt.sampling.noise import Array
from sdrt.weights.checkpoint import Part
from sdrt.weights.names import Tensors, count, under
from sdrt.weights.parts import HEAD_SIZE

_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)[:, None, None]  # of CLIP's training pictures
_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)[:, None, None]
_OPEN_CLIP_HEADS = {1280: 16, 1664: 16}  # by width, for ViT-H and ViT-bigG, whose heads are not 64 wide


def ip_adapter(part: Part, unet: Any) -> IpAdapter:
    """Build and load an IP-Adapter for this network."""
    if not isinstance(unet, TextUNet):
        raise ModelError("sdrt runs IP-Adapters with SD 1.5 and SDXL alone. Leave --ip-adapter out.")
    width = part.tensors["ip_adapter.1.to_k_ip.weight"].shape[1]
    layer_widths = [len(layer.to_q.weight) for layer in unet.cross_attentions()]
    if (width, count(part.tensors, "ip_adapter")) != (unet.config.cross_attention_dim, len(layer_widths)):
        family = {768: "SD 1.5", 2048: "SDXL"}.get(width, "another family")
        raise ModelError(f"it is an IP-Adapter for {family}. Use one that was made for this model.")

    own = under(part.tensors, "image_proj.")
    projection: Projection | Resampler
    if "latents" in own:
        hidden, image_width = own["proj_in.weight"].shape
        inner = len(own["layers.0.0.to_q.weight"])
        projection = Resampler(image_width, width, own["latents"].shape[-2], hidden, inner, count(own, "layers"))
    else:
        rows, image_width = own["proj.weight"].shape
        projection = Projection(image_width, width, rows // width)
    return IpAdapter(projection, width, layer_widths).load(with_perceiver_names(part.tensors), strict=True)


def with_perceiver_names(tensors: Mapping[str, Weight]) -> Tensors:
    """Name the two halves of each layer, which files number."""

    def named(match: re.Match[str]) -> str:
        return f"{match[1]}.{('attn', 'ff')[int(match[2])]}."

    return {re.sub(r"(\.layers\.\d+)\.([01])\.", named, name): weight for name, weight in tensors.items()}


def embedding_rows(embedding: Weight, width: int, reader: str) -> Array:
    """Read an embedding that was extracted for an add-on, which is named `reader`."""
    if embedding.shape[-1:] != (width,):
        raise ModelError(f"it has the shape {embedding.shape}, and {reader} needs rows of {width}. Extract it again.")
    return embedding.numpy().astype(np.float32).reshape(-1, width)


def vision_config(tensors: Tensors, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Complete an image encoder's configuration from its tensors."""
    width, _, patch, _ = tensors["embeddings.patch_embedding.weight"].shape
    return {
        "num_attention_heads": _OPEN_CLIP_HEADS.get(width, max(width // HEAD_SIZE, 1)),
        "hidden_act": "quick_gelu" if width in (768, 1024) else "gelu",  # those are OpenAI's
        **stated,
        "hidden_size": width,
        "intermediate_size": len(tensors["encoder.layers.0.mlp.fc1.weight"]),
        "num_hidden_layers": count(tensors, "encoder.layers"),
        "projection_dim": len(tensors["visual_projection.weight"]),
        "patch_size": patch,
        "image_size": patch * math.isqrt(len(tensors["embeddings.position_embedding.weight"])),
    }


def clip_vision(part: Part, adapter: IpAdapter) -> ClipVision:
    """Build and load the image encoder that this IP-Adapter reads."""
    tensors = {name.removeprefix("vision_model."): weight for name, weight in part.tensors.items()}
    config = vision_config(tensors, part.config.get("vision_config", part.config))
    projection = adapter.image_proj
    given = config["projection_dim" if projection.reads_pooled else "hidden_size"]
    if given != projection.image_width:
        raise ModelError(
            f"it encodes a picture {given} wide, and the IP-Adapter needs {projection.image_width}. "
            "Most need ViT-H, and those with vit-G in their name, and the plain one for SDXL, need ViT-bigG."
        )
    return ClipVision(config).load(tensors)


def image_tokens(encoder: ClipVision, adapter: IpAdapter, pixels: Tensor, is_negative: bool) -> Tensor:
    """The negative prompt's tokens are those of a pooled vector of zeros, or of the states of pixels that are zero."""
    projection = adapter.image_proj
    encoded = encoder(pixels, projection.reads_pooled)
    return projection(encoded * 0 if is_negative and projection.reads_pooled else encoded)


def clip_pixels(picture: Image.Image, side: int) -> Array:
    """Take a picture's middle square, as a batch of one for CLIP."""
    width, height = (length * side // min(picture.size) for length in picture.size)
    left = (width - side) // 2
    top = (height - side) // 2
    square = picture.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))
    return ((to_pixels(square) / 2 + 0.5 - _MEAN) / _DEVIATION)[None].astype(np.float32)


def encode_picture(run: Runnable, encoder: ClipVision, adapter: IpAdapter, picture: Image.Image) -> list[Any]:
    """Return the tokens for the prompt and for the negative prompt. `run` is `image_tokens`, compiled."""
    pixels = clip_pixels(picture, encoder.config.image_size)
    return [np.asarray(run(encoder, adapter, *arguments)) for arguments in ((pixels, False), (0 * pixels, True))]
