"""The pictures that steer a request: under sdrt's names, or as the units of A1111's ControlNet extension."""

from collections.abc import Mapping
from typing import Any

from sdrt.errors import SettingError
from sdrt.pictures.references import listed
from sdrt.pipeline.controls import MAX_CONTROLS
from sdrt.pipeline.extras import MAX_PORTRAITS
from sdrt.server import fields
from sdrt.server.uploads import read_upload

_UNIT_PICTURES = ("control_image", "ip_adapter_image")
PICTURE_FIELDS = (*_UNIT_PICTURES, "pm_id_images")
MODULES = ("none", "canny", "ip-adapter-auto")  # the preprocessors that sdrt has

_UNIT = fields.Fields(
    lacking={
        "control_mode": ("Balanced", 0),
        "resize_mode": ("Crop and Resize", "Scale to Fit (Inner Fit)", 1),
        "hr_option": ("Both", 0),
        **dict.fromkeys(["mask", "mask_image", "effective_region_mask", "advanced_weighting", "guessmode"], ()),
    },
    harmless=("lowvram", "low_vram", "pixel_perfect", "processor_res", "save_detected_map"),
    misplaced={},
)
_HONOURED = "enabled image input_image model module weight guidance_start guidance_end threshold_a threshold_b"
_UNIT_SETTINGS = {
    "control_strength": ("weight", 1),
    "control_start": ("guidance_start", 0),
    "control_end": ("guidance_end", 1),
}


def own_pictures(body: Mapping[str, Any]) -> dict[str, Any]:
    """Take the pictures that a request has under sdrt's names."""
    pictures: dict[str, Any] = {}
    if controls := listed(body.get("control_image") or None)[: MAX_CONTROLS + 1]:
        pictures["control_image"] = [read_upload(each, "control_image") for each in controls]
    if portraits := listed(body.get("pm_id_images") or None)[: MAX_PORTRAITS + 1]:
        pictures["pm_id_images"] = [read_upload(each, "pm_id_images") for each in portraits]
    if body.get("ip_adapter_image"):
        pictures["ip_adapter_image"] = read_upload(body["ip_adapter_image"], "ip_adapter_image")
    return pictures


def read_scripts(body: Mapping[str, Any], warnings: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings and the pictures of ControlNet's units, and refuse any other script that is on."""
    scripts = body.get("alwayson_scripts") or {}
    if not isinstance(scripts, dict):
        raise SettingError("alwayson_scripts must be an object")
    units = []
    for name, script in scripts.items():
        arguments = script.get("args") if isinstance(script, dict) else script
        if _is_off(arguments):
            continue
        if (
            name.lower() != "controlnet"
            or not isinstance(arguments, list)
            or not all(isinstance(x, dict) for x in arguments)
        ):
            raise SettingError(
                f"sdrt has no alwayson_scripts but ControlNet, and this has {name!r:.80}. Turn it off in the client."
            )
        units += [unit for unit in arguments if unit.get("enabled") is not False]
    if len(units) > MAX_CONTROLS or (units and any(map(body.get, _UNIT_PICTURES))):
        raise SettingError(
            f"give up to {MAX_CONTROLS} ControlNet units, and no {' or '.join(_UNIT_PICTURES)} beside them"
        )

    settings: dict[str, Any] = {}
    pictures: dict[str, Any] = {}
    for unit in units:
        warnings += _UNIT.check(unit, _HONOURED.split())
        picture = _picture_of(unit, body)
        module = str(unit.get("module") or "none").lower()
        if module.startswith("ip-adapter"):
            _read_ip_adapter(unit, picture, settings, pictures)
            warnings.append("the IP-Adapter is the one that the server was started with, whatever the unit's model")
            continue
        fields.require("module", module, MODULES, " for a ControlNet")
        pictures.setdefault("control_image", []).append(picture)
        _read_control_net(unit, module == "canny", settings)
    return settings, pictures


def _picture_of(unit: Mapping[str, Any], body: Mapping[str, Any]) -> Any:
    """As in A1111, a unit without a picture takes the one to start from."""
    given = unit.get("image") or unit.get("input_image") or next(iter(listed(body.get("init_images"))), None)
    if not given:
        raise SettingError("a controlnet unit needs an image")
    return read_upload(given, "a controlnet unit's image")


def _read_control_net(unit: Mapping[str, Any], finds_edges: bool, settings: dict[str, Any]) -> None:
    values = {name: unit.get(field, usual) for name, (field, usual) in _UNIT_SETTINGS.items()}
    for name, value in (values | {"control_model": unit.get("model"), "canny": finds_edges}).items():
        settings.setdefault(name, []).append(value)
    if finds_edges:
        given = [unit.get("threshold_a"), unit.get("threshold_b")]
        thresholds = [usual if value in (None, -1) else value for value, usual in zip(given, (100, 200), strict=True)]
        if settings.setdefault("canny_thresholds", thresholds) != thresholds:
            raise SettingError("the units that use canny must have the same thresholds")


def _read_ip_adapter(unit: Mapping[str, Any], picture: Any, settings: dict[str, Any], pictures: dict[str, Any]) -> None:
    if "ip_adapter_image" in pictures:
        raise SettingError("sdrt runs one IP-Adapter, with one picture; turn the other units off")
    fields.require("guidance_start", unit.get("guidance_start"), (0,), " for an IP-Adapter")
    fields.require("guidance_end", unit.get("guidance_end"), (1,), " for an IP-Adapter")
    pictures["ip_adapter_image"] = picture
    settings["ip_adapter_strength"] = unit.get("weight")


def _is_off(arguments: Any) -> bool:
    """A script's arguments start with its switch, or are units that each have one."""
    if not isinstance(arguments, list) or not arguments:
        return not arguments
    return arguments[0] is False or all(isinstance(unit, dict) and unit.get("enabled") is False for unit in arguments)
