"""Reading the "parameters" text of A1111, its forks and stable-diffusion.cpp. Each pair is carried over or listed."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

from sdrt.declarations import checking
from sdrt.declarations.detail_options import DETAIL_KEYS
from sdrt.declarations.settings import SETTINGS, Settings
from sdrt.errors import SettingError
from sdrt.pictures import a1111

_PAIR = re.compile(r'\s*(\w[\w /+-]*):\s*("(?:\\.|[^\\"])*"|\[[^][]*\]|[^,]*)(?:,|$)')
_OTHER_LABELS = {
    "Custom Sigmas": "sigmas",
    "Hires custom sigmas": "hires_sigmas",
    "Guidance": "guidance",
    "Eta DDIM": "eta",
    "Unet": "model",
    "VAE": "vae",
}
_HARMLESS = re.compile(
    r"(?i).*hash(es)?|version|user|created date|(negative )?template|civitai .*|batch (size|pos)|app|backend|operations"
)
_PLAIN_VALUES = ("", "None", "Automatic", "False", "Original", "Whole picture", "Inpaint masked", "-1x-1", "0x0", "0")
# Forge and stable-diffusion.cpp list a model's parts by their files' names alone.
_PART_NAMES = {
    "vae": r"vae|^ae\b",
    "clip_g": r"clip.?g",
    "clip_l": r"clip|vit.?l",
    "t5xxl": r"t5",
    "llm_vision": r"mmproj",
    "llm": r"qwen|mistral",
}


def parse_parameters(text: str) -> dict[str, Any]:
    """Read our names and values. `left_out` lists what would have changed the picture, and has no place here."""
    *lines, last = text.strip().replace("\r\n", "\n").split("\nTemplate: ")[0].split("\n")
    listed = _pairs(last.partition(", SDCPP:")[0])
    if len(listed) < 3:  # the last line is part of a prompt
        lines.append(last)
        listed = []
    prompt, _, negative = "\n".join(["", *lines]).partition(f"\n{a1111.NEGATIVE}")
    found: dict[str, Any] = {"prompt": prompt.strip(), "negative_prompt": negative.strip()}

    # Each reader takes the pairs that it has read out of these.
    pairs = {label: value for label, value in listed if not _take_part(label, value, found)}
    if pairs.get("Version") == "stable-diffusion.cpp":
        _drop_its_defaults(pairs, is_recent="SDCPP:" in last)
    for label, name in (
        _OTHER_LABELS | {label: name for name, label in (a1111.LABELS | a1111.ADD_ON_LABELS).items()}
    ).items():
        if value := pairs.pop(label, ""):
            found[name] = value
    found["model"] = pairs.pop("Model", "") or found.get("model")
    found["width"], _, found["height"] = pairs.pop("Size", "").partition("x")
    found |= a1111.sampling(pairs.pop("Sampler", ""), pairs.pop("Schedule type", ""))
    for label, name in (("RNG", "rng"), ("Sampler RNG", "sampler_rng")):
        found[name] = a1111.ours(pairs.pop(label, "").replace("GPU", "NV"), a1111.GENERATORS)
    for name, (label, value) in a1111.SWITCHES.items():
        if pairs.get(label) == value:
            found[name] = bool(pairs.pop(label))
    found["masked_content"] = found.get("masked_content", "").removeprefix("latent ")
    found["control_net"] = list(filter(None, found.get("control_net", "").split(",")))
    found["refiner"] = found.get("refiner", "").partition(" [")[0]
    _read_hires(pairs, found)
    _read_control_nets(pairs, found)
    _read_adetailer(pairs, found)

    left_out = [f"{label}: {value}" for label, value in pairs.items() if not _is_plain(label, value)]
    found = {name: value for name, value in found.items() if value}
    for name in [name for name in found if name in SETTINGS and not _is_usable(name, found[name])]:
        left_out.append(f"{name}: {found.pop(name)}")
    return found | ({"left_out": left_out} if left_out else {})


def _pairs(line: str) -> list[tuple[str, str]]:
    pairs = []
    for label, value in _PAIR.findall(line):
        with contextlib.suppress(ValueError):
            value = json.loads(value) if value.startswith('"') else value.strip()
        pairs.append((label, value))
    return pairs


def _take_part(label: str, value: str, found: dict[str, Any]) -> bool:
    if not re.fullmatch(r"TE|Module \d+", label):
        return False
    name = next((name for name, pattern in _PART_NAMES.items() if re.search(pattern, value.lower())), None)
    if name:
        found[name] = value
    return bool(name)


def _drop_its_defaults(pairs: dict[str, str], is_recent: bool) -> None:
    """stable-diffusion.cpp writes these for every picture. Its early versions wrote an eta that few samplers read."""
    if _number(pairs.get("Guidance")) == Settings.guidance:
        del pairs["Guidance"]
    if pairs.get("Eta") == "inf" or (_number(pairs.get("Eta")) == 0 and not is_recent):
        del pairs["Eta"]


def _read_hires(pairs: dict[str, str], found: dict[str, Any]) -> None:
    """Read what the labels of hires fix mean together."""
    if a1111.HIRES_SIZE not in pairs and "hires_scale" not in found:
        return
    width, _, height = pairs.pop(a1111.HIRES_SIZE, "").partition("x")
    found |= {"hires": True, "hires_width": width.lstrip("0"), "hires_height": height.lstrip("0")}
    if "Hires scale" in pairs:  # stable-diffusion.cpp has the upscaler's name under A1111's label for the scale
        found.setdefault("hires_upscaler", found.get("hires_scale"))
        found["hires_scale"] = pairs.pop("Hires scale")
    if "hires_denoising_strength" not in found:
        found["hires_denoising_strength"] = found.pop("strength", None)
    for label, name in (("Hires CFG Scale", "cfg_scale"), ("Hires Distilled CFG Scale", "guidance")):
        if label in pairs and _number(pairs[label]) == _number(found.get(name)):
            del pairs[label]


def _read_control_nets(pairs: dict[str, str], found: dict[str, Any]) -> None:
    """Read the units of A1111's extension. A preprocessor other than Canny is for the user to run."""
    labels = [label for label in pairs if re.fullmatch(r"ControlNet( \d+)?", label)]
    units = [dict(_pairs(pairs.pop(label))) for label in labels]
    if not units:
        return
    modules = [unit.get("Module") or unit.get("preprocessor", "None") for unit in units]
    found["control_net"] = [(unit.get("Model") or unit.get("model", "")).partition(" [")[0] for unit in units]
    found["control_strength"] = ",".join(unit.get("Weight") or unit.get("weight", "1") for unit in units)
    found["control_start"] = ",".join(unit.get("Guidance Start", "0") for unit in units)
    found["control_end"] = ",".join(unit.get("Guidance End", "1") for unit in units)
    if "canny" in modules:
        found["canny"] = ",".join(str(module == "canny") for module in modules)
    for label, module, unit in zip(labels, modules, units, strict=True):
        pairs[f"{label} preprocessor"] = "" if module in ("canny", "none") else module
        pairs[f"{label} mode"] = (
            "" if "balanced" in unit.get("Control Mode", "balanced").lower() else unit["Control Mode"]
        )


