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
from sdrt.graph.tensor import Node, Tensor, key_of, outputs_of
from sdrt.graph.weight import Weight


def _norm(x: Any, weight: Any, bias: Any, eps: float, centre: bool = True, groups: int = 0) -> Any:
    """Compute a layer norm, an RMS norm (without `centre`) or a group norm (with `groups`)."""
    rows = x.reshape(len(x), groups, -1) if groups else x
    if centre:
        rows = rows - rows.mean(-1, keepdims=True)
    variance = np.square(rows).mean(-1, keepdims=True)
    result = (rows / np.sqrt(variance + eps)).reshape(x.shape)

    by_channel = (-1,) + (1,) * (x.ndim - 2) if groups else (-1,)
    if weight is not None:
        result = result * weight.reshape(by_channel)
    if bias is not None:
        result = result + bias.reshape(by_channel)
    return result


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _linear(x: Any, weight: Any, bias: Any, down: Any, up: Any) -> Any:
    result = x @ weight.T
    if bias is not None:
        result = result + bias
    if down is not None:
        result = result + x @ down.T @ up.T
    return result


def _conv2d(x: Any, weight: Any, bias: Any, *_: None, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    """Convolve as a sum of one matrix product for each tap."""
    padded = np.pad(x, [(0, 0), (0, 0), *padding]).transpose(0, 2, 3, 1)
    _, _, kernel_y, kernel_x = weight.shape
    span_y = padded.shape[1] - (kernel_y - 1) * dilation[0]
    span_x = padded.shape[2] - (kernel_x - 1) * dilation[1]

    total = 0 if bias is None else bias
    for tap_y, tap_x in itertools.product(range(kernel_y), range(kernel_x)):
        top = tap_y * dilation[0]
        left = tap_x * dilation[1]
        window = padded[:, top : top + span_y : stride[0], left : left + span_x : stride[1]]
        total = total + np.tensordot(window, weight[:, :, tap_y, tap_x], (3, 1))
    return np.transpose(total, (0, 3, 1, 2))


def _quantised(x: Any, codes: str) -> Any:
    """Round each row to INT8 or FP8 with a scale of its own, and return the values that gives."""
    largest_code = 127 if codes == "i8" else 448
    scale = np.maximum(np.abs(x).max(-1, keepdims=True) / largest_code, 1e-30)
    if codes == "i8":
        return np.rint(x / scale) * scale
    return (x / scale).astype(E4M3.numpy).astype(float) * scale


def _elementwise(a: Any, b: Any, condition: Any, operation: str) -> Any:
    if operation == "where":
        return np.where(condition, a, b)
    function = np.vectorize(math.erf) if operation == "erf" else getattr(np, operation)
    return function(a) if b is None else function(a, b)


def _extreme(x: Any, largest: bool, gives_position: bool) -> Any:
    return getattr(np, "arg" * gives_position + ("max" if largest else "min"))(x, -1)


_GROUP = 32  # activations that share a scale, where the CPU multiplies them by ggml's blocks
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
    "sdrt.elementwise": _elementwise,
    "sdrt.extreme": _extreme,
    "sdrt.argsort": lambda x, descending: np.argsort(-x if descending else x, kind="stable"),
    "sdrt.cumsum": lambda x: x.cumsum(-1),
    "transpose": lambda x, axes: x.transpose(axes),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
}


def evaluate(function: Callable[..., Tensor], arrays: Sequence[Any], quantises: bool = False) -> Any:
    """Trace a function, and compute its result on these arrays.

    With `quantises`, what an 8-bit weight is multiplied by is rounded to 8 bits too.
    """
    inputs = [Tensor(array.shape, F32) for array in arrays]
    graph = Graph(inputs, [function(*inputs)])
    while composite := {node for node in graph.nodes if _needs_its_reference(node)}:
        graph = graph.expanded(composite)

    values: dict[Hashable, Any] = {}
    for tensor, array in zip(inputs, arrays, strict=True):
        values[key_of(tensor)] = array.astype(float)

    def value_of(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        if isinstance(tensor, Weight):
            return tensor.numpy().astype(float)
        return values[key_of(tensor)]

    for node in graph.nodes:
        [output] = outputs_of(node)
        operands = [value_of(tensor) for tensor in node.inputs]
        values[key_of(output)] = _compute(node, output, operands, quantises)
    return value_of(graph.outputs[0])


def _needs_its_reference(node: Node) -> bool:
    """Say whether a node must be replaced by other ops, as NumPy has no formula for it here."""
    return node.op.reference is not None and node.op.name not in (*_OPS, "rotate", "requantise")


def _compute(node: Node, output: Tensor, operands: list[Any], quantises: bool) -> Any:
    op = node.op.name
    attrs = node.attrs
    x = operands[0]
    if op == "rotate":
        result = rotated(x, attrs["group"])
        return _quantised(result, attrs["codes"]) if quantises else result
    if op == "requantise":
        return _quantised(rotated(x, attrs["group"]), "i8")
    if op == "linear" and quantises and node.present_inputs[1].dtype.block >= _GROUP:
        operands[0] = _quantised(x.reshape(-1, _GROUP), "i8").reshape(x.shape)
    if op == "slice":
        indices = attrs["start"] + attrs["step"] * np.arange(output.shape[attrs["axis"]])
        return x.take(indices, attrs["axis"])
    if op == "reshape":
        return np.reshape(x, output.shape)
    if op == "broadcast_to":
        return np.broadcast_to(x, output.shape)
    if op == "cast":
        return x.astype(output.dtype.numpy).astype(float)
    return _OPS[op](*operands, **attrs)
