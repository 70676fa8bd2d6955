"""The models and LoRAs that a request may name."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sdrt
from sdrt.errors import SettingError
from sdrt.pipeline import Pipeline
from sdrt.server.refusal import RefusalError
from sdrt.text.tags import split_lora_tags
from sdrt.weights.folders import INDEX
from sdrt.weights.named_files import SUFFIXES


class Library:
    """Names are looked up in listings of the folders, and never joined to a path."""

    def __init__(self, model: str, parts: Mapping[str, Any], folder: Path | None, options: Mapping[str, Any]) -> None:
        """`parts` belong to the first `model` alone. `options` are for `sdrt.load`."""
        for each in (folder, options.get("lora_model_dir")):
            if each and not os.path.isdir(each):
                raise SettingError(f"there is no folder {each}. Check the path.")
        self._model, self._parts, self._folder, self._options = model, parts, folder, options
        path = Path(os.path.abspath(os.path.expanduser(model)))
        self.first = path.stem if path.is_file() else path.name

    def models(self) -> dict[str, str | Path]:
        found = _listed(self._folder, models=True) if self._folder else {}
        return {self.first: self._model} | {name: path for name, path in found.items() if name != self.first}

    def loras(self) -> dict[str, Path]:
        folder = self._options.get("lora_model_dir")
        return _listed(Path(folder), models=False) if folder else {}

    def model_named(self, name: Any) -> str:
        """It may have its file's suffix, and A1111's hash in brackets."""
        known = self.models()
        for each in [name, _without_suffix(name.partition(" [")[0])] if isinstance(name, str) else []:
            if each in known:
                return str(each)
        raise RefusalError(404, f"there is no model {name!r:.80}; this server has {', '.join(known)}")

    def check_loras(self, prompt: str) -> None:
        if names := split_lora_tags(prompt)[1]:
            known = self.loras()
            if unknown := [name for name in names if _without_suffix(name) not in known or name.startswith("~")]:
                raise RefusalError(404, f"there is no LoRA {unknown[0]!r:.80} in this server's --lora-model-dir")

    def load(self, name: str) -> Pipeline:
        model = self.models()[self.model_named(name)]
        pipeline = sdrt.load(model, **(self._parts if name == self.first else {}), **self._options)
        kept = {key: value for key, value in pipeline._loaded_with.items() if key in ("type", "attention")}
        pipeline.name = name
        pipeline._loaded_with = {"model": name, **kept}  # pictures do not record the server's paths
        return pipeline


def _without_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in SUFFIXES else name


def _listed(folder: Path, models: bool) -> dict[str, Path]:
    found = {}
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if models and INDEX in files and Path(root) != folder:
            folders.clear()
            found[Path(root).relative_to(folder).as_posix()] = Path(root)
            continue
        for path in (Path(root, name) for name in sorted(files) if _without_suffix(name) != name):
            found[_without_suffix(path.relative_to(folder).as_posix())] = path
    return dict(sorted(found.items()))
