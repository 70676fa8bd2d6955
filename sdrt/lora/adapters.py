"""Putting LoRAs on a model's networks, and taking them off without trace."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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


class Adapters:
    """A change is merged into a new copy of an unquantised weight, always starting from the file's. On a quantised
    weight, where merging would round it away, a low-rank change runs beside the product."""

    def __init__(self, networks: Mapping[str, Module], other_paths: Callable[[str, str], Iterable[str]]) -> None:
        """`other_paths` gives, for a part and a layer's path, the layer's other names."""
        self._networks, self._other_paths = networks, other_paths
        self._originals: dict[Slot, Weight] = {}
        self._worn: list[Any] = []

    def wear(self, loras: Sequence[tuple[Path, float]]) -> None:
        """Exactly these, with their strengths. If one cannot be applied, nothing changes."""
        wanted = [(path, strength, path.stat().st_mtime_ns, path.stat().st_size) for path, strength in loras]
        if wanted == self._worn:
            return
        layers = {
            spelling: (path, layer)
            for part, network in self._networks.items()
            for path, layer in layers_of(network).items()
            for spelling in spellings(part, [path, *self._other_paths(part, path)])
        }
        changes: dict[Slot, list[Change]] = defaultdict(list)
        for path, strength in loras:
            for slot, change in _match(path, strength, layers):
                changes[slot] += [change] * (strength != 0)
        # Only a handle that no device has seen is kept, so that the copy of the plain weight is freed.
        self._originals |= {slot: alias(getattr(*slot)) for slot in changes if slot not in self._originals}
        for (layer, name), original in self._originals.items():
            _change(layer, name, original, changes.get((layer, name), []))
        self._originals = {slot: self._originals[slot] for slot in changes}
        self._worn = wanted


def _match(file: Path, strength: float, layers: Mapping[str, tuple[str, Module]]) -> list[tuple[Slot, Change]]:
    found, strays = read_factors(open_tensors(file))
    unmatched, result = [*(name for name in found if name not in layers), *strays], []
    for name in (name for name in found if name in layers):
        path, layer = layers[name]
        try:
            changes = changes_of(found[name], strength)
        except (LookupError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"{file} is damaged at {path}: {cause}. Download it again.") from None
        for attribute, change in changes.items():
            shape = getattr(getattr(layer, attribute, None), "shape", ())
            if change.shape[:1] != shape[:1] or math.prod(change.shape) != math.prod(shape):
                raise ModelError(
                    f"{file} does not fit this model: it changes {path}.{attribute} by shape {change.shape}, but that "
                    f"has shape {shape}. Use a LoRA made for this family."
                )
            result.append(((layer, attribute), change))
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
