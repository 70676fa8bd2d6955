"""The routes of AUTOMATIC1111's web UI that clients call."""

import functools
import json
import time
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError
from sdrt.pictures import a1111
from sdrt.pictures.writing import encoded
from sdrt.pipeline.pipeline import Pipeline
from sdrt.sampling.schedules import SCHEDULES
from sdrt.sampling.upscalers import UPSCALERS
from sdrt.server import a1111_fields, control_fields, fields
from sdrt.server.a1111_fields import CLIP_SKIP, MODEL, NOISE_SOURCE, VAE
from sdrt.server.jobs import Job, Picture
from sdrt.server.refusal import answer
from sdrt.server.service import Service, base64_of, json_object, open_picture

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
    routes = APIRouter(prefix="/sdapi/v1")
    worker = service.worker
    library = worker.library
    options: dict[str, Any] = {}  # those that clients have set, other than the model

    async def change_options(request: Request, changes: Mapping[str, Any], job_id: str) -> None:
        a1111_fields.option_settings(changes)
        library.vae_named(changes.get(VAE))
        if changes.get(MODEL):
            await service.run(request, Job(None, library.model_named(changes[MODEL]), id=job_id))
        options.update(
            {name: changes[name] for name in (CLIP_SKIP, NOISE_SOURCE, VAE) if changes.get(name) is not None}
        )

    async def generate(request: Request, body: dict[str, Any], warnings: list[str], **pictures: Any) -> Response:
        overrides = body.get("override_settings") or {}
        if not isinstance(overrides, dict):
            raise SettingError("override_settings must be an object")
        warnings += fields.OPTIONS.check(overrides, a1111_fields.OPTIONS)
        asked = a1111_fields.read_settings(body, overrides, options)
        unit_settings, steering = control_fields.read_scripts(body, warnings)
        steering |= control_fields.own_pictures(body)
        name = overrides.get(MODEL) or fields.one_of(body, MODEL, "model")
        job_id = _job_id(body.get("force_task_id"))

        def prepare(pipeline: Pipeline) -> dict[str, Any]:
            return steering | (a1111_fields.read_inputs(body, **pictures) if pictures else {})

        job = Job(asked | unit_settings, library.model_named(name) if name else None, id=job_id, prepare=prepare)
        job.vae = library.vae_named(overrides.get(VAE) or body.get(VAE) or options.get(VAE))
        job.check = functools.partial(a1111_fields.check_noise, body)
        if body.get("override_settings_restore_afterwards") is False:
            await change_options(request, overrides, job_id)
        is_cropped = body.get("inpaint_full_res") or body.get("only_masked")  # so its size is not the one to paint at
        made = await service.generate(request, job, None if is_cropped else pictures.get("picture"))
        reply = {
            "images": [base64_of(each.content) for each in made],
            "parameters": {},
            "info": json.dumps(_info(made)),
        }
        return answer(reply | job.remarks(body, warnings, a1111_fields.BY_ROUTE))

    @routes.post("/txt2img")
    async def txt2img(request: Request) -> Response:
        body = await json_object(request)
        return await generate(request, body, fields.REQUEST.check(body, a1111_fields.TXT2IMG))

    @routes.post("/img2img")
    async def img2img(request: Request) -> Response:
        body = await json_object(request)
        warnings = fields.REQUEST.check(body, a1111_fields.IMG2IMG)
        if not isinstance(images := body.get("init_images"), list) or len(images) != 1:
            raise SettingError("init_images must hold one picture")
        a1111_fields.check_input_fields(body)
        picture = open_picture(images[0], "init_images")
        mask = open_picture(body["mask"], "mask") if body.get("mask") else None
        return await generate(request, body, warnings, picture=picture, mask=mask)

    @routes.get("/options")
    def get_options() -> Response:
        defaults = {name: value for name, value in (worker.defaults | service.defaults).items() if name in SETTINGS}
        usual = {MODEL: worker.selected, CLIP_SKIP: 1, VAE: "Automatic", "sdrt_defaults": defaults}
        return answer(usual | options)

    @routes.post("/options")
    async def set_options(request: Request) -> Response:
        changes = await json_object(request)
        warnings = fields.OPTIONS.check(changes, a1111_fields.OPTIONS)
        await change_options(request, changes, "")
        return answer({"warnings": warnings} if warnings else None)

    @routes.get("/sd-models")
    def models() -> Response:
        return answer(
            [{"title": name, "model_name": name, "filename": name, "hash": None} for name in library.models()]
        )

    @routes.get("/sd-vae")
    def vaes() -> Response:
        return answer([{"model_name": name, "filename": name} for name in library.names("vae")])

    @routes.get("/loras")
    def loras() -> Response:
        return answer([{"name": name, "alias": name} for name in library.loras()])

    @routes.get("/progress")
    def progress(skip_current_image: bool = False, id_task: str = "") -> Response:
        queue = worker.jobs()
        own = [job for job in queue if job.id == id_task]
        job = own[0] if own else Job(None)
        done, total = job.steps
        preview = None if skip_current_image else job.preview
        state = {"job_count": len(own), "interrupted": job.stopped, "sampling_step": done, "sampling_steps": total}
        return answer(
            {
                "progress": done / total if total else 0.0,
                "eta_relative": (time.monotonic() - job.started) * (total - done) / done if done else 0.0,
                "state": state,
                "queue_position": queue.index(job) if own else None,
                "current_image": preview and base64_of(encoded(preview, "PNG")),
            }
        )

    @routes.post("/interrupt")
    async def interrupt(request: Request, id_task: str = "") -> Response:
        body = await json_object(request) if await request.body() else {}
        job_id = id_task or _job_id(fields.one_of(body, "id_task", "force_task_id"))
        own = [job for job in worker.jobs() if job.id == job_id and job.settings is not None]
        if own:
            worker.stop(own[0])
        return answer({})

    for name, content in _LISTS.items():
        routes.add_api_route(f"/{name}", _constant(content))
    return routes


def _constant(content: Any) -> Any:
    return lambda: answer(content)


def _job_id(given: Any) -> str:
    return "" if given is None else str(given)


def _info(made: list[Picture]) -> dict[str, Any]:
    records = [json.loads(picture.info["sdrt"])["arguments"] for picture in made]
    return {
        **(records[0] if records else {}),
        "all_seeds": [record["seed"] for record in records],
        "infotexts": [picture.info["parameters"] for picture in made],
    }
