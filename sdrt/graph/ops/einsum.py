"""Einstein's notation for sums of products, as transposes, sums and batched matrix products."""

import functools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.ops import checks
from sdrt.graph.ops.shapes import broadcast_to
from sdrt.graph.tensor import Tensor

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_ELLIPSIS_LABELS = "0123456789"  # for the axes that "..." stands for, of which the last is 9


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: str  # one for each axis

    def size(self, labels: Sequence[str]) -> int:
        return math.prod(self.tensor.shape[self.labels.index(label)] for label in labels)

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """Sum over the axes that are not among these, and put the others in their order."""
        others = [axis for axis, label in enumerate(self.labels) if label not in labels]
        kept = [label for label in self.labels if label in labels]
        summed = self.tensor.sum(others) if others else self.tensor
        return summed.transpose([kept.index(label) for label in labels])


def einsum(equation: str, *operands: Any) -> Tensor:
    """Compute as `np.einsum` does, multiplying from left to right. No label may occur twice in one operand."""
    tensors = [checks.floats("einsum", operand) for operand in operands]
    found = isinstance(equation, str) and re.fullmatch(
        rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?", equation.replace(" ", "")
    )
    if not found or found[1].count(",") + 1 != len(tensors):
        raise GraphError(
            f"einsum: expected an equation such as 'ij,jk->ik' for {len(tensors)} operands, got {equation!r}"
        )
    terms = _broadcast([_labelled(x, term) for x, term in zip(tensors, found[1].split(","), strict=True)])

    every_label = "".join(term.labels for term in terms)
    batch = "".join(label for label in _ELLIPSIS_LABELS if label in every_label)
    if found[2] is None:
        wanted = batch + "".join(sorted(x for x in every_label if x.isalpha() and every_label.count(x) == 1))
    else:
        wanted = found[2].replace("...", batch)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(every_label):
        raise GraphError(f"einsum: the result of {equation!r} repeats a label, or has one that no operand has")

    def multiply_next(product: _Labelled, number: int) -> _Labelled:
        return _product(product, terms[number], wanted + "".join(term.labels for term in terms[number + 1 :]))

    return functools.reduce(multiply_next, range(1, len(terms)), terms[0]).arranged(wanted)


def _labelled(x: Tensor, term: str) -> _Labelled:
    unnamed = max(x.ndim - len(term.replace("...", "")), 0)
    labels = term.replace("...", _ELLIPSIS_LABELS[len(_ELLIPSIS_LABELS) - unnamed :])
    if len(labels) != x.ndim or len(set(labels)) != x.ndim:
        raise ShapeError(f"einsum: {term!r} must give each axis of shape {x.shape} a label of its own")
    return _Labelled(x, labels)


def _broadcast(terms: list[_Labelled]) -> list[_Labelled]:
    """Stretch each axis of size one to its label's size."""
    sizes: dict[str, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            [sizes[label]] = checks.broadcast("einsum", (sizes.get(label, 1),), (size,), of=[x for x, _ in terms])
    return [_Labelled(broadcast_to(x, [sizes[label] for label in labels]), labels) for x, labels in terms]


def _product(a: _Labelled, b: _Labelled, needed: Collection[str]) -> _Labelled:
    """Multiply two terms, and sum over the labels that are not needed later."""
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels and label in needed]
    columns = [label for label in b.labels if label not in a.labels and label in needed]
    left = a.arranged(batch + rows + inner).reshape(a.size(batch), a.size(rows), -1)
    right = b.arranged(batch + inner + columns).reshape(b.size(batch), -1, b.size(columns))
    shape = [*map(a.size, batch + rows), *map(b.size, columns)]
    return _Labelled((left @ right).reshape(shape), "".join(batch + rows + columns))
