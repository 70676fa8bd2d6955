"""Running a VAE in horizontal strips, with the result that it gives whole.

Its layers are taken one resolution at a time, and the picture waits in host memory between them. Strips overlap by the
reach of the convolutions. Group norms need the whole picture's moments, so each costs one more pass up to its input.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sdrt import ops
from sdrt.graph.dtypes import F32, Shape
from sdrt.graph.graph import Graph
from sdrt.graph.module import Module
from sdrt.graph.padding import circular_axes
from sdrt.graph.tensor import Node, Tensor, outputs_of
from sdrt.nets.layers import Downsample, Layer, Stage, Upsample, apply_layers
from sdrt.nets.running import Compile, Runnable
from sdrt.sampling.noise import Array


class Moments(NamedTuple):
    """Of a group norm's input: for each channel, its group's."""

    mean: Any
    inverse_deviation: Any


class _Strips(NamedTuple):
    rows: int  # whose results are kept
    halo: int  # further rows above and below, which the convolutions reach into


class StripRunner:
    """Runs an encoder or a decoder whole where that fits, and otherwise one resolution at a time."""

    def __init__(self, name: str, vae: Module, layers: Sequence[Layer], compile: Compile) -> None:
        self._whole = compile("vae", vae, functools.partial(apply_layers, layers), label=name)
        self._levels = []
        for number, level in enumerate(_by_resolution(layers), start=1):
            run = compile("vae", vae, functools.partial(_run_level, level), label=f"{name}, level {number}")
            self._levels.append(_Level(level, run))

    def __call__(self, x: Array) -> Any:
        if self._whole.fits(x):
            return self._whole(x)
        for level in self._levels:
            x = level(np.asarray(x))
        return x


def _by_resolution(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Cut the layers before each upsampler, after each downsampler, and around each stage."""
    levels: list[list[Layer]] = [[]]
    for layer in layers:
        if isinstance(layer, Upsample | Stage):
            levels.append([])
        levels[-1].append(layer)
        if isinstance(layer, Downsample | Stage):
            levels.append([])
    return [level for level in levels if level]


class _Level:
    """The layers at one resolution."""

    def __init__(self, layers: Sequence[Layer], run: Runnable) -> None:
        self._layers = layers
        self._run = run

    def __call__(self, x: Array) -> Any:
        traced_input = Tensor(x.shape, F32)
        result = apply_layers(self._layers, traced_input)
        graph = Graph([traced_input], result if isinstance(result, tuple) else [result])
        result_bytes = 4 * sum(output.size for output in graph.outputs)
        with self._run.holding(x.nbytes + result_bytes):
            sees_whole_picture = any(node.op.name == "attention" for node in graph.nodes)
            if sees_whole_picture or self._run.fits(x, None):
                return self._run(x, None)
            return self._run_in_strips(x, graph)

    def _run_in_strips(self, x: Array, graph: Graph) -> Array:
        norms = [node for node in graph.nodes if node.op.name == "group_norm"]
        strips = self._choose_strips(x, graph, norms)
        known: list[Moments] = []
        for norm in norms:
            batch, channels, height, _ = outputs_of(norm)[0].shape
            by_row = self._stitched(x, strips, known, (batch, channels, height, 2))
            known.append(_pooled(by_row, **norm.attrs))
        return self._stitched(x, strips, known, graph.outputs[0].shape)

    def _choose_strips(self, x: Array, graph: Graph, norms: Sequence[Node]) -> _Strips:
        """Halve the strips until every pass over one fits."""
        height = x.shape[2]
        downsamples = graph.outputs[0].shape[2] < height
        unit = 2 if downsamples else 1  # strides must keep their phase
        halo = _rounded_up(reach_of(graph, height) + 1, unit)
        blanks = [np.zeros((*outputs_of(norm)[0].shape[:2], 1, 1), np.float32) for norm in norms]
        blank_moments = [Moments(blank, blank) for blank in blanks]

        def fits(rows: int) -> bool:
            strip = x[:, :, : rows + 2 * halo]
            passes = reversed(range(len(norms) + 1))
            return rows + 2 * halo < height and all(self._run.fits(strip, blank_moments[:n]) for n in passes)

        rows = height
        while rows > max(halo // 2, unit) and not fits(rows):
            rows = _rounded_up(rows / 2, unit)
        return _Strips(rows, halo)

    def _stitched(self, x: Array, strips: _Strips, known: list[Moments], shape: Shape) -> Array:
        """Make one pass over the picture, and join the strips' results into an array of this `shape`."""
        height = x.shape[2]
        window = min(strips.rows + 2 * strips.halo, height)
        if self._run.rehearsing:
            self._run(x[:, :, :window], known)
            return np.broadcast_to(np.float32(1), shape)

        scale = shape[2] / height
        result = np.empty(shape, np.float32)
        for first_row in range(0, height, strips.rows):
            start = first_row - strips.halo
            if not circular_axes.get().rows or window == height:
                start = min(max(start, 0), height - window)
            strip = np.asarray(self._run(x.take(range(start, start + window), axis=2, mode="wrap"), known))
            offset = round(start * scale)
            top = round(first_row * scale)
            bottom = round(min(first_row + strips.rows, height) * scale)
            result[:, :, top:bottom] = strip[:, :, top - offset : bottom - offset]
        return result


def reach_of(graph: Graph, height: int) -> float:
    """Count the rows of the input, above or below, on which a row of the result depends."""
    rows = 0.0
    for node in graph.nodes:
        if node.op.name == "conv2d":
            picture, weight = node.present_inputs[:2]
            rows += weight.shape[2] // 2 * height / picture.shape[2]
    return rows


def _rounded_up(rows: float, unit: int) -> int:
    return math.ceil(rows / unit) * unit


def _pooled(by_row: Array, groups: int, eps: float) -> Moments:
    """Pool each row's mean and variance into the moments of each group."""
    batch, channels = by_row.shape[:2]
    by_group = by_row.astype(np.float64).reshape(batch, groups, -1, 2)
    means = by_group[..., 0]
    variance = by_group[..., 1].mean(-1) + means.var(-1)

    def for_each_channel(values: Any) -> Array:
        return values.repeat(channels // groups, 1)[..., None, None].astype(np.float32)

    return Moments(for_each_channel(means.mean(-1)), for_each_channel((variance + eps) ** -0.5))


def _run_level(layers: Sequence[Layer], x: Tensor, known: Sequence[Moments] | None) -> Any:
    """Run the layers, with the first group norms' moments `known`.

    Returns each row's mean and variance at the next norm, or the layers' result if no norm is left. With None, the
    norms find their own moments.
    """
    result = apply_layers(layers, x)
    if known is None:
        return result
    remaining = iter(known)
    measured = []

    def with_moments(node: Node, inputs: Sequence[Any]) -> list[Tensor] | None:
        if node.op.name != "group_norm":
            return None
        picture, weight, bias = inputs
        moments = next(remaining, None)
        if moments:
            centred = picture - moments.mean
            return [centred * (moments.inverse_deviation * weight[:, None, None]) + bias[:, None, None]]
        mean = picture.mean(-1, keepdims=True)
        variance = ops.square(picture - mean).mean(-1, keepdims=True)
        measured.append(ops.concat([mean, variance], -1))
        return None

    [result] = Graph([x], [result]).rebuilt(with_moments)
    return measured[0] if measured else result
