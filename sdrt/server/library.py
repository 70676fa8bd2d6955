"""The models and LoRAs that a request may name."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sdrt
from sdrt.errors import ModelError, SettingError
from sdrt.pipeline.pipeline import Pipeline
from sdrt.server.refusal import RefusalError
from sdrt.text.tags import split_lora_tags
from sdrt.weights.folders import index_among
from sdrt.weights.named_files import lora_folder, without_suffix


class Library:
    """A request names only what is inside the folders that the server was given."""

    def __init__(self, model: str, parts: Mapping[str, Any], folder: Path | None, options: Mapping[str, Any]) -> None:
        """`parts` belong to the first `model` alone. `options` are for `sdrt.load`."""
        for each in (folder, options.get("lora_model_dir")):
            if each and not os.path.isdir(each):
                raise SettingError(f"there is no folder {each}. Check the path.")
        self._model = model
        self._parts = parts
        self._folder = folder
        self._options = options
        self._loras = lora_folder(options["lora_model_dir"]) if options.get("lora_model_dir") else None
        path = Path(os.path.abspath(os.path.expanduser(model)))
        self.first = path.stem if path.is_file() else path.name

    def models(self) -> dict[str, str | Path]:
        found = _models_in(self._folder) if self._folder else {}
        return {self.first: self._model} | {name: path for name, path in found.items() if name != self.first}

    def loras(self) -> list[str]:
        return list(self._loras.files()) if self._loras else []

    def model_named(self, name: Any) -> str:
        """Find a model by a name that may have its file's suffix, and A1111's hash in brackets."""
        known = self.models()
        for each in [name, without_suffix(name.partition(" [")[0])] if isinstance(name, str) else []:
            if each in known:
                return str(each)
        raise RefusalError(404, f"there is no model {name!r:.80}; this server has {', '.join(known)}")

    def check_loras(self, prompt: str) -> None:
        for name in split_lora_tags(prompt)[1]:
            if not self._loras:
                raise RefusalError(404, f"there is no LoRA {name!r:.80}: this server has no --lora-model-dir")
            try:
                self._loras.find(name)
            except ModelError as error:
                raise RefusalError(404, str(error)) from None

    def load(self, name: str, update: bool = False) -> Pipeline:
        model = self.models()[self.model_named(name)]
        pipeline = sdrt.load(model, update=update, **(self._parts if name == self.first else {}), **self._options)
        pipeline.name = name
        pipeline.loaded_with["model"] = name
        return pipeline

    def without_paths(self, message: str) -> str:
        """Cut the server's folders off the files that a message names, so that a client may read it."""
        folders = [self._folder, self._options.get("lora_model_dir"), self._options.get("embd_dir")]
        given = [self._model, *self._parts.values(), *folders]
        paths = [os.path.expanduser(path) for path in given if path and os.path.lexists(os.path.expanduser(path))]
        paths += [str(path) for path in self.models().values() if os.path.islink(path)]
        spellings = {spell(path) for path in paths for spell in (os.path.normpath, os.path.abspath, os.path.realpath)}
        prefixes = {f"{folder}/" for path in spellings for folder in (path, os.path.dirname(path)) if folder}
        # Those may have spaces in them. Any other absolute path, such as one in the hub's cache, is found by its form.
        known = map(re.escape, sorted(prefixes, key=len, reverse=True))
        pattern = "|".join([*known, r"/(?:[^\s/'\"]+/)+"])
        return re.sub(rf"(?<![\w./:-])(?:{pattern})", "", message)


def _models_in(folder: Path) -> dict[str, Path]:
    found = {}
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if index_among(files) and Path(root) != folder:
            folders.clear()
            found[Path(root).relative_to(folder).as_posix()] = Path(root)
            continue
        for path in (Path(root, name) for name in sorted(files) if without_suffix(name) != name):
            found[without_suffix(path.relative_to(folder).as_posix())] = path
    return dict(sorted(found.items()))
