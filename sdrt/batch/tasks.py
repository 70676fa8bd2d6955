"""From rows to the pictures that they ask for, each checked before any is made."""

import functools
import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from sdrt import host
from sdrt.batch.prompts import Row
from sdrt.declarations import checking
from sdrt.declarations.parts import MODEL_FILES
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SdrtError, SettingError
from sdrt.pictures.references import listed
from sdrt.pictures.video import usual_suffix
from sdrt.pictures.writing import ALL_FORMATS, FORMATS, check_format, encoded, format_of
from sdrt.pipeline.pipeline import Pipeline
from sdrt.weights.fingerprints import file_fingerprint

RANDOM_SEED = -1
_FAULTS_SHOWN = 20
_MAX_NAME_BYTES = 200


class Task(NamedTuple):
    """One picture. Both hashes also cover its name, and the contents of every file that it is made from."""

    key: str  # a hash of the settings that were stated, so neither the row's place nor a default counts
    outcome: str  # a hash of the settings that take effect, however they were stated
    file: str
    line: int
    settings: dict[str, Any]  # the arguments of `generate`
    effective: dict[str, Any]  # the settings that take effect, defaults included; the seed may be RANDOM_SEED
    name: str  # as the row gives it
    reads: list[Path]  # its LoRAs, embeddings, add-ons and input pictures
    uses_embeddings: bool


class Made(NamedTuple):
    content: bytes
    arguments: dict[str, Any]


def make(pipeline: Pipeline, task: Task) -> Made | SdrtError:
    """Draw a picture and encode it."""
    picture = draw(pipeline, task)
    return picture if isinstance(picture, SdrtError) else as_file(task, picture)


def draw(pipeline: Pipeline, task: Task) -> Image.Image | SdrtError:
    """Generate a task's picture. A failure is returned, so that the batch goes on."""
    try:
        [picture] = pipeline.generate(**task.settings)
    except SdrtError as error:
        return error
    return picture


def as_file(task: Task, picture: Image.Image) -> Made:
    """Encode a task's picture, with its record."""
    content = encoded(picture, format_of(Path(task.file), ALL_FORMATS))
    return Made(content, json.loads(picture.info["sdrt"])["arguments"])


def plan_tasks(
    source: Path, rows: Sequence[Row], common: Mapping[str, Any], pipeline: Pipeline, suffix: str | None
) -> list[Task]:
    """`common` are the settings of rows that do not give their own. Pictures are found from the `source`'s folder."""
    maker = _TaskMaker(source.parent, common, pipeline, suffix)
    tasks: list[Task] = []
    faults: list[str] = []
    owners: dict[str, int] = {}
    for row in rows:
        try:
            for task in maker.tasks(row, first_number=len(tasks) + 1):
                if (owner := owners.setdefault(task.file.casefold(), row.line)) != row.line:
                    raise SettingError(f"line {owner} writes {task.file} too; choose another name")
                tasks.append(task)
        except SdrtError as error:
            faults.append(f"line {row.line}: {error}")
    refuse_faults(f"{source} has bad rows", faults)
    return tasks


def refuse_faults(cause: str, faults: Sequence[str]) -> None:
    """Raise one error for all the faults, if there are any."""
    shown = list(faults[:_FAULTS_SHOWN])
    if faults[_FAULTS_SHOWN:]:
        shown.append("and more")
    if faults:
        raise SettingError("\n  ".join([f"nothing was made, because {cause}:", *shown]))


def on_disk(name: str) -> str:
    """A file's name as the system takes it. Its bytes are UTF-8, even where the locale has no such letters."""
    return os.fsdecode(name.encode(errors="surrogateescape"))


def is_plain_name(name: str) -> bool:
    """Whether it can name a visible file, without a folder."""
    return not re.search(r"^\.|[/\\\0-\x1f\ud800-\udfff]", name)


