"""The cards in models/: what sdrt knows about published models without downloading them."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Card:
    name: str
    description: str
    family: str
    repository: str
    defaults: dict[str, Any]
    parts: dict[str, dict[str, Any]]  # the published configuration, for benchmarks on random weights


@functools.cache
def cards() -> list[Card]:
    package = Path(__file__).resolve().parent
    folder = package / "models" if (package / "models").is_dir() else package.parent / "models"  # a wheel, a checkout
    return [Card(path.stem, **tomllib.loads(path.read_text("utf-8"))) for path in sorted(folder.glob("*.toml"))]


def find_card(name: str) -> Card | None:
    return next((card for card in cards() if name.lower() in (card.name, card.repository.lower())), None)
