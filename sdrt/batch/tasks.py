"""From rows to the pictures that they ask for, each checked before any is made."""

import hashlib
import json
import re
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sdrt.batch.prompts import Row
from sdrt.errors import SdrtError, SettingError
from sdrt.pictures.writing import FORMATS, encoded
from sdrt.pipeline import Pipeline

_PICTURES = ("init_img", "mask")
_FAULTS_SHOWN = 20


class Task(NamedTuple):
    key: str  # the same whenever the same picture is asked for, wherever its row stands
    file: str
    line: int
    settings: dict[str, Any]


class Made(NamedTuple):
    content: bytes
    arguments: dict[str, Any]


def make(pipeline: Pipeline, task: Task) -> Made | SdrtError:
    """A failure is returned, so that the batch goes on."""
    try:
        [picture] = pipeline.generate(**task.settings)
    except SdrtError as error:
        return error
    content = encoded(picture, FORMATS[Path(task.file).suffix.lower()])
    return Made(content, json.loads(picture.info["sdrt"])["arguments"])


def plan_tasks(
    source: Path, rows: Sequence[Row], common: Mapping[str, Any], pipeline: Pipeline, suffix: str
) -> list[Task]:
    """`common` are the settings of rows that do not give their own. Pictures are found from the `source`'s folder."""
    tasks, faults, seen, owners = list[Task](), [], Counter[str](), dict[str, int]()
    for row in rows:
        try:
            for identity, name, asked in _wanted(source.parent, row, common, pipeline):
                seen[identity] += 1
                key = hashlib.sha256(f"{identity} {seen[identity]} {suffix}".encode()).hexdigest()[:32]
                file = _file_name(name, suffix) or f"{len(tasks) + 1:04}-{_slug(asked)}{key[:6]}{suffix}"
                if owners.setdefault(file.casefold(), row.line) != row.line:
                    raise SettingError(f"line {owners[file.casefold()]} writes {file} too; choose another name")
                tasks.append(Task(key, file, row.line, asked))
        except SdrtError as error:
            faults.append(f"\n  line {row.line}: {error}")
    if faults:
        more = f"\n  and {len(faults) - _FAULTS_SHOWN} more" * (len(faults) > _FAULTS_SHOWN)
        raise SettingError(f"nothing was made, because {source} has bad rows:{''.join(faults[:_FAULTS_SHOWN])}{more}")
    return tasks


def _wanted(
    folder: Path, row: Row, common: Mapping[str, Any], pipeline: Pipeline
) -> list[tuple[str, str, dict[str, Any]]]:
    """For each picture: all that decides it, the name that it was given, and its settings."""
    if row.fault or "prompt" not in row.values:
        raise SettingError(row.fault or "it has no prompt")
    asked = {**common, **row.values}
    name = str(asked.pop("name", ""))
    paths = {key: (folder / Path(str(asked.pop(key))).expanduser()).absolute() for key in _PICTURES if key in asked}
    request = pipeline._request(asked, *map(paths.get, _PICTURES))
    is_random, count = asked.get("seed", 0) < 0, request.settings.batch_count
    inputs = [hashlib.sha256(x.tobytes()).hexdigest() for x in (request.pixels, request.mask) if x is not None]
    found = []
    for i, seed in enumerate(request.settings.seeds):
        own = asked | {"batch_count": 1, "seed": secrets.randbits(31) if is_random else seed}
        facts = {key: x for key, x in request.recorded.items() if key not in _PICTURES}
        identity = [_model(pipeline), facts | {"seed": -1 if is_random else seed}, inputs, name]
        numbered = re.sub(r"(?i)(\.(png|jpe?g|webp))?$", rf"_{i}\1", name, count=1) if name and count > 1 else name
        found.append((json.dumps(identity, sort_keys=True), numbered, own | {k: str(x) for k, x in paths.items()}))
    return found


def _model(pipeline: Pipeline) -> dict[str, str]:
    """By the names of its files, so that they may move."""
    return {
        key: Path(value).absolute().name for key, value in pipeline._loaded_with.items() if not key.endswith("_dir")
    }


def _slug(asked: Mapping[str, Any]) -> str:
    return "".join(f"{word}-" for word in re.findall(r"[^\W_]+", re.sub("<.*?>", "", asked["prompt"])[:40].lower()))


def _file_name(name: str, suffix: str) -> str:
    if re.search(r"^\.|[/\\\0-\x1f\ud800-\udfff]", name) or len(name.encode()) > 200:
        raise SettingError(f"the name {name!r:.80} must be a plain file name, without a folder")
    return name if not name or Path(name).suffix.lower() in FORMATS else name + suffix
