"""OpenAI's image routes. Settings that they lack are taken at the top level, under sdrt's names."""

import contextlib
import json
import re
import time
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image
from starlette.datastructures import UploadFile

from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError
from sdrt.pictures.reading import transparent_area
from sdrt.pictures.references import MAX_REFERENCES
from sdrt.pipeline.controls import MAX_CONTROLS
from sdrt.pipeline.pipeline import Pipeline
from sdrt.server import fields
from sdrt.server.control_fields import PICTURE_FIELDS, own_pictures
from sdrt.server.jobs import Job
from sdrt.server.refusal import RefusalError, answer
from sdrt.server.service import Service, base64_of, json_object, open_picture

_THEIR_MODELS = re.compile(r"dall-e-\d|(chat)?gpt-image.*|default|")
_BY_ROUTE = ("model", "n", "batch_count", "size", "output_format", "response_format", "control_model")
_HONOURED = (*SETTINGS, *_BY_ROUTE, *PICTURE_FIELDS, "sampler_name", "output_compression")
_IMAGE_FILES = ("image", "image[]")


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    library = service.worker.library

    async def generate(
        request: Request, body: dict[str, Any], pictures: Sequence[Image.Image] = (), mask: Image.Image | None = None
    ) -> Response:
        warnings = fields.REQUEST.check(body, _HONOURED)
        if "prompt" not in body:
            raise SettingError("the request needs a prompt")
        kind = _choice(body, "output_format", "png", "jpeg", "webp")
        model = str(body.get("model") or "")
        forms = [_choice(body, "response_format", "b64_json", "url")]
        if model.startswith("dall-e") and not body.get("response_format"):  # whose default was a URL
            forms.append("url")
        name = None if _THEIR_MODELS.fullmatch(model) else library.model_named(body["model"])
        asked = _settings(body)
        steering = own_pictures(body)
        job = Job(asked, name, kind.upper(), quality=_quality(body), is_opaque=body.get("background") == "opaque")
        job.prepare = lambda pipeline: steering | _edit_inputs(pictures, mask, asked, pipeline)
        made = await service.generate(request, job)
        if len(made) < (job.settings or {}).get("batch_count", 1):
            raise RefusalError(400, "the job was interrupted")
        starts = {"b64_json": "", "url": f"data:image/{kind};base64,"}
        data = [{form: starts[form] + base64_of(x.content) for form in forms} | {"seed": x.info["seed"]} for x in made]
        remarks = job.remarks(body, warnings, _BY_ROUTE if kind == "png" else (*_BY_ROUTE, "output_compression"))
        return answer({"created": int(time.time()), "output_format": kind, "data": data, **remarks})

    @routes.get("/models")
    def models() -> Response:
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "sdrt"} for name in library.models()]
        return answer({"object": "list", "data": listed})

    @routes.post("/images/generations")
    async def generations(request: Request) -> Response:
        return await generate(request, await json_object(request))

    @routes.post("/images/edits")
    async def edits(request: Request) -> Response:
        async with request.form(max_files=MAX_REFERENCES + MAX_CONTROLS + 3, max_fields=64) as form:
            body = {name: _typed(name, value) for name, value in form.items() if isinstance(value, str)}
            files = [(name, await x.read()) for name, x in form.multi_items() if isinstance(x, UploadFile)]
        images = [content for name, content in files if name in _IMAGE_FILES]
        masks = [content for name, content in files if name == "mask"]
        if not images:
            raise SettingError("an edit takes one picture or more, as the files `image` of a form")
        controls = [content for name, content in files if name == "control_image"]
        prompts = [content for name, content in files if name == "ip_adapter_image"]
        if masks[1:] or prompts[1:] or len(images + masks + controls + prompts) < len(files):
            raise SettingError(
                "an edit takes no files but `image`, `control_image`, one `mask` and one `ip_adapter_image`; "
                "leave the others out"
            )
        body |= {"control_image": controls} if controls else {}
        body |= {"ip_adapter_image": prompts[0]} if prompts else {}
        mask = open_picture(masks[0], "mask") if masks else None
        return await generate(request, body, [open_picture(image, "image") for image in images], mask)

    return routes


def _choice(body: dict[str, Any], name: str, *choices: str) -> str:
    """The first of the `choices` is the default."""
    value = str(body.get(name) or choices[0]).lower()
    if value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}; got {value!r:.80}")
    return value


def _quality(body: dict[str, Any]) -> int | None:
    quality = body.get("output_compression")
    if quality is not None and (not isinstance(quality, int) or not 0 <= quality <= 100):
        raise SettingError(f"output_compression must be a whole number from 0 to 100; got {quality!r:.80}")
    return quality


def _settings(body: dict[str, Any]) -> dict[str, Any]:
    asked = {name: body.get(name) for name in SETTINGS}
    asked |= {"sampling_method": None, "scheduler": None, **fields.sampling(body)}
    asked["batch_count"] = fields.one_of(body, "n", "batch_count")
    if (size := body.get("size")) not in (None, "", "auto"):
        if not (sides := re.fullmatch(r"(\d{1,9})x(\d{1,9})", str(size))):
            raise SettingError(f"size must be auto or as in 512x768; got {size!r:.80}")
        for name, side in zip(("width", "height"), sides.groups(), strict=True):
            asked[name] = fields.one_of({"size": int(side), name: asked[name]}, "size", name)
    return asked


def _typed(name: str, text: str) -> Any:
    """A form has only text. Read it as the number or switch that it would be in JSON."""
    kind = SETTINGS[name].item_type if name in SETTINGS else None
    if kind in (str, bool) or name == "model" or (kind and SETTINGS[name].is_list):  # these are read when checked
        return text
    with contextlib.suppress(ValueError, RecursionError):
        return kind(text) if kind else json.loads(text)
    return text


def _edit_inputs(
    pictures: Sequence[Image.Image], mask: Image.Image | None, asked: dict[str, Any], pipeline: Pipeline
) -> dict[str, Any]:
    """A model that takes references gets the pictures as those, unless a lone one comes with a strength.

    What is fully transparent is painted anew. A mask with nothing like that is read as ours: white is painted.
    """
    if not pictures:
        return {}
    rule = pipeline.loaded.model.reference_rule
    is_img2img = len(pictures) == 1 and (not rule or asked.get("strength") is not None)
    inputs: dict[str, Any] = {"init_img": pictures[0]} if is_img2img else {"ref_images": list(pictures)}
    if mask is None and rule and rule.keeps_alpha:  # to this model, transparency is part of the picture
        return inputs
    if painted := transparent_area(mask or pictures[0]) or mask:
        inputs |= {"init_img": pictures[0], "mask": painted, "strength": 1}
    return inputs
