"""Writing a model as one self-contained GGUF."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sdrt import families
from sdrt.atomic import check_writable
from sdrt.errors import SettingError
from sdrt.locate import open_checkpoint
from sdrt.weights.bundle import write_bundle
from sdrt.weights.retype import retyped, storage_type


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    type: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """`model` is as for `sdrt.load`. Without `type`, tensors keep theirs. `progress` is given bytes done and in all."""
    stored, path = None if type is None else storage_type(type), Path(output)
    if path.exists() and os.path.exists(model) and path.samefile(model):
        raise SettingError(f"{path} is the model itself, and converting would replace it. Choose another output.")
    check_writable(path)
    family, checkpoint = families.identify(open_checkpoint(model))
    with families.blaming(checkpoint):
        family(checkpoint, lambda _, function: function)  # only a model that loads is written
        for name, network in family.networks(checkpoint).items():
            used = network.load(checkpoint.parts[name].tensors).named_weights()
            checkpoint.parts[name] = replace(checkpoint.parts[name], tensors=used)
    if stored:
        checkpoint = checkpoint.map_weights(lambda _, weight: retyped(weight, stored))
    write_bundle(checkpoint, path, progress)
