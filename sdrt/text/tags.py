"""`<lora:name:strength>` in a prompt."""

import math
import re

from sdrt.errors import SettingError

_TAG = re.compile(r"<(?:lora|lyco):([^<>]*)>")


def split_lora_tags(prompt: str) -> tuple[str, dict[str, float]]:
    """The prompt without its tags, and each LoRA's strength. The strengths of one that is named twice add up."""
    strengths: dict[str, float] = {}
    for found in _TAG.finditer(prompt):
        name, colon, number = found[1].partition(":")
        try:
            strength = float(number) if colon else 1.0
        except ValueError:
            strength = math.nan
        if not math.isfinite(strength) or not name.strip():
            raise SettingError(f"{found[0]} needs a name and one number, as in <lora:name:0.8>")
        strengths[name.strip()] = strengths.get(name.strip(), 0) + strength
    return _TAG.sub("", prompt), strengths
