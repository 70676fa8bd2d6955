"""Making the pictures that the flags of `sdrt generate` ask for, and writing them and their previews."""

import argparse
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from sdrt.atomic import Inputs, Output, check_writable, default_output
from sdrt.cli import common, flags
from sdrt.declarations import checking
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import Settings
from sdrt.errors import SettingError
from sdrt.pictures import video, writing
from sdrt.pictures.references import listed
from sdrt.pictures.sheets import sheet
from sdrt.pipeline.pipeline import Pipeline


def draw(arguments: argparse.Namespace, load: flags.Loader) -> None:
    asked = asked_by(arguments)
    count = 1 if arguments.sheet else arguments.batch_count or 1
    output = checked_output(arguments, count, formats=writing.ALL_FORMATS)  # before any download
    previews = PreviewWriter(arguments, output)
    pipeline = load(arguments)
    if pipeline.loaded.model.makes_video:
        output = _video_output(arguments, count, pipeline.checker()(asked).settings)
    elif arguments.mode == "vid_gen":
        raise SettingError(f"{pipeline.name} makes pictures. For --mode vid_gen, use a model such as wan2.2-ti2v-5b.")
    else:
        writing.format_of(output.path)
    protect_inputs(pipeline, asked, [output, *previews.outputs])
    if arguments.dry_run:
        print(pipeline.plan(**asked, **previews.keywords))
        return
    written = []

    def write(batch: list[Any]) -> None:
        made = sheet(batch) if arguments.sheet else batch[0]
        with writing.keeping_frames(made, output.path, not arguments.disable_image_metadata):
            common.save(made, output, arguments)
        written.append(f"{common.printable(output.path)} ({_seeds_text(batch[0], batch[-1])})")

    device = pipeline.device
    try:
        with (
            common.progress_bar(f"sampling on {device.name}") as progress,
            common.writer(device.kind != "cpu") as start,
        ):
            made = pipeline.stream(progress=progress, **asked, **previews.keywords)
            batches = [list(made)] if arguments.sheet else ([picture] for picture in made)  # one for each file
            for batch in batches:
                start(functools.partial(write, batch))
    finally:
        for line in written:
            print(line)


def _video_output(arguments: argparse.Namespace, count: int, settings: Settings) -> Output:
    """Check the flags that bear on a video, now that the model is known to make one."""
    if arguments.sheet:
        raise SettingError("--sheet is for pictures; leave it out of a video")
    if arguments.high_noise_sampling_method not in (None, settings.sampling_method):
        raise SettingError("the two experts share one sampler; give it with --sampling-method")
    as_frames = bool(arguments.output) and writing.is_for_frames(Path(arguments.output))
    files = count * settings.video_frames if as_frames else count
    output = checked_output(arguments, files, usual=video.usual_suffix(), formats=writing.ALL_FORMATS)
    video.require_encoder(writing.format_of(output.path, writing.ALL_FORMATS))
    return output


def _seeds_text(first: Image.Image, last: Image.Image) -> str:
    names = [name for name in ("seed", "variation_seed") if name in first.info]
    ranges = {name: dict.fromkeys(str(each.info[name]) for each in (first, last)) for name in names}
    return ", ".join(f"{name.replace('_', ' ')} {' to '.join(ends)}" for name, ends in ranges.items())


def asked_by(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `generate`, checked as far as they can be without the model."""
    flags.chosen_model(arguments)
    return checking.check(flags.setting_values(arguments)) | flags.values_of(arguments, PICTURES)


def checked_output(arguments: argparse.Namespace, count: int, **options: Any) -> Output:
    output = common.picture_output(arguments, count, **options)
    _refuse_if_read(arguments, output)
    return output


def _refuse_if_read(arguments: argparse.Namespace, output: Output) -> None:
    sources = flags.values_of(arguments, [*PICTURES, "source"]).values()
    Inputs(path for source in sources for path in listed(source)).protect(output.path)
    if not arguments.dry_run:
        check_writable(output.path)


def protect_inputs(pipeline: Pipeline, asked: dict[str, Any], outputs: Iterable[Output]) -> None:
    """Refuse an output that is one of the model's files, or a LoRA or the like."""
    for output in outputs:
        if output.path.exists():
            Inputs([*(file.path for file in pipeline.files), *pipeline.checker()(asked).files]).protect(output.path)


class PreviewWriter:
    """Each preview replaces the one before, unless their name has a counter."""

    def __init__(self, arguments: argparse.Namespace, result: Output) -> None:
        self.keywords: dict[str, Any] = {}  # for `generate`
        self.outputs: list[Output] = []
        if arguments.preview == "none":
            return
        if not arguments.preview and not arguments.preview_path and arguments.preview_interval is None:
            return
        name = arguments.preview_path
        self._output = writing.picture_output(name, 1) if name else default_output("preview.png")
        self._keeps_each = bool(name and writing.has_counter(name))
        if os.path.abspath(self._output.path) == os.path.abspath(result.path):
            raise SettingError(
                f"{result.path} would be both the preview and the picture. Choose another --preview-path."
            )
        _refuse_if_read(arguments, self._output)
        self.outputs = [self._output]
        self.keywords = {"preview": self._write, "preview_method": arguments.preview}
        self.keywords["preview_interval"] = arguments.preview_interval

    def _write(self, picture: Image.Image) -> None:
        writing.save_to(picture, self._output)
        if not self._keeps_each:
            self._output = Output(self._output.path)
