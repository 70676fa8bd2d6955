"""Checking settings against their table, and completing them with defaults, before any work starts."""

import contextlib
import itertools
import numbers
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from sdrt.declarations import spellings
from sdrt.declarations.limits import MAX_LIST, MAX_PIXELS, MAX_PROMPT
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS, Settings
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
    return _checked_list(setting, value) if setting.is_list else _checked_item(setting, value)


def from_text(declared: Declaration, text: str) -> Any:
    """Check one value that is spelt as text."""
    items = _items_of(text, declared.item_type)
    return _checked_item(declared, items[0] if len(items) == 1 else text)


def _checked_list(setting: Declaration, value: Any) -> list[Any]:
    """Take one value, a list, or text such as "7,8,9" or "[7, 8, 9]"."""
    if isinstance(value, str):
        value = _items_of(value, setting.item_type)
    items = list(value) if isinstance(value, list | tuple) or np.ndim(value) else [value]
    if len(items) > MAX_LIST or (items and setting.lengths and len(items) not in setting.lengths):
        allowed = " or ".join(map(str, setting.lengths)) or f"up to {MAX_LIST:,}"
        raise SettingError(f"{setting.name} takes {allowed} values, with commas between them; got {len(items):,}")
    return [_checked_item(setting, item) for item in items]


def _items_of(text: str, kind: Any) -> list[Any]:
    """Split text at its commas. What should be a number and is none stays as it is, to be refused."""
    is_numeric = kind in (int, float)
    words = re.split(r"[,\s]", text.strip("[]() ")) if is_numeric else text.split(",")
    items: list[Any] = [word.strip() for word in words if word.strip()]
    with contextlib.suppress(ValueError):
        items = list(map(kind, items)) if is_numeric else items
    return items


def _checked_item(setting: Declaration, value: Any) -> Any:
    if setting.item_type is bool:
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
    is_number = isinstance(value, numbers.Integral if setting.item_type is int else numbers.Real)
    if not is_number or not least <= value <= most:
        kind = "whole number" if setting.item_type is int else "number"
        raise SettingError(f"{setting.name} must be a {kind} from {least} to {most}, got {value!r:.80}")
    return setting.item_type(value)


def _checked_choice(setting: Declaration, value: Any) -> str:
    for choice in [*setting.choices, ""] if setting.optional else setting.choices:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    if setting.takes_other_values and value:
        return _checked_text(setting.name, value)
    raise SettingError(f"{setting.name} must be one of {', '.join(setting.choices)}; got {value!r:.80}")


def _checked_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SettingError(f"{name} must be a string; got {value!r:.80}")
    if len(value) > MAX_PROMPT:
        raise SettingError(f"{name} has {len(value):,} characters, and the limit is {MAX_PROMPT:,}; shorten it")
    return _LONE_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)


def is_off(name: str, value: Any) -> bool:
    """Whether this value of a setting asks for nothing."""
    if value is None or SETTINGS[name].is_list:
        return not value or (SETTINGS[name].item_type is bool and not any(value))
    return SETTINGS[name].optional and (not value if isinstance(value, str) else value <= 0)


def random_seed() -> int:
    return secrets.randbits(31)


def resolve(asked: Mapping[str, Any], defaults: Mapping[str, Any], size_multiple: int) -> Settings:
    """Take what was asked for, then the model's defaults, then the table's. Round the size up to `size_multiple`."""
    usual = check({name: value for name, value in defaults.items() if name in SETTINGS})
    given = {name: value for name, value in check(asked).items() if not is_off(name, value)}
    if "cfg_scale" in given:  # which is then for both experts
        usual.pop("high_noise_cfg_scale", None)
    values = usual | given

    if values.get("cfg_scale") == 0:  # how diffusers, and so the makers of Turbo models, say "no guidance"
        values["cfg_scale"] = 1.0
    if "scheduler" not in given:
        solvers_own = SOLVERS[values["sampling_method"]].schedule
        values["scheduler"] = solvers_own or usual.get("scheduler", Settings.scheduler)
    values.setdefault("sampler_rng", values.get("rng", Settings.rng))
    for seed in ("seed", "variation_seed"):
        if values.get(seed, 0) < 0:
            values[seed] = random_seed()
    for prefix in ("", "hires_"):
        if sigmas := values.get(f"{prefix}sigmas"):
            values[f"{prefix}steps"] = _steps_between(f"{prefix}sigmas", sigmas)
    if any(values.get("outpaint", ())) and "strength" not in given:
        values["strength"] = 1.0
    values["width"], values["height"] = rounded_size(values["width"], values["height"], size_multiple)
    return Settings(**values)


def _steps_between(name: str, sigmas: list[float]) -> int:
    """Check a list of noise levels, which may or may not end in 0, and count its steps."""
    count = len(sigmas) - (sigmas[-1] == 0)
    if not 0 < count < MAX_LIST or any(later >= earlier for earlier, later in itertools.pairwise(sigmas)):
        raise SettingError(f"{name} must fall from each value to the next, as in 14.6,3.2,0.9,0; got {sigmas!r:.80}")
    return count


def rounded_size(width: int, height: int, multiple: int) -> tuple[int, int]:
    """Round a size up to the next that a model can make, and refuse one that is over the limit."""
    width += -width % multiple
    height += -height % multiple
    if width * height > MAX_PIXELS:
        raise SettingError(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels")
    return width, height
