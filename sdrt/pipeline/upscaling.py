"""Enlarging pictures with an upscaler alone."""

from pathlib import Path
from typing import Any

from PIL import Image

from sdrt.declarations import checking
from sdrt.declarations.parts import PathLike
from sdrt.declarations.pictures import PictureSource
from sdrt.errors import OutOfMemoryError
from sdrt.pictures import metadata
from sdrt.pictures.reading import open_picture, read_picture
from sdrt.pipeline.add_ons import AddOns, AddOnSources
from sdrt.pipeline.memory.budget import Budget
from sdrt.pipeline.memory.planner import Planner
from sdrt.pipeline.memory.report import shortage
from sdrt.pipeline.placement import Compiler, Devices, KernelOptions, devices_by_role
from sdrt.pipeline.recording import name_of
from sdrt.runtime.devices import forks
from sdrt.weights.model_folders import ModelFolders


class UpscalePipeline:
    """A loaded upscaler; `sdrt.load_upscaler` makes one."""

    def __init__(self, path: Path, add_ons: AddOns, planner: Planner) -> None:
        self.path = path
        self.scale = add_ons.upscaler(path).network.scale
        self._add_ons = add_ons
        self._planner = planner
        self._lock = forks.ForkAwareLock()

    def upscale(self, picture: PictureSource, repeats: int = 1) -> Image.Image:
        """Enlarge a picture `scale` times, for each of the `repeats`. It keeps its transparency and record."""
        checking.check({"upscale_repeats": repeats})
        opened = open_picture(picture)
        source = read_picture(opened, None if opened.has_transparency_data else "white")
        upscaler = self._add_ons.upscaler(self.path)
        upscaler.size_after(source.size, repeats)
        with self._lock:
            plan = self._planner.plan(lambda: upscaler(source, repeats), 0)
            if plan.too_large:
                raise OutOfMemoryError(shortage(plan, "Use a smaller picture, or raise the cap."))
            result = upscaler(source, repeats)
        metadata.record_upscaling(result, opened, name_of(self.path), repeats)
        return result


def load_upscaler(
    model: PathLike,
    device: Devices = None,
    *,
    models_dir: Any = None,
    max_vram: float | None = None,
    max_ram: float | None = None,
    type: str | None = None,
    **kernel_options: Any,
) -> UpscalePipeline:
    """Open an ESRGAN upscaler by its path, or by its name in the model folders. The rest is as for `sdrt.load`."""
    devices = devices_by_role(device)
    planner = Planner(Budget(max_vram, max_ram), devices["vae"])
    compiler = Compiler(devices, planner, KernelOptions(**kernel_options), exact=type == "f32")
    sources = AddOnSources.of({"upscale_model": model}, ModelFolders(models_dir))
    return UpscalePipeline(sources.given["upscale_model"][0], AddOns(sources, compiler), planner)
