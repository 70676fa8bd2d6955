"""The routes of AUTOMATIC1111's web UI that clients call."""

import functools
import json
import time
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from sdrt.errors import SettingError
from sdrt.pictures import a1111
from sdrt.pictures.writing import encoded
from sdrt.sampling.schedules import SCHEDULES
from sdrt.sampling.upscalers import UPSCALERS
from sdrt.server import a1111_fields, control_fields, fields, orders, replies, schema
from sdrt.server.a1111_fields import CLIP_SKIP, MODEL, NOISE_SOURCE, VAE
from sdrt.server.jobs import Job, Picture
from sdrt.server.refusal import answer
from sdrt.server.service import Service, json_object
from sdrt.server.uploads import Upload, base64_of, read_upload

_SAMPLERS = a1111.sampler_labels()
_LISTS = {
    "samplers": [
        {"name": label, "aliases": [name for name in _SAMPLERS if _SAMPLERS[name] == label], "options": {}}
        for label in dict.fromkeys(_SAMPLERS.values())
    ],
    "schedulers": [
        {"name": name, "label": a1111.SCHEDULES.get(name, name.capitalize())} for name in ("automatic", *SCHEDULES)
    ],
    "latent-upscale-modes": [{"name": name} for name, upscaler in UPSCALERS.items() if upscaler.of_latents],
}


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/sdapi/v1", tags=["A1111"])
    queue = service.queue
    library = service.library
    options: dict[str, Any] = {}  # those that clients have set, other than the model

    async def change_options(request: Request, changes: Mapping[str, Any]) -> None:
        checked = a1111_fields.option_settings(changes)
        library.vae_named(changes.get(VAE))
        if changes.get(MODEL):
            service.selected = (await service.described(request, library.model_named(changes[MODEL]), anew=True)).name
        options.update({name: str(changes[name]) for name in (NOISE_SOURCE, VAE) if changes.get(name) is not None})
        if "clip_skip" in checked:
            options[CLIP_SKIP] = checked["clip_skip"]

    async def generate(
        request: Request,
        body: dict[str, Any],
        warnings: list[str],
        picture: Upload | None = None,
        mask: Upload | None = None,
    ) -> Response:
        overrides = body.get("override_settings") or {}
        if not isinstance(overrides, dict):
            raise SettingError("override_settings must be an object")
        warnings += fields.OPTIONS.check(overrides, a1111_fields.OPTIONS)
        asked = a1111_fields.read_settings(body, overrides, options)
        unit_settings, steering = control_fields.read_scripts(body, warnings)
        steering |= control_fields.own_pictures(body)
        name = overrides.get(MODEL) or fields.one_of(body, MODEL, "model")
        order = orders.Generate(service.model_named(name), asked | unit_settings, steering, has_previews=True)
        order.read_inputs = functools.partial(a1111_fields.read_inputs, body, picture, mask) if picture else None
        order.vae = library.vae_named(overrides.get(VAE) or body.get(VAE) or options.get(VAE))
        order.check = functools.partial(a1111_fields.check_noise, body)
        if body.get("override_settings_restore_afterwards") is False:
            await change_options(request, overrides)
        is_cropped = body.get("inpaint_full_res") or body.get("only_masked")  # so its size is not the one to paint at
        task_id = _task_id(body.get("force_task_id"))
        job = await service.generation(order, None if is_cropped else picture, task_id=task_id)

        made = await finished_pictures(service, request, job)
        if job.error:
            warnings.append(f"only {len(made)} of {job.wanted} pictures were made: {job.error}")
        reply = {
            "images": [base64_of(each.content) for each in made],
            "parameters": {},
            "info": json.dumps(_info(made)),
        }
        return answer(reply | job.remarks(body, warnings, a1111_fields.BY_ROUTE))

    @routes.post("/txt2img", **schema.route(replies.Generated, schema.TXT2IMG))
    async def txt2img(request: Request) -> Response:
        body = await json_object(request)
        return await generate(request, body, fields.REQUEST.check(body, a1111_fields.TXT2IMG))

    @routes.post("/img2img", **schema.route(replies.Generated, schema.IMG2IMG))
    async def img2img(request: Request) -> Response:
        body = await json_object(request)
        warnings = fields.REQUEST.check(body, a1111_fields.IMG2IMG)
        if not isinstance(images := body.get("init_images"), list) or len(images) != 1:
            raise SettingError("init_images must hold one picture")
        a1111_fields.check_input_fields(body)
        picture = read_upload(images[0], "init_images")
        mask = read_upload(body["mask"], "mask") if body.get("mask") else None
        return await generate(request, body, warnings, picture=picture, mask=mask)

    @routes.get("/options", **schema.route(replies.Options))
    async def get_options(request: Request) -> Response:
        model = await service.described(request, service.selected)
        usual = {MODEL: model.name, CLIP_SKIP: 1, VAE: "Automatic", "sdrt_defaults": model.defaults}
        return answer(usual | options)

    @routes.post("/options", **schema.route(replies.Warnings | None, schema.OPTIONS))
    async def set_options(request: Request) -> Response:
        changes = await json_object(request)
        warnings = fields.OPTIONS.check(changes, a1111_fields.OPTIONS)
        await change_options(request, changes)
        return answer({"warnings": warnings} if warnings else None)

    @routes.get("/sd-models", **schema.route(list[replies.File]))
    def models() -> Response:
        return answer(
            [{"title": name, "model_name": name, "filename": name, "hash": None} for name in library.models()]
        )

    @routes.get("/sd-vae", **schema.route(list[replies.File]))
    def vaes() -> Response:
        return answer([{"model_name": name, "filename": name} for name in library.names("vae")])

    @routes.get("/loras", **schema.route(list[replies.Named]))
    def loras() -> Response:
        return answer([{"name": name, "alias": name} for name in library.loras()])

    @routes.get("/progress", **schema.route(replies.Progress))
    def progress(skip_current_image: bool = False, id_task: str = "") -> Response:
        own = [job for job in queue.jobs() if job.task_id == id_task]
        job = own[0] if own else Job(None)
        done, total = job.progress
        preview = None if skip_current_image else job.preview
        state = {"job_count": len(own), "interrupted": job.stop.is_set()}
        state |= {"sampling_step": done, "sampling_steps": total}
        return answer(
            {
                "progress": done / total if total else 0.0,
                "eta_relative": (time.monotonic() - job.started) * (total - done) / done if done else 0.0,
                "state": state,
                "queue_position": queue.position(job) if own else None,
                "current_image": preview and base64_of(encoded(preview.copy(), "PNG")),
            }
        )

    @routes.post("/interrupt", **schema.route(replies.Reply, schema.INTERRUPT))
    async def interrupt(request: Request, id_task: str = "") -> Response:
        body = await json_object(request) if await request.body() else {}
        task_id = id_task or _task_id(fields.one_of(body, "id_task", "force_task_id"))
        own = [job for job in queue.jobs() if job.task_id == task_id]
        if own:
            queue.cancel(own[0])
        return answer({})

    for name, content in _LISTS.items():
        routes.add_api_route(f"/{name}", _constant(content), name=name, **schema.route(list[replies.Named]))
    return routes


async def finished_pictures(service: Service, request: Request, job: Job) -> list[Picture]:
    """Run a job. As in A1111, one that is interrupted gives what it has finished. So does one that the server stops."""
    await service.attach(request, job).ended()
    if job.error and not (job.error.status == 503 and job.pictures):
        job.raise_unless_succeeded()
    return job.pictures


def _constant(content: Any) -> Any:
    return lambda: answer(content)


def _task_id(given: Any) -> str:
    return "" if given is None else str(given)


def _info(made: list[Picture]) -> dict[str, Any]:
    records = [picture.settings for picture in made]
    return {
        **(records[0] if records else {}),
        "all_seeds": [record["seed"] for record in records],
        "infotexts": [picture.info["parameters"] for picture in made],
    }
