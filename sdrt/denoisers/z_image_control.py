"""Steering Z-Image: its ControlNets' files, and their hints."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from sdrt.codecs.base import Codec
from sdrt.denoisers.steering import Hint, ImageTokens, Steering
from sdrt.errors import ModelError
from sdrt.nets.control_net import Control
from sdrt.nets.z_image import ZImage
from sdrt.nets.z_image_control import ControlSizes, ZImageControlNet
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.noise import Array
from sdrt.weights.checkpoint import Part
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count

_STATED_REFINERS = {None: "plain", "control_layers": "layers", "control_noise_refiner": "own"}


class ZImageSteering(Steering):
    def __init__(self, network: ZImage, codec: Codec, block_layout: Mapping[str, str]) -> None:
        self._network = network
        self._codec = codec
        self._layouts = Layouts(
            {"all_x_embedder.2-1": "image_in"},
            *(within(f"{name}.#.", f"{name}.#.", block_layout) for name in ("layers", "noise_refiner")),
        )

    def control_net(self, part: Part) -> ZImageControlNet:
        if not count(part.tensors, "control_layers"):
            raise ModelError("it is a ControlNet for Stable Diffusion. Use one that was made for Z-Image.")
        tensors = self._layouts.renamed({name.removeprefix("control_"): x for name, x in part.tensors.items()})
        config = self._network.config
        layers = count(tensors, "layers")
        places = part.config.get("control_layers_places") or range(0, config.layers, config.layers // layers)[:layers]
        refiner = _STATED_REFINERS[part.config["add_control_noise_refiner"]] if part.config else self._refiner(tensors)
        if refiner == "layers":  # 2.0's files hold a refiner that was never trained
            tensors = {name: weight for name, weight in tensors.items() if not name.startswith("noise_refiner.")}
        sizes = ControlSizes(tensors["image_in.weight"].shape[1], tuple(places), refiner)
        return ZImageControlNet(config, sizes).load(tensors, strict=True)

    def _refiner(self, tensors: Tensors) -> str:
        """Tell the versions apart. The first has no channels for a mask."""
        if tensors["image_in.weight"].shape[1] == self._network.config.channels:
            return "plain"
        projection = tensors.get("noise_refiner.0.before_proj.weight")
        return "own" if projection is not None and projection.numpy().any() else "layers"

    def embed_hint(self, network: ZImageControlNet, hint: Hint) -> Array:
        """From version 2 on, the hint's latent is followed by where to keep, and by what is kept."""
        latent = self._latent(hint.pixels)
        if network.sizes.channels == self._network.config.channels:
            return latent
        if hint.source is None or hint.painted is None:
            return np.pad(latent, [(0, len(latent) + 1), (0, 0), (0, 0)])
        kept = ~hint.painted
        cell = self._codec.reduction
        return np.concatenate([latent, kept[None, ::cell, ::cell], self._latent(hint.source * kept)])

    def _latent(self, pixels: Array) -> Array:
        mean, _ = self._codec.encode(pixels[None])
        return mean[0]

    def steered(self, denoiser: Denoiser, controls: Sequence[Control], image: ImageTokens | None) -> Denoiser:
        return dataclasses.replace(denoiser, branches=[(*branch, *controls) for branch in denoiser.branches])
