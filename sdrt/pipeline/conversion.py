"""Writing a model, or one part of one, as a GGUF."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sdrt.atomic import Inputs, Output, check_writable
from sdrt.codecs import qwen_vae, vae, wan_vae
from sdrt.declarations.parts import HUB_OPTIONS, MODEL_OPTIONS, PARTS, HubOptions, ModelParts, PathLike
from sdrt.declarations.signatures import takes
from sdrt.declarations.spellings import refuse_unknown_options
from sdrt.declarations.table import declare, table_of
from sdrt.encoders import clip_files
from sdrt.encoders.llm_files import LlmComponent, llm_part
from sdrt.encoders.t5 import T5Component, t5_part
from sdrt.encoders.umt5 import Umt5Component, umt5_part
from sdrt.encoders.vision_files import VisionComponent
from sdrt.errors import ModelError, SettingError
from sdrt.families.base import Family, harmless_tensors, part_flags
from sdrt.graph.dtypes import DType
from sdrt.graph.weight import Weight
from sdrt.pipeline.identify import blaming, build_without_device, identify
from sdrt.weights import hub_cache, names
from sdrt.weights.bundle import write_bundle
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.folders import is_part_folder, read_index
from sdrt.weights.locate import open_checkpoint, open_part
from sdrt.weights.opened import recording_opened_files
from sdrt.weights.parts import Component
from sdrt.weights.retype import retyped, storage_type
from sdrt.weights.type_summary import type_summary
from sdrt.weights.vetting import check_config, check_tensors
from sdrt.weights.vocabularies import header_of

_CLIP_LAYER = re.compile(r"\.(?:layers|resblocks)\.(\d+)\.")
_log = logging.getLogger("sdrt")


@dataclass(frozen=True, kw_only=True)
class ConvertArguments(HubOptions, ModelParts):
    """It is never made. It is the signature of `convert`."""

    model: PathLike = field(kw_only=False, metadata={"help": "as for `sdrt.load`, or one part alone"})
    output: PathLike = field(kw_only=False, metadata={"help": "the file to write, ending in .gguf"})
    type: str | None = field(default=None, kw_only=False, metadata={"help": "to store the weights as"})
    progress: Callable[[int, int], None] | None = field(
        default=None, kw_only=False, metadata={"help": "called with the bytes written and the bytes in all"}
    )
    prediction: str | None = declare(None, MODEL_OPTIONS["prediction"].help)


@takes(ConvertArguments)
def convert(
    model: PathLike,
    output: PathLike,
    type: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    *,
    prediction: str | None = None,
    **options: Any,
) -> None:
    """Write a model as one GGUF. A denoiser, a text encoder or a VAE alone gives a GGUF of that part."""
    refuse_unknown_options(options, table_of(ConvertArguments))
    convert_to(gguf_output(output), model, options, prediction, type, progress)


def gguf_output(name: PathLike) -> Output:
    """Check the name of the file to write."""
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() != ".gguf":
        raise SettingError(f"the output {str(path)!r} must end in .gguf, which is the only format that sdrt writes")
    return Output(path)


def convert_to(
    output: Output,
    model: PathLike,
    options: Mapping[str, Any],
    prediction: str | None,
    type: str | None,
    progress: Callable[[int, int], None] | None = None,
    dry_run: bool = False,
) -> Checkpoint:
    """Do as `convert` does, and return what was written. `options` are the parts given apart, and the hub's."""
    given = {name: options.get(name) for name in PARTS}
    hub = HubOptions(**{name: options[name] for name in HUB_OPTIONS if name in options})
    stored = None if type is None else storage_type(type)
    Inputs([model, *given.values()]).protect(output.path)
    if not dry_run:
        check_writable(output.path)  # before any download
    with recording_opened_files() as files, hub_cache.using(hub.cache_dir, hub.local_files_only):
        source = checkpoint = _what_to_write(_opened(model, given, prediction, hub))
    Inputs(file.path for file in files).protect(output.path)
    if stored:
        typed = {name: _retyped_part(name, part, stored) for name, part in checkpoint.parts.items()}
        checkpoint = replace(checkpoint, parts=typed)
    if not dry_run:
        with output.written() as partial:
            write_bundle(checkpoint, partial, progress)
            for file in files:
                file.check_unchanged()
    if stored and _log.isEnabledFor(logging.INFO):
        _log.info("stored as:\n%s", "\n".join(type_summary(source, checkpoint, with_errors=not dry_run)))
    return checkpoint


def _opened(
    model: PathLike, given: Mapping[str, PathLike | None], prediction: str | None, hub: HubOptions
) -> Checkpoint:
    """Open what `sdrt.load` takes, or the folder of one part."""
    folder = Path(os.path.expanduser(model))
    if not is_part_folder(folder) or any(given.values()) or hub.revision:
        return open_checkpoint(model, given, prediction, hub.update, hub.revision)
    folder = Path(os.path.abspath(folder))
    if folder.name in ("unet", "transformer") and read_index(folder.parent) is not None:
        whole = open_checkpoint(folder.parent, None, prediction)  # for what its index and scheduler say
        return replace(whole, parts={name: x for name, x in whole.parts.items() if name in (folder.name, "scheduler")})
    if prediction:
        raise SettingError(f"--prediction needs the folder that {folder.name} is part of, or a single file")
    checkpoint = open_part(folder)
    [part] = checkpoint.parts.values()
    is_transformer = "Transformer" in str(part.config.get("_class_name"))
    return replace(checkpoint, parts={"transformer": part}) if is_transformer else checkpoint


