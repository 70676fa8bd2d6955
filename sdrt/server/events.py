"""What a worker reports while it carries out an order."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from PIL import Image


class Stage(NamedTuple):
    """A stage begins, and so the one before it ends. The last has no name."""

    name: str
    clock: float  # the worker's own


class Accepted(NamedTuple):
    """The model can do what was asked."""

    size: tuple[int, int]
    notices: Sequence[str]
    used: Collection[str]  # the arguments that have a bearing on the pictures


class Progress(NamedTuple):
    done: int
    total: int


class Preview(NamedTuple):
    picture: Image.Image


class Made(NamedTuple):
    picture: Image.Image


class Described(NamedTuple):
    """What a client needs to know of a model."""

    name: str
    family: str
    defaults: dict[str, Any]
    takes: list[str]  # of the prompt and the input pictures
    loaded_with: dict[str, str]


class Memory(NamedTuple):
    nbytes: dict[tuple[str, str], int]  # by device and use


Event: TypeAlias = Stage | Accepted | Progress | Preview | Made | Described | Memory
Report: TypeAlias = Callable[[Event], None]
