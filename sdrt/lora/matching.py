"""Matching a LoRA's layers to a model's, and refusing one that was made for another model."""

import itertools
import logging
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.module import Module, layers_of
from sdrt.graph.weight import Weight
from sdrt.lora.changes import Array, Change, changes_of
from sdrt.lora.dialects import Factors, config_beside, is_text_layer, read_factors, spellings
from sdrt.lora.origins import Origin, origin_of
from sdrt.weights.files import open_tensors
from sdrt.weights.named_files import NamedFile
from sdrt.weights.names import under

Aliases = Callable[[str, Collection[str]], Mapping[str, Sequence[str]]]  # as `Family.aliases`
HIGH_NOISE_PART = "high_noise_transformer"  # the first of two experts
HIGH_NOISE_NAME = r"(?i)high[\W_]?noise|(?<![a-z])high(?![a-z])"  # in the names of its files
HIGH_NOISE_TAG = "|high_noise|"  # before a LoRA's name in a prompt, as in stable-diffusion.cpp


class Slot(NamedTuple):
    """Where a weight is held."""

    layer: Module
    attribute: str  # "weight" or "bias"


class Lora(NamedTuple):
    """A LoRA to apply."""

    file: NamedFile
    strength: float  # on the denoiser
    text_strength: float  # on the text encoders
    prefix: str = ""  # of its tensors' names, in a file that has others too
    has_high_noise_tag: bool = False

    @property
    def is_for_high_noise(self) -> bool:
        """Which of two experts it changes. Without the tag, its name says."""
        return self.has_high_noise_tag or bool(re.search(HIGH_NOISE_NAME, self.file.path.name))

    @property
    def paths(self) -> list[Path]:
        """The files that it is read from."""
        config = config_beside(self.file.path)
        return [self.file.path, config] if config else [self.file.path]


class _Target(NamedTuple):
    """What one layer of a LoRA changes: one of ours, or several stacked by rows."""

    part: str
    path: str
    layers: list[Module]


class _ShapeMismatchError(Exception):
    """A LoRA's layer has another shape than the model's."""


