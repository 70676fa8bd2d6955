"""The kinds of work that a worker does with its model. An order can be pickled, for a worker in another process."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from sdrt import host
from sdrt.cancelling import cancel_on
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS, Settings
from sdrt.errors import SettingError
from sdrt.families.base import Family, can_encode
from sdrt.pictures.inputs import Size
from sdrt.pictures.reading import read_picture
from sdrt.pictures.writing import check_format
from sdrt.pipeline import warming
from sdrt.pipeline.clips import stand_in_frame
from sdrt.pipeline.pipeline import Pipeline
from sdrt.pipeline.recording import name_of
from sdrt.pipeline.request import Request
from sdrt.pipeline.run import Run
from sdrt.sampling.upscalers import UPSCALERS
from sdrt.server import events, uploads
from sdrt.server.events import Report
from sdrt.server.library import Library
from sdrt.server.uploads import Upload


class Order(Protocol):
    def carry_out(self, worker: "Worker", report: Report) -> None: ...


class Worker:
    """Holds one model at a time, on this process's devices."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.pipeline: Pipeline | None = None
        self._vae: Path | None = None

    def run(self, order: Order, report: Report, stop: threading.Event) -> None:
        try:
            with cancel_on(stop):
                order.carry_out(self, report)
        finally:
            report(_stage(""))
            report(self._memory())

    def restart(self) -> bool:
        """A device that has failed stays so for the life of its process."""
        return False

    def switch_to(self, name: str, vae: Path | None, report: Report) -> Pipeline:
        if not self.pipeline or (name, vae) != (self.pipeline.name, self._vae):
            pipeline = self.library.load(name, vae)  # which only maps it, so the old one stays if this fails
            if self.pipeline:
                self.pipeline.close()
            self.pipeline = pipeline
            self._vae = vae
            report(_described(pipeline))
        return self.pipeline

    def _memory(self) -> events.Memory:
        nbytes = {("host", "resident"): host.resident_bytes()}
        for device in self.pipeline.devices if self.pipeline else ():
            stats = device.stats()
            nbytes[device.name, "weights"] = stats.weight_bytes
            nbytes[device.name, "workspace"] = stats.workspace_bytes
        return events.Memory(nbytes)


@dataclass(frozen=True)
class Start:
    """Load the first model, check the server's flags against it, and warm it up."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    sizes: Sequence[Size] = ()
    check_model: Callable[[Family], None] | None = None

    def carry_out(self, worker: Worker, report: Report) -> None:
        pipeline = worker.switch_to(worker.library.first, None, report)
        pipeline.checker()({**self.defaults, **stand_in_frame(pipeline.loaded.model)})
        if self.check_model:
            self.check_model(pipeline.loaded.model)
        warming.warm_up(pipeline, self.defaults, self.sizes)


class Probe:
    """Find out whether the devices still work."""

    def carry_out(self, worker: Worker, report: Report) -> None:
        warming.probe(worker.pipeline or worker.switch_to(worker.library.first, None, report))


@dataclass(frozen=True)
class Describe:
    """Open a model and say what it is. The one in hand stays on the device."""

    model: str

    def carry_out(self, worker: Worker, report: Report) -> None:
        report(_described(worker.library.load(self.model)))


@dataclass
class Generate:
    model: str
    settings: dict[str, Any]
    pictures: Mapping[str, Upload | list[Upload]] = field(default_factory=dict)  # as `generate` takes them
    read_inputs: Callable[[Pipeline], dict[str, Any]] | None = None  # gives further arguments, whose sense is an API's
    check: Callable[[Settings], None] | None = None  # may refuse the settings, once they are complete
    vae: Path | None = None  # in place of the model's own
    format: str = ""  # that its results are to have, if not the usual one
    has_previews: bool = False
    max_side: float = math.inf  # after hires fix and upscaling, whose size may follow from the model's
    max_bytes: float = math.inf  # of all its pictures, uncompressed

    def carry_out(self, worker: Worker, report: Report) -> None:
        report(_stage("prepare"))
        pipeline = worker.switch_to(self.model, self.vae, report)
        arguments = {name: uploads.opened(value) for name, value in self.pictures.items()}
        arguments |= (self.read_inputs(pipeline) if self.read_inputs else {}) | self.settings
        run = Run(progress=lambda *steps: report(events.Progress(*steps)), begin_stage=lambda x: report(_stage(x)))
        if self.has_previews:
            run.preview = arguments["preview"] = lambda picture: report(events.Preview(picture))

        [request] = pipeline.checked(arguments)
        given = [name for name in PICTURES if arguments.get(name) is not None]
        self._check(request, has_pictures=bool(given))
        report(events.Accepted(request.size, request.notices, {*request.recorded, *given}))
        for picture in pipeline.fulfil([request], run):
            report(events.Made(picture))

    def _check(self, request: Request, has_pictures: bool) -> None:
        last_pass = request.passes[-1].settings
        is_models_size = not (request.settings.hires or has_pictures or request.extras.upscale_model)
        if not is_models_size:
            check_side(max(*request.size, last_pass.width, last_pass.height), self.max_side)
        check_bytes(request.size, request.settings.batch_count, self.max_bytes)
        if self.format:
            check_format(self.format.upper(), request.frames)
        if self.check:
            self.check(request.settings)


@dataclass(frozen=True)
class Enlarge:
    picture: Upload
    upscaler: str
    size: Size

    def carry_out(self, worker: Worker, report: Report) -> None:
        report(_stage("finish"))
        plain = UPSCALERS[self.upscaler].of_pixels if self.upscaler in UPSCALERS else None
        if plain is not None:
            made = read_picture(self.picture.open(), "white").resize(self.size, plain)
            made.info.pop("sdrt", None)  # the source's record would not make this picture
        else:
            made = worker.library.upscaler(self.upscaler).upscale(self.picture.open())
            made = made.resize(self.size, Image.Resampling.LANCZOS)
        report(events.Made(made))


def check_side(side: float, max_side: float) -> None:
    if side > max_side:
        raise SettingError(f"this server makes pictures of up to {max_side} pixels a side; ask for less")


def check_bytes(size: Size, count: int, max_bytes: float) -> None:
    if 4 * count * math.prod(size) > max_bytes:
        raise SettingError(f"this server keeps up to {max_bytes / 2**20:g} MiB of pictures; ask for fewer or smaller")


def _stage(name: str) -> events.Stage:
    return events.Stage(name, time.monotonic())


def _described(pipeline: Pipeline) -> events.Described:
    model = pipeline.loaded.model
    add_ons = pipeline.loaded.add_ons.sources
    takes = {
        "prompt": model.encoders,
        "video_frames": model.makes_video,
        "init_img": can_encode(model) or "init_img" in model.key_frames,
        "end_img": "end_img" in model.key_frames,
        "ref_images": model.reference_rule,
        "control_image": model.steering,
        "ip_adapter_image": add_ons.one("ip_adapter"),
    }
    defaults = {name: value for name, value in pipeline.defaults.items() if name in SETTINGS}
    loaded_with = pipeline.loaded_with | {name: name_of(paths[0]) for name, paths in add_ons.given.items() if paths}
    return events.Described(pipeline.name, pipeline.family, defaults, [x for x in takes if takes[x]], loaded_with)
