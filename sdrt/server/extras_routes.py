"""A1111's routes for enlarging a picture, and for listing ControlNets."""

from fastapi import APIRouter, Request, Response

from sdrt.server import control_fields, fields, orders, replies, schema
from sdrt.server.a1111_routes import finished_pictures
from sdrt.server.jobs import Job
from sdrt.server.refusal import answer
from sdrt.server.service import Service, json_object
from sdrt.server.uploads import base64_of, read_upload

_EXTRAS = fields.Fields(
    lacking={
        **dict.fromkeys(["gfpgan_visibility", "codeformer_visibility", "extras_upscaler_2_visibility"], (0,)),
        "resize_mode": (0,),
    },
    harmless=(
        *("upscaler_2", "codeformer_weight", "upscale_first", "show_extras_results"),
        *("upscaling_resize_w", "upscaling_resize_h", "upscaling_crop"),
    ),
    misplaced={},
)
_HONOURED = ("image", "upscaler_1", "upscaling_resize")


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["A1111"])
    library = service.library

    @routes.post("/sdapi/v1/extra-single-image", **schema.route(replies.Enlarged, schema.EXTRAS))
    async def upscale(request: Request) -> Response:
        body = await json_object(request)
        warnings = _EXTRAS.check(body, _HONOURED)
        picture = read_upload(body.get("image"), "image")
        size = service.enlarged_size(picture, body.get("upscaling_resize", 2), "upscaling_resize")
        job = Job(orders.Enlarge(picture, str(body.get("upscaler_1")), size), task_id="")
        made = await finished_pictures(service, request, job)
        ignored = [name for name in body if name in _EXTRAS.harmless]
        image = base64_of(made[0].content) if made else None
        return answer({"image": image, "html_info": "", "warnings": warnings, "ignored": ignored})

    @routes.get("/sdapi/v1/upscalers", **schema.route(list[replies.Named]))
    def upscalers() -> Response:
        return answer([{"name": name, "scale": 4} for name in library.upscalers()])

    @routes.get("/controlnet/model_list", **schema.route(dict[str, list[str]]))
    def control_nets() -> Response:
        return answer({"model_list": library.names("control_net")})

    @routes.get("/controlnet/module_list", **schema.route(dict[str, list[str]]))
    def preprocessors() -> Response:
        return answer({"module_list": control_fields.MODULES})

    return routes
