"""The "parameters" text that A1111 writes and many tools read."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

SAMPLERS = {
    "euler": "Euler",
    "euler_a": "Euler a",
    "heun": "Heun",
    "dpm2": "DPM2",
    "dpm++2m": "DPM++ 2M",
    "dpm++2s_a": "DPM++ 2S a",
    "dpm++2m_sde": "DPM++ 2M SDE",
    "lcm": "LCM",
    "ddim_trailing": "DDIM",
    "ddim": "DDIM",  # a label is read as the first that has it
}
SCHEDULES = {
    "discrete": "Uniform",
    "karras": "Karras",
    "exponential": "Exponential",
    "simple": "Simple",
    "sgm_uniform": "SGM Uniform",
}
# The schedule that A1111 calls Automatic is the sampler's own, if it has one, and otherwise the model's.
_AUTOMATIC = {"dpm++2m": "karras", "dpm++2s_a": "karras", "dpm2": "karras", "dpm++2m_sde": "exponential"}
_GENERATORS = {"cuda": "NV", "cpu": "CPU"}
_PLAIN = {
    "steps": "Steps",
    "cfg_scale": "CFG scale",
    "seed": "Seed",
    "strength": "Denoising strength",
    "clip_skip": "Clip skip",
}
_PAIR = re.compile(r'\s*(\w[\w /-]*):\s*("(?:\\.|[^\\"])*"|[^,]*)(?:,|$)')
_NEGATIVE = "Negative prompt:"


def parameters_text(settings: Mapping[str, Any], model: str, version: str) -> str:
    pairs = {
        "Steps": settings["steps"],
        "Sampler": SAMPLERS[settings["sampling_method"]],
        "Schedule type": SCHEDULES.get(settings["scheduler"], settings["scheduler"]),
        **{label: settings[name] for name, label in _PLAIN.items() if name in settings},
        "Size": f"{settings['width']}x{settings['height']}",
        "Model": model,
        "RNG": _GENERATORS.get(settings["rng"], settings["rng"]),
        "Version": f"sdrt {version}",
    }
    negative = [f"{_NEGATIVE} {settings['negative_prompt']}"] if settings["negative_prompt"] else []
    return "\n".join([settings["prompt"], *negative, ", ".join(f"{key}: {_quoted(x)}" for key, x in pairs.items())])


def _quoted(value: Any) -> str:
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return json.dumps(text, ensure_ascii=False) if re.search(r'[,:\n"]', text) else text


def parse_parameters(text: str) -> dict[str, Any]:
    """Our names and values, as far as the text has them. It may also be in stable-diffusion.cpp's form."""
    *lines, last = text.strip().replace("\r\n", "\n").split("\n")
    pairs = dict(_PAIR.findall(last.partition(", SDCPP:")[0]))
    if len(pairs) < 3:
        lines, pairs = [*lines, last], {}
    for key, value in pairs.items():
        with contextlib.suppress(ValueError):
            pairs[key] = json.loads(value) if value.startswith('"') else value.strip()
    prompt, _, negative = "\n".join(["", *lines]).partition(f"\n{_NEGATIVE}")
    found = {"model": pairs.get("Model"), "prompt": prompt.strip(), "negative_prompt": negative.strip()}
    found |= {name: pairs.get(label) for name, label in _PLAIN.items()}
    found["width"], _, found["height"] = pairs.get("Size", "").partition("x")

    found |= sampling(pairs.get("Sampler"), pairs.get("Schedule type"))
    found["rng"] = _ours(pairs.get("RNG", "").replace("GPU", "NV"), _GENERATORS)
    return {name: value for name, value in found.items() if value}


def sampling(sampler: Any, schedule: Any) -> dict[str, str]:
    """Our sampling_method and scheduler, where these say. Names that are not A1111's are passed on."""
    sampler, schedule = str(sampler or ""), str(schedule or "")
    start, _, end = sampler.rpartition(" ")
    if end.lower() in (*SCHEDULES, "lcm") and start:  # as in "DPM++ 2M Karras"
        sampler, schedule = start, end
    method = _ours(sampler, SAMPLERS)
    if schedule.lower() == "automatic":
        schedule = _AUTOMATIC.get(method, "")
    elif schedule.lower() in ("normal", "default"):
        schedule = ""
    found = {"sampling_method": method, "scheduler": _ours(schedule, SCHEDULES).lower()}
    return {name: value for name, value in found.items() if value}


def _ours(label: str, labels: Mapping[str, str]) -> str:
    if label in labels:
        return label
    return next((name for name, theirs in labels.items() if theirs.lower() == label.lower()), label)
