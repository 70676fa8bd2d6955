"""A tiny VAE's decoder: finding it in a file, and checking it against the model's latents."""

import itertools

from sdrt.codecs.base import Codec
from sdrt.codecs.latent_spaces import LATENT_SPACES, space_named
from sdrt.errors import ModelError
from sdrt.nets.tiny_vae import TinyDecoder
from sdrt.weights.checkpoint import Part
from sdrt.weights.names import Tensors, under


def tiny_decoder(part: Part, name: str, codec: Codec, space: str) -> TinyDecoder:
    """Build and load the decoder in a file called `name`, for a model with this codec and this space of latents."""
    if space not in LATENT_SPACES:
        raise ModelError("sdrt runs no tiny VAE with this model. Leave --taesd out.")
    tensors = _numbered(part.tensors)
    width, channels = tensors["1.weight"].shape[:2]
    blocks = sorted({int(key.partition(".")[0]) for key in tensors if ".conv." in key})
    depths = [len(list(run)) for _, run in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0])]
    reduction = codec.packing << (len(depths) - 1)
    fits = (channels * codec.packing**2, reduction) == (codec.channels, codec.reduction)
    if not fits or space_named(name) not in ("", space):
        raise ModelError(f"it is for another family's latents. Use {LATENT_SPACES[space].tiny_vae} with this model.")

    pooled = [number for number in blocks if f"{number}.pool.0.weight" in tensors]
    decoder = TinyDecoder(channels, width, depths, pooled, codec.packing)
    for number, following in itertools.pairwise(blocks):
        if following > number + 1:  # an upsampler's convolution lies before it
            tensors[f"{following - 1}.conv.weight"] = tensors.pop(f"{following - 1}.weight")
    return decoder.load({f"layers.{key}": weight for key, weight in tensors.items()}, strict=True)


def _numbered(tensors: Tensors) -> Tensors:
    """Take the decoder's tensors, with the numbers that its layers have in the original files."""
    tensors = under(under(tensors, "decoder.", "taesd_decoder.", ""), "layers.", "")
    if "0.weight" not in tensors:
        return tensors
    if tensors["0.weight"].shape[1] == 3:
        raise ModelError("it is a tiny VAE's encoder alone. Give its decoder.")
    pairs = (key.split(".", 1) for key in tensors)
    return {f"{int(number) + 1}.{rest}": tensors[f"{number}.{rest}"] for number, rest in pairs}  # diffusers'
