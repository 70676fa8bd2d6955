"""Reading GGUF.

ggml's reader refuses names of 64 bytes and tensors of five axes, which diffusion models have.
The gguf package lacks ggml's newest types and trusts the sizes in a header.
"""

import math
import struct
from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.dtypes import BY_GGML_ID
from sdrt.graph.weight import Weight, reshaped
from sdrt.weights.mapped import Entry, MappedFile, TensorFile

MAGIC = b"GGUF"

# The types of a metadata value. Those of numbers have their codes in `struct`.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9

_MAX_AXES = 8
_MAX_NESTING = 8
_MAX_HEADER_BYTES = 100_000_000
_MAX_ITEMS = 4_000_000  # tensors, keys, strings and lists in all


def read_gguf(file: MappedFile) -> TensorFile:
    """Read a GGUF file's header, and make a weight of each tensor."""
    header = _HeaderReader(file)
    version = header.uint32()
    if version not in (2, 3):
        raise ModelError(f"{file.path} is GGUF version {version}; sdrt reads little-endian 2 and 3. Convert it again.")
    tensor_count = header.count()
    header.count_items(tensor_count)
    key_count = header.count()
    header.count_items(key_count)

    metadata = {}
    for _ in range(key_count):
        key = header.string()
        value_type = header.uint32()
        metadata[key] = header.value(value_type)
    entries = [header.entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise file.damaged(f"its alignment is {alignment!r}")
    padding = -header.position % alignment
    data_start = header.position + padding
    entries = [Entry(entry.name, entry.shape, entry.dtype, data_start + entry.offset) for entry in entries]

    weights = file.weights(entries)
    for name, weight in weights.items():
        original_shape = metadata.get(f"comfy.gguf.orig_shape.{name}")
        if original_shape is not None:
            weights[name] = _in_original_shape(file, weight, original_shape)
    return TensorFile(file.path, "GGUF", metadata, weights)


def _in_original_shape(file: MappedFile, weight: Weight, shape: Any) -> Weight:
    """Undo ComfyUI-GGUF's reshaping, which makes a tensor's rows whole blocks."""
    is_shape = isinstance(shape, list) and all(type(size) is int and size > 0 for size in shape)
    if not is_shape or math.prod(shape) != weight.size:
        raise file.damaged(f"{weight.name!r}, stored as {weight.shape}, cannot have had the shape {shape!r:.80}")
    return reshaped(weight, tuple(shape))


class _HeaderReader:
    """Reads the header's fields one after another, and trusts no length that it finds."""

    def __init__(self, file: MappedFile) -> None:
        self.file = file
        self.position = len(MAGIC)
        self._items = 0

    def read(self, size: int) -> bytes:
        start = self.position
        end = start + size
        self.file.require(end)
        if end > _MAX_HEADER_BYTES:
            raise self.file.damaged(f"its header is over {_MAX_HEADER_BYTES:,} bytes")
        self.position = end
        return self.file.data[start:end]

    def number(self, code: str) -> Any:
        layout = "<" + code
        return struct.unpack(layout, self.read(struct.calcsize(layout)))[0]

    def uint32(self) -> int:
        return int.from_bytes(self.read(4), "little")

    def uint64(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def count(self) -> int:
        """Read a number of items, which take a byte or more each."""
        count = self.uint64()
        self.file.require(self.position + count)
        return count

    def count_items(self, count: int) -> None:
        """Add to the total of items that will become Python objects, and refuse too many."""
        self._items += count
        if self._items > _MAX_ITEMS:
            raise self.file.damaged(f"its header has over {_MAX_ITEMS:,} items")

    def string(self) -> str:
        return self.read(self.count()).decode(errors="surrogateescape")

    def value(self, value_type: int, depth: int = 0) -> Any:
        """Read a metadata value that lies within `depth` arrays."""
        if value_type in _NUMBERS:
            return self.number(_NUMBERS[value_type])
        if value_type == _STRING:
            return self.string()
        if value_type != _ARRAY or depth > _MAX_NESTING:
            raise self.file.damaged(f"its metadata has a value of type {value_type} at depth {depth}")

        item_type = self.uint32()
        count = self.count()
        if item_type in _NUMBERS:
            dtype = np.dtype("<" + _NUMBERS[item_type])
            return np.frombuffer(self.read(count * dtype.itemsize), dtype).tolist()
        self.count_items(count)
        return [self.value(item_type, depth + 1) for _ in range(count)]

    def entry(self) -> Entry:
        """Read a tensor's description. Its offset counts from the start of the data."""
        name = self.string()
        axes = self.uint32()
        if axes > _MAX_AXES:
            raise self.file.damaged(f"{name!r} has {axes} axes")
        sizes = [self.uint64() for _ in range(axes)]
        shape = tuple(reversed(sizes))  # ggml's axes run the other way

        type_id = self.uint32()
        if type_id not in BY_GGML_ID:
            raise ModelError(
                f"{self.file.path}: {name!r} has type {type_id}, which this ggml lacks. Get another quantisation."
            )
        dtype = BY_GGML_ID[type_id]
        row_length = shape[-1] if shape else 1
        if row_length % dtype.block:
            raise self.file.damaged(f"the rows of {name!r}, {shape}, are not whole blocks of {dtype}")
        return Entry(name, shape, dtype, offset=self.uint64())
