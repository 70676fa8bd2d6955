"""Checking settings against their table, and completing them with defaults, before any work starts."""

import numbers
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from sdrt.declarations import spellings
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import MAX_PIXELS, MAX_PROMPT, SETTINGS, Settings
from sdrt.declarations.table import Declaration
from sdrt.errors import SettingError
from sdrt.sampling.solvers import SOLVERS

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # from bytes on the command line that are no UTF-8
_SWITCH_WORDS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}


def refuse_misspelt(name: str, known: Collection[str]) -> None:
    """Raise if `name` is not among the `known`, but is a slip for one or another tool's name for a setting.

    The error says what to write. A name that is like no setting passes, for the caller to ignore or refuse.
    """
    if name in known:
        return
    advice = spellings.advice(name, known)
    if advice:
        raise SettingError(f"there is no setting {name!r:.80}. {advice}")


def refuse_unknown(names: Collection[str], known: Collection[str]) -> None:
    """Raise for the first name that is not among the `known`."""
    for name in names:
        if name not in known:
            refuse_misspelt(name, known)
            raise SettingError(f"there is no setting {name!r:.80}; the settings are {', '.join(SETTINGS)}")


def check(asked: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that were given, as plain Python values. None counts as not given."""
    refuse_unknown(asked, [*SETTINGS, *PICTURES])
    return {name: _checked(SETTINGS[name], value) for name, value in asked.items() if value is not None}


def _checked(setting: Declaration, value: Any) -> Any:
    if setting.type is bool:
        return _checked_switch(setting.name, value)
    if setting.limits:
        return _checked_number(setting, value, *setting.limits)
    if setting.choices:
        return _checked_choice(setting, value)
    return _checked_text(setting.name, value)


def _checked_switch(name: str, value: Any) -> bool:
    """A table's cell or a form's field spells it as a word."""
    word = str(value).lower() if isinstance(value, str | int | np.bool_) else None
    if word not in _SWITCH_WORDS:
        raise SettingError(f"{name} must be true or false, got {value!r:.80}")
    return _SWITCH_WORDS[word]


def _checked_number(setting: Declaration, value: Any, least: float, most: float) -> Any:
    is_number = isinstance(value, numbers.Integral if setting.type is int else numbers.Real)
    if not is_number or not least <= value <= most:
        kind = "whole number" if setting.type is int else "number"
        raise SettingError(f"{setting.name} must be a {kind} from {least} to {most}, got {value!r:.80}")
    return setting.type(value)


def _checked_choice(setting: Declaration, value: Any) -> str:
    for choice in [*setting.choices, ""] if setting.optional else setting.choices:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    raise SettingError(f"{setting.name} must be one of {', '.join(setting.choices)}; got {value!r:.80}")


def _checked_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SettingError(f"{name} must be a string; got {value!r:.80}")
    if len(value) > MAX_PROMPT:
        raise SettingError(f"{name} has {len(value):,} characters, and the limit is {MAX_PROMPT:,}; shorten it")
    return _LONE_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)


def is_off(name: str, value: Any) -> bool:
    """Whether this value of a setting asks for nothing."""
    return SETTINGS[name].optional and (not value if isinstance(value, str) else value <= 0)


def random_seed() -> int:
    return secrets.randbits(31)


def resolve(asked: Mapping[str, Any], defaults: Mapping[str, Any], size_multiple: int) -> Settings:
    """Take what was asked for, then the model's defaults, then the table's. Round the size up to `size_multiple`."""
    usual = check({name: value for name, value in defaults.items() if name in SETTINGS})
    given = {name: value for name, value in check(asked).items() if not is_off(name, value)}
    values = usual | given

    if values.get("cfg_scale") == 0:  # how diffusers, and so the makers of Turbo models, say "no guidance"
        values["cfg_scale"] = 1.0
    if "scheduler" not in given:
        solvers_own = SOLVERS[values["sampling_method"]].schedule
        values["scheduler"] = solvers_own or usual.get("scheduler", Settings.scheduler)
    values.setdefault("sampler_rng", values.get("rng", Settings.rng))
    if values.get("seed", 0) < 0:
        values["seed"] = random_seed()
    values["width"], values["height"] = rounded_size(values["width"], values["height"], size_multiple)
    return Settings(**values)


def rounded_size(width: int, height: int, multiple: int) -> tuple[int, int]:
    """Round a size up to the next that a model can make, and refuse one that is over the limit."""
    width += -width % multiple
    height += -height % multiple
    if width * height > MAX_PIXELS:
        raise SettingError(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels")
    return width, height
