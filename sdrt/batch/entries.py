"""A line of a batch's manifest, and how its picture stands today."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from sdrt.batch.tasks import Task


class Entry(NamedTuple):
    file: str
    key: str
    outcome: str
    line: int
    arguments: dict[str, Any]
    size: int
    sha256: str


def changed_defaults(task: Task, arguments: Mapping[str, Any]) -> str:
    """Say which settings that a task leaves to their defaults were others for a picture made with `arguments`."""
    return " and ".join(
        f"{name} {arguments[name]} (the default is now {value})"
        for name, value in task.effective.items()
        if name not in task.settings and arguments.get(name, value) != value
    )


def is_whole_picture(path: Path) -> bool:
    try:
        with Image.open(path) as picture:
            if picture.format == "PNG":
                picture.verify()  # its checksums, which is much quicker than decoding
            else:
                picture.load()
    except Image.DecompressionBombError:
        return True
    except (OSError, SyntaxError, ValueError):
        return False
    return True
