"""A transformer that predicts the velocity of a rectified flow, and what the families that have one share."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sdrt.codecs.vae import VaeComponent
from sdrt.declarations.settings import Settings
from sdrt.encoders.base import PromptEmbeds
from sdrt.errors import SettingError
from sdrt.graph.module import Module
from sdrt.graph.weight import reshaped
from sdrt.nets.compiled_stages import CompiledStages
from sdrt.nets.running import Compile
from sdrt.sampling.defaults import Default, preferred_sampler
from sdrt.sampling.denoiser import Branch, Denoiser
from sdrt.sampling.levels import flow_levels
from sdrt.sampling.noise import Array
from sdrt.sampling.scheduler_keys import FLOW_SCHEDULER, STRETCHED_FLOW_SCHEDULER
from sdrt.sampling.shifts import check_shifts, shift_by_size
from sdrt.weights import parts
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.layouts import Layouts
from sdrt.weights.names import Tensors, changed, under
from sdrt.weights.parts import DENOISER_PREFIXES, Component

VAE = VaeComponent(
    latent_scale={"scaling_factor": 0.3611, "shift_factor": 0.1159}, may_lack_quant_conv=True, space="flux"
)
FLUX2_VAE = replace(VAE, space="flux2")
SCHEDULER = Component(keys=FLOW_SCHEDULER)
STRETCHED_SCHEDULER = Component(keys=STRETCHED_FLOW_SCHEDULER)  # for a family that obeys shift_terminal
QWEN_SCHEDULER = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
DIFFUSERS_ATTENTION = {"to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}
DEFAULTS = {"width": 1024, "height": 1024, "sampling_method": "euler", "scheduler": "flow", "flow_shift": 0}

_SHIFT_OF_3 = {"shift": 3}
_KIND_NAMES = {"llama": "Mistral"}
# Sizes come from the tensors. A configuration knows better only about positions and norms.
_STATED_KEYS = ("axes_dims_rope", "axes_dims", "rope_theta", "rope_scale", "norm_eps", "zero_cond_t")


class FlowTransformer:
    """Runs a `StagedTransformer` with `embed_text`, `patch`, and `channels` and `text_width` in its `config`."""

    def __init__(self, network: Any, compile: Compile, name: str = "denoiser") -> None:
        self.config = network.config
        self.patch: int = network.patch
        self._embed_text = compile("diffusion", network, network.embed_text, wide=True, label=f"{name}'s text layers")
        if hasattr(network, "embed_reference"):
            label = f"{name}'s reference layers"
            self._embed_reference = compile("diffusion", network, network.embed_reference, wide=True, label=label)
        self._velocity = compile("diffusion", network, functools.partial(_velocity, network), wide=True, label=name)
        self._stages = CompiledStages(network, compile, wide=True, label=name)

    def embed_text(self, *arguments: Any) -> Any:
        """Run the layers that need not run at each step. Their results stay on the device."""
        embedded = self._embed_text(*arguments)
        self._embed_text.keep(embedded)
        return embedded

    def branch(self, prompt: PromptEmbeds, *conditions: Array) -> Branch:
        pooled = [] if prompt.pooled is None else [prompt.pooled]
        return (self.embed_text(prompt.states[0], *pooled, *conditions),)

    def denoiser(
        self, branches: Sequence[Branch], shift: float, references: Sequence[Array] = (), **schedule: Any
    ) -> Denoiser:
        """The latents of `references` are embedded once, and follow each branch's arguments.

        `schedule` is for `flow_levels`.
        """
        embedded = [self._embed_reference(latent) for latent in references]
        self._velocity.keep(embedded)
        branches = [(*branch, *embedded) for branch in branches]
        levels = flow_levels(shift, **schedule)
        whole = functools.partial(self._predict, frozenset())
        return Denoiser(whole, levels, "flow", branches=branches, stages=self._stages, skipping=self._predict)

    def _predict(self, skipped: frozenset[int], x: Array, sigma: Any, *branch: Any) -> Any:
        """The network takes one picture at a time. A single result stays on its device, and broadcasts against `x`."""
        velocities = [self._velocity(skipped, latent, np.array(sigma, np.float32, ndmin=1), *branch) for latent in x]
        return velocities[0] if len(x) == 1 else np.stack(velocities)


def _velocity(network: Any, skipped: frozenset[int], *arguments: Any) -> Any:
    return (network.without_blocks(skipped) if skipped else network)(*arguments)


@dataclass(frozen=True, kw_only=True)
class TransformerComponent(Component):
    prefixes: Sequence[str] = DENOISER_PREFIXES
    network: Callable[[Mapping[str, Any]], Module]
    layouts: Layouts  # from the layers of checkpoints to ours
    signatures: Sequence[set[str]]  # layers that only this network has together, in each layout and in ours
    sizes: Callable[[Tensors], dict[str, Any]]  # gives its configuration, from its tensors in our names
    stored_less_one: str = "(?!)"  # a pattern for the files' names of norms that multiply by 1 + weight
    vectors: str = "(?!)"  # a pattern for our names of the tables that we keep flat, and so never quantise
    stated_keys: Sequence[str] = _STATED_KEYS

    def is_in(self, part: Part) -> bool:
        names = under(part.tensors, *self.prefixes, "").keys()
        return any({f"{path}.weight" for path in signature} <= names for signature in self.signatures)

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        given = checkpoint.part(name)
        tensors = under(given.tensors, *self.prefixes, "")
        for norm in filter(re.compile(self.stored_less_one).fullmatch, tensors):
            tensors[norm] = changed(tensors[norm], lambda values: values + 1)
        tensors = self.layouts_for(tensors).renamed(tensors)
        tensors = {key: reshaped(weight, self.shape_of(key, tensors)) for key, weight in tensors.items()}
        stated = {key: given.config[key] for key in self.stated_keys if key in given.config}
        return Part(self.sizes(tensors) | stated, tensors)

    def build(self, config: Mapping[str, Any]) -> Module:
        return self.network(config)

    def aliases(self, network: Any, paths: Collection[str]) -> dict[str, list[str]]:
        return self.layouts_for(paths).aliases(paths)

    def layouts_for(self, names: Collection[str]) -> Layouts:
        """Return the layouts of a network that has these tensors or layers."""
        return self.layouts

    def shape_of(self, name: str, tensors: Tensors) -> tuple[int, ...]:
        """Return the shape that our network has one of the tensors in."""
        return (tensors[name].size,) if re.fullmatch(self.vectors, name) else tensors[name].shape


def recognise(checkpoint: Checkpoint, components: Mapping[str, Component]) -> Checkpoint | None:
    """Do `Family.recognise` for a family whose component `transformer` is a `TransformerComponent`."""
    transformer = components["transformer"]
    assert isinstance(transformer, TransformerComponent)
    checkpoint = parts.sorted_parts(checkpoint, "transformer", components)
    if not transformer.is_in(checkpoint.part("transformer")):
        return None
    if checkpoint.prediction not in (None, "flow"):
        raise SettingError(f"{checkpoint.name} is a flow model, which has no use for --prediction")
    return parts.recognised_parts(checkpoint, components)


def stated_defaults(scheduler_config: Mapping[str, Any]) -> dict[str, Default]:
    """Check a flow model's scheduler, and return the settings that it calls for."""
    check_shifts(scheduler_config)
    return preferred_sampler(scheduler_config)


