"""Sorting a file's tensors into a model's parts, by the components that its family is made of."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sdrt.graph.module import Module
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.names import Tensors, count, under
from sdrt.weights.vetting import Keys

DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
HEAD_SIZE = 64  # of CLIP and of UNets; no tensor shows it

# What shapes cannot tell, and so a part given apart takes from the one that it replaces.
_LATENT_SCALE = {"scaling_factor", "shift_factor", "latents_mean", "latents_std"}
_UNSEEN = {
    *_LATENT_SCALE,
    *("norm_num_groups", "batch_norm_eps", "act_fn"),
    *("num_attention_heads", "hidden_act", "layer_norm_eps"),
    *("relative_attention_max_distance", "layer_norm_epsilon", "feed_forward_proj", "dense_act_fn"),
    *("rope_theta", "rope_parameters", "rope_scaling", "partial_rotary_factor", "rms_norm_eps", "use_sliding_window"),
    *("rotated_share", "eps"),  # our own names for two of those
}


@dataclass(frozen=True, kw_only=True)
class Component:
    """How one part of a model is found in its files, vetted and built. This plain one has no network."""

    flag: str = ""  # by which the part can be given apart
    prefixes: Sequence[str] = ()  # of its tensors, in a file that has every part
    keys: Keys | None = None  # what its configuration may say; None leaves that unchecked
    unused: str = "(?!)"  # a pattern for the tensors that files have and that are known to be harmless
    named: str = ""  # a word in its file's name, by which it is told from others of its shapes

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part | None:
        """Return the part called `name` in our names and with its configuration, or None to leave it as it is."""
        return None

    def build(self, config: Mapping[str, Any]) -> Module | None:
        """Make its network, sized by the configuration and not yet loaded."""
        return None

    def fetch(self) -> dict[str, Any]:
        """Download its configuration, for a model that comes without."""
        return {}

    def aliases(self, network: Any, paths: Collection[str]) -> dict[str, list[str]]:
        """Say what else a LoRA may call these layers. One of its layers may be several of ours, stacked by rows."""
        return {}


def sorted_parts(checkpoint: Checkpoint, denoiser: str, components: Mapping[str, Component]) -> Checkpoint:
    """Divide a single file among the components, and put the parts that were given apart in their places."""
    parts = dict(checkpoint.parts)
    single_file = parts.get("unet")
    if single_file and not single_file.config:
        del parts["unet"]
        parts = _divided(single_file.tensors, denoiser, components) | parts
    for name, component in components.items():
        given = checkpoint.replacements.get(component.flag)
        if given:
            tensors = _part_under(given.tensors, component.prefixes) or given.tensors
            parts[name] = replacing(parts.get(name, Part()), replace(given, tensors=tensors))
    return replace(checkpoint, parts=parts)


def recognised_parts(checkpoint: Checkpoint, components: Mapping[str, Component]) -> Checkpoint:
    """Let each component bring its part of a sorted checkpoint into our names."""
    parts = dict(checkpoint.parts)
    for name, component in components.items():
        if part := component.recognise(name, checkpoint):
            parts[name] = part
    return replace(checkpoint, parts=parts, replacements={})


def _divided(tensors: Tensors, denoiser: str, components: Mapping[str, Component]) -> dict[str, Part]:
    """Divide tensors by their prefixes. The rest are the `denoiser`'s, or if that has a prefix, of the part `other`."""
    parts = {}
    for name, component in components.items():
        if own := _part_under(tensors, component.prefixes):
            parts[name] = Part({}, own)
    taken = {id(weight) for part in parts.values() for weight in part.tensors.values()}
    rest = {name: weight for name, weight in tensors.items() if id(weight) not in taken}
    parts["other" if denoiser in parts else denoiser] = Part({}, rest)
    return parts


def _part_under(tensors: Tensors, prefixes: Sequence[str]) -> Tensors:
    """Take the tensors below the first prefix that has a whole part, and not just what a merge left behind."""
    candidates = [under(tensors, prefix) for prefix in prefixes]
    most = max(map(len, candidates), default=0)
    return next((candidate for candidate in candidates if 2 * len(candidate) > most), {})


def replacing(own: Part, given: Part) -> Part:
    """Complete a part that was given apart with the facts that only the model's own states."""
    inherited = _LATENT_SCALE if given.config else _UNSEEN
    own_config = own.config.get("text_config", own.config)
    kept = {key: value for key, value in own_config.items() if key in inherited}
    return replace(given, config=kept | given.config)


def with_scheduler_keys(checkpoint: Checkpoint, keys: Mapping[str, Any]) -> Checkpoint:
    """Note facts about the whole model in the scheduler's part: converting keeps it, and no flag replaces it."""
    scheduler = Part({**checkpoint.part("scheduler").config, **keys})
    return replace(checkpoint, parts={**checkpoint.parts, "scheduler": scheduler})


def completed(part: Part, rename: Callable[[Tensors], Tensors], infer: Callable[[Tensors], dict[str, Any]]) -> Part:
    """Bring a part into our names. If it came without a configuration, `infer` one from its tensors."""
    tensors = rename(part.tensors)
    if part.config.keys() - _UNSEEN:
        return Part(part.config, tensors)
    return Part(infer(tensors) | part.config, tensors)


def stage_widths(tensors: Tensors, stages: str) -> list[int]:
    """Count the channels of each stage of a UNet or a VAE."""
    return [len(tensors[f"{stages}.{i}.resnets.0.conv1.weight"]) for i in range(count(tensors, stages))]
