"""Loading a model by whatever names it."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sdrt.declarations.parts import (
    HUB_OPTIONS,
    PARTS,
    AddOnFiles,
    Folders,
    HubOptions,
    ModelOptions,
    ModelParts,
    PathLike,
)
from sdrt.declarations.signatures import takes
from sdrt.declarations.spellings import refuse_unknown_options
from sdrt.declarations.table import declare, table_of
from sdrt.errors import SettingError
from sdrt.pipeline import finding, recording
from sdrt.pipeline.identify import build_without_device, identify
from sdrt.pipeline.pipeline import Pipeline
from sdrt.pipeline.placement import Devices, devices_by_role
from sdrt.weights import catalogue, hub_cache
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.locate import open_checkpoint
from sdrt.weights.model_folders import ModelFolders, shelf_of


@dataclass(frozen=True, kw_only=True)
class LoadArguments(HubOptions, Folders, AddOnFiles, ModelOptions, ModelParts):
    """It is never made. It is the signature of `load`."""

    model: PathLike = field(
        kw_only=False, metadata={"help": "a path, a name from the catalogue or the model folders, or owner/name"}
    )
    device: Devices = field(
        default=None,
        kw_only=False,
        metadata={"help": 'one, or a dict with any of "diffusion", "te" and "vae"; a list shares the blocks'},
    )
    max_vram: float | Mapping[str, float] | None = declare(
        None, "the GiB that the process may use on each GPU, or by device; -1 spares 1 GiB", usual="what is free"
    )
    max_ram: float | None = declare(None, "the same on the host", usual="what is free")
    stock: bool = declare(False, "turn sdrt's kernels off")
    disable: Sequence[str] = declare((), "the names of kernels to turn off")
    capture: bool = declare(True, "record a GPU's work and replay it")


@takes(LoadArguments)
def load(model: PathLike, device: Devices = None, **options: Any) -> Pipeline:
    """Open a catalogue name, a hub repository, a diffusers folder, or a model file."""
    refuse_unknown_options(options, table_of(LoadArguments))  # like the devices, before any download
    devices = devices_by_role(device)
    given = {name: value for name, value in options.items() if value is not None}

    folders = ModelFolders(given.pop("models_dir", None))
    hub = HubOptions(**{name: given.pop(name) for name in HUB_OPTIONS if name in given})
    parts = {name: given.pop(name, None) for name in PARTS}
    refiner_name = given.pop("refiner", None)
    with hub_cache.using(hub.cache_dir, hub.local_files_only):
        checkpoint, paths = open_named(model, parts, given.pop("prediction", None), hub, folders)
        refiner = None
        if refiner_name:
            refiner_name = _located(refiner_name, folders)
            refiner = open_checkpoint(refiner_name, update=hub.update and not os.path.lexists(refiner_name))
        pipeline = Pipeline(checkpoint, devices, refiner=refiner, folders=folders, **given)

    pipeline.loaded_with = recording.load_arguments(paths["model"], checkpoint, options | paths)
    if refiner:
        pipeline.loaded_with["refiner"] = recording.model_name(refiner_name, refiner.repository)
    return pipeline


@dataclass(frozen=True, kw_only=True)
class DownloadArguments(HubOptions):
    """It is never made. It is the signature of `download`."""

    model: str = field(kw_only=False, metadata={"help": "a name from the catalogue, or owner/name"})


@takes(DownloadArguments)
def download(model: str, **options: Any) -> Path:
    """Fetch all that loading a model would, check it, and return its folder in the cache. No device is used."""
    refuse_unknown_options(options, table_of(DownloadArguments))
    if os.path.lexists(os.path.expanduser(model)):
        raise SettingError(f"{model} is a path here. To download the hub's model of that name, give hf://{model}.")
    hub = HubOptions(**options)
    with hub_cache.using(hub.cache_dir, hub.local_files_only):
        checkpoint = open_checkpoint(model, update=hub.update, revision=hub.revision)
        build_without_device(*identify(checkpoint))  # which fetches a vocabulary that it lacks
    assert checkpoint.path
    return checkpoint.path


def open_named(
    model: PathLike, parts: Mapping[str, Any], prediction: str | None, hub: HubOptions, folders: ModelFolders
) -> tuple[Checkpoint, dict[str, PathLike]]:
    """Open a model whose parts may be named in the folders, or found there. Also return where each is."""
    paths = {name: folders.locate(shelf_of(name), given) for name, given in parts.items() if given}
    model = _located(model, folders)
    opened = open_checkpoint(model, paths, prediction, hub.update, hub.revision)
    checkpoint, found = finding.completed(opened, folders)
    for flag, path in found.items():
        logging.getLogger("sdrt").info("taking --%s %s", flag, path)
    return checkpoint, {"model": model, **paths, **found}


def _located(model: PathLike, folders: ModelFolders) -> PathLike:
    """Look a model up in the model folders, unless the catalogue has its name."""
    return model if catalogue.find_card(os.fspath(model)) else folders.locate("model", model)