def _what_to_write(opened: Checkpoint) -> Checkpoint:
    """Pick the parts to store: those of a whole model, or a single one."""
    weighted = [part for part in opened.parts.values() if part.tensors]
    try:
        family, checkpoint = identify(opened)
    except ModelError:
        if len(weighted) == 1 and not opened.replacements and not opened.prediction:
            with blaming(opened.name):
                if alone := _encoder_or_vae(weighted[0]):
                    return Checkpoint(opened.name, alone)
        raise
    separate = part_flags(family)
    if separate and not any(checkpoint.part(name).tensors for name in separate):
        return _denoiser_alone(family, checkpoint, weighted[0].config)
    return _whole_model(family, checkpoint)


def _whole_model(family: type[Family], checkpoint: Checkpoint) -> Checkpoint:
    """Load a model to check it, and keep only the tensors that it uses."""
    model = build_without_device(family, checkpoint)
    kept = {}
    for name, config in model.configs.items():
        used = model.networks[name].named_weights() if name in model.networks else {}
        if config:
            kept[name] = Part(config, {key: checkpoint.parts[name].tensors[key] for key in used})
    return replace(checkpoint, parts=kept)


def _denoiser_alone(family: type[Family], checkpoint: Checkpoint, stated: dict[str, object]) -> Checkpoint:
    """Check a denoiser. It keeps only the configuration that its files `stated`: some sizes follow from other parts."""
    separate = part_flags(family)
    kept = {name: Part(part.config) for name, part in checkpoint.parts.items() if name == "scheduler"}
    with blaming(checkpoint.name):
        networks = {name: network for name, network in family.build(checkpoint).items() if name not in separate}
        for name, part in checkpoint.parts.items():
            used = networks[name].load(part.tensors).named_weights() if name in networks else {}
            check_tensors(name, part.tensors, used, harmless_tensors(family))
            if used:
                kept[name] = Part(stated, {key: part.tensors[key] for key in used})
    flags = ", ".join(f"--{flag}" for flag in separate.values())
    _log.info("%s is a denoiser alone, so its GGUF goes to --diffusion-model, with %s", checkpoint.name, flags)
    return replace(checkpoint, parts=kept)


def _encoder_or_vae(part: Part) -> dict[str, Part]:
    """Return the part under its name, without what no family uses. Empty if it is neither a text encoder nor a VAE."""
    for component, encoder in ((Umt5Component(), umt5_part), (T5Component(), t5_part), (LlmComponent(), llm_part)):
        recognised = encoder(part)
        if recognised.config:
            _check_encoder(component, part, recognised)
            unused = rf"(?!norm\.)({component.unused})"  # some families use a language model's last norm
            parts = {"text_encoder": _without(unused, replace(recognised, metadata=header_of(part)))}
            if str(recognised.config.get("kind")).endswith("_vl") and VisionComponent.is_in(part):
                _log.warning("its vision tower is left out; to edit, give the original file with --llm_vision")
            return parts

    if (recognised := wan_vae.wan_vae_part(part)).config:  # which Qwen-Image's reads too
        return {"vae": recognised}
    if (recognised := qwen_vae.qwen_vae_part(part)).config:
        return {"vae": _without(qwen_vae.QwenVaeComponent.unused, recognised)}

    # These two keep the configuration that was stated, since the rest of it depends on the family.
    if clip_files.clip_config(names.clip_names(part.tensors)):  # its own names tell whether SD 2 must drop a layer
        return {"text_encoder": _without(clip_files.UNUSED, part)}
    vae_tensors = names.vae_names(part.tensors)
    if vae.vae_config(vae_tensors):
        return {"vae": _without(vae.UNUSED, Part(part.config, vae_tensors))}
    return {}


def _check_encoder(component: Component, opened: Part, recognised: Part) -> None:
    """Vet an encoder that has no model around it."""
    assert component.keys
    check_config("configuration", opened.config, component.keys, recognised.config)
    network = component.build(recognised.config)
    assert network
    used = network.load(recognised.tensors).named_weights()
    check_tensors("encoder", recognised.tensors, used, re.compile(rf"encoder\.({component.unused})"))


def _without(pattern: str, part: Part) -> Part:
    return replace(part, tensors={name: x for name, x in part.tensors.items() if not re.fullmatch(pattern, name)})


def _retyped_part(name: str, part: Part, stored: DType) -> Part:
    kept = _broken_last_layer(part.tensors) if name == "text_encoder" else set()
    typed = {key: retyped(key, x, stored, for_a_file=True) for key, x in part.tensors.items() if key not in kept}
    return replace(part, tensors={**part.tensors, **typed})


def _broken_last_layer(tensors: Mapping[str, Weight]) -> set[str]:
    """Find the tensors of CLIP's last layer that are not finite, as in many files of SDXL, which does not run it."""
    if not any("token_embedding." in name for name in tensors):
        return set()
    layers = {name: int(found[1]) for name in tensors if (found := _CLIP_LAYER.search(name))}
    last = max(layers.values(), default=0)
    return {name for name, layer in layers.items() if layer == last and not np.isfinite(tensors[name].numpy()).all()}
