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
from sdrt.weights.checkpoint import Part
from sdrt.weights.retype import retyped, storage_type


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    type: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    *,
    vae: str | os.PathLike[str] | None = None,
    clip_l: str | os.PathLike[str] | None = None,
    clip_g: str | os.PathLike[str] | None = None,
    t5xxl: str | os.PathLike[str] | None = None,
    llm: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    prediction: str | None = None,
) -> None:
    """The model and its parts are as for `sdrt.load`. Without `type`, tensors keep theirs.

    `progress` is given the bytes written and the bytes in all.
    """
    stored, path = None if type is None else storage_type(type), Path(output)
    given = {"vae": vae, "clip_l": clip_l, "clip_g": clip_g, "t5xxl": t5xxl, "llm": llm, "tokenizer": tokenizer}
    if path.exists() and any(x and os.path.exists(x) and path.samefile(x) for x in (model, *given.values())):
        raise SettingError(f"{path} is one of the inputs, and converting would replace it. Choose another output.")
    check_writable(path)
    family, checkpoint = families.identify(open_checkpoint(model, given, prediction))
    with families.blaming(checkpoint):  # only a model that loads is written, and only the tensors that it uses
        loaded = family(checkpoint, lambda role, network, function, *_, **__: function)
    used = {name: network.named_weights() for name, network in loaded.networks.items()}
    parts = {
        name: Part(part.config, {key: part.tensors[key] for key in used.get(name, ())})
        for name, part in (checkpoint.parts | loaded.fetched).items()
        if part.config
    }
    checkpoint = replace(checkpoint, parts=parts)
    if stored:
        checkpoint = checkpoint.map_weights(lambda name, weight: retyped(name, weight, stored))
    write_bundle(checkpoint, path, progress)
