"""A1111's routes for enlarging a picture, and for listing ControlNets."""

from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image

from sdrt.errors import SettingError
from sdrt.pictures.reading import read_picture
from sdrt.sampling.upscalers import UPSCALERS
from sdrt.server import control_fields, fields
from sdrt.server.jobs import Job, too_large
from sdrt.server.refusal import answer
from sdrt.server.service import Service, base64_of, json_object, open_picture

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
    routes = APIRouter()
    library = service.worker.library

    @routes.post("/sdapi/v1/extra-single-image")
    async def upscale(request: Request) -> Response:
        body = await json_object(request)
        warnings = _EXTRAS.check(body, _HONOURED)
        picture = open_picture(body.get("image"), "image")
        scale = body.get("upscaling_resize", 2)
        if not isinstance(scale, int | float) or not 1 <= scale <= 16:
            raise SettingError(f"upscaling_resize must be a number from 1 to 16; got {scale!r:.80}")
        if max(picture.size) * scale > service.max_side:
            raise too_large(service.max_side)
        name = str(body.get("upscaler_1"))

        def enlarge() -> Image.Image:
            plain = UPSCALERS[name].of_pixels if name in UPSCALERS else None
            source = read_picture(picture, "white")
            size = round(source.width * scale), round(source.height * scale)
            if plain is not None:
                return source.resize(size, plain)
            return library.upscaler(name).upscale(picture).resize(size, Image.Resampling.LANCZOS)

        made = await service.run(request, Job({}, task=enlarge, id=""))
        ignored = [name for name in body if name in _EXTRAS.harmless]
        image = base64_of(made[0].content) if made else None
        return answer({"image": image, "html_info": "", "warnings": warnings, "ignored": ignored})

    @routes.get("/sdapi/v1/upscalers")
    def upscalers() -> Response:
        plain = [name for name, upscaler in UPSCALERS.items() if not upscaler.of_latents]
        return answer([{"name": name, "scale": 4} for name in (*plain, *library.names("upscale_model"))])

    @routes.get("/controlnet/{kind}_list")
    def control_lists(kind: str) -> Response:
        lists: dict[str, Any] = {"model": library.names("control_net"), "module": control_fields.MODULES}
        return answer({f"{kind}_list": lists.get(kind, [])})

    return routes
