"""Renaming a checkpoint's layers to ours, and splitting fused ones such as qkv by rows."""

import re
from collections.abc import Collection, Mapping

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight, rows_of

_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_SUFFIXES = {"weight": ".weight", "scale": ".weight", "bias": ".bias"}


def within(theirs: str, ours: str, table: Mapping[str, str]) -> dict[str, str]:
    """Put the prefix `theirs` before a table's keys, and `ours` before each path in its values."""
    prefixed = {}
    for their_path, our_paths in table.items():
        prefixed[theirs + their_path] = " ".join(ours + path for path in our_paths.split())
    return prefixed


class Layouts:
    """The ways in which checkpoints name one network's layers.

    A table maps one of their paths to ours, or to several of ours with spaces between them.
    # stands for a block's number. Other paths are kept.
    """

    def __init__(self, *tables: Mapping[str, str]) -> None:
        self._table: dict[str, list[str]] = {}
        for table in tables:
            for their_path, our_paths in table.items():
                self._table[their_path] = our_paths.split()

    def extended(self, table: Mapping[str, str]) -> "Layouts":
        """Return these layouts and one more table."""
        return Layouts({theirs: " ".join(ours) for theirs, ours in self._table.items()}, table)

    def renamed(self, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        """Give the tensors our names, and split the fused ones."""
        result = {}
        for name, tensor in tensors.items():
            our_names = self._our_names(name, tensors)
            if len(our_names) == 1:
                result[our_names[0]] = tensor
                continue
            weight = tensors[f"{name.rpartition('.')[0]}.weight"]
            row_counts = _row_counts(name, our_names, len(tensor), weight)
            start = 0
            for our_name, row_count in zip(our_names, row_counts, strict=True):
                result[our_name] = rows_of(tensor, start, start + row_count)
                start += row_count
        return result

    def aliases(self, paths: Collection[str]) -> dict[str, list[str]]:
        """Find the checkpoints' layers that are made of some of our `paths`, and say of which."""
        numbers = set()
        for path in paths:
            if number := _BLOCK_NUMBER.search(path):
                numbers.add(number[0])

        aliases = {}
        for pattern in self._table:
            for their_path in {pattern.replace("#", number) for number in numbers or [""]}:
                our_paths = self._our_paths(their_path)
                if our_paths and all(path in paths for path in our_paths):
                    aliases[their_path] = our_paths
        return aliases

    def _our_paths(self, their_path: str) -> list[str]:
        """Look a path up, as it is or with # for its block's number. Empty if no table has it."""
        if their_path in self._table:
            return self._table[their_path]
        number = _BLOCK_NUMBER.search(their_path)
        if not number:
            return []
        pattern = _BLOCK_NUMBER.sub("#", their_path, count=1)
        return [path.replace("#", number[0]) for path in self._table.get(pattern, ())]

    def _our_names(self, name: str, tensors: Mapping[str, Weight]) -> list[str]:
        """Name the tensors of ours that one of theirs holds."""
        if our_names := self._our_paths(name):
            return our_names
        path, _, last = name.rpartition(".")
        beside_a_weight = last == "scale" and f"{path}.weight" in tensors  # otherwise it is a norm's weight
        if last not in _SUFFIXES or beside_a_weight:
            return [name]
        our_paths = self._our_paths(path) or [path]
        return [our_path + _SUFFIXES[last] for our_path in our_paths]


def _row_counts(name: str, parts: list[str], rows: int, weight: Weight) -> list[int]:
    """Share a fused layer's rows equally, except that q, k and v are square where others follow."""
    square = [weight.shape[-1]] * 3 if len(parts) > 3 else []
    others = len(parts) - len(square)
    share, remainder = divmod(rows - sum(square), others)
    if remainder or share < 1:
        layers = ", ".join(part.rpartition(".")[0] for part in parts)
        raise ModelError(f"{name} has {rows} rows, which do not divide among {layers}")
    return square + [share] * others
