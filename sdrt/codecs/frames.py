"""Running a video VAE frame by frame, so that its memory does not grow with the clip.

What its layers carry from frame to frame stays on the device. Where that does not fit, the clip is run in horizontal
strips, one after another. They overlap by the reach of the convolutions, and so give the result of the whole.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdrt.codecs.strips import reach_of
from sdrt.graph.dtypes import F32, DType, Shape
from sdrt.graph.graph import Graph
from sdrt.graph.module import Module
from sdrt.graph.tensor import Tensor
from sdrt.nets.running import Compile
from sdrt.nets.wan_vae import Frame, FrameStage, Moment, moment
from sdrt.runtime.state import State
from sdrt.runtime.tracing import set_to
from sdrt.sampling.noise import Array

STRIP_COUNTS = (1, 2, 3, 4, 6, 8)
_REHEARSED_FRAMES = 9  # after which no stage meets a new kind of frame


class _Sizes(NamedTuple):
    """Of one stage, on whole frames."""

    inputs: list[Shape]
    outputs: list[Shape]  # of one frame
    reach: float  # the rows of the input, above or below, on which a row of the result depends
    held_bytes: int  # what it carries, and the frames that it has given the next stage

    @property
    def height(self) -> int:
        return self.inputs[0][1]

    @property
    def scale(self) -> float:
        return self.outputs[0][1] / self.height


class _Strip(NamedTuple):
    crops: list[tuple[int, int]]  # the rows that each stage takes of what the one before it gives
    kept: slice  # those of the last stage's result


class FrameRunner:
    """Runs stages over a clip. A frame on the host is (height, width, channels)."""

    def __init__(self, label: str, vae: Module, stages: Sequence[FrameStage], compile: Compile) -> None:
        self._stages = stages
        self._run = compile("vae", vae, self._run_stage, label=label)
        self._states: dict[Hashable, list[State]] = {}  # a pair for each layer and shape
        self._strips: dict[Shape, list[_Strip]] = {}  # by the shape of a frame, as the rehearsal chose them

    @property
    def rehearsing(self) -> bool:
        return self._run.rehearsing

    def __call__(self, frames: Sequence[Array]) -> Iterator[Array]:
        """Yield the resulting frames. A rehearsal gives only the first few."""
        shape = (1, *frames[0].shape)
        sizes = self._measure(shape)
        if self.rehearsing or shape not in self._strips:
            self._strips[shape] = self._choose_strips(sizes)
        strips = self._strips[shape]
        taken = frames[:_REHEARSED_FRAMES] if self.rehearsing else frames
        if len(strips) == 1:
            yield from self._run_strip(strips[0], sizes, taken)
            return
        most_frames = 4 * len(frames) if sizes[-1].scale > 1 else len(frames)
        with self._run.holding(host_bytes=most_frames * F32.nbytes(sizes[-1].outputs[0])):
            pieces = [list(self._run_strip(strip, sizes, taken)) for strip in strips]
        yield from map(np.concatenate, zip(*pieces, strict=True))

    def _run_strip(self, strip: _Strip, sizes: Sequence[_Sizes], frames: Iterable[Array]) -> Iterator[Array]:
        stream: Iterator[Any] = ((frame[None],) for frame in frames)
        for stage, crop in enumerate(strip.crops):
            stream = self._through(stage, crop, stream)
        try:
            with self._run.holding(device_bytes=_held_bytes(strip, sizes)):
                queued = next(stream, None)
                while queued:
                    finished = np.asarray(queued[0])[0, strip.kept]
                    queued = next(stream, None)  # a GPU works on that while the caller has this
                    yield finished
        finally:
            for state in itertools.chain(*self._states.values()):
                state.clear()

    def _through(self, stage: int, crop: tuple[int, int], frames: Iterable[Any]) -> Iterator[Any]:
        for number, frame in enumerate(frames):
            yield from self._run(stage, crop, number == 0, number % 2 == 1, frame)

    def _run_stage(self, stage: int, crop: tuple[int, int], is_first: bool, is_odd: bool, frame: Frame) -> list[Frame]:
        """Each frame takes the place of the one two before it, so a layer's two states swap roles."""

        def with_past(layer: object, x: Tensor, is_normed: bool) -> tuple[Tensor, Tensor, Tensor]:
            x = x.astype(self._carried_type(is_normed))
            fresh = [State(x.shape, x.dtype, self._run.device) for _ in range(2)]
            pair = self._states.setdefault((id(layer), x.shape, x.dtype), fresh)
            previous = pair[not is_odd].read()
            earliest = previous if is_first else pair[is_odd].read()
            pair[is_odd].write(x)
            return earliest, previous, x

        with set_to(moment, Moment(is_first, is_odd, with_past)):
            return self._stages[stage](tuple(x[:, slice(*crop)] for x in frame))

    def _carried_type(self, is_normed: bool) -> DType:
        return self._run.precision if is_normed else F32

    def _measure(self, shape: Shape) -> list[_Sizes]:
        """Follow a frame's shape through the stages, without compiling them."""
        sizes: list[_Sizes] = []
        for stage in self._stages:
            sizes.append(self._measure_stage(stage, sizes[-1].outputs if sizes else [shape]))
        return sizes

    def _measure_stage(self, stage: FrameStage, shapes: list[Shape]) -> _Sizes:
        carried = []

        def with_past(_: object, x: Tensor, is_normed: bool) -> tuple[Tensor, Tensor, Tensor]:
            carried.append(2 * self._carried_type(is_normed).nbytes(x.shape))
            return x, x, x

        inputs = tuple(Tensor(shape, F32) for shape in shapes)
        with set_to(moment, Moment(False, False, with_past)):
            frames = stage(inputs)
        outputs = [x for frame in frames for x in frame]
        graph = Graph(inputs, outputs)
        sees_all = any(node.op.name == "attention" for node in graph.nodes)
        reach = shapes[0][1] if sees_all else reach_of(graph, shapes[0][1]) + 1
        held_bytes = sum(carried) + sum(F32.nbytes(x.shape) for x in outputs)
        return _Sizes(shapes, [x.shape for x in frames[0]], reach, held_bytes)

    def _choose_strips(self, sizes: Sequence[_Sizes]) -> list[_Strip]:
        """Take the fewest that fit, or else the most."""
        height = sizes[-1].outputs[0][1]
        for count in STRIP_COUNTS:
            edges = sorted({height * number // count for number in range(count + 1)})
            strips = [_strip(sizes, top, bottom) for top, bottom in itertools.pairwise(edges)]
            calls = [call for strip in strips for call in _kinds_of_call(strip, sizes)]
            with self._run.holding(device_bytes=max(_held_bytes(strip, sizes) for strip in strips)):
                if self._run.fits(*calls[-1]) and self._run.all_fit(calls):  # the first test saves most of the tracing
                    break
        return strips


def _kinds_of_call(strip: _Strip, sizes: Sequence[_Sizes]) -> Iterator[tuple[Any, ...]]:
    """Yield the arguments of `_run_stage` for each stage's first, odd and even frames."""
    rows = sizes[0].height
    for stage, (crop, each) in enumerate(zip(strip.crops, sizes, strict=True)):
        frame = tuple(np.broadcast_to(np.float32(0), (1, rows, *shape[2:])) for shape in each.inputs)
        for is_first, is_odd in ((True, False), (False, True), (False, False)):
            yield stage, crop, is_first, is_odd, frame
        rows = round((crop[1] - crop[0]) * each.scale)


def _strip(sizes: Sequence[_Sizes], top: int, bottom: int) -> _Strip:
    """Work back from these rows of the result to those that each stage needs."""
    windows = [(top, bottom)]
    for each in reversed(sizes):
        unit = max(round(1 / each.scale), 1)  # strides must keep their phase
        first, end = windows[0]
        first = math.floor((first / each.scale - each.reach) / unit) * unit
        end = math.ceil((end / each.scale + each.reach) / unit) * unit
        windows.insert(0, (max(first, 0), min(end, each.height)))
    starts = [0, *(round(first * each.scale) for (first, _), each in zip(windows, sizes, strict=False))]
    *crops, kept = ((first - start, end - start) for (first, end), start in zip(windows, starts, strict=True))
    return _Strip(crops, slice(*kept))


def _held_bytes(strip: _Strip, sizes: Sequence[_Sizes]) -> int:
    return sum(
        each.held_bytes * (end - first) // each.height for (first, end), each in zip(strip.crops, sizes, strict=True)
    )
