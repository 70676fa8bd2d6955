"""Reading the tensors of a PyTorch zip file (.ckpt, .pt, .bin) without running anything that is in it.

Its pickle is decoded with every global replaced: those that describe tensors by functions of ours, and all others by
an inert stand-in. Nothing is imported or called on the file's say.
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

MAGIC = b"PK\x03\x04"
_STORAGES = {
    "Float": "f32",
    "Half": "f16",
    "BFloat16": "bf16",
    "Double": "f64",
    "Long": "i64",
    "Int": "i32",
    "Bool": "bool",
}
_MAX_NESTING, _MAX_PICKLE = 4, 100_000_000


class _Inert:
    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *_: Any) -> "_Inert":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: Any) -> None: ...

    def append(self, _: Any) -> None: ...


class _View(NamedTuple):
    storage: tuple[DType, str]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Each answer is made anew, since a pickle can set attributes on what it is given."""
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
        return as_dtype(record[1]), str(record[2])


def read_pickled(file: MappedFile) -> TensorFile:
    try:
        with zipfile.ZipFile(file.path) as archive:
            members = {item.filename.partition("/")[2]: item for item in archive.infolist()}
        start, size = _extent(file, members["data.pkl"])
        root = _Unpickler(io.BytesIO(_checked(file.data[start : start + min(size, _MAX_PICKLE)]))).load()
        views = dict(_flattened(root.get("state_dict", root) if isinstance(root, dict) else root, "", set()))
        tensors = {name: _weight(file, name, view, members[f"data/{view.storage[1]}"]) for name, view in views.items()}
    except ModelError:
        raise
    except Exception as error:  # unpickling can raise nearly anything
        raise DamagedFileError(
            file.path,
            f"is incomplete, or not a PyTorch checkpoint that sdrt can read ({error!r:.80}). "
            "Download it again, or get its .safetensors version.",
        ) from None
    return TensorFile(file.path, "PyTorch", {}, tensors)


def _checked(data: bytes) -> bytes:
    """The unpickler would allocate whatever a length, or a place in its memo, asks for."""
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith(("PUT", "FRAME")) and isinstance(argument, int) and argument > len(data):
            raise ValueError(f"{opcode.name} {argument} is out of bounds")
    return data


def _extent(file: MappedFile, member: zipfile.ZipInfo) -> tuple[int, int]:
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it is compressed")
    start = member.header_offset + 30 + sum(struct.unpack_from("<HH", file.data, member.header_offset + 26))
    file.require(start + member.file_size)
    return start, member.file_size


def _flattened(value: Any, path: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, _View]]:
    if isinstance(value, _View):
        yield path, value
    elif isinstance(value, _Inert) and isinstance(state := getattr(value, "state", None), dict):
        yield from _flattened(state.get("_parameters"), path, seen, depth)  # a ParameterDict, in old embeddings
    elif isinstance(value, dict) and depth < _MAX_NESTING and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items():
            yield from _flattened(item, f"{path}.{key}" if path else str(key), seen, depth + 1)


def _weight(file: MappedFile, name: str, view: _View, member: zipfile.ZipInfo) -> Weight:
    (start, size), dtype, shape = _extent(file, member), view.storage[0], tuple(view.shape)
    if not all(type(number) is int and number >= 0 for number in (view.offset, *shape, *view.strides)):
        raise ValueError(f"{name} has a bad shape")
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, view.strides, strict=True)) if all(shape) else 0
    if (view.offset + span) * dtype.block_bytes > size:
        raise ValueError(f"{name} lies outside its storage")
    flat = file.weights([Entry(name, (span,), dtype, start + view.offset * dtype.block_bytes)])[name]
    strides = [stride * dtype.block_bytes for stride in view.strides]
    if math.prod(shape) > max(span, 1 << 20):
        raise ValueError(f"{name} is larger than its storage")
    return derived_weight(flat, shape, dtype, lambda: np.lib.stride_tricks.as_strided(flat.numpy(), shape, strides))
