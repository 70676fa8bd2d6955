"""YOLOv8's detector (Jocher and others, 2023), in Ultralytics' names, with its batch norms folded in."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sdrt import nn, ops
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.nets.layers import apply_layers, to_tokens
from sdrt.weights.names import count

Shapes = Mapping[str, Shape]  # of the file's tensors, by name
STRIDES = (8, 16, 32)  # of the three grids that it predicts on
_HEAD = "22"


def _conv(shapes: Shapes, path: str, stride: int = 1) -> nn.Conv2d:
    outputs, inputs, size, _ = shapes[f"{path}.weight"]
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2)


class Conv(nn.Module):
    def __init__(self, shapes: Shapes, path: str, stride: int = 1) -> None:
        self.conv = _conv(shapes, f"{path}.conv", stride)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.silu(self.conv(x))


class C2f(nn.Module):
    """Half of the channels pass through a chain of bottlenecks, and every stage's result is joined."""

    def __init__(self, shapes: Shapes, path: str, residual: bool) -> None:
        self.residual = residual
        self.cv1 = Conv(shapes, f"{path}.cv1")
        self.m = [
            {name: Conv(shapes, f"{path}.m.{number}.{name}") for name in ("cv1", "cv2")}
            for number in range(count(shapes, f"{path}.m"))
        ]
        self.cv2 = Conv(shapes, f"{path}.cv2")

    def __call__(self, x: Tensor) -> Tensor:
        stages = list(ops.split(self.cv1(x), 2, axis=1))
        for bottleneck in self.m:
            h = apply_layers(bottleneck.values(), stages[-1])
            stages.append(stages[-1] + h if self.residual else h)
        return self.cv2(ops.concat(stages, axis=1))


class PyramidPooling(nn.Module):
    def __init__(self, shapes: Shapes, path: str) -> None:
        self.cv1 = Conv(shapes, f"{path}.cv1")
        self.cv2 = Conv(shapes, f"{path}.cv2")

    def __call__(self, x: Tensor) -> Tensor:
        stages = [self.cv1(x)]
        for _ in range(3):
            stages.append(ops.max_pool2d(stages[-1], 5, stride=1, padding=2))
        return self.cv2(ops.concat(stages, axis=1))


class Head(nn.Module):
    def __init__(self, shapes: Shapes, path: str) -> None:
        def branch(name: str) -> list[Any]:
            return [Conv(shapes, f"{name}.0"), Conv(shapes, f"{name}.1"), _conv(shapes, f"{name}.2")]

        self.cv2 = [branch(f"{path}.cv2.{level}") for level in range(len(STRIDES))]  # for the boxes
        self.cv3 = [branch(f"{path}.cv3.{level}") for level in range(len(STRIDES))]  # for the classes

    def __call__(self, x: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """Each of a cell's four distances is the mean of a distribution over whole numbers of cells."""
        [logits] = to_tokens(apply_layers(self.cv2[level], x))
        probabilities = ops.softmax(logits.reshape(len(logits), 4, -1))
        distances = ops.sum(probabilities * np.arange(probabilities.shape[-1], dtype=np.float32), -1)
        [classes] = to_tokens(apply_layers(self.cv3[level], x))
        return distances, ops.sigmoid(classes)


class Yolo(nn.Module):
    def __init__(self, shapes: Shapes) -> None:
        self.model: dict[str, Any] = {
            **{name: Conv(shapes, f"model.{name}", stride=2) for name in ("0", "1", "3", "5", "7", "16", "19")},
            **{name: C2f(shapes, f"model.{name}", residual=True) for name in ("2", "4", "6", "8")},
            **{name: C2f(shapes, f"model.{name}", residual=False) for name in ("12", "15", "18", "21")},
            "9": PyramidPooling(shapes, "model.9"),
            _HEAD: Head(shapes, f"model.{_HEAD}"),
        }

    def __call__(self, pixels: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Take one picture, from 0 to 1. For the cells of each grid, return two things.

        The first is how many cells a box reaches to the left, top, right and bottom. The second is each class's score.
        """

        def run(first: int, last: int, *inputs: Tensor) -> Tensor:
            layers = [self.model[str(number)] for number in range(first, last + 1)]
            return apply_layers(layers, ops.concat(inputs, axis=1))

        fine = run(0, 4, pixels)
        middle = run(5, 6, fine)
        coarse = run(7, 9, middle)

        # Features pass from the coarse grid to the fine one, and back.
        middle = run(12, 12, ops.upsample(coarse), middle)
        fine = run(15, 15, ops.upsample(middle), fine)
        middle = run(18, 18, run(16, 16, fine), middle)
        coarse = run(21, 21, run(19, 19, middle), coarse)
        return [self.model[_HEAD](x, level) for level, x in enumerate([fine, middle, coarse])]
