"""Bringing the lines that sdrt 0.1 wrote in a manifest up to date.

They have no `sha256`, `size` or `outcome`. Their `key` is a hash of the stored `arguments`, the names of the model's
files, the input pictures and the row's name. A line gets today's key once a row asks for its picture.
"""

import functools
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from sdrt import atomic
from sdrt.batch.entries import Entry, changed_defaults, is_whole_picture
from sdrt.batch.tasks import RANDOM_SEED, Task, on_disk
from sdrt.declarations.parts import FOLDERS, MODEL_OPTIONS, PARTS
from sdrt.declarations.pictures import PICTURES
from sdrt.pictures.metadata import recorded_arguments
from sdrt.pictures.reading import fitted, read_picture

MODEL_ARGUMENTS = ("model", *PARTS, *MODEL_OPTIONS)
_NOT_SETTINGS = (*MODEL_ARGUMENTS, *FOLDERS, *PICTURES)
# A line does not say which settings were defaults. These must agree even so. The sampler, the schedule and the shift
# need not, unless a row states them, since their defaults have changed for many models.
_ALWAYS_COMPARED = ("width", "height", "steps", "cfg_scale", "guidance", "clip_skip", "strength", "rng", "sampler_rng")
_CLOCK_SLACK = 2  # seconds, which is how coarse FAT's times are


def migrated(
    lines: Sequence[Mapping[str, Any]], manifest: Path, tasks: Sequence[Task], loaded_with: Mapping[str, str]
) -> list[Entry]:
    """The entries to add after the older of these lines. `loaded_with` has the MODEL_ARGUMENTS that were given."""
    latest = {line["file"]: line for line in lines}.values()
    old = [line for line in latest if not line.get("outcome")]
    if not old:
        return []
    last_written = manifest.stat().st_mtime
    entries = {line["file"]: _entry(line, manifest.parent, last_written) for line in old}
    changed = {line["file"]: entries[line["file"]] for line in old if "sha256" not in line}

    finder = _Finder({entry.key: entry for entry in entries.values()}, loaded_with)
    known = {line["key"] for line in latest}
    # A row that states more chooses first, since one that states less would take its picture too.
    for task in sorted(tasks, key=lambda task: (task.effective["seed"] == RANDOM_SEED, -len(task.settings))):
        if task.key not in known and (entry := finder.picture_of(task)):
            outcome = task.key if changed_defaults(task, entry.arguments) else task.outcome
            changed[entry.file] = entry._replace(key=task.key, outcome=outcome)
    return list(changed.values())


def _entry(line: Mapping[str, Any], folder: Path, last_written: float) -> Entry:
    """The line, with names for its paths, and the digest of its picture if that is as sdrt left it."""
    arguments = {key: Path(str(x)).name if key in _NOT_SETTINGS else x for key, x in line["arguments"].items()}
    entry = Entry(line["file"], line["key"], "", line["line"], arguments, line.get("size", 0), line.get("sha256", ""))
    path = folder / on_disk(entry.file)
    if "sha256" in line or not _is_untouched(path, arguments, last_written):
        return entry
    return entry._replace(size=path.stat().st_size, sha256=atomic.digest(path))


def _is_untouched(path: Path, arguments: Mapping[str, Any], last_written: float) -> bool:
    """Whether a picture is no newer than the manifest, and still has its record, which most editors drop."""
    if not path.is_file() or path.stat().st_mtime > last_written + _CLOCK_SLACK or not is_whole_picture(path):
        return False
    with Image.open(path) as picture:
        record = recorded_arguments(picture)
    return all(record.get(name) == arguments.get(name) for name in ("prompt", "seed"))


class _Finder:
    """Finds the old entry that a task asks for: by its stored settings, and then by its key, which covers the rest."""

    def __init__(self, entries: Mapping[str, Entry], loaded_with: Mapping[str, str]) -> None:
        self._entries = entries
        self._model = {key: Path(value).absolute().name for key, value in loaded_with.items()}
        self._seen = Counter[str]()
        self._index = functools.cache(self._settings_by)
        self._input_digests = functools.cache(_input_digests)

    def picture_of(self, task: Task) -> Entry | None:
        """Each entry is given to one task at most."""
        wanted = _compared(task)
        candidates = self._index(tuple(wanted)).get(json.dumps(list(wanted.values())), {}).values()
        for stored in sorted(candidates, key=lambda stored: bool(changed_defaults(task, stored))):
            pictures = task.settings.get("init_img"), task.settings.get("mask")
            inputs = self._input_digests(*pictures, stored["width"], stored["height"])
            identity = json.dumps([self._model, stored, inputs, task.name], sort_keys=True)
            for suffix in {Path(task.file).suffix, *([".png", ".jpg", ".webp"] if task.name else [])}:
                text = f"{identity} {self._seen[identity] + 1} {suffix}"
                entry = self._entries.get(hashlib.sha256(text.encode()).hexdigest()[:32])
                if entry and _can_serve(entry, task):
                    self._seen[identity] += 1
                    return entry
        return None

    def _settings_by(self, names: tuple[str, ...]) -> dict[str, dict[str, dict[str, Any]]]:
        """The distinct stored settings, by their values for `names`. Without the seed there, it counts as random."""
        index: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        for entry in self._entries.values():
            stored = {key: value for key, value in entry.arguments.items() if key not in _NOT_SETTINGS}
            if "seed" not in names:
                stored["seed"] = RANDOM_SEED
            index[json.dumps([stored.get(name) for name in names])][json.dumps(stored)] = stored
        return index


def _compared(task: Task) -> dict[str, Any]:
    """The settings that a stored picture must have."""
    wanted = {name: x for name, x in task.effective.items() if name in task.settings or name in _ALWAYS_COMPARED}
    if wanted["seed"] == RANDOM_SEED:
        del wanted["seed"]
    return wanted | {name: task.settings.get(name, "") for name in ("prompt", "negative_prompt")}


def _can_serve(entry: Entry, task: Task) -> bool:
    """What the old key left out: a named picture's file, and whether embeddings were in use."""
    has_the_name = not task.name or entry.file == task.file
    return has_the_name and (not task.uses_embeddings or "embd_dir" in entry.arguments)


def _input_digests(init_img: str | None, mask: str | None, width: int, height: int) -> list[str]:
    arrays = []
    if init_img:
        arrays.append(fitted(read_picture(init_img, "white"), width, height))
    if mask:
        arrays.append(fitted(read_picture(mask, "black"), width, height).mean(0) > 0)
    return [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
