"""Reading GGUF.

ggml's reader refuses names of 64 bytes and tensors of five axes, which diffusion models have. The gguf package lacks
ggml's newest types and trusts the sizes in a header.
"""

import math
import struct
from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.dtypes import BY_GGML_ID
from sdrt.graph.weight import reshaped
from sdrt.weights.mapped import Entry, MappedFile, TensorFile

MAGIC = b"GGUF"
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_AXES, _MAX_NESTING = 8, 8
_MAX_HEADER, _MAX_ITEMS = 100_000_000, 4_000_000  # bytes; and tensors, keys, strings and lists in all


class _Header:
    def __init__(self, file: MappedFile) -> None:
        self.file, self.position, self.items = file, len(MAGIC), 0

    def take(self, count: int) -> bytes:
        self.file.require(self.position + count)
        if self.position + count > _MAX_HEADER:
            raise self.file.damaged(f"its header is over {_MAX_HEADER:,} bytes")
        self.position += count
        return self.file.data[self.position - count : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self) -> int:
        """Of items that take a byte or more each."""
        count: int = self.number("Q")
        self.file.require(self.position + count)
        return count

    def each(self, count: int) -> range:
        self.items += count
        if self.items > _MAX_ITEMS:
            raise self.file.damaged(f"its header has over {_MAX_ITEMS:,} items")
        return range(count)

    def string(self) -> str:
        return self.take(self.count()).decode(errors="surrogateescape")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY or depth > _MAX_NESTING:
            raise self.file.damaged(f"its metadata has a value of type {kind} at depth {depth}")
        inner, count = self.number("I"), self.count()
        if inner in _NUMBERS:
            dtype = np.dtype("<" + _NUMBERS[inner])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        return [self.value(inner, depth + 1) for _ in self.each(count)]

    def entry(self) -> Entry:
        name, axes = self.string(), self.number("I")
        if axes > _MAX_AXES:
            raise self.file.damaged(f"{name!r} has {axes} axes")
        shape = tuple(self.number("Q") for _ in range(axes))[::-1]
        if (kind := self.number("I")) not in BY_GGML_ID:
            raise ModelError(
                f"{self.file.path}: {name!r} has type {kind}, which this ggml lacks. Get another quantisation."
            )
        if (shape or (1,))[-1] % BY_GGML_ID[kind].block:
            raise self.file.damaged(f"the rows of {name!r}, {shape}, are not whole blocks of {BY_GGML_ID[kind]}")
        return Entry(name, shape, BY_GGML_ID[kind], self.number("Q"))


def read_gguf(file: MappedFile) -> TensorFile:
    header = _Header(file)
    if (version := header.number("I")) not in (2, 3):
        raise ModelError(f"{file.path} is GGUF version {version}; sdrt reads little-endian 2 and 3. Convert it again.")
    tensors, pairs = header.each(header.count()), header.each(header.count())
    metadata = {header.string(): header.value(header.number("I")) for _ in pairs}
    entries = [header.entry() for _ in tensors]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise file.damaged(f"its alignment is {alignment!r}")
    start = header.position + -header.position % alignment
    placed = [Entry(entry.name, entry.shape, entry.dtype, start + entry.offset) for entry in entries]
    weights = file.weights(placed)
    for name, weight in weights.items():  # ComfyUI-GGUF refolds tensors so that their rows are whole blocks
        if (shape := metadata.get(f"comfy.gguf.orig_shape.{name}")) is not None:
            if (
                not isinstance(shape, list)
                or not all(type(x) is int and x > 0 for x in shape)
                or math.prod(shape) != weight.size
            ):
                raise file.damaged(f"{name!r}, stored as {weight.shape}, cannot have had the shape {shape!r:.80}")
            weights[name] = reshaped(weight, tuple(shape))
    return TensorFile(file.path, "GGUF", metadata, weights)
