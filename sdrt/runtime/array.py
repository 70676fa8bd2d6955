"""Arrays that stay on a device between calls."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.graph.dtypes import DType, Shape, as_dtype, as_host_array
from sdrt.graph.ops.checks import check_shape
from sdrt.runtime import discovery
from sdrt.runtime.device import Device
from sdrt.runtime.lock import LOCK


class DeviceArray:
    """An unchanging array on a device. `np.asarray` waits for it and reads it."""

    def __init__(self, device: Device, shape: Shape, dtype: DType) -> None:
        self.device, self.shape, self._type = device, shape, dtype
        self._span = device._allocator.recycled(dtype.nbytes(shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._type.numpy)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numpy(self) -> NDArray[Any]:
        with LOCK:
            self.device._activate()
            return self.device._download(self._span).view(self.dtype).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("reading a DeviceArray always copies")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __repr__(self) -> str:
        return f"DeviceArray({self.shape}, {self._type}, {self.device.name})"


def to_device(values: Any, device: str | Device | None = None) -> DeviceArray:
    """Copy an array to a device. F64 becomes F32, and integers become I32."""
    target = discovery.device(device)
    if isinstance(values, DeviceArray) and values.device is target:
        return values
    array = as_host_array(values, "to_device")
    with LOCK:
        target._activate()
        result = DeviceArray(target, check_shape("to_device", array.shape), as_dtype(array.dtype))
        target._upload(result._span, array)
        return result
