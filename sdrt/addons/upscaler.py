"""An ESRGAN upscaler: finding its network in a file, and running it in tiles."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from sdrt.declarations.limits import MAX_SIDE
from sdrt.errors import ModelError, NotFiniteError, SettingError
from sdrt.graph.padding import circular_axes
from sdrt.nets.esrgan import CompactNet, RrdbNet
from sdrt.nets.running import Runnable
from sdrt.pictures.inputs import Size
from sdrt.weights.checkpoint import Part
from sdrt.weights.names import Tensors, count, renamed, under

_LEAST_TILE = 32
_MOST_VALUES = 1 << 30  # in one of its layers; a GPU's kernels take fewer than 2³¹
_BLOCK = re.compile(r"(?:body|RRDB_trunk|model\.1\.sub)\.(\d+)\.(?:rdb|RDB)(\d)\.conv(\d)(?:\.0)?")
_LAYERS = {"trunk_conv": "conv_body", "HRconv": "conv_hr", "model.0": "conv_first"}
_LAYERS |= {f"{name}{i + 1}": f"conv_up.{i}" for name in ("conv_up", "upconv") for i in range(3)}


def upscaler_network(part: Part) -> RrdbNet | CompactNet:
    """Build and load the network that a file holds, in any of its namings."""
    tensors = under(under(part.tensors, "params_ema.", "params.", ""), "module.", "")
    network: RrdbNet | CompactNet
    if any(map(_BLOCK.match, tensors)):
        tensors = _rrdb_names(tensors)
        width, channels = tensors["conv_first.weight"].shape[:2]
        unshuffle = {3: 1, 12: 2, 48: 4}.get(channels)
        if not unshuffle:
            raise ModelError(f"it reads {channels} channels, and not RGB. Use an upscaler for colour pictures.")
        growth = len(tensors["body.0.0.convs.0.weight"])
        network = RrdbNet(width, growth, count(tensors, "body"), count(tensors, "conv_up"), unshuffle)
    else:
        convs = [weight for _, weight in sorted((_number(name), x) for name, x in tensors.items() if x.ndim == 4)]
        network = CompactNet(len(convs[0]), len(convs) - 2, math.isqrt(len(convs[-1]) // 3))
    return network.load(tensors, strict=True)


def _number(name: str) -> int:
    return int(name.split(".")[1])


def _rrdb_names(tensors: Tensors) -> Tensors:
    table = dict(_LAYERS)
    for found in filter(None, map(_BLOCK.match, tensors)):
        table[found[0]] = f"body.{found[1]}.{int(found[2]) - 1}.convs.{int(found[3]) - 1}"
    if "model.0.weight" in tensors:  # the first ESRGAN numbered all its layers in one run
        table[f"model.1.sub.{count(tensors, 'model.1.sub') - 1}"] = "conv_body"
        *ups, hr, last = sorted({_number(name) for name in tensors} - {0, 1})
        table |= {f"model.{number}": f"conv_up.{i}" for i, number in enumerate(ups)}
        table |= {f"model.{hr}": "conv_hr", f"model.{last}": "conv_last"}
    return {renamed(name, table): weight for name, weight in tensors.items()}


class _Span(NamedTuple):
    """A tile along one axis."""

    read: range  # which may run past the ends of a circular axis
    kept: range


def _spans(size: int, most: int, network: RrdbNet | CompactNet, is_circular: bool) -> Iterator[_Span]:
    """Cover an axis with tiles that keep up to `most` pixels each. All read as many, so that they share a plan."""
    step = math.ceil(size / math.ceil(size / most) / network.multiple) * network.multiple
    halo = network.reach
    window = step + 2 * halo
    if window >= size:
        yield _Span(range(size), range(size))
        return
    for first in range(0, size, step):
        start = first - halo if is_circular else min(max(first - halo, 0), size - window)
        yield _Span(range(start, start + window), range(first, min(first + step, size)))


@dataclass(frozen=True)
class Upscaler:
    network: RrdbNet | CompactNet
    run: Runnable  # of that network and a batch of pixels

    def size_after(self, size: Size, repeats: int) -> Size:
        """Return the size of the result, and refuse one that is over the limit."""
        width, height = (side * self.network.scale**repeats for side in size)
        if max(width, height) > MAX_SIDE:
            raise SettingError(
                f"the upscaler would turn {size[0]}x{size[1]} into {width}x{height}, and the limit is "
                f"{MAX_SIDE:,} a side. Start from a smaller picture, or lower upscale_repeats."
            )
        return width, height

    def __call__(self, picture: Image.Image, repeats: int = 1) -> Image.Image:
        """Enlarge a picture. Its transparency is resized plainly."""
        result = picture.convert("RGB")
        for _ in range(repeats):
            result = self._enlarged(result)
        if picture.mode == "RGBA":
            result.putalpha(picture.getchannel("A").resize(result.size, Image.Resampling.LANCZOS))
        return result

    def to_size(self, picture: Image.Image, size: Size) -> Image.Image:
        """As in A1111, enlarge a picture until it has at least this size, and then resize it."""
        repeats = 1
        while self.network.scale > 1 and picture.width * self.network.scale**repeats < size[0]:
            repeats += 1
        return self(picture, repeats).resize(size, Image.Resampling.LANCZOS)

    def _enlarged(self, picture: Image.Image) -> Image.Image:
        scale = self.network.scale
        pads = [(0, -side % self.network.multiple) for side in (picture.height, picture.width)]
        levels = np.pad(np.asarray(picture), [*pads, (0, 0)], "reflect").transpose(2, 0, 1)[None]
        result = Image.new("RGB", (picture.width * scale, picture.height * scale))
        with self.run.holding(host_bytes=4 * result.width * result.height):
            for rows, columns in self._tiles(*levels.shape[2:]):
                tile = levels.take(rows.read, 2, mode="wrap").take(columns.read, 3, mode="wrap")
                enlarged = np.asarray(self.run(self.network, tile / np.float32(255)))[0]
                if self.run.rehearsing:
                    break
                if not np.isfinite(enlarged).all():
                    raise NotFiniteError("the upscaler gave values that are not finite. Download it again.", "vae")
                top, left = ((span.kept.start - span.read.start) * scale for span in (rows, columns))
                kept = enlarged[:, top : top + len(rows.kept) * scale, left : left + len(columns.kept) * scale]
                piece = Image.fromarray(np.round(kept.clip(0, 1) * 255).astype(np.uint8).transpose(1, 2, 0))
                result.paste(piece, (columns.kept.start * scale, rows.kept.start * scale))
        return result

    def _tiles(self, height: int, width: int) -> list[tuple[_Span, _Span]]:
        """Take the whole picture if it fits, and otherwise halve the tiles until one does."""
        network = self.network
        axes = circular_axes.get()
        most = max(height, width)
        while True:
            rows = list(_spans(height, most, network, axes.rows))
            columns = list(_spans(width, most, network, axes.columns))
            blank = np.broadcast_to(np.float32(0), (1, 3, len(rows[0].read), len(columns[0].read)))
            is_addressable = blank.size // 3 * network.scale**2 * network.width <= _MOST_VALUES
            if most <= _LEAST_TILE or (is_addressable and self.run.fits(network, blank)):
                return list(itertools.product(rows, columns))
            most = math.ceil(most / 2)
