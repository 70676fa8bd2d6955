"""A graph evaluated by NumPy in F64, which neither ggml nor any kernel has a part in."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from sdrt.graph.dtypes import F32
from sdrt.graph.graph import Graph
from sdrt.graph.scaled import E4M3, rotated
from sdrt.graph.tensor import Tensor, key_of, outputs_of
from sdrt.graph.weight import Weight


def _norm(x: Any, weight: Any, bias: Any, eps: float, centre: bool = True, groups: int = 0) -> Any:
    rows = x.reshape(len(x), groups, -1) if groups else x
    rows = rows - centre * rows.mean(-1, keepdims=True)
    normal = (rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + eps)).reshape(x.shape)
    shape = (-1, *[1] * (x.ndim - 2)) if groups else (-1,)
    return normal * (1 if weight is None else weight.reshape(shape)) + (0 if bias is None else bias.reshape(shape))


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _linear(x: Any, weight: Any, bias: Any, down: Any, up: Any) -> Any:
    return x @ weight.T + (0 if bias is None else bias) + (0 if down is None else x @ down.T @ up.T)


def _conv2d(x: Any, weight: Any, bias: Any, *_: None, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    padded, total = np.pad(x, [(0, 0), (0, 0), *padding]).transpose(0, 2, 3, 1), 0 if bias is None else bias
    spans = [
        size - (taps - 1) * step for size, taps, step in zip(padded.shape[1:3], weight.shape[2:], dilation, strict=True)
    ]
    for i, j in itertools.product(*map(range, weight.shape[2:])):
        window = padded[:, i * dilation[0] :, j * dilation[1] :][:, : spans[0] : stride[0], : spans[1] : stride[1]]
        total = total + np.tensordot(window, weight[:, :, i, j], (3, 1))
    return np.transpose(total, (0, 3, 1, 2))


def _quantised(x: Any, codes: str) -> Any:
    scale = np.maximum(np.abs(x).max(-1, keepdims=True) / (127 if codes == "i8" else 448), 1e-30)
    return (np.rint(x / scale) if codes == "i8" else (x / scale).astype(E4M3.numpy).astype(float)) * scale


_SAME_NAME = "add subtract multiply divide abs exp log sqrt square sin cos tanh matmul"
_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "affine": lambda x, scale, shift: x * scale + shift,
    "clip": lambda x, low, high: np.clip(x, low, high),
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x < 0, slope * x, x),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "softplus": lambda x: np.logaddexp(0, x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "sum": lambda x: x.sum(-1),
    "softmax": _softmax,
    "quantise_rows": functools.partial(_quantised, codes="i8"),
    "layer_norm": _norm,
    "rms_norm": functools.partial(_norm, centre=False),
    "group_norm": _norm,
    "linear": _linear,
    "conv2d": _conv2d,
    "upsample": lambda x, scale: x.repeat(scale, 2).repeat(scale, 3),
    "transpose": lambda x, axes: x.transpose(axes),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
}


def evaluate(function: Callable[..., Tensor], arrays: Sequence[Any], quantises: bool = False) -> Any:
    """With `quantises`, what an 8-bit weight is multiplied by is rounded to 8 bits too."""
    inputs = [Tensor(x.shape, F32) for x in arrays]
    graph = Graph(inputs, [function(*inputs)])
    while composite := {x for x in graph.nodes if x.op.reference and x.op.name not in (*_OPS, "rotate")}:
        graph = graph.expanded(composite)
    values: dict[Hashable, Any] = {key_of(tensor): x.astype(float) for tensor, x in zip(inputs, arrays, strict=True)}

    def value(tensor: Tensor | None) -> Any:
        return (
            tensor.numpy().astype(float)
            if isinstance(tensor, Weight)
            else None
            if tensor is None
            else values[key_of(tensor)]
        )

    for node in graph.nodes:
        op, [out], attrs, (x, *others) = node.op.name, outputs_of(node), node.attrs, map(value, node.inputs)
        if op == "rotate":
            result = _quantised(rotated(x, attrs["group"]), attrs["codes"]) if quantises else rotated(x, attrs["group"])
        elif op == "slice":
            result = x.take(attrs["start"] + attrs["step"] * np.arange(out.shape[attrs["axis"]]), attrs["axis"])
        elif op in ("reshape", "broadcast_to"):
            result = getattr(np, op)(x, out.shape)
        else:
            result = x.astype(out.dtype.numpy).astype(float) if op == "cast" else _OPS[op](x, *others, **attrs)
        values[key_of(out)] = result
    return value(graph.outputs[0])
