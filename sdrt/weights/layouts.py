"""Tables from the layers of checkpoints to ours, where one of theirs may be several of ours stacked by rows."""

import itertools
import re
from collections.abc import Collection, Mapping

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight, rows_of

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_SUFFIXES = {"weight": ".weight", "scale": ".weight", "bias": ".bias"}


def within(theirs: str, ours: str, table: Mapping[str, str]) -> dict[str, str]:
    """`table` with these prefixes."""
    return {theirs + path: " ".join(ours + part for part in parts.split()) for path, parts in table.items()}


class Layouts:
    def __init__(self, *tables: Mapping[str, str]) -> None:
        """A table maps a path to ours, separated by spaces. # stands for a block's number. Other paths are kept."""
        self._table = {path: parts.split() for table in tables for path, parts in table.items()}

    def _parts(self, path: str) -> list[str] | None:
        if path in self._table or not (number := _NUMBER.search(path)):
            return self._table.get(path)
        return [x.replace("#", number[0]) for x in self._table.get(_NUMBER.sub("#", path, 1), ())] or None

    def renamed(self, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        result = {}
        for name, tensor in tensors.items():
            path, _, end = name.rpartition(".")
            parts, suffix = self._parts(name), ""
            beside_a_weight = end == "scale" and f"{path}.weight" in tensors  # otherwise it is a norm's weight
            if not parts and end in _SUFFIXES and not beside_a_weight:
                parts, suffix = self._parts(path) or [path], _SUFFIXES[end]
            if not parts or len(parts) == 1:
                result[parts[0] + suffix if parts else name] = tensor
                continue
            ends = itertools.accumulate(_heights(name, parts, tensors[f"{path}.weight"], len(tensor)), initial=0)
            for part, (start, stop) in zip(parts, itertools.pairwise(ends), strict=True):
                result[part + suffix] = rows_of(tensor, start, stop)
        return result

    def aliases(self, paths: Collection[str]) -> dict[str, list[str]]:
        """The checkpoints' layers that are made of some of `paths`."""
        numbers = {found[0] for path in paths if (found := _NUMBER.search(path))}
        theirs = {pattern.replace("#", number) for pattern in self._table for number in numbers or [""]}
        return {path: parts for path in theirs if (parts := self._parts(path)) and all(x in paths for x in parts)}


def _heights(name: str, parts: list[str], weight: Weight, rows: int) -> list[int]:
    """Equal, except that q, k and v are square where other layers follow them."""
    square = [weight.shape[-1]] * 3 if len(parts) > 3 else []
    rest, left = divmod(rows - sum(square), len(parts) - len(square))
    if left or rest < 1:
        raise ModelError(f"{name} has {rows} rows, which do not divide among {', '.join(parts)}")
    return square + [rest] * (len(parts) - len(square))
