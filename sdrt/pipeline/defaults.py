"""Choosing a model's default settings: stated facts before guesses, each with its source."""

from collections.abc import Mapping
from typing import Any

from sdrt.declarations.settings import SETTINGS
from sdrt.families.base import Family
from sdrt.sampling.defaults import Default
from sdrt.weights import catalogue
from sdrt.weights.checkpoint import Checkpoint


def choose_defaults(model: Family, checkpoint: Checkpoint) -> dict[str, Default]:
    """Choose the defaults of a loaded model. `checkpoint` is as `identify` returned it.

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
    """Take the values of those that are settings. The others, such as a shift or a prediction type, are only shown."""
    return {name: default.value for name, default in defaults.items() if name in SETTINGS}


def describe_defaults(defaults: Mapping[str, Default], asked: Mapping[str, Any], used: Mapping[str, Any]) -> str:
    """Write one line on the defaults that a request fell back on, grouped by source; empty if there are none.

    `asked` holds what the request gave, and `used` the settings that have a bearing on its picture.
    """
    groups: dict[str, list[str]] = {}
    for name, (value, source) in defaults.items():
        fell_back = asked.get(name) is None and used.get(name) == value
        overruled = name == "shift" and used.get("flow_shift")
        if fell_back or not (name in SETTINGS or overruled):
            text = f"{value:g}" if isinstance(value, float) else value
            groups.setdefault(source, []).append(f"{name} {text}")
    return "; ".join(f"{', '.join(settings)} ({source})" for source, settings in groups.items())


def _matched_defaults(checkpoint: Checkpoint) -> dict[str, Default]:
    match = catalogue.noted_match(checkpoint.part("scheduler").config)
    return _sourced(match.card.defaults, match.source) if match else {}


def _own_defaults(checkpoint: Checkpoint) -> dict[str, Default]:
    card = catalogue.find_card(checkpoint.name)
    from_card = card is not None and card.defaults == checkpoint.defaults
    return _sourced(checkpoint.defaults, f"from the card {checkpoint.name}" if from_card else "stored in its file")


def _sourced(values: Mapping[str, Any], source: str) -> dict[str, Default]:
    return {name: Default(value, source) for name, value in values.items()}
