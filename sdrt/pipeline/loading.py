"""Loading a model by whatever names it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sdrt.declarations.parts import PARTS, Folders, ModelOptions, ModelParts, PathLike
from sdrt.declarations.signatures import takes
from sdrt.declarations.spellings import refuse_unknown_options
from sdrt.declarations.table import declare, table_of
from sdrt.pipeline import recording
from sdrt.pipeline.pipeline import Pipeline
from sdrt.pipeline.placement import Devices, devices_by_role
from sdrt.weights.locate import open_checkpoint


@dataclass(frozen=True, kw_only=True)
class LoadArguments(Folders, ModelOptions, ModelParts):
    """It is never made. It is the signature of `load`."""

    model: PathLike = field(kw_only=False, metadata={"help": "a path, a name from the catalogue, or owner/name"})
    device: Devices = field(
        default=None,
        kw_only=False,
        metadata={"help": 'one, or a dict with any of "diffusion", "te" and "vae"; a list shares the blocks'},
    )
    update: bool = declare(False, "ask the hub for a newer version than that in the cache")
    max_vram: float | None = declare(None, "the GiB that the process may use on each GPU", usual="what is free")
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

    update = given.pop("update", False)
    parts = {name: given.pop(name, None) for name in PARTS}
    checkpoint = open_checkpoint(model, parts, given.pop("prediction", None), update=update)
    refiner_name = given.pop("refiner", None)
    refiner = None
    if refiner_name:
        refiner = open_checkpoint(refiner_name, update=update and not os.path.lexists(refiner_name))

    pipeline = Pipeline(checkpoint, devices, refiner=refiner, **given)
    pipeline.loaded_with = recording.load_arguments(model, checkpoint.repository, options)
    if refiner:
        pipeline.loaded_with["refiner"] = recording.model_name(refiner_name, refiner.repository)
    return pipeline
