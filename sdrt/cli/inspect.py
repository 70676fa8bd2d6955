"""sdrt inspect"""

import argparse
import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sdrt.cli import common, flags
from sdrt.declarations.parts import FOLDERS, MODEL_FILES, MODEL_OPTIONS, PARTS
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import ModelError, SdrtError
from sdrt.printing import size_text
from sdrt.weights import catalogue

_DECLARED = PARTS | MODEL_OPTIONS | FOLDERS | PICTURES | SETTINGS
_FLAGS = {"model": "--model"} | {name: declared.flag for name, declared in _DECLARED.items() if name != "batch_count"}
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.gguf)")


def add_to(commands: common.Commands) -> None:
    add = common.add_command(
        commands, "inspect", "say what a model holds, or print the command that made a picture", run
    ).add_argument
    add("model", metavar="MODEL|PICTURE", help=f"a picture, or {flags.MODEL_HELP}")
    add("--tensors", action="store_true", help="list every tensor")


def run(arguments: argparse.Namespace) -> None:
    from sdrt.pipeline.identify import identify
    from sdrt.weights.files import open_tensors
    from sdrt.weights.locate import open_checkpoint

    if arguments.model.lower().endswith((".png", ".jpg", ".jpeg", ".webp")):
        return print_command(Path(arguments.model))
    checkpoint = open_checkpoint(arguments.model)
    try:
        family, checkpoint = identify(checkpoint)
        facts = [("name", checkpoint.name), ("family", family.name)]
    except ModelError:
        facts = [("name", checkpoint.name), ("family", "none that sdrt runs")]
    if os.path.isfile(arguments.model):
        file = open_tensors(Path(arguments.model))
        facts += [("format", file.format), *((key, _shortened(value)) for key, value in file.metadata.items())]
    for name, part in checkpoint.parts.items():
        if weights := part.tensors.values():
            types = ", ".join(f"{count} {dtype}" for dtype, count in Counter(x.dtype for x in weights).most_common())
            size = size_text(sum(x.dtype.nbytes(x.shape) for x in weights))
            facts.append((name, f"{len(weights)} tensors ({types}), {sum(x.size for x in weights):,} values, {size}"))
    common.print_table(facts)
    if arguments.tensors:
        print()
        common.print_table(
            (key, x.dtype, x.shape) for part in checkpoint.parts.values() for key, x in part.tensors.items()
        )


def print_command(path: Path) -> None:
    """Print the command that makes a picture again."""
    from sdrt.pictures.metadata import recorded_arguments
    from sdrt.pictures.reading import open_picture

    if not (recorded := recorded_arguments(open_picture(path))):
        raise SdrtError(f"{path} does not record how it was made. Editors and many sites remove that.")
    words = ["sdrt", "generate"]
    for name, flag in _FLAGS.items():  # nothing else that a picture says can become a flag
        for value in _values_of(recorded, name):
            if name == "sampler_rng" and value == recorded.get("rng"):
                continue
            if name in _DECLARED and _DECLARED[name].type is bool:
                words += [flag] if value == "True" else []
            else:
                words += [f"{flag}={value}"] if value.startswith("-") else [flag, value]
    print(" ".join(map(_shell_word, words)))
    for note in _files_to_give(recorded, path):
        print(f"sdrt: {common.printable(note)}", file=sys.stderr)


def _values_of(recorded: Mapping[str, Any], name: str) -> list[str]:
    """List what a record gives a flag: nothing, one value, or several for a flag that is repeated."""
    value = recorded.get(name, "")
    is_repeated = name in _DECLARED and _DECLARED[name].repeated and isinstance(value, list)
    return [text for text in map(str, value if is_repeated else [value]) if text]


def _files_to_give(recorded: Mapping[str, Any], picture: Path) -> Iterator[str]:
    """A record holds names, so say which of them the command will not find from the working folder."""
    for key in (*MODEL_FILES, *FOLDERS, *PICTURES):
        for name in _values_of(recorded, key):
            if key in ("model", "refiner") and _is_published(name):
                continue
            path = os.path.expanduser(name)
            if not os.path.exists(path) or os.path.samefile(path, picture):
                yield f"{name!r} is not in this folder; give its path with {_FLAGS[key]}"
    if "strength" in recorded and "init_img" not in recorded:
        yield "it started from a picture that has no name; give that with --init-img, and any mask with --mask"
    if recorded.get("unrecorded"):
        yield f"it was made in Python with {recorded['unrecorded']!s:.200}, which a command cannot repeat"


def _is_published(model: str) -> bool:
    """Whether it is a name from the catalogue, or has the form of a hub repository's."""
    return bool(catalogue.find_card(model) or _REPOSITORY.fullmatch(model))


def _shell_word(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    return f"$'{''.join(map(_escaped, text))}'"


def _escaped(character: str) -> str:
    """Spell a character for a shell's $'...', in octal unless it is harmless."""
    if character.isprintable() and character not in "\\'":
        return character
    encoded = character.encode(errors="surrogateescape" if "\udc80" <= character <= "\udcff" else "replace")
    return "".join(f"\\{byte:03o}" for byte in encoded)


def _shortened(value: object) -> str:
    text = f"{len(value)} items" if isinstance(value, list) and len(value) > 8 else str(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
