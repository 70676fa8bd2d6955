"""A model's parts, however they were stored."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sdrt.graph.weight import Weight
from sdrt.weights.opened import OpenedFile


@dataclass(frozen=True)
class Part:
    config: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Weight] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # the header of the single file that it came from


@dataclass(frozen=True)
class Checkpoint:
    """Parts are named as a diffusers folder names them: unet, scheduler, and so on."""

    name: str
    parts: dict[str, Part]
    defaults: dict[str, Any] = field(default_factory=dict)  # settings that suit this model better than its family's
    replacements: dict[str, Part] = field(default_factory=dict)  # parts given apart, by their flag
    prediction: str | None = None  # in place of what the scheduler says
    path: Path | None = None  # the file or folder that it was read from, as it was named
    index: dict[str, Any] = field(default_factory=dict)  # a folder's model_index.json
    yaml: dict[str, Any] = field(default_factory=dict)  # the <stem>.yaml beside a single file
    converted: bool = False  # it is one of sdrt's own GGUFs
    repository: str = ""  # as owner/name, if it came from the hub or lies in the hub's cache
    files: tuple[OpenedFile, ...] = ()  # all that were opened for it and its replacements

    def part(self, name: str) -> Part:
        """Return the part of this name, or an empty one."""
        return self.parts.get(name, Part())

    def check_unchanged(self) -> None:
        """Raise ModelError if a file that its weights are read from has changed since it was opened."""
        for file in self.files:
            file.check_unchanged()

    def map_weights(self, change: Callable[[str, Weight], Weight]) -> "Checkpoint":
        parts = {
            name: replace(part, tensors={key: change(key, weight) for key, weight in part.tensors.items()})
            for name, part in self.parts.items()
        }
        return replace(self, parts=parts)
