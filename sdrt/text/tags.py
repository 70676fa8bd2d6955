"""`<lora:name:strength>` in a prompt, and the other tags that look like it."""

import math
import re
from typing import NamedTuple

from sdrt.errors import SettingError

MAX_STRENGTH = 1000

_TAG = re.compile(r"<\s*+(?P<kind>[A-Za-z]\w*+)\s*+:(?!//)(?P<body>[^<>]*+)(?P<end>>?)")
_NAME_AND_NUMBER = re.compile(r"[^\W\d][^:]*+:\s*+[+-]?[\d.]++\s*+")
_LORA_KINDS = ("lora", "lyco")
_UNSUPPORTED_KINDS = ("hypernet", "hypernetwork", "lycoris", "locon", "loha", "lokr", "dora", "embed", "embedding")


class Strengths(NamedTuple):
    text: float  # on the text encoders
    denoiser: float


def split_lora_tags(prompt: str, syntax: str = "literal") -> tuple[str, dict[str, Strengths]]:
    """Take the LoRA tags out of a prompt, and return what is left and each LoRA's strengths.

    The strengths of one that is named twice add up.
    """
    loras: dict[str, Strengths] = {}

    def take_out(tag: re.Match[str]) -> str:
        if not _is_tag(tag, syntax):
            return tag[0]
        if not tag["end"]:
            raise SettingError(f"the tag {tag[0]!r:.80} is not closed. End it with >, as in <lora:name:0.8>.")
        if tag["kind"].lower() not in _LORA_KINDS:
            raise SettingError(f"sdrt has no tag like {tag[0]!r:.80}. Remove it; a LoRA's is <lora:name:0.8>.")
        name, strengths = _read_lora(tag)
        earlier = loras.get(name, Strengths(0, 0))
        loras[name] = Strengths(earlier.text + strengths.text, earlier.denoiser + strengths.denoiser)
        return ""

    return _TAG.sub(take_out, prompt), loras


def _is_tag(tag: re.Match[str], syntax: str) -> bool:
    """Tell a tag from text that looks like one.

    A1111 takes any <kind:...> for a tag. In prose, <svg:rect> is text, and <kind:name:1> is not.
    """
    if tag["kind"].lower() in _LORA_KINDS + _UNSUPPORTED_KINDS:
        return True
    if not tag["end"] or syntax == "literal":
        return False
    return syntax == "a1111" or bool(_NAME_AND_NUMBER.fullmatch(tag["body"]))


def _read_lora(tag: re.Match[str]) -> tuple[str, Strengths]:
    """Read a tag's name and strengths.

    As in A1111, the first number is the text encoders', and the denoiser's too unless a second
    follows.
    """
    name, *arguments = (part.strip() for part in tag["body"].split(":"))
    numbers: dict[str, float] = {}
    positional_keys = ["te", "unet"]
    for argument in arguments:
        key, _, value = argument.rpartition("=")
        key = key.strip()
        if not key and positional_keys:
            key = positional_keys.pop(0)
        numbers[key] = _float_or_nan(value)
    understood = len(numbers) == len(arguments) and numbers.keys() <= {"te", "unet"}
    in_range = all(abs(number) <= MAX_STRENGTH for number in numbers.values())
    if not (name and understood and in_range):
        raise SettingError(
            f"{tag[0]!r:.80} needs a name and one number, as in <lora:name:0.8>, or two, for the text encoder and "
            f"the denoiser, as in <lora:name:0.8:0.5>. They can be from -{MAX_STRENGTH} to {MAX_STRENGTH}."
        )
    text = numbers.get("te", 1.0)
    return name, Strengths(text, numbers.get("unet", text))


def _float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
