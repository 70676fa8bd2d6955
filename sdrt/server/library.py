"""The models and other files that a request may name."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sdrt
from sdrt.declarations.parts import ADD_ONS, FOLDERS, HUB_OPTIONS
from sdrt.errors import ModelError, SettingError
from sdrt.pictures.references import listed
from sdrt.pipeline.add_ons import AddOnSources
from sdrt.pipeline.pipeline import Pipeline
from sdrt.sampling.upscalers import UPSCALERS
from sdrt.server.fields import NO_FILE
from sdrt.server.refusal import RefusalError
from sdrt.text.tags import split_lora_tags
from sdrt.weights.model_folders import ModelFolders, holds
from sdrt.weights.named_files import lora_folder, without_suffix


class Library:
    """A request names only what is inside the folders that the server was given."""

    def __init__(self, model: str, parts: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """`parts` belong to the first `model` alone, but for an upscaler. `options` are for `sdrt.load`."""
        if (lora_dir := options.get("lora_model_dir")) and not os.path.isdir(lora_dir):
            raise SettingError(f"there is no folder {lora_dir}. Check the path.")
        self._model = model
        self._parts = dict(parts)
        self._options = {**options, "upscale_model": parts.get("upscale_model")}
        self._folders = ModelFolders(options.get("models_dir"))
        self._add_ons = AddOnSources.of({**options, **parts}, self._folders)
        usual_loras = self._folders.shelves["lora"].folders
        self._loras = lora_folder(lora_dir, usual_loras) if lora_dir or usual_loras else None
        self._upscaler: sdrt.UpscalePipeline | None = None
        path = Path(os.path.abspath(os.path.expanduser(model)))
        self.first = without_suffix(path.name)

    def models(self) -> dict[str, str | Path]:
        found = {file.name: file.path for file in self._folders.listed("model")}
        return {self.first: self._model} | {name: path for name, path in found.items() if name != self.first}

    def loras(self) -> list[str]:
        return list(self._loras.files()) if self._loras else []

    def names(self, kind: str) -> list[str]:
        """List the VAEs, ControlNets or upscalers."""
        given = [without_suffix(path.name) for path in self._add_ons.given.get(kind, ())]
        found = self._add_ons.folders[kind].files().values()
        return list(dict.fromkeys([*given, *(file.name for file in found if holds(file, kind))]))

    def upscalers(self) -> list[str]:
        """List the ways to enlarge a picture: by a filter, and by a network."""
        return [name for name, upscaler in UPSCALERS.items() if not upscaler.of_latents] + self.names("upscale_model")

    def vae_named(self, name: Any) -> Path | None:
        """None stands for the model's own."""
        if name in (None, "", *NO_FILE):
            return None
        if not (file := self._folders.shelves["vae"].look_up(str(name))):
            raise SettingError(
                f"there is no sd_vae {name!r:.80}; this server has {', '.join([NO_FILE[0], *self.names('vae')])}"
            )
        return file.path

    def upscaler(self, name: str) -> "sdrt.UpscalePipeline":
        if not (path := self._add_ons.named("upscale_model", name)):
            raise RefusalError(404, f"there is no upscaler {name!r:.80}; this server has {', '.join(self.upscalers())}")
        if not self._upscaler or self._upscaler.path != path:
            options = {
                key: x for key, x in self._options.items() if key not in (*FOLDERS, *ADD_ONS, *HUB_OPTIONS, "fast")
            }
            self._upscaler = sdrt.load_upscaler(path, **options)
        return self._upscaler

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

    def load(self, name: str, vae: Path | None = None) -> Pipeline:
        model = self.models()[self.model_named(name)]
        options = {**(self._parts if name == self.first else {}), **self._options, **({"vae": vae} if vae else {})}
        pipeline = sdrt.load(model, **options)
        self._parts.pop("update", None)  # the hub is asked once
        pipeline.name = name
        pipeline.loaded_with["model"] = name
        return pipeline

    def without_paths(self, message: str) -> str:
        """Cut the server's folders off the files that a message names, so that a client may read it."""
        folders = [folder for shelf in self._folders.shelves.values() for folder in shelf.folders]
        values = [self._model, *self._parts.values(), *map(self._options.get, FOLDERS), *folders]
        given = [path for value in values for path in listed(value) if isinstance(path, str | os.PathLike)]
        paths = [os.path.expanduser(path) for path in given if path and os.path.lexists(os.path.expanduser(path))]
        paths += [str(path) for path in self.models().values() if os.path.islink(path)]
        spellings = {spell(path) for path in paths for spell in (os.path.normpath, os.path.abspath, os.path.realpath)}
        prefixes = {f"{folder}/" for path in spellings for folder in (path, os.path.dirname(path)) if folder}
        # Those may have spaces in them. Any other absolute path, such as one in the hub's cache, is found by its form.
        known = map(re.escape, sorted(prefixes, key=len, reverse=True))
        pattern = "|".join([*known, r"/(?:[^\s/'\"]+/)+"])
        return re.sub(rf"(?<![\w./:-])(?:{pattern})", "", message)
