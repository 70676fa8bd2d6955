"""What each kind of adapter adds to a weight: LoRA, LoCon, LoHa, LoKr, DoRA and plain differences."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.graph.dtypes import Shape
from sdrt.graph.weight import host_product
from sdrt.lora.dialects import Factors

Array = NDArray[np.float32]


class LowRank(NamedTuple):
    """The matrix `up @ down`."""

    down: Array  # (rank, inputs)
    up: Array  # (outputs, rank)


@dataclass(frozen=True)
class Change:
    """What to add to one weight or bias.

    Its shape is known at once, and its values are computed when the weight is next needed.
    """

    shape: Shape
    dense: Callable[[], Array]
    low_rank: Callable[[], LowRank] | None = None  # where it has that form
    rank: int = 0  # of that

    @classmethod
    def from_low_rank(cls, shape: Shape, low_rank: Callable[[], LowRank], rank: int) -> "Change":
        def dense() -> Array:
            down, up = low_rank()
            return host_product(up, down).reshape(shape)

        return cls(shape, dense, low_rank, rank)

    def rows(self, start: int, stop: int) -> "Change":
        """Take the change of some outputs, such as the q of a fused qkv."""
        shape = (stop - start, *self.shape[1:])
        all_rows = self.low_rank
        if not all_rows:
            return Change(shape, lambda: self.dense()[start:stop])

        def low_rank() -> LowRank:
            down, up = all_rows()
            return LowRank(down, up[start:stop])

        return Change.from_low_rank(shape, low_rank, self.rank)

    def scaled(self, factor: float) -> "Change":
        def dense() -> Array:
            return self.dense() * np.float32(factor)

        def low_rank() -> LowRank:
            assert self.low_rank
            down, up = self.low_rank()
            return LowRank(down, up * np.float32(factor))

        return Change(self.shape, dense, low_rank if self.low_rank else None, self.rank)


def changes_of(factors: Factors, strength: float, read_weight: Callable[[], Array]) -> dict[str, Change]:
    """Work out what one layer of an adapter adds to the "weight" and to the "bias".

    A KeyError names a factor that is missing, and a ValueError says that factors do not fit.
    """
    roles = factors.tensors.keys()
    changes = {}
    if "diff_b" in roles:
        changes["bias"] = _as_stored(factors, "diff_b").scaled(strength)
        if roles <= {"diff_b", "alpha"}:
            return changes

    change, scale = _weight_change(factors)
    if "up_bias" in roles:
        changes["bias"] = _as_stored(factors, "up_bias").scaled(strength * scale)
    if "dora_scale" in roles or "magnitude" in roles:
        changes["weight"] = _dora(factors, change.scaled(scale), read_weight).scaled(strength)
    else:
        changes["weight"] = change.scaled(strength * scale)
    return changes


def _weight_change(factors: Factors) -> tuple[Change, float]:
    """Return the weight's change, and the scale that its alpha asks for."""
    tensors = factors.tensors
    if any(role.startswith("hada") for role in tensors):
        return _loha(factors), _alpha_scale(factors, rank=len(tensors["hada_w1_b"]))
    if any(role.startswith("lokr") for role in tensors):
        change = _lokr(factors)
        down = tensors.get("lokr_w2_b", tensors.get("lokr_w1_b"))
        scale = 1 if down is None else _alpha_scale(factors, rank=len(down))
        return change, scale
    if "diff" in tensors and "up" not in tensors:
        return _as_stored(factors, "diff"), 1
    return _product(factors, "up", "down", "mid"), _alpha_scale(factors, rank=len(tensors["down"]))


def _read(factors: Factors, role: str) -> Array:
    return factors.tensors[role].numpy().astype(np.float32)


def _as_stored(factors: Factors, role: str) -> Change:
    return Change(factors.tensors[role].shape, lambda: _read(factors, role))


def _alpha_scale(factors: Factors, rank: int) -> float:
    """Return alpha / rank, or 1 where there is no alpha."""
    alpha = _read(factors, "alpha").item() if "alpha" in factors.tensors else factors.alpha
    if not rank or not math.isfinite(alpha or 0):
        raise ValueError(f"its rank is {rank} and its alpha {alpha}")
    return 1 if alpha is None else alpha / rank


