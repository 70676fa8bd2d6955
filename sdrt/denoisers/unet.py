"""Running Stable Diffusion's UNet, with its Turbo, LCM and inpainting versions."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.denoisers.unet_control import Steer, UNetSteering, run_steered
from sdrt.denoisers.unet_schedulers import PREDICTION_SOURCE
from sdrt.nets.running import Compile
from sdrt.nets.text_unet import TextUNet
from sdrt.sampling.defaults import Default, preferred_sampler
from sdrt.sampling.denoiser import Branch, Denoiser
from sdrt.sampling.levels import trained_levels
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import clip_limit, prediction_type

Conditions: TypeAlias = dict[str, Array]  # of one branch, as `TextUNet` takes them


class UNetDenoiser:
    def __init__(self, unet: TextUNet, scheduler_config: Mapping[str, Any], compile: Compile) -> None:
        self.config = unet.config
        self.takes_masked_picture = unet.config.in_channels > unet.config.out_channels
        self._is_lcm = bool(unet.config.time_cond_proj_dim)  # guidance was distilled into it
        self._scheduler_config = scheduler_config
        tuned_as = "sdxl" if unet.add_embedding else "sd"
        self._levels = dataclasses.replace(trained_levels(scheduler_config), tuned_as=tuned_as)
        self._prediction = prediction_type(scheduler_config)
        self._limit = clip_limit(scheduler_config, by_default=False)
        self._run = compile("diffusion", unet, functools.partial(run_steered, unet))
        self.steering = UNetSteering(unet, compile)

    def defaults(self, reduction: int) -> dict[str, Any]:
        """Return the usual settings of Stable Diffusion. A latent's cell spans `reduction` pixels each way."""
        height, width = (np.broadcast_to(self.config.sample_size or 64, 2) * reduction).tolist()
        return {"width": width, "height": height, "prompt_syntax": "a1111", "sampling_method": "euler_a"}

    def stated_defaults(self, unet_config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Default]:
        """Return the settings that the UNet's and the scheduler's own files call for."""
        stated = self._sampler_defaults()
        if source := self._scheduler_config.get(PREDICTION_SOURCE):
            stated["prediction"] = Default(self._prediction, source)
        if "_diffusers_version" in unet_config:  # otherwise sdrt filled the size in
            stated["width"] = Default(defaults["width"], "from its unet")
            stated["height"] = Default(defaults["height"], "from its unet")
        return stated

    def _sampler_defaults(self) -> dict[str, Default]:
        if self._is_lcm:
            source = "since its unet is a latent consistency model"
            return {"sampling_method": Default("lcm", source), "steps": Default(4, source)}
        sampler = preferred_sampler(self._scheduler_config)
        if sampler and sampler["sampling_method"].value == "lcm":
            source = sampler["sampling_method"].source
            return sampler | {"steps": Default(4, source), "cfg_scale": Default(1, source)}
        return sampler

    def idle_settings(self) -> set[str]:
        return {"guidance", "flow_shift", "negative_prompt"} if self._is_lcm else {"guidance", "flow_shift"}

    def denoiser(self, settings: Settings, conditions: Sequence[Conditions]) -> Denoiser:
        """`conditions` has the prompt's, and for guidance the negative prompt's."""
        if self._is_lcm:
            conditions = [conditions[0] | {"guidance": np.array([settings.cfg_scale - 1], np.float32)}]
        is_one_batch: dict[Hashable, bool] = {}

        def batched(x: Array, timestep: float, branches: Sequence[Branch]) -> list[Array]:
            key = x.shape, len(branches), id(branches[0][1])
            if key not in is_one_batch:
                is_one_batch[key] = self._runs_as_one_batch(x.shape, branches)
            if not is_one_batch[key]:
                return [self._predict(x, timestep, *branch) for branch in branches]
            return np.split(np.asarray(self._run(*_arguments(x, timestep, branches))), len(branches))

        branches = [(each, Steer()) for each in conditions]
        return Denoiser(self._predict, self._levels, self._prediction, self._limit, branches, batched)

    def _predict(self, x: Array, timestep: float, *branch: Any) -> Array:
        return np.asarray(self._run(*_arguments(x, timestep, [branch])))

    def _runs_as_one_batch(self, shape: tuple[int, ...], branches: Sequence[Branch]) -> bool:
        """The branches do, unless one at a time spares streaming or is all that fits."""
        if len({conditions["context"].shape for conditions, _ in branches}) > 1:  # a longer prompt has more rows
            return False
        x = np.zeros(shape, np.float32)
        together = _arguments(x, 0, branches)
        if self._run.fits(*together):
            return True
        one_fits = self._run.fits(*_arguments(x, 0, branches[:1]))
        return not one_fits and self._run.fits(*together, streamed=True)


def _arguments(x: Array, timestep: float, branches: Sequence[Branch]) -> tuple[Any, ...]:
    """Stack the UNet's arguments for every picture of `x` under each branch's conditions."""
    first_conditions, steer = branches[0]
    stacked = {}
    for name in first_conditions:
        stacked[name] = np.concatenate([conditions[name] for conditions, _ in branches]).repeat(len(x), 0)
    return np.concatenate([x] * len(branches)), np.array([timestep], np.float32), stacked, steer


def mismatches(networks: Mapping[str, Any], present: Collection[str], clip_flags: Mapping[str, str]) -> Iterator[str]:
    """List the ways in which the VAE and the text encoders do not fit the UNet. `clip_flags` are by their parts."""
    unet = networks["unet"].config
    if unet.in_channels not in (unet.out_channels, 2 * unet.out_channels + 1):
        yield f"its unet takes {unet.in_channels} channels, as for editing or depth, which sdrt does not run"

    channels = networks["vae"].config.channels
    if "vae" in present and channels != unet.out_channels:
        yield f"its vae has {channels} latent channels and its unet {unet.out_channels}; give another with --vae"

    width = sum(networks[name].config.hidden_size for name in clip_flags)
    if all(name in present for name in clip_flags) and width != unet.cross_attention_dim:
        flags = " and ".join(f"--{flag}" for flag in clip_flags.values())
        yield f"its text is encoded {width} wide, but its unet needs {unet.cross_attention_dim}; check {flags}"
