"""sdrt models"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from sdrt.cli import common, flags
from sdrt.declarations.parts import FOLDERS
from sdrt.errors import SdrtError
from sdrt.printing import size_text
from sdrt.weights import catalogue

if TYPE_CHECKING:
    from sdrt.weights.model_folders import ModelFolders


def add_to(commands: common.Commands) -> None:
    parser = common.add_command(commands, "models", "list what the model folders hold, and the catalogue", run)
    flags.add_declared(parser.add_argument, FOLDERS, "models_dir")


def run(arguments: argparse.Namespace) -> None:
    from sdrt.weights.model_folders import ModelFolders, config_file

    folders = ModelFolders(arguments.models_dir)
    if folders.roots:
        print(f"In {common.printable(', '.join(map(str, folders.roots)))}:")
        common.print_table([("name", "kind", "size", "missing"), *_local_rows(folders)])
    else:
        print(f"To use ComfyUI's or A1111's models, give --models-dir, or put models_dir = '…' in {config_file()}.")
    print("\nIn the catalogue, and downloaded on first use:")
    common.print_table([("name", "family", "size", "here", "description"), *map(_card_row, catalogue.cards())])


def _local_rows(folders: "ModelFolders") -> Iterator[tuple[str, ...]]:
    from sdrt.weights.model_folders import SHELVES

    for kind, shelf in SHELVES.items():
        for file in folders.listed(kind):
            label, missing = _family_and_missing(file.path, folders) if kind == "model" else (shelf.label, "")
            yield file.name, label, size_text(_bytes_in(file.path)), missing


def _family_and_missing(path: Path, folders: "ModelFolders") -> tuple[str, str]:
    """Name a model's family, and the flags of the parts that neither it nor the folders have."""
    from sdrt.pipeline import finding
    from sdrt.pipeline.identify import identify
    from sdrt.weights.locate import open_checkpoint

    try:
        checkpoint, _ = finding.completed(open_checkpoint(path), folders)
        family, recognised = identify(checkpoint)
        return family.name, " ".join(f"--{flag}" for flag in finding.missing_parts(family, recognised).values())
    except SdrtError:
        return "none that sdrt runs", ""


def _bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())


def _card_row(card: catalogue.Card) -> tuple[str, ...]:
    """Its size is worked out from the card, and is near that of its download."""
    from sdrt.diagnostics.random_models import weight_bytes
    from sdrt.weights.hub_cache import cached_snapshot

    is_here = "yes" if cached_snapshot(card.repository) else ""
    return card.name, card.family, size_text(weight_bytes(card)), is_here, card.description
