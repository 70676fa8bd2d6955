"""DLPack's capsules. NumPy makes and frees ours, over memory that it never reads, and we then correct their labels."""

import ctypes
import types
from typing import Any, NamedTuple

import numpy as np

from sdrt.errors import DTypeError, GraphError
from sdrt.graph.dtypes import ALL_TYPES, DType, Shape

CPU, DEVICE_TYPES = 1, {"cpu": 1, "cuda": 2, "rocm": 10}
HOST_TYPES = (1, 3, 11)  # the last two are pinned
_CODES = {"i": 0, "u": 1, "f": 2, "bf": 4}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_VERSIONED_HEADER = 32  # bytes before the tensor, in DLPack 1


def _view(address: int, shape: Shape, dtype: DType, owner: object, strides: Shape | None = None) -> Any:
    """As unsigned integers of the type's size."""
    size = dtype.block_bytes
    interface = {"data": (address, False), "shape": shape, "typestr": f"u{size}".rjust(3, "<"), "version": 3}
    interface["strides"] = strides and tuple(stride * size for stride in strides)
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def exported(owner: object, address: int, shape: Shape, dtype: DType, device: tuple[int, int], versioned: bool) -> Any:
    view = _view(address, shape, dtype, owner)
    capsule = view.__dlpack__(max_version=(1, 0)) if versioned else view.__dlpack__()
    start = _pointer_of(capsule, b"dltensor_versioned" if versioned else b"dltensor")
    tensor = _Tensor.from_address(start + _VERSIONED_HEADER * versioned)
    tensor.device[:], tensor.code = device, _CODES[dtype.name.rstrip("0123456789")]
    return capsule


class Imported(NamedTuple):
    """It is valid for as long as its capsule lives."""

    capsule: Any
    address: int
    shape: Shape
    strides: Shape | None
    dtype: DType

    def view(self) -> Any:
        """Only the values of one in host memory may be read."""
        return _view(self.address, self.shape, self.dtype, self.capsule, self.strides).view(self.dtype.numpy)


def imported(array: Any, stream: int | None = None) -> Imported:
    """The array's producer makes `stream` wait for its values."""
    try:
        capsule = array.__dlpack__(**{} if stream is None else {"stream": stream})
    except (BufferError, RuntimeError) as error:
        raise GraphError(f"this {type(array).__name__} cannot be shared: {error}") from None
    tensor = _Tensor.from_address(_pointer_of(capsule, b"dltensor"))
    name = next((f"{kind}{tensor.bits}" for kind, code in _CODES.items() if code == tensor.code), None)
    if not (dtype := next((x for x in ALL_TYPES if x.name == name and tensor.lanes == 1), None)):
        raise DTypeError(f"expected an array of real numbers, got one of {getattr(array, 'dtype', 'another type')}")
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    return Imported(capsule, tensor.data + tensor.offset, shape, strides or None, dtype)


def host_view(value: Any) -> Any:
    """Another library's array in host memory as NumPy's, whatever its type. Anything else is returned as it is."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return value
    try:
        on_host = value.__dlpack_device__()[0] in HOST_TYPES
    except BufferError:  # DLPack has no name for its device
        return value
    return imported(value).view() if on_host else value
