"""Matrices held as 8-bit codes with a scale for each row, perhaps in a rotated basis (ConvRot)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.graph.dtypes import F16, F32, I8, DType, Shape, as_dtype
from sdrt.graph.weight import Weight, derived_weight, lazy_weight, row_runs

GROUPS = (256, 64, 16)
E4M3, E5M2 = as_dtype("f8_e4m3"), as_dtype("f8_e5m2")
SCALED_TYPES = {I8: DType("int8", None, 1), E4M3: DType("fp8", None, 1), E5M2: DType("fp8_e5m2", None, 1)}
INT8 = SCALED_TYPES[I8]
_Q8_0 = as_dtype("q8_0")


@functools.cache
def hadamard(group: int) -> NDArray[Any]:
    """The regular Hadamard matrix of a power of four: symmetric, and its own inverse."""
    four = (1 - 2 * np.eye(4, dtype=np.float32)[::-1]) / 2
    return four if group == 4 else np.kron(four, hadamard(group // 4))


def rotated(values: NDArray[Any], group: int) -> NDArray[Any]:
    """Each run of `group` values along the last axis, times that matrix."""
    return (values.reshape(-1, group) @ hadamard(group)).reshape(values.shape) if group else values


@dataclass(frozen=True)
class Codes:
    """Both functions take a slice of the rows, so that no more is unpacked than is used."""

    dtype: DType
    values: Callable[[slice], NDArray[Any]]
    scales: Callable[[slice], NDArray[np.float32]]


class ScaledWeight(Weight):
    """Its values are rotated(codes * scales). Its stored bytes are the codes."""

    __slots__ = ("_forms", "codes", "group")

    def __init__(self, like: Weight, shape: Shape, codes: Codes, group: int) -> None:
        """`like` gives it a name, and has the pages that it reads."""
        self.codes, self.group, self._forms = codes, group, dict[str, Any]()
        whole = slice(0, shape[0])
        self._fill(
            like.name,
            shape,
            SCALED_TYPES[codes.dtype],
            lambda: np.ascontiguousarray(codes.values(whole)).reshape(-1).view(np.uint8),
            like._release,
        )

    def numpy(self) -> NDArray[Any]:
        whole = slice(0, len(self))
        return rotated(self.codes.values(whole).astype(np.float32) * self.codes.scales(whole)[:, None], self.group)

    def _alias(self) -> Weight:
        return ScaledWeight(self, self.shape, self.codes, self.group)

    def _rows(self, start: int, stop: int) -> Weight:
        codes = self.codes

        def moved(rows: slice) -> slice:
            return slice(start + rows.start, start + rows.stop)

        part = Codes(codes.dtype, lambda rows: codes.values(moved(rows)), lambda rows: codes.scales(moved(rows)))
        return ScaledWeight(self, (stop - start, self.shape[1]), part, self.group)

    # Devices keep their copies by handle, so each form below is made once and lives as long as this weight.

    def in_rotated_basis(self) -> "ScaledWeight":
        """What to multiply rotated activations by."""
        if self.group and "rotated" not in self._forms:
            self._forms["rotated"] = ScaledWeight(self, self.shape, self.codes, 0)
        return self._forms.get("rotated", self)

    def scales(self) -> Weight:
        if "scales" not in self._forms:
            read = functools.partial(self.codes.scales, slice(0, len(self)))
            self._forms["scales"] = derived_weight(self, self.shape[:1], F32, read)
        return self._forms["scales"]

    def codes_for_ggml(self) -> Weight:
        """The codes alone and exactly, in a type that stock ggml can multiply by."""
        if "ggml" not in self._forms:
            blocks = self.codes.dtype is I8 and self.shape[1] % _Q8_0.block == 0
            dtype = _Q8_0 if blocks else E4M3 if self.codes.dtype is E4M3 else F16
            read = functools.partial(_repacked, self.codes, self.shape, dtype)
            self._forms["ggml"] = lazy_weight(self.name, self.shape, dtype, read, self._release)
        return self._forms["ggml"]


def scaled_weight(codes: Weight, scales: Weight, dtype: DType, group: int) -> ScaledWeight:
    """From a matrix of bytes and a vector. A ValueError says that they do not fit."""
    if (codes.dtype, scales.dtype, codes.ndim, scales.shape) != (I8, F32, 2, codes.shape[:1]):
        raise ValueError(f"{codes} does not go with {scales}")
    if dtype not in SCALED_TYPES or group not in (0, *GROUPS) or codes.shape[1] % (group or 1):
        raise ValueError(f"{codes} cannot hold {dtype} rotated by {group}")
    both = Codes(dtype, lambda rows: codes.numpy()[rows].view(dtype.numpy), lambda rows: scales.numpy()[rows])
    return ScaledWeight(codes, codes.shape, both, int(group))


def _repacked(codes: Codes, shape: Shape, dtype: DType) -> NDArray[np.uint8]:
    if dtype is not _Q8_0:
        return np.ascontiguousarray(codes.values(slice(0, shape[0])), dtype.numpy).reshape(-1).view(np.uint8)
    blocks = np.empty((shape[0], shape[1] // dtype.block), [("scale", np.float16), ("codes", np.int8, dtype.block)])
    blocks["scale"] = 1  # a row's own scale can be too small for F16
    for rows in row_runs(shape):
        blocks["codes"][rows] = codes.values(rows).reshape(-1, blocks.shape[1], dtype.block)
    return blocks.reshape(-1).view(np.uint8)
