"""From a picture's record to flags: printing its command, and starting from it with --from."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from sdrt.cli import common
from sdrt.cli.parsing import Parser
from sdrt.declarations import spellings
from sdrt.declarations.parts import ADD_ONS, FOLDERS, MODEL_FILES, MODEL_OPTIONS, PARTS
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS
from sdrt.declarations.table import as_text
from sdrt.errors import SdrtError, SettingError
from sdrt.weights import catalogue, hub_cache

_DECLARED = PARTS | MODEL_OPTIONS | ADD_ONS | FOLDERS | PICTURES | SETTINGS
_FLAGS = {"model": "--model", "revision": "--revision"} | {
    name: x.flag for name, x in _DECLARED.items() if name not in ("batch_count", "models_dir")
}
_DROPPABLE = _FLAGS | {"left_out": "--left-out", "unrecorded": "--unrecorded"}  # by --without
_FILES = [name for name in (*MODEL_FILES, *FOLDERS, *PICTURES) if name in _FLAGS]
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.gguf)")


def print_command(path: Path) -> None:
    """Print the command that makes a picture again."""
    recorded = _read_record(path)
    print(" ".join(map(_shell_word, ["sdrt", "generate", *_words(recorded)])))
    for note in (*_files_to_give(recorded, path), *(note for _, note in _gaps(recorded))):
        print(f"sdrt: {common.printable(note)}", file=sys.stderr)


def with_recorded(parser: Parser, arguments: argparse.Namespace) -> argparse.Namespace:
    """Complete the flags with those of the picture that --from names."""
    if not arguments.source:
        if arguments.without:
            raise SettingError("--without leaves out one of a picture's flags; give that picture with --from")
        return arguments
    picture = Path(arguments.source).expanduser()
    recorded = _read_record(picture)
    for given in arguments.without or ():
        name = next((name for name, flag in _DROPPABLE.items() if given.lstrip("-") in (name, flag[2:])), None)
        if not name:
            raise SettingError(f"a picture records no {given!r:.80}. {spellings.advice(given, _FLAGS) or ''}")
        recorded.pop(name, None)
    replaced = {name for name in _FILES if getattr(arguments, name)} | (
        {"model"} if arguments.diffusion_model else set()
    )
    if "model" in replaced or arguments.revision or not _is_published(str(recorded.get("model"))):
        recorded.pop("revision", None)
    with hub_cache.using(arguments.cache_dir, True):
        _check_downloaded(recorded, replaced)
    for name in _FILES:
        values = [] if name in replaced else _values_of(recorded, name)
        found = [path for value in values if (path := _file_named(name, value, picture))]
        recorded[name] = found if _is_repeated(name) else "".join(found)
    for name, note in _gaps({name: value for name, value in recorded.items() if value} | dict.fromkeys(replaced)):
        if name not in replaced:
            raise SettingError(f"{common.printable(note)}. For a picture that differs in this, give --without {name}.")
    return common.with_others(parser, arguments, parser.parse_args(_words(recorded)))


def _check_downloaded(recorded: Mapping[str, Any], replaced: Collection[str]) -> None:
    """A record may start no download of a stranger's files: another repository, or another commit of one."""
    for name in ("model", "refiner"):
        for value in [] if name in replaced else filter(_is_published, _values_of(recorded, name)):
            if not catalogue.find_card(value) and not hub_cache.cache_folder(value).is_dir():
                raise SettingError(
                    f"the picture was made with {value!r:.200}. To download that, give it with {_FLAGS[name]}."
                )
    if revision := recorded.get("revision"):
        card = catalogue.find_card(model := str(recorded["model"]))
        if not hub_cache.cached_snapshot(card.repository if card else model, hub_cache.checked_revision(revision)):
            raise SettingError(
                f"the picture was made with a revision of {model} that is not here. To download it, give "
                f"--revision {revision}; for the usual one, give --without revision."
            )


def _file_named(name: str, value: str, picture: Path) -> str:
    """Find a file that a record names, here or beside the picture. A record may lead to no other folder."""
    if name in ("model", "refiner") and _is_published(value):
        return value
    plain = re.split(r"[/\\]", value)[-1].lstrip("~")
    for path in (Path(plain), picture.parent / plain):
        if plain not in ("", "..") and os.path.exists(path) and not os.path.samefile(path, picture):
            return os.path.join(".", path)
    if name in PICTURES:
        raise SettingError(f"the picture was made from {plain!r:.200}, which is not here. Give it with {_FLAGS[name]}.")
    return "" if name in FOLDERS or plain == ".." else plain  # which the model folders may have


def _read_record(path: Path) -> dict[str, Any]:
    from sdrt.pictures.metadata import is_from_comfyui, recorded_arguments
    from sdrt.pictures.video import open_for_record

    picture = open_for_record(path)
    if recorded := recorded_arguments(picture):
        return recorded
    if is_from_comfyui(picture):
        raise SdrtError(
            f"{path} was made by ComfyUI, and holds a workflow and not a command. Drop it on ComfyUI to see that."
        )
    raise SdrtError(f"{path} does not record how it was made. Editors and many sites remove that.")


def _words(recorded: Mapping[str, Any]) -> list[str]:
    words = []
    for name, flag in _FLAGS.items():  # nothing else that a picture says can become a flag
        for value in _values_of(recorded, name):
            if name == "sampler_rng" and value == recorded.get("rng"):
                continue
            if name in _DECLARED and _DECLARED[name].type is bool:
                words += [flag] if value == "True" else []
            else:
                words += [f"{flag}={value}"] if value.startswith("-") else [flag, value]
    return words


def _is_repeated(name: str) -> bool:
    return name in _DECLARED and _DECLARED[name].repeated


def _values_of(recorded: Mapping[str, Any], name: str) -> list[str]:
    """List what a record gives a flag: nothing, one value, or several for a flag that is repeated."""
    value = recorded.get(name, "")
    return [text for text in map(as_text, value if _is_repeated(name) and isinstance(value, list) else [value]) if text]


def _files_to_give(recorded: Mapping[str, Any], picture: Path) -> Iterator[str]:
    """A record holds names, so say which of them the command will not find."""
    from sdrt.weights.model_folders import ModelFolders, shelf_of

    folders = ModelFolders()
    for key in _FILES:
        for name in _values_of(recorded, key):
            if key in ("model", "refiner") and _is_published(name):
                continue
            path = os.path.expanduser(folders.locate(shelf_of(key), name) if key in MODEL_FILES else name)
            if not os.path.exists(path) or os.path.samefile(path, picture):
                yield f"{name!r} is not in this folder; give its path with {_FLAGS[key]}"


def _gaps(recorded: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Say what made the picture, and is not among its flags. Each comes with the key of the record that shows it."""
    from sdrt.pictures.a1111_reading import grouped

    if "strength" in recorded and "init_img" not in recorded:
        yield (
            "strength",
            "it started from a picture that has no name; give that with --init-img, and any mask with --mask",
        )
    if "control_net" in recorded and "control_image" not in recorded:
        yield "control_net", "its control picture has no name; give that with --control-image"
    if recorded.get("unrecorded"):
        yield "unrecorded", f"it was made in Python with {recorded['unrecorded']!s:.200}, which a command cannot repeat"
    if isinstance(recorded.get("left_out"), list):
        yield "left_out", f"left out, since sdrt has nothing like it: {grouped(map(str, recorded['left_out']))}"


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
