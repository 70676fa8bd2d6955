"""The cards in sdrt/models/: what is known of published models without downloading them."""

import functools
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")  # also within CamelCase


@dataclass(frozen=True)
class Card:
    """One published model: where to download it, and its default settings."""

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
        """Return the keys that record this match in a configuration."""
        return {"sdrt_card": self.card.name, "sdrt_card_reason": self.reason}


@functools.cache
def cards() -> list[Card]:
    """Read every card, in the order of their file names."""
    contents = {}
    for file in sorted(resources.files("sdrt").joinpath("models").iterdir(), key=lambda file: file.name):
        if file.name.endswith(".toml"):
            contents[file.name.removesuffix(".toml")] = tomllib.loads(file.read_text("utf-8"))

    result = []
    for name, content in contents.items():
        fields = {key: value for key, value in content.items() if key not in ("like", "parts")}
        result.append(Card(name, parts=_parts_of(name, contents), **fields))
    return result


def _parts_of(name: str, contents: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return a card's configurations, on top of those of the card that its `like` names."""
    content = contents[name]
    inherited = _parts_of(content["like"], contents) if "like" in content else {}
    own = content.get("parts", {})
    return {part: inherited.get(part, {}) | own.get(part, {}) for part in inherited | own}


def find_card(name: str) -> Card | None:
    """Find a card by its name or its repository, in any letter case."""
    for card in cards():
        if name.lower() in (card.name, card.repository.lower()):
            return card
    return None


def match_name(name: str, family: str) -> Match | None:
    """Find the family's card that a file or folder of this name seems to hold."""
    words = " ".join(_WORD.findall(name)).lower()
    for card in cards():
        if card.family == family and re.search(card.named, words):
            return Match(card, "its name")
    return None


def match_card(name: str, reason: str) -> Match | None:
    """Pair the card of this name, if there is one, with the reason for choosing it."""
    card = find_card(name)
    return Match(card, reason) if card else None


def nearest_card(family: str, configs: Mapping[str, Mapping[str, Any]]) -> Card | None:
    """Find the card of a model with these parts: the one noted, or else the family's whose sizes differ least."""

    def differences(card: Card) -> int:
        sizes = [(configs.get(part, {}), key, x) for part, config in card.parts.items() for key, x in config.items()]
        return sum(config.get(key, value) != value for config, key, value in sizes)

    match = noted_match(configs.get("scheduler", {}))
    return match.card if match else min((x for x in cards() if x.family == family), key=differences, default=None)


def noted_match(config: Mapping[str, Any]) -> Match | None:
    """Read back what `Match.note` recorded."""
    return match_card(str(config.get("sdrt_card")), str(config.get("sdrt_card_reason"))[:80])
