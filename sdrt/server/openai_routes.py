"""OpenAI's image routes. Settings that they lack are taken at the top level, under sdrt's names."""

import asyncio
import contextlib
import re
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image, ImageOps
from starlette.datastructures import UploadFile

from sdrt import settings
from sdrt.errors import SettingError
from sdrt.pictures import a1111
from sdrt.pictures.reading import open_picture
from sdrt.server.jobs import Job
from sdrt.server.refusal import RefusalError, answer
from sdrt.server.service import Service, base64_of, json_object, read_picture

_THEIR_MODELS = re.compile(r"dall-e-\d|gpt-image.*|default|")


def router(service: Service) -> APIRouter:
    routes, library = APIRouter(prefix="/v1"), service.worker.library

    async def generate(request: Request, body: dict[str, Any], **pictures: Any) -> Response:
        model, kind = body.get("model") or "", str(body.get("output_format") or "png").lower()
        if kind not in ("png", "jpeg", "webp") or body.get("stream") in (True, "true"):
            raise SettingError("output_format must be png, jpeg or webp, and stream must be off")
        if "prompt" not in body:
            raise SettingError("the request needs a prompt")
        name = None if _THEIR_MODELS.fullmatch(str(model)) else library.model_named(model)
        job = Job(pictures | _settings(body), name, kind.upper())
        if len(made := await service.generate(request, job)) < (job.settings or {}).get("batch_count", 1):
            raise RefusalError(400, "the job was interrupted")
        as_url = body.get("response_format") == "url"
        key, start = ("url", f"data:image/{kind};base64,") if as_url else ("b64_json", "")
        data = [{key: start + base64_of(picture.content), "seed": picture.info["seed"]} for picture in made]
        return answer({"created": int(time.time()), "output_format": kind, "data": data})

    @routes.get("/models")
    def models() -> Response:
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "sdrt"} for name in library.models()]
        return answer({"object": "list", "data": listed})

    @routes.post("/images/generations")
    async def generations(request: Request) -> Response:
        return await generate(request, await json_object(request))

    @routes.post("/images/edits")
    async def edits(request: Request) -> Response:
        async with request.form(max_files=4, max_fields=64) as form:
            body = {name: _typed(name, value) for name, value in form.items() if isinstance(value, str)}
            files = [(name, await x.read()) for name, x in form.multi_items() if isinstance(x, UploadFile)]
        images = [content for name, content in files if name in ("image", "image[]")]
        if len(images) != 1:
            raise SettingError(f"an edit takes one picture, as the file `image` of a form; got {len(images)}")
        picture, mask = read_picture(images[0], "image"), dict(files).get("mask")
        painted = await asyncio.to_thread(_mask, picture, None if mask is None else read_picture(mask, "mask"))
        return await generate(request, body, init_img=picture, mask=painted, strength=painted and 1)

    return routes


def _settings(body: dict[str, Any]) -> dict[str, Any]:
    asked = {name: body[name] for name in settings.TYPES if body.get(name) is not None}
    asked |= a1111.sampling(body.get("sampler_name") or asked.pop("sampling_method", ""), asked.pop("scheduler", ""))
    if body.get("n") is not None:
        asked["batch_count"] = body["n"]
    if (size := body.get("size")) not in (None, "", "auto"):
        if not (sides := re.fullmatch(r"(\d{1,9})x(\d{1,9})", str(size))):
            raise SettingError(f"size must be auto or as in 512x768; got {size!r:.80}")
        asked["width"], asked["height"] = map(int, sides.groups())
    return asked


def _typed(name: str, text: str) -> Any:
    with contextlib.suppress(ValueError):
        return {**settings.TYPES, "n": int}.get(name, str)(text)
    return text


def _mask(picture: Image.Image, mask: Image.Image | None) -> Image.Image | None:
    """What is transparent is to be painted. A mask with nothing transparent is read as ours: white is."""
    source = mask or picture
    if source.has_transparency_data:
        alpha = ImageOps.exif_transpose(open_picture(source)).convert("RGBA").getchannel("A")
        if alpha.getextrema() != (255, 255):
            return ImageOps.invert(alpha)
    return mask
