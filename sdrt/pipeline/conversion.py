"""Writing a model, or one part of one, as a GGUF."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from sdrt import families
from sdrt.atomic import Inputs, Output, check_writable
from sdrt.encoders import files as encoder_files
from sdrt.errors import ModelError, SettingError
from sdrt.families import parts
from sdrt.families.base import Family
from sdrt.graph.dtypes import DType
from sdrt.graph.weight import Weight
from sdrt.weights import names
from sdrt.weights.bundle import write_bundle
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.folders import INDEX
from sdrt.weights.locate import open_checkpoint, open_part
from sdrt.weights.opened import recording_opened_files
from sdrt.weights.retype import retyped, storage_type
from sdrt.weights.vetting import check_tensors

_CLIP_LAYER = re.compile(r"\.(?:layers|resblocks)\.(\d+)\.")
_log = logging.getLogger("sdrt")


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
    """Write a model as one GGUF. It and its parts are as for `sdrt.load`. Without `type`, tensors keep theirs.

    A denoiser, a text encoder or a VAE alone gives a GGUF of that part.
    `progress` is given the bytes written and the bytes in all.
    """
    given = {"vae": vae, "clip_l": clip_l, "clip_g": clip_g, "t5xxl": t5xxl, "llm": llm, "tokenizer": tokenizer}
    convert_to(gguf_output(output), model, given, prediction, type, progress)


def gguf_output(name: str | os.PathLike[str]) -> Output:
    """The file that the user named."""
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() != ".gguf":
        raise SettingError(f"the output {str(path)!r} must end in .gguf, which is the only format that sdrt writes")
    return Output(path)


def convert_to(
    output: Output,
    model: str | os.PathLike[str],
    given: Mapping[str, str | os.PathLike[str] | None],
    prediction: str | None,
    type: str | None,
    progress: Callable[[int, int], None] | None = None,
    dry_run: bool = False,
) -> Checkpoint:
    """Do as `convert` does, and return what was written. `given` are the parts given apart, by their flag."""
    stored = None if type is None else storage_type(type)
    Inputs([model, *given.values()]).protect(output.path)
    if not dry_run:
        check_writable(output.path)  # before any download
    with recording_opened_files() as files:
        checkpoint = _what_to_write(_opened(model, given, prediction))
    Inputs(file.path for file in files).protect(output.path)
    if stored:
        typed = {name: _retyped_part(name, part, stored) for name, part in checkpoint.parts.items()}
        checkpoint = replace(checkpoint, parts=typed)
    if not dry_run:
        with output.written() as partial:
            write_bundle(checkpoint, partial, progress)
            for file in files:
                file.check_unchanged()
    return checkpoint


def _opened(
    model: str | os.PathLike[str], given: Mapping[str, str | os.PathLike[str] | None], prediction: str | None
) -> Checkpoint:
    """Open what `sdrt.load` takes, or the folder of one part."""
    folder = Path(os.path.expanduser(model))
    is_part = os.path.exists(folder / "config.json") and not os.path.exists(folder / INDEX)
    if not is_part or any(given.values()):
        return open_checkpoint(model, given, prediction)
    folder = Path(os.path.abspath(folder))
    if folder.name in ("unet", "transformer") and (folder.parent / INDEX).exists():
        whole = open_checkpoint(folder.parent, None, prediction)  # for what its index and scheduler say
        return replace(whole, parts={name: x for name, x in whole.parts.items() if name in (folder.name, "scheduler")})
    if prediction:
        raise SettingError(f"--prediction needs the folder that {folder.name} is part of, or a single file")
    checkpoint = open_part(folder)
    [part] = checkpoint.parts.values()
    is_transformer = "Transformer" in str(part.config.get("_class_name"))
    return replace(checkpoint, parts={"transformer": part}) if is_transformer else checkpoint


def _what_to_write(opened: Checkpoint) -> Checkpoint:
    """The parts to store: those of a whole model, or a single one."""
    weighted = [part for part in opened.parts.values() if part.tensors]
    try:
        family, checkpoint = families.identify(opened)
    except ModelError:
        if len(weighted) == 1 and not opened.replacements and not opened.prediction:
            with families.blaming(opened):
                if alone := _encoder_or_vae(weighted[0]):
                    return Checkpoint(opened.name, alone)
        raise
    if family.flags and not any(checkpoint.parts.get(name, Part()).tensors for name in family.flags):
        return _denoiser_alone(family, checkpoint, weighted[0].config)
    return _whole_model(family, checkpoint)


def _whole_model(family: type[Family], checkpoint: Checkpoint) -> Checkpoint:
    """Only a model that loads is written, and only the tensors that it uses."""
    with families.blaming(checkpoint):
        loaded = family(checkpoint, lambda role, network, function, *_, **__: function)
    used = {name: network.named_weights() for name, network in loaded.networks.items()}
    kept = {
        name: Part(part.config, {key: part.tensors[key] for key in used.get(name, ())})
        for name, part in (checkpoint.parts | loaded.fetched).items()
        if part.config
    }
    return replace(checkpoint, parts=kept)


def _denoiser_alone(family: type[Family], checkpoint: Checkpoint, stated: dict[str, object]) -> Checkpoint:
    """It keeps only the configuration that its files stated, since some sizes follow from the other parts."""
    kept = {name: Part(part.config) for name, part in checkpoint.parts.items() if name == "scheduler"}
    with families.blaming(checkpoint):
        networks = {name: x for name, x in family.build(checkpoint).items() if name not in family.flags}
        for name, part in checkpoint.parts.items():
            used = networks[name].load(part.tensors).named_weights() if name in networks else {}
            check_tensors(name, part.tensors, used, family.ignored)
            if used:
                kept[name] = Part(stated, {key: part.tensors[key] for key in used})
    flags = ", ".join(f"--{flag}" for flag in family.flags.values())
    _log.info("%s is a denoiser alone, so its GGUF goes to --diffusion-model, with %s", checkpoint.name, flags)
    return replace(checkpoint, parts=kept)


def _encoder_or_vae(part: Part) -> dict[str, Part]:
    """The part under its name, without what no family uses. Empty if it is neither a text encoder nor a VAE."""
    if (t5 := encoder_files.t5_part(part)).config:
        encoder_files.check_encoder(part, t5)
        return {"text_encoder": _without(encoder_files.T5_EXTRAS, replace(t5, metadata=part.metadata))}
    if (llm := encoder_files.decoder_part(part)).config:
        encoder_files.check_encoder(part, llm)
        extras = rf"(?!norm\.)({encoder_files.DECODER_EXTRAS})"  # some families use the last norm
        return {"text_encoder": _without(extras, replace(llm, metadata=part.metadata))}
    # These two keep the configuration that was stated, since the rest of it depends on the family.
    if parts.clip_config(names.clip_names(part.tensors)):  # its own names tell whether SD 2 must drop a layer
        return {"text_encoder": _without(parts.CLIP_EXTRAS, part)}
    if parts.vae_config(vae := names.vae_names(part.tensors)):
        return {"vae": _without(parts.VAE_EXTRAS, Part(part.config, vae))}
    return {}


def _without(pattern: str, part: Part) -> Part:
    return replace(part, tensors={name: x for name, x in part.tensors.items() if not re.fullmatch(pattern, name)})


def _retyped_part(name: str, part: Part, stored: DType) -> Part:
    kept = _broken_last_layer(part.tensors) if name == "text_encoder" else set()
    return replace(
        part, tensors={key: x if key in kept else retyped(key, x, stored) for key, x in part.tensors.items()}
    )


def _broken_last_layer(tensors: Mapping[str, Weight]) -> set[str]:
    """The tensors of CLIP's last layer that are not finite. SDXL does not run it, and many of its files hold NaN."""
    if not any("token_embedding." in name for name in tensors):
        return set()
    layers = {name: int(found[1]) for name in tensors if (found := _CLIP_LAYER.search(name))}
    last = max(layers.values(), default=0)
    return {name for name, layer in layers.items() if layer == last and not np.isfinite(tensors[name].numpy()).all()}
