"""sdrt's own routes: jobs that outlive their connection, and what the page needs to know."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image, ImageOps

from sdrt.declarations import checking
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError
from sdrt.pictures.metadata import recorded_arguments
from sdrt.pictures.reading import open_picture
from sdrt.pictures.references import MAX_REFERENCES, listed
from sdrt.pictures.writing import encoded
from sdrt.server import fields, orders, replies, schema
from sdrt.server.jobs import MEDIA_TYPES, Encoding, Job
from sdrt.server.refusal import RefusalError, answer, error_object
from sdrt.server.service import KEEP_ALIVE_SECONDS, Service, event_stream, json_object
from sdrt.server.uploads import Upload, base64_of, read_upload

_PREVIEW_SIZE = (384, 384)
_EVENT_SECONDS = 0.1  # between two events, at least


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["sdrt"])
    library = service.library

    def state(job: Job, preview: bool = False) -> dict[str, Any]:
        return _state(job, service.queue.position(job), preview)

    def submitted(request: Request, job: Job) -> Response:
        service.keep(request, job)
        response = answer(state(job), 202)
        response.headers["Location"] = f"/sdrt/v1/jobs/{job.id}"
        return response

    @routes.post("/sdrt/v1/jobs", **schema.route(replies.Job, schema.JOB, status=202))
    async def submit_job(request: Request) -> Response:
        """Queue a generation, and return at once."""
        body = await json_object(request)
        checking.refuse_unknown(body, schema.JOB["properties"])
        pictures = {name: _uploads(name, body[name]) for name in PICTURES if body.get(name)}
        order = orders.Generate(service.model_named(body.get("model")), {x: body.get(x) for x in SETTINGS}, pictures)
        order.has_previews = True
        order.max_bytes = service.kept.max_bytes
        return submitted(request, await service.generation(order, encoding=_encoding(body, *MEDIA_TYPES)))

    @routes.post("/sdrt/v1/upscales", **schema.route(replies.Job, schema.UPSCALE, status=202))
    async def submit_upscale(request: Request) -> Response:
        """Queue the enlarging of a picture, as a job."""
        body = await json_object(request)
        if unknown := body.keys() - schema.UPSCALE["properties"].keys():
            raise SettingError(
                f"an upscale has no {min(unknown)!r:.80}; give {', '.join(schema.UPSCALE['properties'])}"
            )
        picture = read_upload(body.get("image"), "image")
        size = service.enlarged_size(picture, body.get("scale", 2), "scale")
        orders.check_bytes(size, 1, service.kept.max_bytes)
        encoding = _encoding(body, *schema.FORMATS)
        return submitted(request, Job(orders.Enlarge(picture, str(body.get("upscaler")), size), encoding))

    @routes.get("/sdrt/v1/jobs/{id}", **schema.route(replies.Job))
    def get_job(id: str, preview: bool = False) -> Response:
        return answer(state(service.kept.get(id), preview))

    @routes.get("/sdrt/v1/jobs/{id}/events", **schema.route(media=["text/event-stream"]))
    async def follow_job(id: str, preview: bool = False) -> Response:
        """Server-sent events named `job`, each with the job's whole state. The last is that of its end."""
        job = service.kept.get(id)

        async def states() -> AsyncIterator[tuple[str, Any]]:
            async for has_ended in job.changes(at_least_every=KEEP_ALIVE_SECONDS / 5):  # others move it up the queue
                current = await asyncio.to_thread(state, job, preview)
                yield "job", current
                if has_ended or current["status"] not in ("queued", "running"):
                    return
                await asyncio.sleep(_EVENT_SECONDS)

        return event_stream(states())

    @routes.get("/sdrt/v1/jobs/{id}/pictures/{number}", **schema.route(media=list(MEDIA_TYPES.values())))
    def get_picture(id: str, number: int) -> Response:
        """A picture's or a video's file, as soon as it is finished. Numbers start at 0."""
        job = service.kept.get(id)
        if not 0 <= number < len(job.pictures):
            raise RefusalError(404, f"this job has {len(job.pictures)} pictures so far, numbered from 0")
        return Response(job.pictures[number].content, media_type=job.pictures[number].media_type)

    @routes.post("/sdrt/v1/jobs/{id}/cancel", **schema.route(replies.Job))
    def cancel_job(id: str) -> Response:
        """Stop a job. The pictures that it has finished can still be fetched."""
        job = service.kept.get(id)
        service.queue.cancel(job)
        return answer(state(job))

    @routes.delete("/sdrt/v1/jobs/{id}", **schema.route(status=204))
    def delete_job(id: str) -> Response:
        """Stop a job, and drop its pictures."""
        job = service.kept.get(id)
        service.kept.forget(job)
        service.queue.cancel(job)
        return Response(status_code=204)

    @routes.get("/sdrt/v1/choices", **schema.route(replies.Choices))
    def list_choices() -> Response:
        """The values that a job's fields may have on this server."""
        choices = {name: list(setting.choices) for name, setting in SETTINGS.items() if setting.choices}
        choices["hires_upscaler"] += library.names("upscale_model")
        choices |= {"model": list(library.models()), "control_model": library.names("control_net")}
        choices |= {"lora": library.loras(), "upscaler": library.upscalers()}
        defaults = {name: setting.default for name, setting in SETTINGS.items()}
        return answer({"selected": service.selected, "defaults": defaults, "choices": choices})

    @routes.get("/sdrt/v1/model", **schema.route(replies.Model))
    async def describe_model(request: Request, name: str = "") -> Response:
        """A model's defaults, and which inputs it takes. The selected one by default."""
        return answer((await service.described(request, service.model_named(name)))._asdict())

    @routes.post("/sdrt/v1/record", **schema.route(replies.Record, schema.RECORD))
    async def read_record(request: Request) -> Response:
        """The settings that a picture records, in sdrt's way or in A1111's."""
        picture = read_upload((await json_object(request)).get("image"), "image")
        return answer({"settings": await asyncio.to_thread(_recorded, picture)})

    return routes


