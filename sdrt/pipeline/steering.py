"""Giving each step of a pass its denoiser: that of its prompts, with the controls and the guidance that are on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sdrt.addons.image_prompt import encode_picture
from sdrt.declarations.settings import Settings
from sdrt.denoisers.steering import Hint, ImageTokens
from sdrt.nets.control_net import Control
from sdrt.pipeline.passes import Pass
from sdrt.pipeline.request import Request
from sdrt.pipeline.run import Run
from sdrt.sampling.denoiser import Denoiser


def image_tokens(request: Request, run: Run) -> ImageTokens | None:
    """Encode the picture for the IP-Adapter, if there is one."""
    if not request.image_prompt:
        return None
    encoder, adapter = request.add_ons.ip_adapter()
    tokens = encode_picture(request.add_ons.run_image_encoder, encoder, adapter, request.image_prompt)
    return ImageTokens(adapter, [run.finite("te", each) for each in tokens], request.settings.ip_adapter_strength)


def steered(request: Request, of: Pass, by_step: Sequence[Denoiser], image: ImageTokens | None) -> list[Denoiser]:
    """Add to each step's denoiser what is on. Steps that are alike share one. A refiner is not steered."""
    steps = len(by_step)
    steering = None if of.continues else of.model.steering
    controls = _embedded_controls(request, of) if steering else []
    made: dict[object, Denoiser] = {}
    denoisers = []
    for step, denoiser in enumerate(by_step):
        active = tuple(i for i in range(len(controls)) if request.controls[i].is_on(step, steps))
        skips_layers = _skips_layers(of.settings, step, steps)
        key = id(denoiser), active, skips_layers
        if key not in made:
            if steering and (active or image):
                denoiser = steering.steered(denoiser, [controls[i] for i in active], image)
            made[key] = replace(denoiser, skipped=frozenset(of.settings.skip_layers)) if skips_layers else denoiser
        denoisers.append(made[key])
    return denoisers


def _skips_layers(settings: Settings, step: int, steps: int) -> bool:
    return settings.slg_scale > 0 and settings.skip_layer_start * steps < step < settings.skip_layer_end * steps


def _embedded_controls(request: Request, of: Pass) -> list[Control]:
    size = of.settings.width, of.settings.height
    inputs = request.inputs if of.start == "picture" else None
    controls = []
    for control in request.controls:
        assert of.model.steering
        hint = Hint(control.pixels(size, inputs), control.kind)
        if inputs:
            hint = hint._replace(painted=inputs.painted(size), source=inputs.pixels(size))
        network = request.add_ons.control_net(control.network)
        strength = np.array([control.strength], np.float32)
        controls.append(Control(network, of.model.steering.embed_hint(network, hint), strength))
    return controls
