"""Arrays that stay on a device between calls."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import DeviceError, DTypeError
from sdrt.graph import dlpack
from sdrt.graph.dtypes import ACTIVATION_TYPES, BOOL, DType, Shape, as_dtype, as_host_array, device_type
from sdrt.graph.ops.checks import check_shape
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.devices.memory import Span


def _on_values(operation: Callable[..., Any]) -> Any:
    """Make a method that reads the array, and answers as NumPy does."""
    return lambda self, *others: operation(self.numpy(), *others)


class DeviceArray:
    """An unchanging array on a device. `np.asarray` waits for it and reads it, and DLPack shares it.

    Comparing, indexing and converting it read it too, and give what NumPy would.
    """

    __eq__ = _on_values(operator.eq)
    __ne__ = _on_values(operator.ne)
    __lt__ = _on_values(operator.lt)
    __le__ = _on_values(operator.le)
    __gt__ = _on_values(operator.gt)
    __ge__ = _on_values(operator.ge)
    __bool__ = _on_values(bool)
    __index__ = _on_values(operator.index)
    __getitem__ = _on_values(operator.getitem)
    __contains__ = _on_values(operator.contains)
    __hash__ = object.__hash__

    def __init__(self, device: Device, shape: Shape, dtype: DType) -> None:
        self.device = device
        self.shape = shape
        self._type = dtype
        self.span = device.allocator.allocate_pooled(device_type(dtype).nbytes(shape))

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
        """Wait for the values, and copy them to the host."""
        with LOCK:
            self.device.activate()
            held = self.device.download(self.span).view(device_type(self._type).numpy)
        return held.astype(self.dtype, copy=False).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("reading a DeviceArray always copies")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device.kind not in dlpack.DEVICE_TYPES:
            raise BufferError(f"DLPack has no name for {self.device.name}; read the array with np.asarray")
        _, _, index = self.device.name.partition(":")
        return dlpack.DEVICE_TYPES[self.device.kind], int(index or 0)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """Wait for the values, and lend their memory to another library."""
        if self._type is BOOL:
            raise BufferError("a device holds booleans as i32; read them with np.asarray, or return astype('i32')")
        location = self.__dlpack_device__()
        versioned = max_version is not None and max_version[0] >= 1
        if dl_device and tuple(dl_device) != location:
            raise BufferError(f"the array is on {self.device.name}; move it with np.asarray or sdrt.to_device")
        with LOCK:
            lent = self
            if copy:
                lent = DeviceArray(self.device, self.shape, self._type)
                self.device.activate()
                self.device.copy(lent.span, self.span)
            self.device.synchronize()
        return dlpack.exported(lent, lent.span.address, self.shape, self._type, location, versioned)

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __int__(self) -> int:
        return int(self.numpy().item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.numpy())

    def __repr__(self) -> str:
        return f"DeviceArray({self.shape}, {self._type}, {self.device.name})"


def from_dlpack(value: Any) -> Any:
    """Take in another library's array, such as PyTorch's. Any other value is returned as it is.

    An array on the host is viewed as NumPy's. One on a GPU is copied to a DeviceArray on that GPU.
    """
    if isinstance(value, np.ndarray | DeviceArray) or not hasattr(value, "__dlpack_device__"):
        return value
    kind, index = value.__dlpack_device__()
    if kind in dlpack.HOST_TYPES:
        return dlpack.imported(value).view()

    device = _device_from_dlpack(kind, index)
    theirs = dlpack.imported(value, device.stream)
    if theirs.dtype not in ACTIVATION_TYPES or not theirs.view().flags.c_contiguous:
        raise DTypeError(f"an array on a GPU must be contiguous, and f32, f16, bf16 or i32; this one is {theirs.dtype}")
    with LOCK:
        device.activate()
        result = DeviceArray(device, check_shape("to_device", theirs.shape), theirs.dtype)
        device.copy(result.span, Span(None, theirs.address, result.span.nbytes))
        device.synchronize()  # before its owner may free it
    return result


def _device_from_dlpack(number: int, index: int) -> Device:
    for kind, known_type in dlpack.DEVICE_TYPES.items():
        if known_type == number:
            return discovery.device(f"{kind}:{index}")
    raise DeviceError(f"sdrt cannot reach DLPack's devices of type {int(number)}; move the array to the host")


def to_device(values: Any, device: str | Device | None = None) -> DeviceArray:
    """Copy an array to a device. F64 becomes F32, and integers become I32."""
    values = from_dlpack(values)
    source = values.device if isinstance(values, DeviceArray) else None
    target = discovery.device(device or source)
    if source is target:
        return values
    array = as_host_array(values, "to_device")
    with LOCK:
        target.activate()
        result = DeviceArray(target, check_shape("to_device", array.shape), as_dtype(array.dtype))
        target.upload(result.span, array)
        return result
