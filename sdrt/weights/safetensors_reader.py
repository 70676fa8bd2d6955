"""Reading safetensors in place. The safetensors package copies each tensor that it hands to NumPy."""

import json
from typing import Any

from sdrt.errors import ModelError
from sdrt.graph.dtypes import ALL_TYPES
from sdrt.weights.mapped import Entry, MappedFile, TensorFile

_MAX_HEADER = 100_000_000  # the format's own limit
_TYPES = {dtype.name.upper(): dtype for dtype in ALL_TYPES if not dtype.quantised}
_TYPES["F8_E8M0"] = _TYPES["U8"]  # exponents, which only scales use


def looks_like_safetensors(start: bytes) -> bool:
    """Say whether a file starts with a plausible length, and then a JSON object."""
    return int.from_bytes(start[:8], "little") <= _MAX_HEADER and start[8:9] in (b"{", b"")


def read_safetensors(file: MappedFile) -> TensorFile:
    """Read a safetensors file's header, and make a weight of each tensor."""
    data_start = 8 + int.from_bytes(file.data[:8], "little")
    file.require(data_start)
    try:
        header = json.loads(file.data[8:data_start])
    except (ValueError, RecursionError):
        raise file.damaged("its header is not JSON") from None
    metadata = header.pop("__metadata__", None)
    if not isinstance(metadata, dict):
        metadata = {}
    entries = [_entry(file, name, record, data_start) for name, record in header.items()]
    return TensorFile(file.path, "safetensors", metadata, file.weights(entries))


def _entry(file: MappedFile, name: str, record: Any, data_start: int) -> Entry:
    """Check one tensor's record in the header."""
    try:
        type_name = str(record["dtype"])
        shape = tuple(record["shape"])
        begin, end = record["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise file.damaged(f"the record of {name!r} is malformed") from None
    if type_name not in _TYPES:
        raise ModelError(f"{file.path}: {name!r} has type {type_name}, which sdrt cannot read. Get a 16-bit version.")
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise file.damaged(f"{name!r} has shape {shape} at bytes {begin!r} to {end!r}")
    if end - begin != _TYPES[type_name].nbytes(shape):
        raise file.damaged(f"{name!r} has {end - begin} bytes for {type_name} of shape {shape}")
    return Entry(name, shape, _TYPES[type_name], data_start + begin)
