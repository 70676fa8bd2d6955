"""Running Stable Diffusion's UNet, with its Turbo, LCM and inpainting versions."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from sdrt.declarations.settings import Settings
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
        self._levels = trained_levels(scheduler_config)
        self._prediction = prediction_type(scheduler_config)
        self._limit = clip_limit(scheduler_config, by_default=False)
        self._run = compile("diffusion", unet, unet)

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
        runs_as_one_batch = functools.cache(lambda shape: self._runs_as_one_batch(shape, conditions))

        def batched(x: Array, timestep: float, branches: Sequence[Branch]) -> list[Array]:
            if not runs_as_one_batch(x.shape):
                return [self._predict(x, timestep, *branch) for branch in branches]
            outputs = self._predict(x, timestep, *(branch[0] for branch in branches))
            return np.split(outputs, len(branches))

        branches = [(each,) for each in conditions]
        return Denoiser(self._predict, self._levels, self._prediction, self._limit, branches, batched)

    def _predict(self, x: Array, timestep: float, *conditions: Conditions) -> Array:
        return np.asarray(self._run(*_arguments(x, timestep, conditions)))

    def _runs_as_one_batch(self, shape: tuple[int, ...], conditions: Sequence[Conditions]) -> bool:
        """The branches do, unless one at a time spares streaming or is all that fits."""
        if len({each["context"].shape for each in conditions}) > 1:  # a longer prompt has more rows
            return False
        x = np.zeros(shape, np.float32)
        together = _arguments(x, 0, conditions)
        if self._run.fits(*together):
            return True
        one_fits = self._run.fits(*_arguments(x, 0, conditions[:1]))
        return not one_fits and self._run.fits(*together, streamed=True)


def _arguments(x: Array, timestep: float, conditions: Sequence[Conditions]) -> tuple[Any, ...]:
    """Stack the UNet's arguments for every picture of `x` under each of the `conditions`."""
    stacked = {}
    for name in conditions[0]:
        stacked[name] = np.concatenate([each[name] for each in conditions]).repeat(len(x), 0)
    return np.concatenate([x] * len(conditions)), np.array([timestep], np.float32), stacked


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
