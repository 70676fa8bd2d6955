"""The routes of AUTOMATIC1111's web UI that clients call."""

import asyncio
import json
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image, ImageOps

from sdrt import settings
from sdrt.errors import SettingError
from sdrt.pictures import a1111, reading
from sdrt.pictures.writing import encoded
from sdrt.sampling.schedules import SCHEDULES
from sdrt.server.jobs import Job, Picture
from sdrt.server.refusal import answer
from sdrt.server.service import Service, base64_of, json_object, read_picture

_SAME_NAMES = ("prompt", "negative_prompt", "seed", "steps", "cfg_scale", "width", "height")
_NOT_OURS = ("enable_hr", "restore_faces", "tiling", "script_name", "alwayson_scripts", "refiner_checkpoint")
_MODEL = "sd_model_checkpoint"
_LISTS = {
    "samplers": [{"name": label, "aliases": [name], "options": {}} for name, label in a1111.SAMPLERS.items()],
    "schedulers": [
        {"name": name, "label": a1111.SCHEDULES.get(name, name.capitalize())} for name in ("automatic", *SCHEDULES)
    ],
    "upscalers": [{"name": "None", "scale": 1}],
    "latent-upscale-modes": [],
    "sd-vae": [],
}


def router(service: Service) -> APIRouter:
    routes, worker, library = APIRouter(prefix="/sdapi/v1"), service.worker, service.worker.library

    async def generate(request: Request, body: dict[str, Any], **more: Any) -> Response:
        overrides = body.get("override_settings") or {}
        if not isinstance(overrides, dict):
            raise SettingError("override_settings must be an object")
        model = library.model_named(overrides[_MODEL]) if overrides.get(_MODEL) else None
        job = Job(_settings(body, overrides) | more, model, ticket=str(body.get("force_task_id") or ""))
        made = await service.generate(request, job)
        images = [base64_of(picture.content) for picture in made]
        return answer({"images": images, "parameters": {}, "info": json.dumps(_info(made))})

    @routes.post("/txt2img")
    async def txt2img(request: Request) -> Response:
        return await generate(request, await json_object(request))

    @routes.post("/img2img")
    async def img2img(request: Request) -> Response:
        body = await json_object(request)
        if not isinstance(images := body.get("init_images"), list) or len(images) != 1:
            raise SettingError("init_images must hold one picture")
        picture, mask = read_picture(images[0], "init_images"), body.get("mask") or None
        mask = mask and read_picture(mask, "mask")
        if mask and body.get("inpainting_mask_invert"):
            mask = await asyncio.to_thread(_inverted, mask)
        return await generate(request, body, init_img=picture, mask=mask, strength=body.get("denoising_strength"))

    @routes.get("/options")
    def options() -> Response:
        defaults = {name: value for name, value in worker.defaults.items() if name in settings.TYPES}
        return answer({_MODEL: worker.selected, "sd_vae": "Automatic", "sdrt_defaults": defaults})

    @routes.post("/options")
    async def set_options(request: Request) -> Response:
        if (name := (await json_object(request)).get(_MODEL)) is not None:
            await service.run(request, Job(None, library.model_named(name)))
        return answer(None)

    @routes.get("/sd-models")
    def models() -> Response:
        return answer(
            [{"title": name, "model_name": name, "filename": name, "hash": None} for name in library.models()]
        )

    @routes.get("/loras")
    def loras() -> Response:
        return answer([{"name": name, "alias": name} for name in library.loras()])

    @routes.get("/progress")
    def progress(skip_current_image: bool = False, id_task: str = "") -> Response:
        jobs = worker.jobs()
        job = next((job for job in jobs if id_task in ("", job.ticket)), None) or Job(None)
        (done, total), preview = job.steps, None if skip_current_image else job.preview
        state = {"job_count": len(jobs), "interrupted": job.stopped, "sampling_step": done, "sampling_steps": total}
        return answer(
            {
                "progress": done / total if total else 0.0,
                "eta_relative": (time.monotonic() - job.started) * (total - done) / done if done else 0.0,
                "state": state,
                "queue_position": jobs.index(job) if job in jobs else None,
                "current_image": preview and base64_of(encoded(preview, "PNG")),
            }
        )

    @routes.post("/interrupt")
    def interrupt() -> Response:
        for job in worker.jobs()[:1]:
            worker.stop(job)
        return answer({})

    for name, content in _LISTS.items():
        routes.add_api_route(f"/{name}", _constant(content))
    return routes


def _constant(content: Any) -> Any:
    return lambda: answer(content)


def _settings(body: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if asked := [name for name in _NOT_OURS if body.get(name)]:
        raise SettingError(f"sdrt has no {asked[0]}; turn it off in the client")
    counts = [
        settings.check({"batch_count": body.get(name)}).get("batch_count", 1) for name in ("batch_size", "n_iter")
    ]
    skip = overrides.get("CLIP_stop_at_last_layers", body.get("clip_skip"))
    return {
        **{name: body.get(name) for name in _SAME_NAMES},
        **a1111.sampling(body.get("sampler_name") or body.get("sampler_index"), body.get("scheduler")),
        "batch_count": counts[0] * counts[1],
        "guidance": body.get("distilled_cfg_scale"),
        "clip_skip": None if skip == 1 else skip,  # there, 1 leaves each model at its usual layer
    }


def _inverted(mask: Image.Image) -> Image.Image:
    return ImageOps.invert(reading.read_picture(mask, "black"))


def _info(made: list[Picture]) -> dict[str, Any]:
    records = [json.loads(picture.info["sdrt"])["arguments"] for picture in made]
    return {
        **(records[0] if records else {}),
        "all_seeds": [record["seed"] for record in records],
        "infotexts": [picture.info["parameters"] for picture in made],
    }
