"""ADetailer's detector of faces, hands or the like: finding its network in a file, and its boxes in a picture."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from sdrt.errors import ModelError, NotFiniteError
from sdrt.graph.weight import Weight
from sdrt.nets.running import Runnable
from sdrt.nets.yolo import STRIDES, Yolo
from sdrt.sampling.noise import Array
from sdrt.weights.checkpoint import Part
from sdrt.weights.names import Tensors, under

_BATCH_NORM_EPS = 1e-3
_BORDER = (114, 114, 114)  # the grey that it was trained with around a picture


def detector_network(part: Part) -> Yolo:
    """Build and load the network in Ultralytics' own file, or in one that was converted for stable-diffusion.cpp."""
    tensors = _with_norms_folded(under(part.tensors, "ema.model.", "model.model.", "model."))
    if any(name.startswith("22.cv4.") for name in tensors):
        raise ModelError("it finds outlines or poses. Use a detector of boxes, such as face_yolov8n.pt.")
    tensors = {f"model.{name}": weight for name, weight in tensors.items() if ".dfl." not in name}  # 0, 1, 2, ...
    try:
        network = Yolo({name: weight.shape for name, weight in tensors.items()})
    except KeyError:
        raise ModelError("it is another YOLO than version 8. Use one such as face_yolov8n.pt.") from None
    return network.load(tensors, strict=True)


def _with_norms_folded(tensors: Tensors) -> Tensors:
    folded = {name: weight for name, weight in tensors.items() if ".bn." not in name}
    for layer in [name.removesuffix(".bn.weight") for name in tensors if name.endswith(".bn.weight")]:
        own = {name: weight.numpy().astype(np.float32) for name, weight in under(tensors, f"{layer}.").items()}
        scale = own["bn.weight"] / np.sqrt(own["bn.running_var"] + _BATCH_NORM_EPS)
        folded[f"{layer}.conv.weight"] = Weight(own["conv.weight"] * scale[:, None, None, None])
        folded[f"{layer}.conv.bias"] = Weight(own["bn.bias"] - own["bn.running_mean"] * scale)
    return folded


@dataclass(frozen=True)
class Detector:
    network: Yolo
    run: Runnable  # of that network and a batch of pixels

    def boxes(self, picture: Image.Image, side: int, confidence: float, overlap: float, limit: int) -> Array:
        """Return rows of left, top, right and bottom, in pixels, with the surest first.

        The network sees the picture within a square of this `side`.
        """
        scale = side / max(picture.size)
        width, height = (max(round(length * scale), 1) for length in picture.size)
        corner = (side - width) // 2, (side - height) // 2
        square = Image.new("RGB", (side, side), _BORDER)
        square.paste(picture.convert("RGB").resize((width, height), Image.Resampling.BILINEAR), corner)

        grids = self.run(self.network, np.asarray(square).transpose(2, 0, 1)[None] / np.float32(255))
        reaches = [np.asarray(reach) for reach, _ in grids]
        boxes = np.concatenate([_corners(reaches[level], side, stride) for level, stride in enumerate(STRIDES)])
        scores = np.concatenate([np.asarray(classes) for _, classes in grids])
        if not np.isfinite(boxes).all() or not np.isfinite(scores).all():
            raise NotFiniteError("ADetailer's detector gave values that are not finite. Download it again.", "vae")

        boxes = ((boxes - corner * 2) / scale).clip(0, picture.size * 2)
        is_found = (scores.max(1) >= confidence) & (areas(boxes) > 0)
        return _without_duplicates(boxes[is_found], scores[is_found], overlap, limit)


def _corners(reach: Array, side: int, stride: int) -> Array:
    """Turn the distances from each cell's centre into pixels of the square."""
    rows, columns = np.indices((side // stride, side // stride)).reshape(2, -1)
    centres = np.stack([columns, rows], 1) + 0.5
    return np.concatenate([centres - reach[:, :2], centres + reach[:, 2:]], 1) * stride


def areas(boxes: Array) -> Array:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def _without_duplicates(boxes: Array, scores: Array, overlap: float, limit: int) -> Array:
    """Non-maximum suppression: drop each box that overlaps a surer one of its class."""
    classes = scores.argmax(1)
    left = np.argsort(-scores.max(1), kind="stable")
    kept: list[int] = []
    while len(left) and len(kept) < limit:
        kept.append(left[0])
        best = boxes[left[0]]
        left = left[1:]
        others = boxes[left]
        shared = areas(np.concatenate([np.maximum(others[:, :2], best[:2]), np.minimum(others[:, 2:], best[2:])], 1))
        is_duplicate = shared > overlap * (areas(others) + areas(best) - shared)
        left = left[~is_duplicate | (classes[left] != classes[kept[-1]])]
    return boxes[kept]
