"""The "parameters" text that A1111 writes and many tools read."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from sdrt.declarations.parts import MODEL_OPTIONS
from sdrt.declarations.settings import SETTINGS
from sdrt.sampling.solvers import SOLVERS

SCHEDULES = {
    "discrete": "Uniform",
    "karras": "Karras",
    "exponential": "Exponential",
    "simple": "Simple",
    "sgm_uniform": "SGM Uniform",
}
_GENERATORS = {"cuda": "NV", "cpu": "CPU"}
_LABELS = {name: declared.a1111_label for name, declared in (SETTINGS | MODEL_OPTIONS).items() if declared.a1111_label}
_PAIR = re.compile(r'\s*(\w[\w /-]*):\s*("(?:\\.|[^\\"])*"|[^,]*)(?:,|$)')
_NEGATIVE = "Negative prompt:"
_HIRES_SIZE = "Hires resize"


def sampler_labels() -> dict[str, str]:
    """Map the name of each of our solvers to A1111's."""
    return {name: solver.a1111_name or name for name, solver in SOLVERS.items()}


def parameters_text(settings: Mapping[str, Any], model: str, version: str) -> str:
    """Write a picture's recorded arguments as A1111 would."""
    labelled = dict(settings)
    if "hires" in settings and "strength" not in settings:  # there, one label serves for both
        labelled["strength"] = labelled.pop("hires_denoising_strength")
    pairs = {
        "Steps": settings["steps"],
        "Sampler": sampler_labels()[settings["sampling_method"]],
        "Schedule type": SCHEDULES.get(settings["scheduler"], settings["scheduler"]),
        **{label: labelled[name] for name, label in _LABELS.items() if name in labelled},
        "Size": f"{settings['width']}x{settings['height']}",
    }
    if "hires_width" in settings or "hires_height" in settings:
        pairs[_HIRES_SIZE] = f"{settings.get('hires_width', 0)}x{settings.get('hires_height', 0)}"
    pairs |= {"Model": model, "RNG": _GENERATORS.get(settings["rng"], settings["rng"]), "Version": f"sdrt {version}"}

    lines = [settings["prompt"]]
    if settings["negative_prompt"]:
        lines.append(f"{_NEGATIVE} {settings['negative_prompt']}")
    lines.append(", ".join(f"{label}: {_quoted(value)}" for label, value in pairs.items()))
    return "\n".join(lines)


def _quoted(value: Any) -> str:
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return json.dumps(text, ensure_ascii=False) if re.search(r'[,:\n"]', text) else text


def parse_parameters(text: str) -> dict[str, Any]:
    """Read our names and values, as far as the text has them. It may also be in stable-diffusion.cpp's form."""
    *lines, last = text.strip().replace("\r\n", "\n").split("\n")
    pairs = _pairs(last)
    if len(pairs) < 3:  # the last line is part of a prompt
        lines.append(last)
        pairs = {}
    prompt, _, negative = "\n".join(["", *lines]).partition(f"\n{_NEGATIVE}")
    width, _, height = pairs.get("Size", "").partition("x")

    found = {"model": pairs.get("Model"), "prompt": prompt.strip(), "negative_prompt": negative.strip()}
    found |= {name: pairs.get(label) for name, label in _LABELS.items()}
    found |= {"width": width, "height": height}
    found |= sampling(pairs.get("Sampler"), pairs.get("Schedule type"))
    found["rng"] = _ours(pairs.get("RNG", "").replace("GPU", "NV"), _GENERATORS)
    if _HIRES_SIZE in pairs or found["hires_scale"]:
        found |= _hires(found, pairs)
    return {name: value for name, value in found.items() if value}


def _pairs(line: str) -> dict[str, str]:
    pairs = dict(_PAIR.findall(line.partition(", SDCPP:")[0]))
    for label, value in pairs.items():
        with contextlib.suppress(ValueError):
            pairs[label] = json.loads(value) if value.startswith('"') else value.strip()
    return pairs


def _hires(found: Mapping[str, Any], pairs: Mapping[str, str]) -> dict[str, Any]:
    """Read what the labels of hires fix mean together."""
    width, _, height = pairs.get(_HIRES_SIZE, "").partition("x")
    hires = {"hires": True, "hires_width": width.lstrip("0"), "hires_height": height.lstrip("0")}
    if "Hires scale" in pairs:  # stable-diffusion.cpp has the upscaler's name under A1111's label for the scale
        hires |= {
            "hires_scale": pairs["Hires scale"],
            "hires_upscaler": found["hires_upscaler"] or found["hires_scale"],
        }
    if not found["hires_denoising_strength"]:
        hires |= {"hires_denoising_strength": found["strength"], "strength": None}
    return hires


def sampling(sampler: Any, schedule: Any) -> dict[str, str]:
    """Read our sampling_method and scheduler, where these say. Names that are not A1111's are passed on."""
    sampler = str(sampler or "")
    schedule = str(schedule or "")
    start, _, last_word = sampler.rpartition(" ")
    if last_word.lower() in (*SCHEDULES, "lcm") and start:  # as in "DPM++ 2M Karras"
        sampler = start
        schedule = last_word
    method = _ours(sampler, sampler_labels())
    if schedule.lower() == "automatic":
        schedule = SOLVERS[method].a1111_schedule if method in SOLVERS else ""
    elif schedule.lower() in ("normal", "default"):
        schedule = ""
    found = {"sampling_method": method, "scheduler": _ours(schedule, SCHEDULES).lower()}
    return {name: value for name, value in found.items() if value}


def _ours(label: str, labels: Mapping[str, str]) -> str:
    """Find our name for a label, or else return it as it is."""
    if label in labels:
        return label
    return next((name for name, theirs in labels.items() if theirs.lower() == label.lower()), label)
