"""Gaussian noise that repeats, seed for seed, what other tools draw."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float32]

_RUN = 16384  # values that are drawn together, and so stay in the processor's cache


class Generator(Protocol):
    def normal(self, count: int) -> Array: ...


class TorchCpu:
    """PyTorch's generator on the CPU, and so ComfyUI's and diffusers': MT19937 and Box-Muller in blocks of 16."""

    def __init__(self, seed: int) -> None:
        self._twister = np.random.RandomState(seed & 0xFFFFFFFF)
        self._spare: list[float] = []

    def normal(self, count: int) -> Array:
        if count < 16:
            return np.array([self._one() for _ in range(count)], np.float32)
        values = self._uniform(count)
        whole = count - count % 16
        values[:whole] = _blocks_to_normal(values[:whole])
        if whole < count:
            values[-16:] = _blocks_to_normal(self._uniform(16))
        return values

    def _words(self, count: int) -> NDArray[np.uint32]:
        return self._twister.randint(2**32, size=count, dtype=np.uint32)

    def _uniform(self, count: int) -> Array:
        return (self._words(count) & 0xFFFFFF).astype(np.float32) * np.float32(2**-24)

    def _one(self) -> float:
        if self._spare:
            return self._spare.pop()
        turn, size = ((int(high) << 32 | int(low)) % 2**53 * 2.0**-53 for high, low in self._words(4).reshape(2, 2))
        radius = math.sqrt(-2 * math.log1p(-size))
        self._spare.append(radius * math.sin(math.tau * turn))
        return radius * math.cos(math.tau * turn)


def _blocks_to_normal(uniform: Array) -> Array:
    size, turn = uniform.reshape(-1, 2, 8).transpose(1, 0, 2)
    radius, angle = np.sqrt(-2 * np.log(1 - size)), np.float32(math.tau) * turn
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel()


def philox(counter: Sequence[int], key: Sequence[int], count: int) -> NDArray[np.uint32]:
    """Return the words of Philox 4x32 as (4, count). The counter's third word goes up by one for each."""
    from sdrt.kernels.cpu.native import library  # which loads ggml

    words = np.empty((4, count), np.uint32)
    library.sdrt_philox(np.array(key, np.uint32).ctypes, np.array(counter, np.uint32).ctypes, count, words.ctypes)
    return words


class Philox:
    """stable-diffusion.cpp's default and A1111's "NV": what PyTorch draws on an NVIDIA card, for small tensors."""

    def __init__(self, seed: int) -> None:
        self._key, self._draws = (seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF), 0

    def normal(self, count: int) -> Array:
        values = np.concatenate([self._run(start, min(_RUN, count - start)) for start in range(0, count, _RUN)])
        self._draws += 1
        return values

    def _run(self, start: int, count: int) -> Array:
        words = philox([self._draws, 0, start, 0], self._key, count)
        size, turn = ((word.astype(np.float32) + np.float32(0.5)) * np.float32(2**-32) for word in words[:2])
        return np.sqrt(-2 * np.log(size)) * np.sin(np.float32(math.tau) * turn)


class StdDefault:
    """stable-diffusion.cpp's `std_default` as GCC builds it: a Lehmer generator and Marsaglia's polar method."""

    def __init__(self, seed: int) -> None:
        self._state = (seed & 0xFFFFFFFF) % (2**31 - 1) or 1

    def normal(self, count: int) -> Array:
        values: list[float] = []
        while len(values) < count:
            x, y = self._uniform(), self._uniform()
            if 0 < (square := x * x + y * y) <= 1:
                values += [value * math.sqrt(-2 * math.log(square) / square) for value in (y, x)]
        return np.array(values[:count], np.float32)

    def _uniform(self) -> Any:
        self._state = self._state * 16807 % (2**31 - 1)
        return np.float32(2 * min(float(np.float32(self._state - 1)) / 2**31, 1 - 2**-24) - 1)


GENERATORS: dict[str, Callable[[int], Generator]] = {"cuda": Philox, "cpu": TorchCpu, "std_default": StdDefault}


def noise_source(kind: str, seeds: Sequence[int], shape: tuple[int, ...]) -> Callable[[], Array]:
    """Draws a batch with one generator a picture, so that a picture does not depend on those beside it."""
    generators = [GENERATORS[kind](seed) for seed in seeds]
    return lambda: np.stack([generator.normal(math.prod(shape)).reshape(shape) for generator in generators])


def turned_towards(noise: Array, other: Array, share: float) -> Array:
    """Interpolate on the sphere between two batches of noise. As in A1111, each column has its own angle."""
    lengths = np.linalg.norm(noise, axis=2, keepdims=True) * np.linalg.norm(other, axis=2, keepdims=True)
    angle = np.arccos(np.clip((noise * other).sum(2, keepdims=True) / np.maximum(lengths, 1e-20), -0.9999, 0.9999))
    return (noise * np.sin((1 - share) * angle) + other * np.sin(share * angle)) / np.sin(angle)