def _product(factors: Factors, up_role: str, down_role: str, core_role: str, lycoris: bool = False) -> Change:
    """Multiply up by down, with the Tucker core of (rank, rank, height, width) between, if any.

    Beside a core, `lycoris` factors have `up` transposed.
    """
    up_shape = factors.tensors[up_role].shape
    down_shape = factors.tensors[down_role].shape
    core = factors.tensors.get(core_role)
    transposed = lycoris and core is not None
    if transposed:
        outputs = up_shape[1]
        rank = up_shape[0]
    else:
        outputs = up_shape[0]
        rank = math.prod(up_shape[1:])
    expected_ranks = (rank, rank) if core is None else core.shape[:2]
    if (rank, down_shape[0]) != expected_ranks:
        raise ValueError(f"its factors of shapes {up_shape} and {down_shape} do not multiply")

    def low_rank() -> LowRank:
        up = _read(factors, up_role).reshape(up_shape[0], -1)
        down = _read(factors, down_role).reshape(down_shape[0], -1)
        if core is not None:
            down = np.einsum("rs...,si->ri...", _read(factors, core_role), down).reshape(rank, -1)
        return LowRank(down, up.T if transposed else up)

    inputs = down_shape[1:] if core is None else (down_shape[1], *core.shape[2:])
    return Change.from_low_rank((outputs, *inputs), low_rank, rank)


def _loha(factors: Factors) -> Change:
    """Multiply two low-rank matrices element by element: their Hadamard product."""
    first = _product(factors, "hada_w1_a", "hada_w1_b", "hada_t1", lycoris=True)
    second = _product(factors, "hada_w2_a", "hada_w2_b", "hada_t2", lycoris=True)
    if first.shape != second.shape:
        raise ValueError(f"its two products have shapes {first.shape} and {second.shape}")
    return Change(first.shape, lambda: first.dense() * second.dense())


def _lokr(factors: Factors) -> Change:
    """Take the Kronecker product of two matrices, each stored whole or as low-rank factors."""

    def matrix(role: str, core_role: str = "") -> Change:
        if role in factors.tensors:
            return _as_stored(factors, role)
        return _product(factors, f"{role}_a", f"{role}_b", core_role, lycoris=True)

    first = matrix("lokr_w1")
    second = matrix("lokr_w2", core_role="lokr_t2")
    outputs = first.shape[0] * second.shape[0]
    inputs = math.prod(first.shape[1:]) * math.prod(second.shape[1:])

    def dense() -> Array:
        # A filter's taps belong to the second matrix, and come last either way.
        left = first.dense().reshape(first.shape[0], -1)
        right = second.dense().reshape(second.shape[0], -1)
        return np.kron(left, right).astype(np.float32)

    return Change((outputs, inputs), dense)


def _dora(factors: Factors, change: Change, read_weight: Callable[[], Array]) -> Change:
    """Give the changed weight a trained magnitude (DoRA; Liu and others, 2024).

    W becomes m (W + change) / |W + change|, with an m for each output or for each input.
    """
    role = "dora_scale" if "dora_scale" in factors.tensors else "magnitude"
    shape = factors.tensors[role].shape
    count = math.prod(shape)
    peft_filter = role == "magnitude" and len(shape) > 2  # whose shape is (1, outputs, 1, 1)
    by_output = count == change.shape[0] and (shape[0] == count or peft_filter)
    if not by_output and (shape[:2] != (1, count) or math.prod(change.shape[1:]) % count):
        raise ValueError(f"its magnitudes of shape {shape} do not fit a change of shape {change.shape}")

    def dense() -> Array:
        weight = read_weight()[: change.shape[0]]
        merged = weight + change.dense().reshape(weight.shape)
        grouped = merged.reshape(1 if by_output else len(merged), count, -1)  # axis 1 goes with m
        norms = np.sqrt(np.square(grouped).sum((0, 2), keepdims=True)) + np.finfo(np.float32).eps
        magnitudes = _read(factors, role).reshape(norms.shape)
        adapted: Array = grouped * (magnitudes / norms)
        return (adapted.reshape(weight.shape) - weight).reshape(change.shape)

    return Change(change.shape, dense)