def _uploads(name: str, value: Any) -> Upload | list[Upload]:
    if not PICTURES[name].repeated:
        return read_upload(value, name)
    return [read_upload(each, name) for each in listed(value)[: MAX_REFERENCES + 1]]


def _encoding(body: Mapping[str, Any], *formats: str) -> Encoding:
    quality = fields.whole_number(body, "output_compression", 100)
    return Encoding(fields.choice(body, "output_format", *formats) if body.get("output_format") else "", quality)


def _recorded(picture: Upload) -> dict[str, Any]:
    return _strict_json(recorded_arguments(open_picture(picture.open())))


def _strict_json(record: Mapping[str, Any]) -> dict[str, Any]:
    """Turn into text any number that is not finite, which a stranger's record may hold and JSON may not."""
    return dict(json.loads(json.dumps(record), parse_constant=str))


def _state(job: Job, position: int, with_preview: bool) -> dict[str, Any]:
    status = job.status  # first, so that a job that has ended has all its pictures
    stage = job.stage
    preview = job.preview if with_preview else None
    pictures = [
        {
            "url": f"/sdrt/v1/jobs/{job.id}/pictures/{number}",
            "width": picture.size[0],
            "height": picture.size[1],
            "settings": _strict_json(picture.settings),
        }
        for number, picture in enumerate(job.pictures[:])
    ]
    return {
        "id": job.id,
        "status": status,
        "queue_position": position,
        "stage": stage and stage.name,
        "steps_done": job.progress.done,
        "steps": job.progress.total,
        "preview": preview and _small_jpeg(preview),
        "pictures_wanted": job.wanted,
        "pictures": pictures,
        "warnings": list(job.accepted.notices) if job.accepted else [],
        "error": error_object(job.error) if job.error and status == "failed" else None,
    }


def _small_jpeg(picture: Image.Image) -> str:
    small = ImageOps.contain(picture, _PREVIEW_SIZE) if max(picture.size) > max(_PREVIEW_SIZE) else picture.copy()
    return f"data:image/jpeg;base64,{base64_of(encoded(small, 'JPEG', metadata=False, quality=80))}"