def scheduler_or(stated: Mapping[str, Any], usual: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a model's scheduler, which is the family's `usual` one if the model has none."""
    return stated if "_class_name" in stated else {**usual, **stated}


def shift_for(
    settings: Settings, token_side: int, stated: Mapping[str, Any], usual: Mapping[str, Any] = _SHIFT_OF_3
) -> float:
    """Return the shift that a model's scheduler gives a picture. A single file has the family's `usual` one."""
    return shift_by_size(scheduler_or(stated, usual), settings.width * settings.height // token_side**2)


def defaults_of_version(
    scheduler_config: Mapping[str, Any], distilled: Mapping[str, Any], base: Mapping[str, Any]
) -> dict[str, Default]:
    """Choose between the settings of two versions that have the same shapes, and that only the index tells apart."""
    is_distilled = scheduler_config.get("is_distilled")
    if is_distilled is None:
        return {}
    source = f"since its model_index.json says that it is {'distilled' if is_distilled else 'not distilled'}"
    return {name: Default(value, source) for name, value in (distilled if is_distilled else base).items()}


def vae_mismatches(networks: Mapping[str, Any], present: Collection[str]) -> Iterator[str]:
    """Say so if the VAE does not fit the transformer."""
    transformer = networks["transformer"]
    needed = transformer.config.channels
    channels = networks["vae"].config.channels * transformer.patch**2
    if "vae" in present and channels != needed:
        yield f"its vae gives {channels} channels for each token and its transformer takes {needed}; check --vae"


def text_mismatches(networks: Mapping[str, Any], width: int, flag: str) -> Iterator[str]:
    """Say so if text of this `width` does not fit the transformer."""
    needed = networks["transformer"].config.text_width
    if width != needed:
        yield f"its text is encoded {width} wide, but its transformer needs {needed}; check --{flag}"


def llm_mismatches(networks: Mapping[str, Any], present: Collection[str], kind: str, depths: int) -> Iterator[str]:
    """List the mismatches of a model whose text is a language model's states at so many `depths`."""
    yield from vae_mismatches(networks, present)
    if "text_encoder" in present:
        llm = networks["text_encoder"].config
        if llm.kind != kind:
            given, needed = (_KIND_NAMES.get(each, each) for each in (llm.kind, kind))
            yield f"its text encoder is a {given}, but it needs a {needed}; check --llm"
        yield from text_mismatches(networks, llm.width * depths, "llm")
