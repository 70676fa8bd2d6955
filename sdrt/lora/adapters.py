"""Applying LoRAs to a model's networks, and removing them without trace."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sdrt.graph.dtypes import BF16, F16, F32, I8, DType
from sdrt.graph.module import Module
from sdrt.graph.scaled import GROUPS, INT8, RequantisedWeight, ScaledWeight
from sdrt.graph.weight import Derivation, Weight, alias, derived_weight
from sdrt.lora.changes import Change, LowRank
from sdrt.lora.matching import HIGH_NOISE_PART, Aliases, Lora, Matcher, Slot
from sdrt.weights.named_files import Stamp, stamp_of
from sdrt.weights.retype import with_row_scales


class Adapters:
    """Keeps track of the LoRAs on a model, and of the weights that they replace.

    A change is merged into a new copy of an unquantised weight, always starting from the file's.
    On a quantised weight, where merging would round it away, a low-rank change runs beside the
    product. But a weight that is quantised as it is loaded can take the change first.
    """

    def __init__(
        self, networks: Mapping[str, Module], aliases: Aliases, family: str, requantises: bool = False
    ) -> None:
        """`requantises` says that the devices can quantise, and so do that quickly for each new LoRA."""
        self._requantises = requantises
        self._family = family
        self._networks = networks
        self._aliases = aliases
        self._originals: dict[Slot, Weight] = {}  # of the weights that are changed now
        self._applied: list[tuple[Lora, list[Stamp]]] | None = []  # None if it is unknown

    def check(self, lora: Lora) -> None:
        """Raise what `apply` would for this one, and change nothing."""
        self._matcher(lora.is_for_high_noise).changes(lora)

    def apply(self, loras: Sequence[Lora]) -> None:
        """Apply exactly these, as their files are now. If one cannot be applied, nothing changes."""
        wanted = []
        for lora in loras:
            stamps = [stamp_of(path) for path in lora.paths]
            wanted.append((lora, stamps))
        if wanted == self._applied:
            return

        matcher = functools.cache(self._matcher)
        changes: dict[Slot, list[Change]] = defaultdict(list)
        for lora in loras:
            for slot, change in matcher(lora.is_for_high_noise).changes(lora):
                changes[slot].append(change)

        self._applied = None  # in case this is interrupted
        self._originals |= {slot: self._original(slot) for slot in changes}
        for slot, original in self._originals.items():  # also those that only need restoring
            _set_weight(slot, original, changes.get(slot, []), self._requantises)
        self._originals = {slot: self._originals[slot] for slot in changes}
        self._applied = wanted

    def _matcher(self, for_high_noise: bool) -> Matcher:
        """The layers of two experts have the same names, so a matcher sees only one."""
        networks = dict(self._networks)
        if (expert := networks.pop(HIGH_NOISE_PART, None)) and for_high_noise:
            networks["transformer"] = expert
        return Matcher(self._family, networks, self._aliases, self._original)

    def _original(self, slot: Slot) -> Weight:
        """Return a weight as it is without any LoRA.

        No device has seen this handle, so keeping it does not keep a copy of the plain weight there.
        """
        if slot in self._originals:
            return self._originals[slot]
        return alias(getattr(slot.layer, slot.attribute))


def _set_weight(slot: Slot, original: Weight, changes: Sequence[Change], requantises: bool) -> None:
    """Make a layer compute with `original` plus `changes`, of which there may be none."""
    layer: Any = slot.layer
    is_linear = hasattr(layer, "low_rank")
    weight = alias(original)
    beside = None
    is_low_rank = bool(changes) and all(change.low_rank for change in changes)
    if is_low_rank and requantises and isinstance(original, ScaledWeight) and original.derivation:
        weight = with_row_scales(_merged(original.derivation.source, changes, F32), original.codes.dtype)
    elif is_low_rank and is_linear and original.dtype.quantised:
        down, up = _joined_low_rank(changes)
        beside = as_down_factor(Weight(down), original, requantises), Weight(up)
    elif changes:
        weight = _merged(original, changes, original.dtype if original.dtype in (F32, F16, BF16) else F16)
    if is_linear and slot.attribute == "weight":
        layer.low_rank = beside
    setattr(layer, slot.attribute, weight)


def as_down_factor(down: Weight, weight: Weight, on_gpu: bool) -> Weight:
    """Quantise `down` like a weight that is multiplied in INT8, so that both read the same 8-bit activations."""
    is_int8 = isinstance(weight, ScaledWeight) and weight.dtype is INT8 and weight.group in GROUPS
    if not on_gpu or not (is_int8 or isinstance(weight, RequantisedWeight)):
        return down
    return with_row_scales(down, I8)


def _joined_low_rank(changes: Sequence[Change]) -> LowRank:
    """Join low-rank changes along their rank, into one whose product is their sum."""
    pairs = [change.low_rank() for change in changes if change.low_rank]
    down = np.concatenate([pair.down for pair in pairs], axis=0)
    up = np.concatenate([pair.up for pair in pairs], axis=1)
    return LowRank(down, up)


def _merged(original: Weight, changes: Sequence[Change], dtype: DType) -> Weight:
    """Make a weight that is `original` plus `changes`. It is computed when a device needs it."""

    def merge() -> Any:
        values = original.numpy().astype(np.float32)
        for change in changes:
            values += change.dense().reshape(values.shape)
        return values.astype(dtype.numpy, copy=False)

    merged = derived_weight(original, original.shape, dtype, merge)
    if original.ndim == 2 and all(change.low_rank for change in changes):
        rank = sum(change.rank for change in changes)
        merged.derivation = Derivation(original, functools.partial(_joined_low_rank, changes), rank)
    return merged
