"""A call of a jitted function: which of its arguments are arrays, and what tells its trace from others."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from sdrt.errors import GraphError
from sdrt.graph.dtypes import ACTIVATION_TYPES, DType, activation_type, as_dtype, as_host_array
from sdrt.graph.ops import checks
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight
from sdrt.runtime.devices.array import DeviceArray, from_dlpack
from sdrt.runtime.devices.device import Device
from sdrt.runtime.plan import Argument
from sdrt.runtime.tracing import ArrayArgument, StaticArgument
from sdrt.runtime.trees import flatten, map_leaves

_TAKEN_AS_THEY_ARE = frozenset(dtype.numpy for dtype in ACTIVATION_TYPES)


class Call:
    """Every call makes one of these, so it leaves whatever it can to the first call of a kind."""

    def __init__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._name = name
        self._tree = (args, kwargs)
        self._leaves: list[Any] = []
        self._structure = flatten(args, self._leaves), flatten(kwargs, self._leaves) if kwargs else None
        self.is_traced = False  # by another function, which passes its own tensors
        self.device: Device | None = None  # of the first array that is on one
        for number, leaf in enumerate(self._leaves):
            if isinstance(leaf, np.ndarray):
                continue
            if isinstance(leaf, Tensor):
                self.is_traced |= not isinstance(leaf, Weight)
                continue
            leaf = self._leaves[number] = from_dlpack(leaf)
            if not self.device and isinstance(leaf, DeviceArray):
                self.device = leaf.device

    def describe(self, device: Device, shapes_only: bool) -> tuple[Hashable, list[Argument]]:
        """Return a key that is equal for calls with one trace, and the arrays, as the device can take them."""
        key: list[Hashable] = [self._structure]
        arrays: list[Argument] = []
        for leaf in self._leaves:
            if not _is_array(leaf):
                key.append(self._static_key(leaf))
                continue
            if not shapes_only and not _is_ready(leaf, device):
                leaf = as_host_array(leaf, self._name)
            arrays.append(leaf)
            key.append((leaf.shape, _type_in_a_graph(leaf.dtype).name))
        return tuple(key), arrays

    def signature(self, arrays: list[Argument]) -> Any:
        """Return (args, kwargs) as `trace` takes them. `arrays` are from `describe`."""
        remaining_leaves, remaining_arrays = iter(self._leaves), iter(arrays)

        def describe_next(_: Any) -> ArrayArgument | StaticArgument:
            if not _is_array(leaf := next(remaining_leaves)):
                return StaticArgument(leaf)
            array = next(remaining_arrays)
            return ArrayArgument(checks.check_shape(self._name, array.shape), _type_in_a_graph(array.dtype))

        return map_leaves(describe_next, self._tree)

    def _static_key(self, value: Any) -> Hashable:
        if isinstance(value, Weight):
            return id(value), value  # the id comes first, since `==` between tensors is an op
        if not isinstance(value, Hashable):
            raise GraphError(f"{self._name}: an argument must be an array or hashable, got {type(value).__name__}")
        # In hex, NaN equals itself, and 0.0 differs from -0.0.
        return type(value), value.hex() if isinstance(value, float) else value


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") and not isinstance(leaf, Weight)


def _is_ready(array: Any, device: Device) -> bool:
    if type(array) is np.ndarray:
        return array.dtype in _TAKEN_AS_THEY_ARE and array.flags.c_contiguous
    return isinstance(array, DeviceArray) and array.device is device


@functools.cache
def _type_in_a_graph(dtype: Any) -> DType:
    return activation_type(as_dtype(dtype))
