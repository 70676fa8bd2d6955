"""Attention and convolution by cuDNN, where its Python front end is installed."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sdrt.errors import KernelError
from sdrt.graph.dtypes import BF16, F16, F32, DType, Shape
from sdrt.kernels.call import Call
from sdrt.kernels.match import DeviceInfo, Pointer

WORKSPACE = 16 << 20


class Operand(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType


@functools.cache
def available(device: DeviceInfo) -> bool:
    return device.kind == "cuda" and importlib.util.find_spec("cudnn") is not None


@functools.cache
def _front_end() -> Any:
    hidden = "torch" not in sys.modules  # it would import PyTorch, if that is installed
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("cudnn")
    finally:
        if hidden:
            del sys.modules["torch"]


@functools.cache
def _handle(stream: int) -> Any:
    handle = _front_end().create_handle()
    _front_end().set_stream(handle=handle, stream=stream)
    return handle


@functools.lru_cache(256)
def _plan(stream: int, build: Callable[..., Any], operands: tuple[Operand, ...], options: tuple[Any, ...]) -> Any:
    """The last operand is the result."""
    cudnn = _front_end()
    types = {F16: cudnn.data_type.HALF, BF16: cudnn.data_type.BFLOAT16, F32: cudnn.data_type.FLOAT}
    sums = {"intermediate_data_type": types[F32], "compute_data_type": types[F32]}
    graph, (*inputs, out) = (
        cudnn.pygraph(io_data_type=types[operands[0].dtype], **sums, handle=_handle(stream)),
        operands,
    )
    tensors = [graph.tensor(dim=list(x.shape), stride=list(x.strides), data_type=types[x.dtype]) for x in inputs]
    tensors.append(build(graph, tensors, *options))
    tensors[-1].set_output(True).set_dim(list(out.shape)).set_stride(list(out.strides)).set_data_type(types[out.dtype])
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.deselect_workspace_greater_than(WORKSPACE)
    graph.check_support()
    graph.build_plans()
    if graph.get_workspace_size() > WORKSPACE:
        raise KernelError("it needs too much memory")
    return graph, tensors


def attention(graph: Any, inputs: Sequence[Any], scale: float, causal: bool) -> Any:
    q, k, v = inputs
    return graph.sdpa(q=q, k=k, v=v, generate_stats=False, attn_scale=scale, use_causal_mask=causal)[0]


def convolution(graph: Any, inputs: Sequence[Any], padding: Any, stride: Shape, dilation: Shape) -> Any:
    (x, weight), (before, after) = inputs, map(list, zip(*padding, strict=True))
    return graph.conv_fprop(
        x, weight, pre_padding=before, post_padding=after, stride=list(stride), dilation=list(dilation)
    )


class Run:
    def __init__(
        self, build: Callable[..., Any], operands: Sequence[tuple[Any, Operand]], workspace: Pointer, *options: Any
    ) -> None:
        self._pointers, self._workspace = [pointer for pointer, _ in operands], workspace
        self._key = build, tuple(operand for _, operand in operands), options

    def __call__(self, call: Call) -> None:
        try:
            graph, tensors = _plan(call.stream, *self._key)
            addresses = dict(zip(tensors, map(call.address, self._pointers), strict=True))
            graph.execute(addresses, call.address(self._workspace), handle=_handle(call.stream))
        except Exception as error:  # its errors have no base of their own
            raise KernelError(f"cuDNN: {error}") from error
