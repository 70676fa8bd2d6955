"""The "parameters" text that A1111 writes and many tools read: its names for things, and writing it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from sdrt.declarations.parts import MODEL_OPTIONS, PARTS
from sdrt.declarations.settings import SETTINGS
from sdrt.declarations.table import as_text
from sdrt.sampling import schedules
from sdrt.sampling.solvers import SOLVERS

SCHEDULES = {
    "sgm_uniform": "SGM Uniform",
    "discrete": "Uniform",
    "karras": "Karras",
    "exponential": "Exponential",
    "simple": "Simple",
    "normal": "Uniform",
    "beta": "Beta",
    "kl_optimal": "KL Optimal",
    "ays": "Align Your Steps",
    "gits": "Align Your Steps GITS",
}
GENERATORS = {"cuda": "NV", "cpu": "CPU"}
LABELS = {name: declared.a1111_label for name, declared in (SETTINGS | MODEL_OPTIONS).items() if declared.a1111_label}
SWITCHES = {"invert_mask": ("Mask mode", "Inpaint not masked"), "only_masked": ("Inpaint area", "Only masked")}
UPSCALER = "Postprocess upscaler"
ADD_ON_LABELS = {
    "control_net": "Control models",
    "ip_adapter": "IP-Adapter",
    "ad_model": "ADetailer model",
    "photo_maker": "PhotoMaker",
    "pulid_weights": "PuLID",
    "taesd": "VAE Decoder",
    "upscale_model": UPSCALER,
}
NEGATIVE = "Negative prompt:"
HIRES_SIZE = "Hires resize"


def sampler_labels() -> dict[str, str]:
    """Map the name of each of our solvers to A1111's."""
    return {name: solver.a1111_name or name for name, solver in SOLVERS.items()}


def parameters_text(settings: Mapping[str, Any], model: str, version: str) -> str:
    """Write a picture's recorded arguments as A1111 would."""
    labelled = dict(settings)
    if "hires_denoising_strength" in settings and "strength" not in settings:  # there, one label serves for both
        labelled["strength"] = labelled.pop("hires_denoising_strength")
    schedule = settings.get("scheduler", "")
    pairs = {
        "Steps": settings["steps"],
        "Sampler": sampler_labels()[settings["sampling_method"]],
        "Schedule type": SCHEDULES.get(schedule, schedule),
        **{label: labelled[name] for name, label in LABELS.items() if name in labelled},
        **dict(pair for name, pair in SWITCHES.items() if name in settings),
        "Size": f"{settings['width']}x{settings['height']}",
    }
    if "hires_width" in settings or "hires_height" in settings:
        pairs[HIRES_SIZE] = f"{settings.get('hires_width', 0)}x{settings.get('hires_height', 0)}"
    parts = [settings[name] for name in PARTS if name in settings and name not in ("vae", "tokenizer")]
    pairs |= {"Model": model, "VAE": settings.get("vae", "")}
    pairs |= {f"Module {number}": part for number, part in enumerate(parts, 1)}  # as Forge lists them
    pairs |= {label: settings.get(name, "") for name, label in ADD_ON_LABELS.items()}
    pairs |= {"RNG": GENERATORS.get(settings["rng"], settings["rng"]), "Version": f"sdrt {version}"}

    lines = [settings["prompt"]]
    if settings["negative_prompt"]:
        lines.append(f"{NEGATIVE} {settings['negative_prompt']}")
    lines.append(", ".join(f"{label}: {quoted(value)}" for label, value in pairs.items() if value != ""))
    return "\n".join(lines)


def quoted(value: Any) -> str:
    text = str(value).removesuffix(".0") if isinstance(value, float) else as_text(value)
    return json.dumps(text, ensure_ascii=False) if re.search(r'[,:\n"]', text) else text


def sampling(sampler: Any, schedule: Any) -> dict[str, str]:
    """Read our sampling_method and scheduler, where these say. Names that are not A1111's are passed on."""
    sampler = str(sampler or "")
    schedule = str(schedule or "")
    for ending in (*SCHEDULES.values(), *schedules.SCHEDULES):  # as in "DPM++ 2M Karras"
        if sampler.lower().endswith(f" {ending.lower()}") and sampler not in sampler_labels().values():
            sampler = sampler[: -len(ending) - 1]
            schedule = ending
    method = ours(sampler, sampler_labels())
    if schedule.lower() == "automatic":
        schedule = SOLVERS[method].a1111_schedule if method in SOLVERS else ""
    elif schedule.lower() in ("normal", "default"):  # SillyTavern sends the first unless it is told otherwise
        schedule = ""
    found = {"sampling_method": method, "scheduler": ours(schedule, SCHEDULES).lower()}
    return {name: value for name, value in found.items() if value}


def ours(label: str, labels: Mapping[str, str]) -> str:
    """Find our name for a label, or else return it as it is."""
    if label in labels:
        return label
    return next((name for name, theirs in labels.items() if theirs.lower() == label.lower()), label)
