"""Matrices held as 8-bit codes with a scale for each row, perhaps in a rotated basis (ConvRot)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.graph.dtypes import F16, F32, I8, DType, Shape, as_dtype
from sdrt.graph.weight import Bytes, Weight, as_bytes, derived_weight, host_product, lazy_weight, row_runs, stored_bytes

GROUPS = (256, 64, 16)  # how many columns may be rotated together; a group of 0 means no rotation
E4M3 = as_dtype("f8_e4m3")
E5M2 = as_dtype("f8_e5m2")
# The type of a scaled weight, by the type of its codes.
SCALED_TYPES = {
    I8: DType("int8", ggml=None, block_bytes=1),
    E4M3: DType("fp8", ggml=None, block_bytes=1),
    E5M2: DType("fp8_e5m2", ggml=None, block_bytes=1),
}
INT8 = SCALED_TYPES[I8]
_Q8_0 = as_dtype("q8_0")


@functools.cache
def hadamard(group: int) -> NDArray[Any]:
    """Return the regular Hadamard matrix of size `group`, a power of four.

    It is symmetric, and its own inverse.
    """
    size_four = (1 - 2 * np.eye(4, dtype=np.float32)[::-1]) / 2
    return size_four if group == 4 else np.kron(size_four, hadamard(group // 4))


def rotated(values: NDArray[Any], group: int) -> NDArray[Any]:
    """Multiply each run of `group` values along the last axis by the Hadamard matrix."""
    if not group:
        return values
    return host_product(values.reshape(-1, group), hadamard(group)).reshape(values.shape)


@dataclass(frozen=True)
class Codes:
    """The readers of a matrix's 8-bit codes and of its scales.

    Both take a slice of the rows, so that no more is unpacked than is used.
    """

    dtype: DType
    values: Callable[[slice], NDArray[Any]]
    scales: Callable[[slice], NDArray[np.float32]]


class ScaledWeight(Weight):
    """A matrix whose values are rotated(codes * scales) * balance. Its stored bytes are the codes."""

    __slots__ = ("_derived", "balance", "codes", "group")

    def __init__(self, like: Weight, shape: Shape, codes: Codes, group: int, balance: Weight | None = None) -> None:
        """Take the name of `like`, which also holds the pages that `codes` reads.

        A `balance` has a factor for each column. Only a matrix that is rotated may have one.
        """
        self.codes = codes
        self.group = group
        self.balance = balance
        # Devices keep their copies by handle, so each derived weight is made once and lives as long
        # as this one.
        self._derived: dict[str, Any] = {}

        def read() -> Bytes:
            return as_bytes(codes.values(slice(0, shape[0])))

        self.init_lazy(like.name, shape, SCALED_TYPES[codes.dtype], read, like.release)

    def numpy(self) -> NDArray[Any]:
        all_rows = slice(0, len(self))
        codes = self.codes.values(all_rows).astype(np.float32)
        scales = self.codes.scales(all_rows)
        values = rotated(codes * scales[:, None], self.group)
        return values if self.balance is None else values * self.balance.numpy()

    def new_handle(self) -> Weight:
        balance = None if self.balance is None else self.balance.new_handle()
        return ScaledWeight(self, self.shape, self.codes, self.group, balance)

    def slice_rows(self, start: int, stop: int) -> Weight:
        codes = self.codes

        def shifted(rows: slice) -> slice:
            return slice(start + rows.start, start + rows.stop)

        sliced = Codes(
            codes.dtype,
            values=lambda rows: codes.values(shifted(rows)),
            scales=lambda rows: codes.scales(shifted(rows)),
        )
        return ScaledWeight(self, (stop - start, self.shape[1]), sliced, self.group, self.balance)

    def in_rotated_basis(self) -> "ScaledWeight":
        """Return codes * scales, which is what balanced and rotated activations are multiplied by."""
        if not self.group:
            return self
        if "rotated" not in self._derived:
            self._derived["rotated"] = ScaledWeight(self, self.shape, self.codes, group=0)
            self._derived["rotated"].derivation = self.derivation
        return self._derived["rotated"]

    def scales(self) -> Weight:
        """Return the scale of each row, as an F32 weight."""
        if "scales" not in self._derived:
            read = functools.partial(self.codes.scales, slice(0, len(self)))
            self._derived["scales"] = derived_weight(self, self.shape[:1], F32, read)
        return self._derived["scales"]

    def codes_for_ggml(self) -> Weight:
        """Return the codes alone and exactly, in a type that stock ggml can multiply by."""
        if "ggml" not in self._derived:
            if self.codes.dtype is I8 and self.shape[1] % _Q8_0.block == 0:
                dtype = _Q8_0
            elif self.codes.dtype is E4M3:
                dtype = E4M3
            else:
                dtype = F16
            read = functools.partial(_repack, self.codes, self.shape, dtype)
            self._derived["ggml"] = lazy_weight(self.name, self.shape, dtype, read, self.release)
        return self._derived["ggml"]


class RequantisedWeight(Weight):
    """A matrix that stays in ggml's small blocks. A product of many rows turns it into rotated INT8 each time."""

    __slots__ = ("_blocks",)

    def __init__(self, blocks: Weight) -> None:
        self._blocks = blocks
        read = functools.partial(stored_bytes, blocks)
        self.init_lazy(blocks.name, blocks.shape, blocks.dtype, read, blocks.release)

    def new_handle(self) -> Weight:
        return RequantisedWeight(self._blocks)

    def slice_rows(self, start: int, stop: int) -> Weight:
        return RequantisedWeight(self._blocks.slice_rows(start, stop))


def largest_group(width: int) -> int:
    """Return the most columns that can be rotated together in rows of this width."""
    return next(size for size in GROUPS if width % size == 0)


def scaled_weight(codes: Weight, scales: Weight, dtype: DType, group: int) -> ScaledWeight:
    """Join a matrix of bytes, which are codes of `dtype`, with a vector of scales.

    A ValueError says that they do not fit.
    """
    if codes.dtype != I8 or codes.ndim != 2 or scales.dtype != F32 or scales.shape != codes.shape[:1]:
        raise ValueError(f"{codes} does not go with {scales}")
    if dtype not in SCALED_TYPES or group not in (0, *GROUPS) or codes.shape[1] % (group or 1):
        raise ValueError(f"{codes} cannot hold {dtype} rotated by {group}")
    readers = Codes(
        dtype,
        values=lambda rows: codes.numpy()[rows].view(dtype.numpy),
        scales=lambda rows: scales.numpy()[rows],
    )
    return ScaledWeight(codes, codes.shape, readers, int(group))


def _repack(codes: Codes, shape: Shape, dtype: DType) -> Bytes:
    """Return the codes as the bytes of a matrix of `dtype`."""
    height, width = shape
    if dtype is not _Q8_0:
        return as_bytes(np.ascontiguousarray(codes.values(slice(0, height)), dtype.numpy))
    blocks_per_row = width // dtype.block
    block_layout = np.dtype([("scale", np.float16), ("codes", np.int8, dtype.block)])
    blocks = np.empty((height, blocks_per_row), block_layout)
    blocks["scale"] = 1  # a row's own scale can be too small for F16
    for rows in row_runs(shape):
        blocks["codes"][rows] = codes.values(rows).reshape(-1, blocks_per_row, dtype.block)
    return as_bytes(blocks)
