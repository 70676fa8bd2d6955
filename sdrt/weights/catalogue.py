"""The cards in models/: what sdrt knows about published models without downloading them."""

import functools
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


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
    named: str = "(?!)"  # a pattern for the names of its files and folders, as lower-case words between spaces


class Match(NamedTuple):
    """A card that a model resembles."""

    card: Card
    reason: str  # as in "its name"

    @property
    def source(self) -> str:
        return f"from the card {self.card.name}, going by {self.reason}"

    def note(self) -> dict[str, str]:
        """The keys that record this match in a configuration."""
        return {"sdrt_card": self.card.name, "sdrt_card_reason": self.reason}


@functools.cache
def cards() -> list[Card]:
    package = Path(__file__).resolve().parents[1]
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


def match_name(name: str, family: str) -> Match | None:
    """The family's card that a file or folder of this name seems to hold."""
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)).lower()
    matching = (card for card in cards() if card.family == family and re.search(card.named, words))
    return next((Match(card, "its name") for card in matching), None)


def match_card(name: str, reason: str) -> Match | None:
    card = find_card(name)
    return Match(card, reason) if card else None


def noted_match(config: Mapping[str, Any]) -> Match | None:
    """What `Match.note` recorded."""
    return match_card(str(config.get("sdrt_card")), str(config.get("sdrt_card_reason"))[:80])
