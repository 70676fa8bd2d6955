"""Finding, in the model folders, the text encoders and the VAE that a bare denoiser lacks."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sdrt.codecs.latent_spaces import space_named
from sdrt.errors import SdrtError
from sdrt.families.base import Family, latent_space_of, part_flags
from sdrt.pipeline.identify import blaming, identify
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.locate import read_apart
from sdrt.weights.model_folders import ModelFolders, shelf_of
from sdrt.weights.opened import recording_opened_files

_SHAPES_TELL = ("", "flux2")  # the latent spaces whose VAE no other resembles


def missing_parts(family: type[Family], recognised: Checkpoint) -> dict[str, str]:
    """Return the flag of each part that a model needs and lacks, by the part's name."""
    flags = part_flags(family)
    with blaming(recognised.name):
        problems = family.problems(recognised)
    return {name: flag for name, flag in flags.items() if any(x.startswith(f"it has no {name};") for x in problems)}


def completed(checkpoint: Checkpoint, folders: ModelFolders) -> tuple[Checkpoint, dict[str, Path]]:
    """Give a checkpoint each missing part for which the folders have a file that fits. Return those too, by flag."""
    found: dict[str, Path] = {}
    if not folders.roots:
        return checkpoint, found
    family, recognised = identify(checkpoint)
    for flag in missing_parts(family, recognised).values():
        before = _problems(checkpoint)
        for path in _candidates(family, flag, folders):
            try:
                with recording_opened_files() as files:
                    replacements = checkpoint.replacements | {flag: read_apart(flag, path)}
                trial = replace(checkpoint, replacements=replacements, files=(*checkpoint.files, *files))
                fits = _problems(trial) < before
            except SdrtError:
                continue
            if fits:
                checkpoint = trial
                found[flag] = path
                break
    return checkpoint, found


def _problems(checkpoint: Checkpoint) -> set[str]:
    family, recognised = identify(checkpoint)
    with blaming(checkpoint.name):
        return set(family.problems(recognised))


def _candidates(family: type[Family], flag: str, folders: ModelFolders) -> Iterator[Path]:
    """The largest comes first, as the most precise. A VAE that others resemble must have a telling name."""
    space = latent_space_of(family) if flag == "vae" else ""
    named = next(each.named for each in family.components.values() if each.flag == flag)
    files = [file for file in folders.listed(shelf_of(flag)) if named in file.name.lower()]
    for file in sorted(files, key=lambda file: -os.path.getsize(file.path)):
        if space in _SHAPES_TELL or space_named(file.name.rpartition("/")[2]) == space:
            yield file.path
