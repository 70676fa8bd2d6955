"""Putting LoRAs on a model's networks, and taking them off without trace."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sdrt.graph.dtypes import BF16, F16, F32
from sdrt.graph.module import Module
from sdrt.graph.weight import Weight, alias, derived_weight
from sdrt.lora.changes import Change
from sdrt.lora.matching import Aliases, Lora, Matcher, Slot
from sdrt.weights.named_files import stamp_of


class Adapters:
    """A change is merged into a new copy of an unquantised weight, always starting from the file's. On a quantised
    weight, where merging would round it away, a low-rank change runs beside the product."""

    def __init__(self, networks: Mapping[str, Module], aliases: Aliases, family: str) -> None:
        self._family = family
        self._networks = networks
        self._aliases = aliases
        self._originals: dict[Slot, Weight] = {}
        self._worn: list[Any] | None = []

    def check(self, lora: Lora) -> None:
        """Raise what `apply` would for this one, and change nothing."""
        self._matcher().changes(lora)

    def apply(self, loras: Sequence[Lora]) -> None:
        """Apply exactly these, as their files are now. If one cannot be applied, nothing changes."""
        wanted = [(lora, [stamp_of(path) for path in lora.paths]) for lora in loras]
        if wanted == self._worn:
            return
        matcher = self._matcher()
        changes: dict[Slot, list[Change]] = defaultdict(list)
        for lora in loras:
            for slot, change in matcher.changes(lora):
                changes[slot].append(change)
        self._worn = None  # in case this is interrupted
        self._originals |= {slot: self._original(slot) for slot in changes}
        for (layer, name), original in self._originals.items():
            _change(layer, name, original, changes.get((layer, name), []))
        self._originals = {slot: self._originals[slot] for slot in changes}
        self._worn = wanted

    def _matcher(self) -> Matcher:
        return Matcher(self._family, self._networks, self._aliases, self._original)

    def _original(self, slot: Slot) -> Weight:
        """A handle that no device has seen, so that keeping it does not keep a copy of the plain weight there."""
        return self._originals[slot] if slot in self._originals else alias(getattr(*slot))


def _change(layer: Any, name: str, original: Weight, changes: Sequence[Change]) -> None:
    pairs = [change.pair for change in changes if change.pair]
    beside = original.dtype.quantised and hasattr(layer, "low_rank") and changes and len(pairs) == len(changes)
    if name == "weight" and hasattr(layer, "low_rank"):
        downs, ups = zip(*(pair() for pair in pairs), strict=True) if beside else ((), ())
        layer.low_rank = (Weight(np.concatenate(downs)), Weight(np.concatenate(ups, 1))) if beside else None
    setattr(layer, name, _merged(original, changes) if changes and not beside else alias(original))


def _merged(original: Weight, changes: Sequence[Change]) -> Weight:
    dtype = original.dtype if original.dtype in (F32, F16, BF16) else F16

    def make() -> Any:
        values = original.numpy().astype(np.float32)
        for change in changes:
            values += change.whole().reshape(values.shape)
        return values.astype(dtype.numpy, copy=False)

    return derived_weight(original, original.shape, dtype, make)
