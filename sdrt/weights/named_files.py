"""Finding the LoRAs and embeddings that a prompt names."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError
from sdrt.weights.files import open_tensors

SUFFIXES = (".safetensors", ".sft", ".gguf", ".pt", ".ckpt", ".bin")


def files_by_stem(folder: Path) -> dict[str, Path]:
    """Where two differ only in their suffix, the earlier of SUFFIXES wins."""
    found = [path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES] if os.path.isdir(folder) else []
    return {path.stem: path for path in sorted(found, key=lambda path: -SUFFIXES.index(path.suffix.lower()))}


def find_lora(name: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(name)
    if os.path.isfile(path):
        return path
    if found := files_by_stem(path.parent).get(path.name):
        return found
    raise ModelError(
        f"there is no LoRA {name!r} in {folder}. Check the name, or give its folder with --lora-model-dir."
    )


class Embeddings:
    """A folder of textual inversions, each named by its file."""

    def __init__(self, folder: Path | None) -> None:
        if folder and not os.path.isdir(folder):
            raise ModelError(f"there is no folder {folder}. Give --embd-dir the folder that holds the embeddings.")
        self._folder = folder

    def names(self) -> dict[str, Path]:
        return {stem.casefold(): path for stem, path in files_by_stem(self._folder).items()} if self._folder else {}

    def vectors(self, name: str, encoder: str, width: int) -> NDArray[Any]:
        """(count, width). A file for SDXL has an entry for each `encoder`, clip_l and clip_g."""
        path = self.names()[name.casefold()]
        tensors = {key: x for key, x in open_tensors(path).tensors.items() if x.ndim in (1, 2) and x.dtype.is_float}
        found = [tensors[encoder]] if encoder in tensors else list(tensors.values())
        if len(found) != 1 or found[0].shape[-1] != width:
            raise ModelError(
                f"{path} is not an embedding for this model: {encoder} needs vectors of width {width}, and the file "
                f"has {[x.shape for x in found[:3]]}. Use one made for this family."
            )
        return np.atleast_2d(found[0].numpy()).astype(np.float32)
