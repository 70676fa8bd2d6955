"""Writing GGUF, one tensor at a time."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sdrt.atomic import written_atomically
from sdrt.cancelling import raise_if_cancelled
from sdrt.errors import ModelError, SettingError
from sdrt.graph.weight import Weight, release_pages, stored_bytes

_ARCHITECTURE = "general.architecture"
_OF_THE_OLD_FILE = ("split.", "general.alignment", "comfy.gguf.orig_shape.")  # prefixes of keys about its layout


def save_weights(
    path: str | os.PathLike[str], tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
) -> None:
    """Write weights or arrays, each in its own type, as a GGUF file. It is written whole or not at all.

    The values of `metadata` are numbers, strings, or lists of one kind of those.
    """
    target = Path(path).expanduser()
    if target.suffix.lower() != ".gguf":
        raise SettingError(f"weights are saved as GGUF, so {target.name!r} must end in .gguf")
    weights = {name: x if isinstance(x, Weight) else Weight(x, name) for name, x in tensors.items()}
    kept = {key: value for key, value in (metadata or {}).items() if not key.startswith(_OF_THE_OLD_FILE)}
    with written_atomically(target) as partial:
        write_gguf(partial, weights, kept)


def write_gguf(
    path: Path,
    tensors: Mapping[str, Weight],
    metadata: Mapping[str, Any],
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """`progress` is given the bytes written and the bytes in all."""
    import gguf

    writer = gguf.GGUFWriter(None, metadata.get(_ARCHITECTURE, "sdrt"))
    for key, value in metadata.items():
        if key != _ARCHITECTURE:
            writer.add_key_value(key, value, gguf.GGUFValueType[_type_name(key, value)])

    total = 0
    for name, weight in tensors.items():
        if weight.dtype.ggml is None:
            raise ModelError(f"GGUF cannot hold {name}, which is {weight.dtype}. Choose another type.")
        type_id: Any = weight.dtype.ggml  # the package's own list of types is shorter than ggml's
        nbytes = weight.dtype.nbytes(weight.shape)
        writer.add_tensor_info(name, weight.shape, np.dtype(np.int8), nbytes, type_id)
        total += nbytes

    written = 0
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight in tensors.values():
            raw = stored_bytes(weight)
            writer.write_tensor_data(raw)
            release_pages(weight)
            written += raw.nbytes
            raise_if_cancelled()
            if progress:
                progress(written, total)
    finally:
        writer.close()


def _type_name(key: str, value: Any) -> str:
    """Choose a value's type as llama.cpp's files do, where counts have no sign and lists of integers have one."""
    if type(value) is int and -(2**63) <= value < 2**63:
        return "UINT32" if 0 <= value < 2**32 else "INT32" if -(2**31) <= value < 0 else "INT64"
    if type(value) in (bool, float, str):
        return {bool: "BOOL", float: "FLOAT32", str: "STRING"}[type(value)]
    kinds = set(map(type, value)) if isinstance(value, list) else None
    if kinds in ({bool}, {float}, {str}) or (kinds == {int} and -(2**31) <= min(value) <= max(value) < 2**31):
        return "ARRAY"
    raise SettingError(f"the metadata {key} must be a number, a string, or a list of one kind; got {value!r:.80}")
