"""Reading the tensors of a PyTorch file (.ckpt, .pt, .pth, .bin) without running anything that is in it.

Its pickle is decoded with every global replaced: those that describe tensors by functions of ours,
and all others by an inert stand-in. Nothing is imported or called on the file's say.
"""

import collections
import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.dtypes import DType, as_dtype
from sdrt.graph.weight import Weight, derived_weight
from sdrt.weights.mapped import DamagedFileError, Entry, MappedFile, TensorFile

_ZIP_MAGIC = b"PK\x03\x04"
MAGIC = (_ZIP_MAGIC, b"\x80")  # before PyTorch 1.6, a file was a run of pickles and then the storages
_STORAGES = {
    "Float": "f32",
    "Half": "f16",
    "BFloat16": "bf16",
    "Double": "f64",
    "Long": "i64",
    "Int": "i32",
    "Bool": "bool",
}
_MAX_NESTING = 8
_MAX_PICKLE_BYTES = 100_000_000
_MAX_BROADCAST = 1 << 20  # values in a tensor that repeats those of a smaller storage
_ZIP_HEADER_BYTES = 30  # before a member's name and its extra field, whose lengths are the last four


class _Inert:
    """Stands for any class or function that a pickle names, and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *_: Any) -> "_Inert":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: Any) -> None: ...

    def append(self, _: Any) -> None: ...


class _Storage(NamedTuple):
    dtype: DType
    key: str


class _Extent(NamedTuple):
    start: int
    size: int  # in bytes


class _View(NamedTuple):
    """A tensor, as PyTorch describes it. The offset and the strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO) -> None:
        _check_lengths(stream)
        super().__init__(stream)
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Give a stand-in for a global. Each is made anew, since a pickle can set its attributes."""
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch._utils" and name.startswith("_rebuild_tensor"):
            return lambda *arguments: _View(*arguments[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        return type("Inert", (_Inert,), {})

    def persistent_load(self, record: Any) -> Any:
        if any(record[5:]):
            raise ValueError("a storage is a view of another")
        storage = _Storage(dtype=as_dtype(record[1]), key=str(record[2]))
        return self.storages.setdefault(storage.key, storage)


def read_pickled(file: MappedFile) -> TensorFile:
    """Read a PyTorch checkpoint's pickle, and make a weight of each tensor in it."""
    try:
        root, extents = _read_zip(file) if file.data[:4] == _ZIP_MAGIC else _read_unzipped(file)
        if isinstance(root, dict):
            root = root.get("state_dict", root)

        tensors = {}
        for name, view in dict(_find_tensors(root, "", set())).items():
            tensors[name] = _weight(file, name, view, extents[view.storage.key])
    except ModelError:
        raise
    except Exception as error:  # unpickling can raise nearly anything
        raise DamagedFileError(
            file.path,
            f"is incomplete, or not a PyTorch checkpoint that sdrt can read ({error!r:.80}). "
            "Download it again, or get its .safetensors version.",
        ) from None
    return TensorFile(file.path, "PyTorch", {}, tensors)


def _read_zip(file: MappedFile) -> tuple[Any, dict[str, _Extent]]:
    """Return what was saved, and where each storage lies."""
    with zipfile.ZipFile(file.path) as archive:
        # All members are in one folder, whose name varies.
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    start, size = _extent(file, members["data.pkl"])
    unpickler = _Unpickler(io.BytesIO(file.data[start : start + min(size, _MAX_PICKLE_BYTES)]))
    return unpickler.load(), {key: _extent(file, members[f"data/{key}"]) for key in unpickler.storages}


def _read_unzipped(file: MappedFile) -> tuple[Any, dict[str, _Extent]]:
    """Do the same for the older format. After its five pickles, each storage follows the count of its elements."""
    stream = io.BytesIO(file.data[:_MAX_PICKLE_BYTES])
    _magic, _version, system = (_Unpickler(stream).load() for _ in range(3))
    if not system["little_endian"]:
        raise ValueError("it is big-endian")
    unpickler = _Unpickler(stream)
    root = unpickler.load()
    keys = _Unpickler(stream).load()
    extents = {}
    end = stream.tell()
    for key in keys:
        [elements] = struct.unpack_from("<Q", file.data, end)
        extents[key] = _Extent(end + 8, elements * unpickler.storages[key].dtype.block_bytes)
        end = sum(extents[key])
    file.require(end)
    return root, extents


def _check_lengths(stream: io.BytesIO) -> None:
    """Refuse a next pickle with a length, or a place in the memo, out of bounds. The unpickler would allocate it."""
    start = stream.tell()
    size = stream.seek(0, io.SEEK_END)
    stream.seek(start)
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name.endswith(("PUT", "FRAME")) and isinstance(argument, int) and argument > size:
            raise ValueError(f"{opcode.name} {argument} is out of bounds")
    stream.seek(start)


def _extent(file: MappedFile, member: zipfile.ZipInfo) -> _Extent:
    """Find the offset and the size of a zip member's bytes."""
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it is compressed")
    header_end = member.header_offset + _ZIP_HEADER_BYTES
    name_length, extra_length = struct.unpack_from("<HH", file.data, header_end - 4)
    start = header_end + name_length + extra_length
    file.require(start + member.file_size)
    return _Extent(start, member.file_size)


def _find_tensors(value: Any, path: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, _View]]:
    """Yield each tensor in nested dicts, with its dotted path."""
    if isinstance(value, _View):
        yield path, value
    elif isinstance(value, _Inert):
        state = getattr(value, "state", None)
        if isinstance(state, dict):  # a whole module, as Ultralytics and old embeddings have
            for members in ("_parameters", "_buffers", "_modules"):
                if isinstance(state.get(members), dict):
                    yield from _find_tensors(state[members], path, seen, depth)
    elif isinstance(value, dict) and depth < _MAX_NESTING and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items():
            item_path = f"{path}.{key}" if path else str(key)
            yield from _find_tensors(item, item_path, seen, depth + 1)


def _weight(file: MappedFile, name: str, view: _View, extent: _Extent) -> Weight:
    """Check that a tensor lies within its storage, and make a weight of it."""
    storage_start, storage_bytes = extent
    dtype = view.storage.dtype
    item_bytes = dtype.block_bytes
    shape = tuple(view.shape)
    if not all(type(number) is int and number >= 0 for number in (view.offset, *shape, *view.strides)):
        raise ValueError(f"{name} has a bad shape")

    span = 0  # the elements from its first to its last
    if all(shape):
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, view.strides, strict=True))
    if (view.offset + span) * item_bytes > storage_bytes:
        raise ValueError(f"{name} lies outside its storage")
    entry = Entry(name, (span,), dtype, storage_start + view.offset * item_bytes)
    flat = file.weights([entry])[name]
    if math.prod(shape) > max(span, _MAX_BROADCAST):
        raise ValueError(f"{name} is larger than its storage")

    strides = [stride * item_bytes for stride in view.strides]
    return derived_weight(flat, shape, dtype, lambda: np.lib.stride_tricks.as_strided(flat.numpy(), shape, strides))
