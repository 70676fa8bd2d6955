"""Putting LoRAs on a model's networks, and taking them off without trace."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.dtypes import BF16, F16, F32
from sdrt.graph.module import Module, layers_of
from sdrt.graph.weight import Weight, alias, derived_weight
from sdrt.lora.changes import Change, changes_of
from sdrt.lora.dialects import read_factors, spellings
from sdrt.weights.files import open_tensors

Slot = tuple[Module, str]  # a layer, and "weight" or "bias"
Aliases = Callable[[str, Collection[str]], Mapping[str, Sequence[str]]]  # as `Family.aliases`


class Adapters:
    """A change is merged into a new copy of an unquantised weight, always starting from the file's. On a quantised
    weight, where merging would round it away, a low-rank change runs beside the product."""

    def __init__(self, networks: Mapping[str, Module], aliases: Aliases) -> None:
        self._networks, self._aliases = networks, aliases
        self._originals: dict[Slot, Weight] = {}
        self._worn: list[Any] | None = []

    def wear(self, loras: Sequence[tuple[Path, float]]) -> None:
        """Exactly these, with their strengths. If one cannot be applied, nothing changes."""
        wanted = [(path, strength, path.stat().st_mtime_ns, path.stat().st_size) for path, strength in loras]
        if wanted == self._worn:
            return
        layers: dict[str, tuple[str, list[Module]]] = {}
        for part, network in self._networks.items():
            own = layers_of(network)
            for name, paths in {**{path: [path] for path in own}, **self._aliases(part, own)}.items():
                layers |= dict.fromkeys(spellings(part, name), (" and ".join(paths), [own[path] for path in paths]))
        changes: dict[Slot, list[Change]] = defaultdict(list)
        for path, strength in loras:
            for slot, change in _match(path, strength, layers):
                changes[slot] += [change] * (strength != 0)
        self._worn = None  # in case this is interrupted
        # Only a handle that no device has seen is kept, so that the copy of the plain weight is freed.
        self._originals |= {slot: alias(getattr(*slot)) for slot in changes if slot not in self._originals}
        for (layer, name), original in self._originals.items():
            _change(layer, name, original, changes.get((layer, name), []))
        self._originals = {slot: self._originals[slot] for slot in changes}
        self._worn = wanted


def _match(file: Path, strength: float, layers: Mapping[str, tuple[str, list[Module]]]) -> list[tuple[Slot, Change]]:
    found, strays = read_factors(open_tensors(file))
    unmatched, result = [*(name for name in found if name not in layers), *strays], []
    for name in (name for name in found if name in layers):
        path, stacked = layers[name]
        try:
            changes = changes_of(found[name], strength)
        except (LookupError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"{file} is damaged at {path}: {cause}. Download it again.") from None
        for attribute, change in changes.items():
            shapes = [getattr(getattr(layer, attribute, None), "shape", (0,)) for layer in stacked]
            ends = list(itertools.accumulate(shape[0] for shape in shapes))
            allowed = ends[-1:] + ends[2:3]  # some leave out what follows q, k and v
            if (
                not change.shape
                or change.shape[0] not in allowed
                or math.prod(change.shape[1:]) != math.prod(shapes[0][1:])
            ):
                raise ModelError(
                    f"{file} does not fit this model: it changes {path}.{attribute} by shape {change.shape}, but that "
                    f"has shape {(ends[-1], *shapes[0][1:])}. Use a LoRA made for this family."
                )
            spans = itertools.pairwise([0, *(end for end in ends if end <= change.shape[0])])
            result += [((layer, attribute), change.rows(*span)) for layer, span in zip(stacked, spans, strict=False)]
    if not result:
        raise ModelError(
            f"none of the {len(unmatched)} layers or tensors in {file} is in this model. Use a LoRA made for it."
        )
    if unmatched:
        total = len(found) + len(strays)
        message = "%s: %d of %d layers were applied; the model lacks %d, such as %r"
        logging.getLogger("sdrt").warning(
            message, file.name, total - len(unmatched), total, len(unmatched), unmatched[0]
        )
    return result


def _change(layer: Any, name: str, original: Weight, changes: Sequence[Change]) -> None:
    pairs = [change.pair for change in changes if change.pair]
    beside = original.dtype.quantised and hasattr(layer, "_low_rank") and changes and len(pairs) == len(changes)
    if name == "weight" and hasattr(layer, "_low_rank"):
        downs, ups = zip(*(pair() for pair in pairs), strict=True) if beside else ((), ())
        layer._low_rank = (Weight(np.concatenate(downs)), Weight(np.concatenate(ups, 1))) if beside else None
    setattr(layer, name, _merged(original, changes) if changes and not beside else alias(original))


def _merged(original: Weight, changes: Sequence[Change]) -> Weight:
    dtype = original.dtype if original.dtype in (F32, F16, BF16) else F16

    def make() -> Any:
        values = original.numpy().astype(np.float32)
        for change in changes:
            values += change.whole().reshape(values.shape)
        return values.astype(dtype.numpy, copy=False)

    return derived_weight(original, original.shape, dtype, make)
