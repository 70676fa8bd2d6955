"""OpenAI's image routes. Settings that they lack are taken at the top level, under sdrt's names."""

import contextlib
import functools
import hashlib
import json
import re
import time
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import UploadFile

from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError
from sdrt.pictures.reading import transparent_area
from sdrt.pictures.references import MAX_REFERENCES
from sdrt.pipeline.controls import MAX_CONTROLS
from sdrt.pipeline.extras import MAX_PORTRAITS
from sdrt.pipeline.pipeline import Pipeline
from sdrt.server import fields, openai_stream, orders, replies, schema
from sdrt.server.control_fields import PICTURE_FIELDS, own_pictures
from sdrt.server.jobs import Encoding
from sdrt.server.refusal import answer
from sdrt.server.service import Service, event_stream, json_object
from sdrt.server.uploads import Upload, base64_of, read_upload

_THEIR_MODELS = re.compile(r"dall-e-\d|(chat)?gpt-image.*|default|")
_BY_ROUTE = ("model", "n", "batch_count", "size", "output_format", "response_format", "control_model")
_HONOURED = (*SETTINGS, *_BY_ROUTE, *PICTURE_FIELDS, "sampler_name", "output_compression", "stream", "partial_images")
_IMAGE_FILES = ("image", "image[]")


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])
    streaming = ["text/event-stream"]

    async def generate(
        request: Request, body: dict[str, Any], pictures: Sequence[Upload] = (), mask: Upload | None = None
    ) -> Response:
        warnings = fields.REQUEST.check(body, _HONOURED)
        if "prompt" not in body:
            raise SettingError("the request needs a prompt")
        kind = fields.choice(body, "output_format", *schema.FORMATS)
        quality = fields.whole_number(body, "output_compression", 100)
        by_route = _BY_ROUTE if kind == "png" else (*_BY_ROUTE, "output_compression")
        model = str(body.get("model") or "")
        forms = [fields.choice(body, "response_format", "b64_json", "url")]
        if model.startswith("dall-e") and not body.get("response_format"):  # whose default was a URL
            forms.append("url")
        is_streamed = fields.choice(body, "stream", "false", "true") == "true"
        partials = fields.whole_number(body, "partial_images", 3) or 0
        if partials and not is_streamed:
            raise SettingError("partial_images needs stream to be true")

        asked = _settings(body)
        name = service.model_named(None if _THEIR_MODELS.fullmatch(model) else body["model"])
        order = orders.Generate(name, asked, own_pictures(body), has_previews=bool(partials))
        order.read_inputs = functools.partial(_edit_inputs, pictures, mask, asked)
        job = await service.generation(order, encoding=Encoding(kind, quality, body.get("background") == "opaque"))
        if is_streamed:
            await openai_stream.wait_until_accepted(service.attach(request, job))
            remarks = functools.partial(job.remarks, body, warnings, by_route)
            prefix = "image_edit" if pictures else "image_generation"
            return event_stream(openai_stream.messages(job, prefix, partials, remarks))

        job = await service.run(request, job, _fingerprint(body, [*pictures, mask]))
        starts = {"b64_json": "", "url": f"data:image/{kind};base64,"}
        data = [
            {form: starts[form] + base64_of(picture.content) for form in forms} | {"seed": picture.info["seed"]}
            for picture in job.pictures
        ]
        reply = {"created": int(time.time()), "output_format": kind, "data": data}
        return answer(reply | job.remarks(body, warnings, by_route))

    @routes.get("/v1/models", **schema.route(replies.OpenaiModels))
    def list_models() -> Response:
        names = service.library.models()
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "sdrt"} for name in names]
        return answer({"object": "list", "data": listed})

    @routes.post("/v1/images/generations", **schema.route(replies.OpenaiImages, schema.GENERATION, media=streaming))
    async def create_image(request: Request) -> Response:
        return await generate(request, await json_object(request))

    @routes.post("/v1/images/edits", **schema.route(replies.OpenaiImages, schema.EDIT, media=streaming))
    async def edit_image(request: Request) -> Response:
        async with request.form(max_files=MAX_REFERENCES + MAX_CONTROLS + MAX_PORTRAITS + 3, max_fields=256) as form:
            body = {name: _typed(name, value) for name, value in form.items() if isinstance(value, str)}
            files = [(name, await x.read()) for name, x in form.multi_items() if isinstance(x, UploadFile)]
        images = [content for name, content in files if name in _IMAGE_FILES]
        masks = [content for name, content in files if name == "mask"]
        if not images:
            raise SettingError("an edit takes one picture or more, as the files `image` of a form")
        prompts = [content for name, content in files if name == "ip_adapter_image"]
        if masks[1:] or prompts[1:] or {name for name, _ in files} - {*_IMAGE_FILES, "mask", *PICTURE_FIELDS}:
            raise SettingError(
                "an edit takes no files but `image`, `control_image`, `pm_id_images`, one `mask` and one "
                "`ip_adapter_image`; leave the others out"
            )
        for field in ("control_image", "pm_id_images"):
            if contents := [content for name, content in files if name == field]:
                body[field] = contents
        body |= {"ip_adapter_image": prompts[0]} if prompts else {}
        mask = read_upload(masks[0], "mask") if masks else None
        return await generate(request, body, [read_upload(image, "image") for image in images], mask)

    return routes


def _fingerprint(body: dict[str, Any], pictures: Sequence[Upload | None]) -> str:
    """It is the same for a request that is sent again, though a form then has another boundary."""
    digest = hashlib.sha256(ascii(body).encode())
    for picture in filter(None, pictures):
        digest.update(picture.content)
    return digest.hexdigest()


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
    uploads: Sequence[Upload], given_mask: Upload | None, asked: dict[str, Any], pipeline: Pipeline
) -> dict[str, Any]:
    """A model that takes references gets the pictures as those, unless a lone one comes with a strength.

    What is fully transparent is painted anew. A mask with nothing like that is read as ours: white is painted.
    """
    if not uploads:
        return {}
    pictures = [each.open() for each in uploads]
    mask = given_mask.open() if given_mask else None
    rule = pipeline.loaded.model.reference_rule
    is_img2img = len(pictures) == 1 and (not rule or asked.get("strength") is not None)
    inputs: dict[str, Any] = {"init_img": pictures[0]} if is_img2img else {"ref_images": pictures}
    if mask is None and rule and rule.keeps_alpha:  # to this model, transparency is part of the picture
        return inputs
    if painted := transparent_area(mask or pictures[0]) or mask:
        inputs |= {"init_img": pictures[0], "mask": painted, "strength": 1}
    return inputs
