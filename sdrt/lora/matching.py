"""Matching a LoRA's layers to a model's, and refusing one that was made for another model."""

import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.module import Module, layers_of
from sdrt.graph.weight import Weight
from sdrt.lora.changes import Array, Change, changes_of
from sdrt.lora.dialects import Factors, config_beside, is_text_layer, read_factors, spellings
from sdrt.lora.origins import origin_of
from sdrt.weights.files import open_tensors
from sdrt.weights.named_files import NamedFile

Slot = tuple[Module, str]  # a layer, and "weight" or "bias"
Aliases = Callable[[str, Collection[str]], Mapping[str, Sequence[str]]]  # as `Family.aliases`


class Lora(NamedTuple):
    file: NamedFile
    strength: float  # on the denoiser
    text_strength: float  # on the text encoders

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


class _MisfitError(Exception):
    """A LoRA's layer has another shape than the model's."""


class Matcher:
    def __init__(
        self, family: str, networks: Mapping[str, Module], aliases: Aliases, original: Callable[[Slot], Weight]
    ) -> None:
        """`original` gives a weight as it is without any LoRA."""
        self._family = family
        self._original = original
        self._targets: dict[str, _Target] = {}
        for part, network in networks.items():
            own = layers_of(network)
            names = {**{path: [path] for path in own}, **aliases(part, own)}
            for name, paths in {**dict(_numbered_pieces(names)), **names}.items():
                target = _Target(part, " and ".join(paths), [own[path] for path in paths])
                self._targets |= dict.fromkeys(spellings(part, name), target)

    def changes(self, lora: Lora) -> list[tuple[Slot, Change]]:
        """Read a LoRA, and say what it adds to each weight."""
        with lora.file.hiding_path():
            found, strays = read_factors(open_tensors(lora.file.path))
        title = f"the LoRA {lora.file.name!r}"
        result: list[tuple[Slot, Change]] = []
        for name, factors in found.items():
            if not (target := self._targets.get(name)):
                continue
            if factors.unknown:
                raise ModelError(f"{title} has a tensor that sdrt cannot apply, {factors.unknown[0]!r}. Use another.")
            strength = lora.text_strength if target.part.startswith("text_encoder") else lora.strength
            try:
                changes = list(self._layer_changes(factors, target, strength))
            except _MisfitError as error:
                raise self._refusal(title, found, str(error)) from None
            except (LookupError, ValueError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise ModelError(f"{title} is damaged at {target.path}: {cause}. Download it again.") from None
            result += changes if strength else []
        self._check_coverage(title, found, strays)
        return result

    def _layer_changes(self, factors: Factors, target: _Target, strength: float) -> Iterator[tuple[Slot, Change]]:
        originals = [self._original((layer, "weight")) for layer in target.layers if hasattr(layer, "weight")]

        def base() -> Array:
            return np.concatenate([weight.numpy().astype(np.float32) for weight in originals])

        for attribute, change in changes_of(factors, strength, base).items():
            shapes = [getattr(getattr(layer, attribute, None), "shape", (0,)) for layer in target.layers]
            ends = list(itertools.accumulate(shape[0] for shape in shapes))
            allowed = ends[-1:] + ends[2:3]  # some leave out what follows q, k and v
            if (
                not change.shape
                or change.shape[0] not in allowed
                or math.prod(change.shape[1:]) != math.prod(shapes[0][1:])
            ):
                raise _MisfitError(
                    f"it changes {target.path}.{attribute} by shape {change.shape}, but that has shape "
                    f"{(ends[-1], *shapes[0][1:])}"
                )
            spans = itertools.pairwise([0, *(end for end in ends if end <= change.shape[0])])
            for layer, span in zip(target.layers, spans, strict=False):
                yield (layer, attribute), change.rows(*span)

    def _check_coverage(self, title: str, found: Mapping[str, Factors], strays: Sequence[str]) -> None:
        """A pruned model lacks a few of a LoRA's layers. One of another family shares only some by chance."""
        unmatched = [*(name for name in found if name not in self._targets), *strays]
        total = len(found) + len(strays)
        if len(unmatched) == total:
            raise self._refusal(title, found, f"none of the {total} layers or tensors in it is in this model")
        if not unmatched:
            return
        origin = origin_of(found)
        for_denoiser = [name for name in found if not is_text_layer(name)]
        lacking = [name for name in for_denoiser if name not in self._targets]
        lacks = f"the model lacks {len(unmatched)}, such as {(lacking or unmatched)[0]!r}"
        if (origin and self._family not in origin.families) or 2 * len(lacking) > len(for_denoiser):
            raise self._refusal(title, found, f"it has {total} layers, and {lacks}")
        logging.getLogger("sdrt").warning(
            "%s: %d of %d layers were applied; %s", title, total - len(unmatched), total, lacks
        )

    def _refusal(self, title: str, found: Mapping[str, Factors], cause: str) -> ModelError:
        origin = origin_of(found)
        made_for = f" was made for {origin}, and" if origin and self._family not in origin.families else ""
        return ModelError(
            f"{title}{made_for} does not fit this {self._family} model: {cause}. Use a LoRA made for this model."
        )


def _numbered_pieces(names: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, Sequence[str]]]:
    """OneTrainer calls the q, k and v of a fused layer .0, .1 and .2, and whatever follows them .3."""
    for name, paths in names.items():
        if len(paths) >= 3:
            pieces = [paths[:1], paths[1:2], paths[2:3], paths[3:]]
            yield from ((f"{name}.{number}", piece) for number, piece in enumerate(pieces) if piece)
