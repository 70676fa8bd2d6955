"""What each kind of adapter adds to a weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sdrt.graph.dtypes import Shape
from sdrt.lora.dialects import Factors

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Change:
    """Its shape is known at once, and its values are computed when the weight is next needed."""

    shape: Shape
    whole: Callable[[], Array]
    pair: Callable[[], tuple[Array, Array]] | None = None  # (down, up), where it is of low rank

    def rows(self, start: int, stop: int) -> "Change":
        shape, whole_pair = (stop - start, *self.shape[1:]), self.pair
        if not whole_pair:
            return Change(shape, lambda: self.whole()[start:stop])

        def pair() -> tuple[Array, Array]:
            down, up = whole_pair()
            return down, up[start:stop]

        return Change(shape, lambda: np.matmul(*pair()[::-1]).reshape(shape), pair)


class _Reader:
    def __init__(self, factors: Factors) -> None:
        self.tensors, self._alpha = factors.tensors, factors.alpha

    def values(self, role: str) -> Array:
        return self.tensors[role].numpy().astype(np.float32)

    def scale(self, rank: int) -> float:
        alpha = self.values("alpha").item() if "alpha" in self.tensors else self._alpha
        if not rank or not math.isfinite(alpha or 0):
            raise ValueError(f"its rank is {rank} and its alpha {alpha}")
        return 1 if alpha is None else alpha / rank

    def product(self, left: str, right: str, core: str, left_transposed: bool = False) -> Change:
        """left @ right, or with a core of (rank, rank, height, width) between them."""
        a, b, middle = self.tensors[left].shape, self.tensors[right].shape, self.tensors.get(core)
        transposed = left_transposed and middle is not None
        outputs, rank = (a[1], a[0]) if transposed else (a[0], math.prod(a[1:]))
        if (rank, b[0]) != ((rank, rank) if middle is None else middle.shape[:2]):
            raise ValueError(f"its factors of shapes {a} and {b} do not multiply")

        def pair() -> tuple[Array, Array]:
            up, down = self.values(left).reshape(a[0], -1), self.values(right).reshape(b[0], -1)
            if middle is not None:
                down = np.einsum("rs...,si->ri...", self.values(core), down).reshape(rank, -1)
            return down, up.T if transposed else up

        shape = (outputs, *b[1:]) if middle is None else (outputs, b[1], *middle.shape[2:])
        return Change(shape, lambda: np.matmul(*pair()[::-1]).reshape(shape), pair)


def changes_of(factors: Factors, strength: float, base: Callable[[], Array]) -> dict[str, Change]:
    """By the attribute changed, weight or bias. `base` reads the weight. A KeyError names a factor that is missing."""
    read = _Reader(factors)
    found = {}
    if "diff_b" in read.tensors:
        found["bias"] = _scaled(_plain(read, "diff_b"), strength)
        if read.tensors.keys() <= {"diff_b", "alpha"}:
            return found
    change, scale = _weight_change(read)
    if "up_bias" in read.tensors:
        found["bias"] = _scaled(_plain(read, "up_bias"), strength * scale)
    if read.tensors.keys() & {"dora_scale", "magnitude"}:
        found["weight"] = _scaled(_decomposed(read, _scaled(change, scale), base), strength)
    else:
        found["weight"] = _scaled(change, strength * scale)
    return found


def _weight_change(read: _Reader) -> tuple[Change, float]:
    """The change, and the scale that its alpha asks for."""
    if any(role.startswith("hada") for role in read.tensors):
        return _hadamard(read), read.scale(len(read.tensors["hada_w1_b"]))
    if any(role.startswith("lokr") for role in read.tensors):
        inner = read.tensors.get("lokr_w2_b", read.tensors.get("lokr_w1_b"))
        return _kronecker(read), 1 if inner is None else read.scale(len(inner))
    if "diff" in read.tensors and "up" not in read.tensors:
        return _plain(read, "diff"), 1
    return read.product("up", "down", "mid"), read.scale(len(read.tensors["down"]))


def _decomposed(read: _Reader, change: Change, base: Callable[[], Array]) -> Change:
    """DoRA (Liu and others, 2024): W becomes m (W + change) / |W + change|, with an m for each output or each input."""
    role = "dora_scale" if "dora_scale" in read.tensors else "magnitude"
    shape = read.tensors[role].shape
    count = math.prod(shape)
    peft_filter = role == "magnitude" and len(shape) > 2  # whose shape is (1, outputs, 1, 1)
    by_output = count == change.shape[0] and (shape[0] == count or peft_filter)
    if not by_output and (shape[:2] != (1, count) or math.prod(change.shape[1:]) % count):
        raise ValueError(f"its magnitudes of shape {shape} do not fit a change of shape {change.shape}")

    def whole() -> Array:
        weight = base()[: change.shape[0]]
        merged = weight + change.whole().reshape(weight.shape)
        grouped = merged.reshape((1, count, -1) if by_output else (len(merged), count, -1))
        norms = np.sqrt(np.square(grouped).sum((0, 2), keepdims=True)) + np.finfo(np.float32).eps
        scaled: Array = grouped * (read.values(role).reshape(norms.shape) / norms)
        return (scaled.reshape(weight.shape) - weight).reshape(change.shape)

    return Change(change.shape, whole)


def _plain(read: _Reader, role: str) -> Change:
    return Change(read.tensors[role].shape, lambda: read.values(role))


def _hadamard(read: _Reader) -> Change:
    first, second = (read.product(f"hada_w{i}_a", f"hada_w{i}_b", f"hada_t{i}", left_transposed=True) for i in (1, 2))
    if first.shape != second.shape:
        raise ValueError(f"its two products have shapes {first.shape} and {second.shape}")
    return Change(first.shape, lambda: first.whole() * second.whole())


def _kronecker(read: _Reader) -> Change:
    first, second = (
        _plain(read, name)
        if name in read.tensors
        else read.product(f"{name}_a", f"{name}_b", core, left_transposed=True)
        for name, core in (("lokr_w1", ""), ("lokr_w2", "lokr_t2"))
    )
    shape = (first.shape[0] * second.shape[0], math.prod(first.shape[1:]) * math.prod(second.shape[1:]))

    def whole() -> Array:  # a filter's taps belong to the second factor, and come last either way
        return np.kron(*(change.whole().reshape(change.shape[0], -1) for change in (first, second))).astype(np.float32)

    return Change(shape, whole)


def _scaled(change: Change, factor: float) -> Change:
    def pair() -> tuple[Array, Array]:
        assert change.pair
        down, up = change.pair()
        return down, up * np.float32(factor)

    return Change(change.shape, lambda: change.whole() * np.float32(factor), pair if change.pair else None)
