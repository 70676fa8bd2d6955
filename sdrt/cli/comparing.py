"""`sdrt generate --compare`: one picture for each value of a flag or two, on a labelled sheet."""

import argparse
import itertools
import math
from typing import Any, NamedTuple

from PIL import Image

from sdrt.cli import common, drawing, flags
from sdrt.declarations import checking, spellings
from sdrt.declarations.parts import ADD_ON_FILES, MODEL_OPTIONS, PARTS
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError
from sdrt.pictures.sheets import labelled_sheet

_MAX_CELLS = 400
_LOADED = ("model", *PARTS, *MODEL_OPTIONS, *ADD_ON_FILES)
_NAMES = [name for name in (*SETTINGS, *PICTURES, *_LOADED) if name not in ("batch_count", "fast")]


class Axis(NamedTuple):
    name: str
    texts: list[str]

    @property
    def labels(self) -> list[str]:
        return [f"{self.name} {text}" for text in self.texts]


def compare(arguments: argparse.Namespace, load: flags.Loader) -> None:
    axes = list(map(_axis, arguments.compare))
    if len(axes) > 2 or len({axis.name for axis in axes}) < len(axes):
        raise SettingError("--compare may be given twice, for the columns and for the rows, with two different names")
    if math.prod(len(axis.texts) for axis in axes) > _MAX_CELLS:
        raise SettingError(f"a sheet may have {_MAX_CELLS} pictures; compare fewer values")
    if (arguments.batch_count or 1) > 1:
        raise SettingError("--compare makes one picture for each value; in place of -b, add --compare seed=1,2,3")
    drawn = {name: checking.random_seed() for name in ("seed", "variation_seed") if (getattr(arguments, name) or 0) < 0}
    arguments = common.changed(arguments, **drawn)
    output = drawing.checked_output(arguments, 1)
    previews = drawing.PreviewWriter(arguments, output)

    places = list(itertools.product(*(range(len(axis.texts)) for axis in axes)))
    if axes[-1].name in _LOADED:  # so that each model is loaded once
        places.sort(key=lambda place: place[-1])
    cells = {place: _cell(arguments, axes, place) for place in places}
    for cell in cells.values():
        asked = drawing.asked_by(cell)
        drawing.checked_output(cell, 1)
        if load(cell).checker()(asked).frames:
            raise SettingError("--compare is for pictures; for videos, give each value a row of `sdrt batch`")
        drawing.protect_inputs(load(cell), asked, [output, *previews.outputs])
    if arguments.dry_run:
        last = cells[places[-1]]
        print(load(last).plan(**drawing.asked_by(last), **previews.keywords))
        return

    pictures: dict[tuple[int, ...], Image.Image] = {}
    try:
        with common.progress_bar("pictures") as progress:
            for place, cell in cells.items():
                progress(len(pictures), len(cells))
                [pictures[place]] = load(cell).generate(**drawing.asked_by(cell), **previews.keywords)
            progress(len(cells), len(cells))
    finally:  # those that are finished are kept
        if pictures:
            sheet = labelled_sheet(pictures, *(axis.labels for axis in axes))
            common.save(sheet, output, arguments)
            print(f"{common.printable(output.path)} (seed {sheet.info['seed']})")


def _axis(text: str) -> Axis:
    """Read NAME=A,B. Values that have commas of their own have | between them."""
    given, _, values = text.partition("=")
    name = given.strip().lstrip("-").replace("-", "_")
    if name not in _NAMES:
        remedy = spellings.advice(name, _NAMES) or "Give a flag's name, as in --compare steps=10,20,30."
        raise SettingError(f"cannot compare {given!r:.80}. {remedy}")
    if not values:
        raise SettingError(f"--compare needs values, as in {name}=A,B")
    return Axis(name, [value.strip() for value in values.split("|" if "|" in values else ",")])


def _cell(arguments: argparse.Namespace, axes: list[Axis], place: tuple[int, ...]) -> argparse.Namespace:
    changes = {axis.name: _typed(axis.name, axis.texts[number]) for axis, number in zip(axes, place, strict=True)}
    if "model" in changes:
        changes["diffusion_model"] = None
    return common.changed(arguments, **changes)


def _typed(name: str, text: str) -> Any:
    """An empty value leaves the flag out."""
    setting = SETTINGS.get(name)
    if not text or not setting or setting.is_list or setting.item_type not in (int, float):
        return text or None
    try:
        return setting.item_type(text)
    except ValueError:
        return text  # which is refused when it is checked