def _read_adetailer(pairs: dict[str, str], found: dict[str, Any]) -> None:
    """Read the options of the extension's first unit."""
    labels = {f"ADetailer {key.replace('_', ' ')}": key for key in DETAIL_KEYS}
    options = [f"{key}={pairs.pop(label)}" for label, key in labels.items() if label in pairs]
    found.setdefault("extra_ad_args", ",".join(options))
    pairs.pop("ADetailer version", None)
    for label in ("inpaint only masked", "use inpaint width height", "use separate steps"):
        if pairs.get(f"ADetailer {label}") == "True":
            del pairs[f"ADetailer {label}"]


def _is_plain(label: str, value: str) -> bool:
    return bool(_HARMLESS.fullmatch(label)) or value in _PLAIN_VALUES or value.startswith("Use same ")


def _number(text: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        return float(text or "")
    return None


def _is_usable(name: str, value: Any) -> bool:
    setting = SETTINGS[name]
    try:
        checking.check({name: setting.item_type(value) if setting.limits and not setting.is_list else value})
    except (SettingError, ValueError):
        return False
    return True


def grouped(left_out: Iterable[str]) -> str:
    """Join what was left out. An extension's many pairs are given as its first."""
    by_word: dict[str, str] = {}
    for pair in left_out:
        by_word.setdefault("ADetailer" if pair.startswith("ADetailer") else pair, f"{pair:.100}")
    return "; ".join(by_word.values())
