"""Sharing arrays with other libraries, such as PyTorch, through DLPack's capsules."""

import ctypes
import types
from typing import Any, NamedTuple

import numpy as np

from sdrt.errors import DTypeError, GraphError
from sdrt.graph.dtypes import ALL_TYPES, DType, Shape

# The numbers of DLDeviceType.
CPU = 1
DEVICE_TYPES = {"cpu": CPU, "cuda": 2, "rocm": 10}
HOST_TYPES = (CPU, 3, 11)  # the last two are CUDA's and ROCm's pinned memory

# The numbers of DLDataTypeCode, by the letters that start the name of a DType.
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "bf": 4}
_TYPE_LETTERS = {code: letters for letters, code in _TYPE_CODES.items()}
_VERSIONED_HEADER_BYTES = 32  # before the tensor, in DLPack 1


class _DLTensor(ctypes.Structure):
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


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _unsigned_view(
    address: int,
    shape: Shape,
    dtype: DType,
    owner: object,
    strides: Shape | None = None,
) -> Any:
    """View memory as a NumPy array of unsigned integers of the type's size.

    It keeps `owner` alive.
    """
    size = dtype.block_bytes
    interface = {
        "data": (address, False),
        "shape": shape,
        "strides": strides and tuple(stride * size for stride in strides),
        "typestr": f"<u{size}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def exported(
    owner: object,
    address: int,
    shape: Shape,
    dtype: DType,
    device: tuple[int, int],
    versioned: bool,
) -> Any:
    """Make a capsule for the memory at `address`, which `owner` holds.

    NumPy makes and frees it, over memory that NumPy never reads. We then correct its device and
    type.
    """
    view = _unsigned_view(address, shape, dtype, owner)
    if versioned:
        capsule = view.__dlpack__(max_version=(1, 0))
        start = _capsule_pointer(capsule, b"dltensor_versioned") + _VERSIONED_HEADER_BYTES
    else:
        capsule = view.__dlpack__()
        start = _capsule_pointer(capsule, b"dltensor")
    tensor = _DLTensor.from_address(start)
    tensor.device[:] = device
    tensor.code = _TYPE_CODES[dtype.name.rstrip("0123456789")]
    return capsule


class ImportedArray(NamedTuple):
    """Another library's array. It is valid for as long as its capsule lives."""

    capsule: Any
    address: int
    shape: Shape
    strides: Shape | None  # in elements
    dtype: DType

    def view(self) -> Any:
        """View it as a NumPy array, whose values may be read only if it is in host memory."""
        unsigned = _unsigned_view(self.address, self.shape, self.dtype, self.capsule, self.strides)
        return unsigned.view(self.dtype.numpy)


def imported(array: Any, stream: int | None = None) -> ImportedArray:
    """Borrow another library's array. That library makes `stream` wait for the values."""
    try:
        capsule = array.__dlpack__() if stream is None else array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise GraphError(f"this {type(array).__name__} cannot be shared: {error}") from None
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    dtype = _dtype_of(tensor)
    if dtype is None:
        their_type = getattr(array, "dtype", "another type")
        raise DTypeError(f"expected an array of real numbers, got one of {their_type}")
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    return ImportedArray(capsule, tensor.data + tensor.offset, shape, strides or None, dtype)


def _dtype_of(tensor: _DLTensor) -> DType | None:
    if tensor.lanes != 1 or tensor.code not in _TYPE_LETTERS:
        return None
    name = f"{_TYPE_LETTERS[tensor.code]}{tensor.bits}"
    return next((dtype for dtype in ALL_TYPES if dtype.name == name), None)


def host_view(value: Any) -> Any:
    """View another library's array in host memory as NumPy's, whatever its type.

    Anything else is returned as it is.
    """
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return value
    try:
        device_type = value.__dlpack_device__()[0]
    except BufferError:  # DLPack has no name for its device
        return value
    return imported(value).view() if device_type in HOST_TYPES else value
