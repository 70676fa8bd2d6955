"""What a conversion stored in each type, and how far that is from the source."""

import math
from collections import defaultdict

import numpy as np

from sdrt.graph.weight import Weight, rows_of
from sdrt.printing import size_text, table_lines
from sdrt.weights.checkpoint import Checkpoint

_ROWS_COMPARED = 8  # of each tensor


def type_summary(source: Checkpoint, stored: Checkpoint, with_errors: bool) -> list[str]:
    """Make a table with a line for each type. Its error is the root mean square of its tensors' relative errors."""
    pairs: dict[str, list[tuple[Weight, Weight]]] = defaultdict(list)
    for name, part in stored.parts.items():
        for key, weight in part.tensors.items():
            pairs[weight.dtype.name].append((source.parts[name].tensors[key], weight))

    sizes = {name: sum(new.dtype.nbytes(new.shape) for _, new in each) for name, each in pairs.items()}
    rows = [["type", "tensors", "size", "error" if with_errors else ""]]
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        errors = [_squared_error(*pair) for pair in pairs[name]] if with_errors else []
        error = f"{math.sqrt(sum(errors) / len(errors)):.2%}" if errors else ""
        rows.append([name, str(len(pairs[name])), size_text(sizes[name]), error])
    return list(table_lines(rows))


def _squared_error(old: Weight, new: Weight) -> float:
    if new is old:
        return 0
    if old.ndim > 1:
        count = min(len(old), _ROWS_COMPARED)
        old = rows_of(old, 0, count)
        new = rows_of(new, 0, count)
    exact = np.nan_to_num(old.numpy().astype(np.float32))
    difference = np.nan_to_num(new.numpy().astype(np.float32)) - exact
    return float(np.square(difference, dtype=float).sum() / (np.square(exact, dtype=float).sum() or 1))
