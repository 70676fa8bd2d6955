"""Finding a matrix's faint columns, which quantising would drown in the noise of the others.

A layer may have such a column because that input is huge. Dividing the column by a small factor, and multiplying the
input by it, gives both an ordinary size. This is SmoothQuant (Xiao and others, 2022), but from the weights alone.
Where the input is not huge, it adds only one column's share of noise.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.graph.weight import Derivation, Weight, release_pages, row_runs, rows_of

_FAINT = 1 / 64  # of the usual size; an input that much larger starts to set its row's scale, even when rotated
_SUSPECT = 1 / 24  # the same in a sample of the rows
_SAMPLED_ROWS = (4, 64)
_LEAST_HEIGHT = 16  # with fewer rows, columns are faint by chance
_LEAST_FACTOR = 2.0**-20
_USUAL_COLUMNS = 63  # or a few more, which give the usual size


def balance_of(weight: Weight) -> NDArray[np.float32] | None:
    """Return a factor for each column: a small power of two for a faint one, and 1 for the rest.

    Most matrices have no faint column, and get None after a look at their first rows.
    """
    height, width = weight.shape
    if height < _LEAST_HEIGHT:
        return None
    derivation = weight.derivation or Derivation(weight)
    try:
        source = rows_of(derivation.source, 0, height, read_once=True)
        usual = np.arange(0, width, max(width // _USUAL_COLUMNS, 1))
        for count in _SAMPLED_ROWS:
            sample = rows_of(source, 0, min(count, height)).numpy()
            suspects = np.flatnonzero(_relative_sizes(sample, usual) < _SUSPECT)
            if not suspects.size:
                return None

        # Every row counts now, since one large value would grow with its column.
        columns = np.concatenate([usual, suspects])
        runs = (rows_of(source, run.start, run.stop).numpy() for run in row_runs(source.shape))
        values = np.concatenate([run[:, columns] for run in runs]).astype(np.float32)
    finally:
        release_pages(weight)
    if derivation.low_rank:
        down, up = derivation.low_rank()
        values += up @ down[:, columns]

    sizes = _relative_sizes(values, np.arange(len(usual)))
    is_faint = sizes < _FAINT
    factors = np.ones(width, np.float32)
    factors[columns[is_faint]] = np.exp2(np.rint(np.log2(np.maximum(sizes[is_faint], _LEAST_FACTOR))))
    return factors if is_faint.any() else None


def _relative_sizes(values: NDArray[Any], usual: NDArray[np.intp]) -> NDArray[np.float32]:
    """Divide each column's norm by the median of the `usual` columns' norms. Rows count alike, as each gets a scale."""
    values = values.astype(np.float32)
    with np.errstate(all="ignore"):  # values that are not finite are refused when they are quantised
        values /= np.abs(values[:, usual]).max(1, keepdims=True) + 1e-30
        norms = np.sqrt(np.einsum("ij,ij->j", values, values))
        return norms / np.sort(norms[usual])[len(usual) // 2]
