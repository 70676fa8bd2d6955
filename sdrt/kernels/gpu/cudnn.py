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


class Descriptor(NamedTuple):
    """What cuDNN is told about a tensor."""

    shape: Shape
    strides: Shape
    dtype: DType


@functools.cache
def available(device: DeviceInfo) -> bool:
    return device.kind == "cuda" and importlib.util.find_spec("cudnn") is not None


@functools.cache
def _front_end() -> Any:
    """Import the front end, and keep it from importing PyTorch, as it would if that is installed."""
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("cudnn")
    finally:
        if hide_torch:
            del sys.modules["torch"]


@functools.cache
def _handle(stream: int) -> Any:
    handle = _front_end().create_handle()
    _front_end().set_stream(handle=handle, stream=stream)
    return handle


@functools.lru_cache(256)
def _plan(
    stream: int,
    add_op: Callable[..., Any],
    descriptors: tuple[Descriptor, ...],
    options: tuple[Any, ...],
) -> Any:
    """Build cuDNN's graph of one op, and return it with its tensors.

    The last descriptor is the result's.
    """
    cudnn = _front_end()
    types = {F16: cudnn.data_type.HALF, BF16: cudnn.data_type.BFLOAT16, F32: cudnn.data_type.FLOAT}
    *inputs, out = descriptors
    graph = cudnn.pygraph(
        io_data_type=types[descriptors[0].dtype],
        intermediate_data_type=types[F32],
        compute_data_type=types[F32],
        handle=_handle(stream),
    )
    tensors = [graph.tensor(dim=list(x.shape), stride=list(x.strides), data_type=types[x.dtype]) for x in inputs]
    result = add_op(graph, tensors, *options)
    result.set_output(True).set_dim(list(out.shape)).set_stride(list(out.strides)).set_data_type(types[out.dtype])
    tensors.append(result)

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
    """Add scaled dot-product attention to a graph, and return its result."""
    q, k, v = inputs
    return graph.sdpa(q=q, k=k, v=v, generate_stats=False, attn_scale=scale, use_causal_mask=causal)[0]


def convolution(
    graph: Any,
    inputs: Sequence[Any],
    padding: Any,
    stride: Shape,
    dilation: Shape,
) -> Any:
    """Add a convolution to a graph, and return its result."""
    x, weight = inputs
    return graph.conv_fprop(
        x,
        weight,
        pre_padding=[before for before, _ in padding],
        post_padding=[after for _, after in padding],
        stride=list(stride),
        dilation=list(dilation),
    )


class Launch:
    """Runs the op that `add_op` (`attention` or `convolution`) makes of the operands and `options`.

    An operand is a pointer with its descriptor, and the last is the result.
    """

    def __init__(
        self,
        add_op: Callable[..., Any],
        operands: Sequence[tuple[Any, Descriptor]],
        workspace: Pointer,
        *options: Any,
    ) -> None:
        self._add_op = add_op
        self._pointers = [pointer for pointer, _ in operands]
        self._descriptors = tuple(descriptor for _, descriptor in operands)
        self._workspace = workspace
        self._options = options

    def load(self, device: DeviceInfo, driver: object, stream: int) -> Any:
        """Return the plan, which is built the first time."""
        return _plan(stream, self._add_op, self._descriptors, self._options)

    def __call__(self, call: Call) -> None:
        try:
            graph, tensors = self.load(call.match.device, call.driver, call.stream)
            addresses = dict(zip(tensors, map(call.address, self._pointers), strict=True))
            graph.execute(addresses, call.address(self._workspace), handle=_handle(call.stream))
        except Exception as error:  # its errors have no base of their own
            raise KernelError(f"cuDNN: {error}") from error
