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
    stored: str = "f32"  # the type of the published weights
    variant: str = ""  # as in "fp16": the weights to download, where the repository has several


@functools.cache
def cards() -> list[Card]:
    package = Path(__file__).resolve().parent
    folder = package / "models" if (package / "models").is_dir() else package.parent / "models"  # a wheel, a checkout
    files = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in sorted(folder.glob("*.toml"))}

    def parts_of(name: str | None) -> dict[str, dict[str, Any]]:
        """`like` names a card to take the sizes from."""
        base, own = (parts_of(files[name].get("like")), files[name].get("parts", {})) if name else ({}, {})
        return {part: base.get(part, {}) | own.get(part, {}) for part in base | own}

    facts = {name: {key: x for key, x in card.items() if key not in ("like", "parts")} for name, card in files.items()}
    return [Card(name, parts=parts_of(name), **card) for name, card in facts.items()]


def find_card(name: str) -> Card | None:
    return next((card for card in cards() if name.lower() in (card.name, card.repository.lower())), None)
