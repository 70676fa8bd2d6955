"""What /openapi.json says of requests. Their settings and pictures come from the tables that check them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sdrt.declarations.limits import MAX_PROMPT
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS
from sdrt.declarations.table import Declaration
from sdrt.server import replies
from sdrt.server.control_fields import PICTURE_FIELDS
from sdrt.server.jobs import MEDIA_TYPES

FORMATS = ("png", "jpeg", "webp")
SECURITY = {"bearer": {"type": "http", "scheme": "bearer"}, "basic": {"type": "http", "scheme": "basic"}}
_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": replies.Failure, "description": "The request is refused. After 429, send it again."},
    500: {"model": replies.Failure, "description": "A device or a kernel failed"},
    503: {"model": replies.Failure, "description": "Send the request again, after Retry-After"},
}

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_TEXT = {"type": "string"}
_WHOLE = {"type": "integer"}
_SWITCH = {"type": "boolean"}
_BASE_64 = {"type": "string", "contentEncoding": "base64", "description": "A PNG, JPEG or WebP file, or its data URL"}
_FILE = {"type": "string", "format": "binary"}


def route(
    reply: Any = None,
    body: Mapping[str, Any] | None = None,
    *,
    status: int = 200,
    media: Sequence[str] = (),
    is_public: bool = False,
) -> dict[str, Any]:
    """Make the arguments of FastAPI's decorator. The reply is JSON of the type `reply`, or else one of the `media`."""
    success: dict[str, Any] = {"model": reply} if reply else {}
    if media:
        success["content"] = {kind: {} for kind in media}
    extra: dict[str, Any] = {"security": [{}] if is_public else [{name: []} for name in SECURITY]}
    if body:
        has_files = _FILE in (field.get("items", field) for field in body["properties"].values())
        kind = "multipart/form-data" if has_files else "application/json"
        extra["requestBody"] = {"required": body is not INTERRUPT, "content": {kind: {"schema": body}}}
    return {"status_code": status, "responses": {status: success, **_ERRORS}, "openapi_extra": extra}


def _of_setting(setting: Declaration) -> dict[str, Any]:
    item: dict[str, Any] = {"type": _TYPES[setting.item_type]}
    if setting.limits:
        item["minimum"], item["maximum"] = setting.limits
    elif setting.choices:
        item["examples" if setting.takes_other_values else "enum"] = list(setting.choices)
    elif setting.item_type is str:
        item["maxLength"] = MAX_PROMPT
    return (_list_of(item) if setting.is_list else item) | {"description": setting.describe()}


def _list_of(item: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": item}


def _object(properties: Mapping[str, Any], required: Collection[str] = (), is_closed: bool = False) -> dict[str, Any]:
    described = {"type": "object", "properties": dict(properties), "additionalProperties": not is_closed}
    return described | ({"required": list(required)} if required else {})


_SETTINGS = {name: _of_setting(setting) for name, setting in SETTINGS.items()}
_PICTURES = {name: _list_of(_BASE_64) if declared.repeated else _BASE_64 for name, declared in PICTURES.items()}
_STEERING = {name: _PICTURES[name] for name in PICTURE_FIELDS}
_OUTPUT = {
    "output_format": {"type": "string", "enum": list(FORMATS)},
    "output_compression": {"type": "integer", "minimum": 0, "maximum": 100},
}
_SCALE = {"type": "number", "minimum": 1, "maximum": 16}

_VIDEO_OUTPUT = {"output_format": {"type": "string", "enum": list(MEDIA_TYPES)}}
JOB = _object({"model": _TEXT, **_SETTINGS, **_PICTURES, **_OUTPUT, **_VIDEO_OUTPUT}, is_closed=True)
UPSCALE = _object({"image": _BASE_64, "upscaler": _TEXT, "scale": _SCALE, **_OUTPUT}, ["image", "upscaler"], True)
RECORD = _object({"image": _BASE_64}, ["image"])

_OPENAI: dict[str, Any] = {
    **_SETTINGS,
    **_OUTPUT,
    "model": _TEXT,
    "n": _SETTINGS["batch_count"],
    "size": {"type": "string", "pattern": "^(auto|[0-9]+x[0-9]+)$"},
    "response_format": {"type": "string", "enum": ["b64_json", "url"]},
    "background": {"type": "string", "enum": ["auto", "opaque"]},
    "stream": _SWITCH,
    "partial_images": {"type": "integer", "minimum": 0, "maximum": 3},
}
GENERATION = _object(_OPENAI | _STEERING, ["prompt"])
EDIT = _object(
    {name: _TEXT if field["type"] == "array" else field for name, field in _OPENAI.items()}
    | {"image": _list_of(_FILE), "mask": _FILE, "ip_adapter_image": _FILE}
    | dict.fromkeys(["control_image", "pm_id_images"], _list_of(_FILE)),
    ["prompt", "image"],
)

OPTIONS = _object(
    {
        "sd_model_checkpoint": _TEXT,
        "sd_vae": _TEXT,
        "CLIP_stop_at_last_layers": _SETTINGS["clip_skip"],
        "randn_source": {"type": "string", "enum": ["NV", "GPU", "CPU"]},
    }
)
_A1111 = {
    **_SETTINGS,
    **_STEERING,
    **{setting.a1111_field: _SETTINGS[name] for name, setting in SETTINGS.items() if setting.a1111_field},
    **dict.fromkeys(["model", "sampler_name", "scheduler", "sd_vae", "force_task_id"], _TEXT),
    "batch_size": _SETTINGS["batch_count"],
    "override_settings": OPTIONS,
    "override_settings_restore_afterwards": _SWITCH,
    "alwayson_scripts": {"type": "object"},
}
TXT2IMG = _object(_A1111)
IMG2IMG = _object(
    _A1111 | {"init_images": _list_of(_BASE_64), "mask": _BASE_64, "resize_mode": _WHOLE, "inpainting_fill": _WHOLE},
    ["init_images"],
)
EXTRAS = _object({"image": _BASE_64, "upscaler_1": _TEXT, "upscaling_resize": _SCALE}, ["image", "upscaler_1"])
INTERRUPT = _object({"id_task": _TEXT})
