"""Choosing a model's default settings: stated facts before guesses, each with its source."""

from collections.abc import Iterator, Mapping
from typing import Any

from sdrt.declarations.settings import TYPES
from sdrt.families.base import Family
from sdrt.families.parts import with_scheduler_keys
from sdrt.sampling.defaults import Default
from sdrt.weights import catalogue
from sdrt.weights.checkpoint import Checkpoint, Part

_FOLDERS_ABOVE = 2  # from a part's file, up to the model's folder


def choose_defaults(model: Family, checkpoint: Checkpoint) -> dict[str, Default]:
    """The defaults of a loaded model. `checkpoint` is as `identify` returned it.

    In rising order of weight: the family's usual values, the catalogue's card that the model resembles, what its
    files state, and the card that it was asked for by.
    """
    layers = [
        _sourced(model.defaults, f"usual for {model.name}"),
        _matched_defaults(checkpoint),
        model.stated_defaults,
        _own_defaults(checkpoint),
    ]
    usual_schedule = Default(model.defaults.get("scheduler", "discrete"), f"usual for {model.name}")
    chosen: dict[str, Default] = {}
    for layer in layers:
        chosen |= layer
        if "sampling_method" in layer:  # a sampler does not inherit the schedule that was meant for another
            chosen["scheduler"] = layer.get("scheduler", usual_schedule)
    return chosen


def default_settings(defaults: Mapping[str, Default]) -> dict[str, Any]:
    """The values of those that are settings. The others, such as a shift or a prediction type, are only shown."""
    return {name: default.value for name, default in defaults.items() if name in TYPES}


def describe_defaults(defaults: Mapping[str, Default], asked: Mapping[str, Any], used: Mapping[str, Any]) -> str:
    """One line on the defaults that a request fell back on, grouped by source; empty if there are none.

    `asked` holds what the request gave, and `used` the settings that have a bearing on its picture.
    """
    groups: dict[str, list[str]] = {}
    for name, (value, source) in defaults.items():
        fell_back = asked.get(name) is None and used.get(name) == value
        overruled = name == "shift" and used.get("flow_shift")
        if fell_back or not (name in TYPES or overruled):
            text = f"{value:g}" if isinstance(value, float) else value
            groups.setdefault(source, []).append(f"{name} {text}")
    return "; ".join(f"{', '.join(settings)} ({source})" for source, settings in groups.items())


def with_matching_card(family: type[Family], opened: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
    """Note which published model this seems to be. A converted file has the note already."""
    if catalogue.noted_match(checkpoint.parts.get("scheduler", Part()).config):
        return checkpoint
    by_name = (catalogue.match_name(name, family.name) for name in _names(opened))
    match = next(filter(None, by_name), None) or family.likely_card(checkpoint)
    return with_scheduler_keys(checkpoint, match.note()) if match else checkpoint


def _names(checkpoint: Checkpoint) -> Iterator[str]:
    """What the model is called, the most telling name first."""
    yield checkpoint.name
    if path := checkpoint.path:
        yield path.absolute().name
        yield path.resolve().name
        yield checkpoint.repository.rpartition("/")[2]
        # A folder above may hold many models, so it counts only if it is named as a card's repository is.
        repositories = {card.repository.partition("/")[2].lower() for card in catalogue.cards()}
        for folder in path.absolute().parents[:_FOLDERS_ABOVE]:
            if folder.name.lower() in repositories:
                yield folder.name
    for part in checkpoint.parts.values():
        yield str(part.metadata.get("modelspec.title", ""))
    yield str(checkpoint.index.get("_name_or_path", "")).rpartition("/")[2]


def _matched_defaults(checkpoint: Checkpoint) -> dict[str, Default]:
    match = catalogue.noted_match(checkpoint.parts.get("scheduler", Part()).config)
    return _sourced(match.card.defaults, match.source) if match else {}


def _own_defaults(checkpoint: Checkpoint) -> dict[str, Default]:
    card = catalogue.find_card(checkpoint.name)
    from_card = card is not None and card.defaults == checkpoint.defaults
    return _sourced(checkpoint.defaults, f"from the card {checkpoint.name}" if from_card else "stored in its file")


def _sourced(values: Mapping[str, Any], source: str) -> dict[str, Default]:
    return {name: Default(value, source) for name, value in values.items()}