class Matcher:
    """Finds a model's layers by any name that a LoRA may have for them.

    `original` gives a weight as it is without any LoRA.
    """

    def __init__(
        self,
        family: str,
        networks: Mapping[str, Module],
        aliases: Aliases,
        original: Callable[[Slot], Weight],
    ) -> None:
        self._family = family
        self._original = original
        self._targets: dict[str, _Target] = {}
        for part, network in networks.items():
            layers = layers_of(network)
            paths_by_name: dict[str, Sequence[str]] = {path: [path] for path in layers}
            paths_by_name.update(aliases(part, layers))
            paths_by_name = _numbered_pieces(paths_by_name) | paths_by_name
            for name, paths in paths_by_name.items():
                target = _Target(part, " and ".join(paths), [layers[path] for path in paths])
                for spelling in spellings(part, name):
                    self._targets[spelling] = target

    def changes(self, lora: Lora) -> list[tuple[Slot, Change]]:
        """Read a LoRA, and say what it adds to each weight."""
        with lora.file.hiding_path():
            file = open_tensors(lora.file.path)
            lora_layers, strays = read_factors(replace(file, tensors=under(file.tensors, lora.prefix)))
        title = f"the LoRA {lora.file.name!r}"
        result: list[tuple[Slot, Change]] = []
        for name, factors in lora_layers.items():
            target = self._targets.get(name)
            if not target:
                continue
            if factors.unknown:
                raise ModelError(f"{title} has a tensor that sdrt cannot apply, {factors.unknown[0]!r}. Use another.")
            strength = lora.text_strength if target.part.startswith("text_encoder") else lora.strength
            try:
                changes = self._layer_changes(factors, target, strength)
            except _ShapeMismatchError as error:
                raise self._refusal(title, lora_layers, str(error)) from None
            except (LookupError, ValueError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise ModelError(f"{title} is damaged at {target.path}: {cause}. Download it again.") from None
            if strength:  # at 0 it is checked all the same
                result += changes
        self._check_coverage(title, lora_layers, strays)
        return result

    def _layer_changes(self, factors: Factors, target: _Target, strength: float) -> list[tuple[Slot, Change]]:
        originals = [self._original(Slot(layer, "weight")) for layer in target.layers if hasattr(layer, "weight")]

        def read_weight() -> Array:
            return np.concatenate([weight.numpy().astype(np.float32) for weight in originals])

        result = []
        for attribute, change in changes_of(factors, strength, read_weight).items():
            result += _split_by_layer(change, target, attribute)
        return result

    def _check_coverage(self, title: str, lora_layers: Mapping[str, Factors], strays: Sequence[str]) -> None:
        """Warn of layers that the model lacks, or refuse the LoRA if it seems made for another.

        A pruned model lacks a few of a LoRA's layers. One of another family shares only some by
        chance.
        """
        unmatched = [name for name in lora_layers if name not in self._targets] + list(strays)
        total = len(lora_layers) + len(strays)
        if len(unmatched) == total:
            raise self._refusal(title, lora_layers, f"none of the {total} layers or tensors in it is in this model")
        if not unmatched:
            return

        for_denoiser = [name for name in lora_layers if not is_text_layer(name)]
        unmatched_for_denoiser = [name for name in for_denoiser if name not in self._targets]
        example = (unmatched_for_denoiser or unmatched)[0]
        complaint = f"the model lacks {len(unmatched)}, such as {example!r}"
        if self._other_origin(lora_layers) or 2 * len(unmatched_for_denoiser) > len(for_denoiser):
            raise self._refusal(title, lora_layers, f"it has {total} layers, and {complaint}")
        applied = total - len(unmatched)
        logging.getLogger("sdrt").warning("%s: %d of %d layers were applied; %s", title, applied, total, complaint)

    def _other_origin(self, lora_layers: Mapping[str, Factors]) -> Origin | None:
        """Return the family that the LoRA was made for, if that is known and is not this one."""
        origin = origin_of(lora_layers)
        return origin if origin and self._family not in origin.families else None

    def _refusal(self, title: str, lora_layers: Mapping[str, Factors], cause: str) -> ModelError:
        origin = self._other_origin(lora_layers)
        made_for = f" was made for {origin}, and" if origin else ""
        return ModelError(
            f"{title}{made_for} does not fit this {self._family} model: {cause}. Use a LoRA made for this model."
        )


def _split_by_layer(change: Change, target: _Target, attribute: str) -> list[tuple[Slot, Change]]:
    """Deal a change's rows out to the target's layers, after checking that it has their shape."""
    shapes = []
    for layer in target.layers:
        weight = getattr(layer, attribute, None)
        shapes.append((0,) if weight is None else weight.shape)
    row_shape = shapes[0][1:]
    ends = list(itertools.accumulate(shape[0] for shape in shapes))
    allowed_rows = [ends[-1], *ends[2:3]]  # some leave out what follows q, k and v

    rows_fit = bool(change.shape) and change.shape[0] in allowed_rows
    if not rows_fit or math.prod(change.shape[1:]) != math.prod(row_shape):
        raise _ShapeMismatchError(
            f"it changes {target.path}.{attribute} by shape {change.shape}, but that has shape {(ends[-1], *row_shape)}"
        )

    result = []
    start = 0
    for layer, end in zip(target.layers, ends, strict=True):
        if end > change.shape[0]:
            break
        result.append((Slot(layer, attribute), change.rows(start, end)))
        start = end
    return result


def _numbered_pieces(paths_by_name: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    """Name the pieces of fused layers as OneTrainer does: .0, .1 and .2 for q, k and v, .3 for the rest."""
    pieces = {}
    for name, paths in paths_by_name.items():
        if len(paths) < 3:
            continue
        for number, piece in enumerate([paths[:1], paths[1:2], paths[2:3], paths[3:]]):
            if piece:
                pieces[f"{name}.{number}"] = piece
    return pieces
