"""PhotoMaker: finding its encoder and its LoRA in a file, and the embeddings of faces in another."""

from collections.abc import Sequence
from typing import NamedTuple

from sdrt.addons.image_prompt import embedding_rows, vision_config, with_perceiver_names
from sdrt.errors import ModelError
from sdrt.nets.clip import ClipVision
from sdrt.nets.photo_maker import FaceResampler, PhotoMaker
from sdrt.sampling.noise import Array
from sdrt.weights.checkpoint import Part
from sdrt.weights.names import Tensors, count, renamed, under

_LORA_PREFIXES = ("lora_weights.", "pmid.unet.", "unet.")  # in its makers' file, and in stable-diffusion.cpp's


class PhotoMakerFile(NamedTuple):
    network: PhotoMaker
    lora_prefix: str


def photo_maker_file(part: Part, family: str, prompt_widths: Sequence[int]) -> PhotoMakerFile:
    """Build and load either version's encoder for a model of this family."""
    tensors = under(part.tensors, "id_encoder.", "pmid.", "")
    tensors = {renamed(name, {"visual_projection": "vision_model.visual_projection"}): x for name, x in tensors.items()}
    width = len(tensors["fuse_module.layer_norm.weight"])
    if family != "sdxl" or width != prompt_widths[0]:
        raise ModelError("PhotoMaker is for SDXL alone. Use such a model, or leave --photo-maker out.")
    lora_prefix = next((prefix for prefix in _LORA_PREFIXES if under(part.tensors, prefix)), None)
    if not lora_prefix:
        raise ModelError("it lacks PhotoMaker's LoRA. Use a whole file, such as photomaker-v1.bin.")

    vision = ClipVision(vision_config(under(tensors, "vision_model."), {}))
    network = PhotoMaker(vision, width, _resampler(under(tensors, "qformer_perceiver."), vision, width))
    return PhotoMakerFile(network.load(with_perceiver_names(tensors)), lora_prefix)


def _resampler(tensors: Tensors, vision: ClipVision, width: int) -> FaceResampler | None:
    if not tensors:
        return None
    hidden, face_width = tensors["token_proj.0.weight"].shape
    tokens = len(tensors["token_proj.2.weight"]) // width
    depth = count(tensors, "perceiver_resampler.layers")
    return FaceResampler(face_width, hidden, tokens, vision.config.hidden_size, width, depth)


def face_embeddings(part: Part, network: PhotoMaker) -> Array:
    """Read InsightFace's embeddings, a row for each picture."""
    if not network.qformer_perceiver:
        raise ModelError("only PhotoMaker's version 2 reads it. Leave --pm-id-embed-path out.")
    return embedding_rows(part.tensors["id_embeds"], network.qformer_perceiver.face_width, "PhotoMaker")
