"""A family's denoiser, and guiding it: from a noisy sample to an estimate of the clean one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sdrt.nets.compiled_stages import CompiledStages
from sdrt.sampling.levels import Levels
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import PREDICTIONS

Branch: TypeAlias = tuple[Any, ...]  # the network's arguments after the sample and the timestep


class Kept(NamedTuple):
    """What inpainting holds fixed, or a clip's first frame."""

    latents: Array
    mask: Array  # 1 where to paint, and 0 where to keep the latents


@dataclass(frozen=True)
class Denoiser:
    """A network with its conditions, and what its output means."""

    network: Callable[..., Any]  # of a scaled sample, a timestep and a branch; the result may still be on its device
    levels: Levels
    prediction: str
    limit: float | None = None  # how large a clean value can be, for models that say so
    branches: Sequence[Branch] = ((),)  # the prompt's, and for guidance the negative prompt's
    batched: Callable[[Array, float, Sequence[Branch]], list[Array]] | None = None  # runs several branches at once
    stages: CompiledStages | None = None  # the network in pieces, for the cache `firstblock`
    rescale: Callable[[Array, Array], Array] | None = None  # corrects the guided output, given the prompt's
    takes_next_sigma: bool = False  # its timestep is a pair: the sample's, and that which the step ends at
    skipping: Callable[..., Any] | None = None  # the network, given first the numbers of blocks to leave out
    skipped: frozenset[int] = frozenset()  # those blocks, in the steps that have skip-layer guidance
    kept: Kept | None = None
    high_noise: "Denoiser | None" = None  # the expert that takes the first steps in its place

    def outputs(self, x: Array, timestep: Any, branches: Sequence[Branch]) -> list[Array]:
        """Run the network on each branch."""
        if self.batched:
            return self.batched(x, timestep, branches)
        queued = [self.network(x, timestep, *branch) for branch in branches]  # a GPU need not wait between them
        return [np.asarray(output) for output in queued]


class Call(NamedTuple):
    """One evaluation of a denoiser, on each of these branches."""

    denoiser: Denoiser
    x: Array  # the noisy sample
    sigma: float
    network_input: Array  # the sample, scaled and with any further channels
    branches: Sequence[Branch]
    next_sigma: float = 0

    @property
    def timestep(self) -> Any:
        timestep = self.denoiser.levels.timestep
        return (
            (timestep(self.sigma), timestep(self.next_sigma))
            if self.denoiser.takes_next_sigma
            else timestep(self.sigma)
        )

    def run(self) -> list[Array]:
        """Return the network's output for each branch."""
        return self.denoiser.outputs(self.network_input, self.timestep, self.branches)


class Guidance(NamedTuple):
    reads_negative: bool = False
    scale: float = 1
    rescale: float = 0
    skip_layer_scale: float = 0


@dataclass
class GuidedDenoiser:
    """A denoiser as solvers see it: a function of a noisy sample and its noise level, with guidance applied."""

    denoiser: Denoiser  # a prompt or a control that changes from step to step replaces it
    guidance: Guidance = field(default_factory=Guidance)
    extra_channels: Array | None = None  # which the network takes after the sample's, unscaled
    kept: Kept | None = None
    run: Callable[[Call], list[Array]] = Call.run  # a step cache takes its place
    next_sigma: float = 0  # which the step in hand ends at
    estimate: Array = field(init=False)  # the latest

    @property
    def levels(self) -> Levels:
        return self.denoiser.levels

    def __call__(self, x: Array, sigma: float) -> Array:
        """Estimate the clean sample."""
        deviation = self.levels.deviation(sigma)
        network_input = x if deviation == 1 else x / deviation
        if self.extra_channels is not None:
            network_input = np.concatenate([network_input, self.extra_channels], 1)

        branches = self.denoiser.branches[: 2 if self.guidance.reads_negative else 1]
        self._call = Call(self.denoiser, x, sigma, network_input, branches, self.next_sigma)
        self._outputs = self.run(self._call)
        self.estimate = self._clean(self._guided_output())
        return self.estimate

    def negative_estimate(self) -> Array:
        """Return the latest call's estimate for the negative prompt, or if there is none, for the prompt."""
        return self._clean(self._outputs[-1])

    def clipped(self, clean: Array) -> Array:
        """Bring an estimate within the model's limit, if it has one."""
        limit = self.denoiser.limit
        return clean if limit is None else self._with_kept(np.clip(clean, -limit, limit))

    def _guided_output(self) -> Array:
        """Classifier-free guidance (Ho and Salimans, 2021), rescaled (Lin and others, 2023), and skipped layers."""
        denoiser = self.denoiser
        guidance = self.guidance
        guided = positive = self._outputs[0]
        for negative in self._outputs[1:]:
            guided = negative + guidance.scale * (positive - negative)
            if denoiser.rescale:
                guided = denoiser.rescale(guided, positive)
            if guidance.rescale:
                rescaled = guided * (_deviations(positive) / _deviations(guided))
                guided = guided + (rescaled - guided) * np.float32(guidance.rescale)
        if denoiser.skipping and denoiser.skipped:
            call = self._call
            worse = denoiser.skipping(denoiser.skipped, call.network_input, call.timestep, *call.branches[0])
            guided = guided + guidance.skip_layer_scale * (positive - np.asarray(worse))
        return guided

    def _clean(self, output: Array) -> Array:
        return self._with_kept(PREDICTIONS[self.denoiser.prediction](self._call.x, output, self._call.sigma))

    def _with_kept(self, clean: Array) -> Array:
        return clean if self.kept is None else np.where(self.kept.mask, clean, self.kept.latents)


def _deviations(outputs: Array) -> Array:
    """Return each picture's standard deviation, which is never 0."""
    return np.maximum(outputs.std(tuple(range(outputs.ndim))[1:] if outputs.ndim > 3 else None, keepdims=True), 1e-20)