class _TaskMaker:
    """Turns rows into tasks. It reads each file once, however many rows use it."""

    def __init__(self, folder: Path, common: Mapping[str, Any], pipeline: Pipeline, suffix: str | None) -> None:
        self._folder = folder
        self._common = common
        makes_video = pipeline.loaded.model.makes_video
        self._formats = ALL_FORMATS if makes_video else FORMATS
        self._suffix = suffix or (usual_suffix() if makes_video else ".png")
        self._check = pipeline.checker()
        self._fingerprint = functools.cache(file_fingerprint)
        self._seen = Counter[str]()
        self._model_name = pipeline.name
        self._options = {key: x for key, x in pipeline.loaded_with.items() if key not in (*MODEL_FILES, "revision")}
        self._weights = _hashed(sorted({file_fingerprint(file.path, file.mapped) for file in pipeline.files}))

    def tasks(self, row: Row, first_number: int) -> Iterator[Task]:
        """Check a row, and yield its pictures."""
        if row.fault or "prompt" not in row.values:
            raise SettingError(row.fault or "it has no prompt")
        stated = {**self._common, **row.values}
        name = _checked_name(stated.pop("name", ""))
        pictures = {key: self._picture_paths(key, stated.pop(key)) for key in PICTURES if key in stated}
        picture_files = [Path(path) for paths in pictures.values() for path in listed(paths)]
        stated = checking.check(stated)
        request = self._check(stated | pictures)
        check_format(format_of(Path(self._named_file(name, None) or f"a{self._suffix}"), ALL_FORMATS), request.frames)
        for notice in request.notices:
            logging.getLogger("sdrt").warning("%s", notice)
        stated.pop("batch_count", None)
        recorded = {key: value for key, value in request.recorded.items() if key in SETTINGS}
        files = [self._fingerprint(path) for path in request.files]
        files += [self._fingerprint(path, False) for path in (*picture_files, *_peft_configs(request.files))]
        # The same files give another picture as init_img and mask.
        roles = {key: len(listed(paths)) for key, paths in pictures.items() if key not in ("init_img", "mask")}

        for i in range(request.settings.batch_count):
            seeds = request.settings.seeds_of(i)
            random = [name for name in seeds if stated.get(name, 0) < 0]
            seeded = seeds | dict.fromkeys(random, RANDOM_SEED)
            named = self._named_file(name, i if request.settings.batch_count > 1 else None)
            context: list[Any] = [self._options, self._weights, files, named or self._suffix]
            if roles:
                context.append(roles)
            identity = _hashed([context, self._model_name, stated | seeded])  # defaults may follow from that name
            self._seen[identity] += 1
            key = _hashed([identity, self._seen[identity]])
            redrawn = random if len(seeds) == 1 else []  # variations share the seed that the request drew
            drawn = seeds | {name: checking.random_seed() for name in redrawn}
            yield Task(
                key=key,
                outcome=_hashed([context, recorded | seeded]),
                file=named or f"{first_number + i:04}-{_slug(stated.get('prompt', ''))}{key[:6]}{self._suffix}",
                line=row.line,
                settings=stated | drawn | pictures,
                effective=recorded | seeded,
                name=name,
                reads=[*request.files, *picture_files],
                uses_embeddings=bool(request.prompts.embeddings),
            )

    def _picture_paths(self, column: str, value: object) -> str | list[str]:
        """Several pictures are a list in JSON, and have | between them in a cell."""
        if not PICTURES[column].repeated:
            return self._picture_path(column, value)
        names = [name.strip() for name in value.split("|")] if isinstance(value, str) else listed(value)
        return [self._picture_path(column, name) for name in names]

    def _picture_path(self, column: str, value: object) -> str:
        if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
            raise SettingError(f"{column} must be the path of a picture; got {value!r:.80}")
        return str((self._folder / os.path.expanduser(on_disk(value))).absolute())

    def _named_file(self, name: str, number: int | None) -> str:
        """The file for the name that a row gives, with the number of one of several pictures. Empty without a name."""
        if not name:
            return ""
        stem, suffix = os.path.splitext(name)
        if suffix.lower() not in self._formats:
            stem, suffix = name, self._suffix
        return stem + suffix if number is None else f"{stem}_{number}{suffix}"


def _peft_configs(loras: Sequence[Path]) -> list[Path]:
    """The files that hold the alpha of those LoRAs that PEFT saved."""
    beside = (path.with_name("adapter_config.json") for path in loras if path.stem == "adapter_model")
    return [path for path in beside if path.exists()]


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _slug(prompt: str) -> str:
    """The prompt's first words, without its tags."""
    text = re.sub("<[^<>]*>", "", prompt)[:40].lower()
    return "".join(f"{word}-" for word in re.findall(r"[^\W_]+", text))


def _checked_name(value: object) -> str:
    name = str(value)
    is_valid = is_plain_name(name) and not host.is_reserved_name(name)
    if type(value) not in (str, int) or not is_valid or len(name.encode()) > _MAX_NAME_BYTES:
        raise SettingError(f"the name {value!r:.80} must be a plain file name, without a folder")
    return name
