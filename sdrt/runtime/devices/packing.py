"""The bytes of a weight's copy in one layout, as the host makes them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import KernelError
from sdrt.graph.scaled import ScaledWeight
from sdrt.graph.weight import Weight, stored_bytes
from sdrt.kernels.formats import Format, Layout, aligned, same_bytes

_ROW_PADDING = 512  # elements; ggml's quantised GPU products read this far past a weight's last row


class Chunk(NamedTuple):
    """Some of the bytes of a copy."""

    offset: int
    data: NDArray[np.uint8]

    @property
    def end(self) -> int:
        return self.offset + self.data.nbytes


def size_of(weight: Weight, layout: Format | Layout) -> int:
    """Compute the bytes of a weight's copy, without making it."""
    if isinstance(layout, Layout):
        count = layout.size(weight.shape) if layout.size else weight.size
        return layout.dtype.nbytes((count,))
    return layout.nbytes(weight.shape) + _padding_bytes(layout)


def is_as_stored(weight: Weight, layout: Format | Layout) -> bool:
    return isinstance(layout, Format) and same_bytes(layout, Format(weight.dtype), weight.shape)


def _padding_bytes(layout: Format | Layout) -> int:
    if layout.dtype.quantised and layout.dtype.ggml is not None:
        return layout.dtype.nbytes((_ROW_PADDING,))
    return 0


def chunks_of(weight: Weight, layout: Format | Layout) -> list[Chunk]:
    """Make the bytes of a copy: the values, then their scales or the padding, if there are any."""
    as_stored = is_as_stored(weight, layout)
    values = stored_bytes(weight) if as_stored else _rearranged(weight, layout)
    chunks = [Chunk(0, values)]
    if as_stored and isinstance(weight, ScaledWeight):
        chunks.append(Chunk(aligned(values.nbytes), stored_bytes(weight.scales())))
    elif padding := _padding_bytes(layout):
        chunks.append(Chunk(values.nbytes, np.zeros(padding, np.uint8)))
    return chunks


def _rearranged(weight: Weight, layout: Format | Layout) -> NDArray[np.uint8]:
    """Convert a weight's values to another type, order of axes or kernel's layout."""
    array: NDArray[Any]
    if isinstance(layout, Layout):
        array = layout.make(weight.numpy())
        if not isinstance(array, np.ndarray) or array.dtype != layout.dtype.numpy or not array.size:
            raise KernelError(f"the layout {layout.name!r} must make an array of {layout.dtype} from {weight}")
    else:
        # An overflow shows as an infinity in the result, and a pipeline then leaves F16.
        with np.errstate(over="ignore"):
            array = weight.numpy().transpose(layout.axes(weight.shape))
            array = array.astype(layout.dtype.numpy, order="C")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
