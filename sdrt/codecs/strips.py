"""Running a VAE in horizontal strips, with the result that it gives whole.

Its layers are taken one resolution at a time, and the picture waits in host memory between them. Strips overlap by the
reach of the convolutions. Group norms need the whole picture's moments, so each costs one more pass up to its input.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sdrt import ops
from sdrt.graph.dtypes import F32, Shape
from sdrt.graph.graph import Graph
from sdrt.graph.module import Module
from sdrt.graph.node import Node
from sdrt.graph.tensor import Tensor
from sdrt.nets.layers import Downsample, Layer, Upsample, in_turn
from sdrt.nets.running import Compile, Runnable
from sdrt.sampling.noise import Array

Moments = tuple[Array, Array]  # for each channel, its group's mean and 1 / standard deviation


class Coding:
    """The encoder or the decoder: whole where that fits, and otherwise by resolution."""

    def __init__(self, name: str, vae: Module, layers: Sequence[Layer], compile: Compile) -> None:
        self._whole = compile("vae", vae, functools.partial(in_turn, layers), label=name)
        levels: list[list[Layer]] = [[]]
        for layer in layers:
            levels += [[]] if isinstance(layer, Upsample) else []
            levels[-1].append(layer)
            levels += [[]] if isinstance(layer, Downsample) else []
        self._levels = [
            _Level(each, compile("vae", vae, functools.partial(_pass, each), label=f"{name}, level {number}"))
            for number, each in enumerate(levels, start=1)
        ]

    def __call__(self, x: Array) -> Any:
        if self._whole.fits(x):
            return self._whole(x)
        for level in self._levels:
            x = level(np.asarray(x))
        return x


class _Level:
    def __init__(self, layers: Sequence[Layer], run: Runnable) -> None:
        self._layers, self._run = layers, run

    def __call__(self, x: Array) -> Any:
        given = Tensor(x.shape, F32)
        result = in_turn(self._layers, given)
        graph = Graph([given], result if isinstance(result, tuple) else [result])
        with self._run.holding(x.nbytes + 4 * sum(out.size for out in graph.outputs)):
            if any(node.op.name == "attention" for node in graph.nodes) or self._run.fits(x, None):
                return self._run(x, None)
            return self._in_strips(x, graph)

    def _in_strips(self, x: Array, graph: Graph) -> Array:
        height, shape = x.shape[2], graph.outputs[0].shape
        norms = [node for node in graph.nodes if node.op.name == "group_norm"]
        blank = [(np.zeros((*node.results[0][0][:2], 1, 1), np.float32),) * 2 for node in norms]
        unit = 2 if shape[2] < height else 1  # strides must keep their phase
        convolutions = (node.present_inputs for node in graph.nodes if node.op.name == "conv2d")
        reach = sum(weight.shape[2] // 2 * height / picture.shape[2] for picture, weight, *_ in convolutions)
        halo, rows = _rounded(reach + 1, unit), height

        def fits() -> bool:
            return all(self._run.fits(x[:, :, : rows + 2 * halo], blank[:n]) for n in range(len(norms), -1, -1))

        while rows > max(halo // 2, unit) and not (rows + 2 * halo < height and fits()):
            rows = _rounded(rows / 2, unit)

        def gathered(known: list[Moments], shape: Shape) -> Array:
            window, scale = min(rows + 2 * halo, height), shape[2] / height
            if self._run.rehearsing:
                self._run(x[:, :, :window], known)
                return np.broadcast_to(np.float32(1), shape)
            out = np.empty(shape, np.float32)
            for first in range(0, height, rows):
                start, last = min(max(first - halo, 0), height - window), min(first + rows, height)
                strip = np.asarray(self._run(x[:, :, start : start + window], known))
                offset, low, high = (round(row * scale) for row in (start, first, last))
                out[:, :, low:high] = strip[:, :, low - offset : high - offset]
            return out

        known: list[Moments] = []
        for norm in norms:
            known.append(_pooled(gathered(known, (*norm.results[0][0][:3], 2)), **norm.attrs))
        return gathered(known, shape)


def _rounded(rows: float, unit: int) -> int:
    return math.ceil(rows / unit) * unit


def _pooled(by_row: Array, groups: int, eps: float) -> Moments:
    """From each row's mean and variance."""
    batch, channels = by_row.shape[:2]
    means, variances = np.moveaxis(by_row.astype(np.float64).reshape(batch, groups, -1, 2), -1, 0)
    pair = means.mean(-1), (variances.mean(-1) + means.var(-1) + eps) ** -0.5
    mean, gain = (each.repeat(channels // groups, 1)[..., None, None].astype(np.float32) for each in pair)
    return mean, gain


def _pass(layers: Sequence[Layer], x: Tensor, known: Sequence[tuple[Tensor, Tensor]] | None) -> Any:
    """With the first norms' moments `known`: the moments by row at the next one, or after the last, the result."""
    result = in_turn(layers, x)
    if known is None:
        return result
    moments, measured = iter(known), []

    def with_moments(node: Node, inputs: Sequence[Any]) -> list[Tensor] | None:
        if node.op.name != "group_norm":
            return None
        picture, weight, bias = inputs
        if pair := next(moments, None):
            return [(picture - pair[0]) * (pair[1] * weight[:, None, None]) + bias[:, None, None]]
        mean = picture.mean(-1, keepdims=True)
        measured.append(ops.concat([mean, ops.square(picture - mean).mean(-1, keepdims=True)], -1))
        return None

    [result] = Graph([x], [result]).rebuilt(with_moments)
    return measured[0] if measured else result
