"""Say what a picture shows, with Microsoft's ResNet-50: python classify.py PICTURE"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import sdrt
from sdrt import Tensor, nn, ops

REPOSITORY = "microsoft/resnet-50"
STAGES = [(64, 256, 1, 3), (256, 512, 2, 4), (512, 1024, 2, 6), (1024, 2048, 2, 3)]  # in, out, stride, blocks


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        self.normalization = nn.BatchNorm2d(outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.normalization(self.convolution(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        narrow = outputs // 4
        self.layer = [ConvNorm(inputs, narrow, 1), ConvNorm(narrow, narrow, 3, stride), ConvNorm(narrow, outputs, 1)]
        self.shortcut = ConvNorm(inputs, outputs, 1, stride) if inputs != outputs else None

    def __call__(self, x: Tensor) -> Tensor:
        reduce, convolve, expand = self.layer
        change = expand(ops.relu(convolve(ops.relu(reduce(x)))))
        return ops.relu(change + (self.shortcut(x) if self.shortcut else x))


class ResNet(nn.Module):
    def __init__(self) -> None:
        self.stem = ConvNorm(3, 64, 7, stride=2)
        self.stages = [
            {"layers": [Bottleneck(inputs, outputs, stride)] + [Bottleneck(outputs, outputs) for _ in range(count - 1)]}
            for inputs, outputs, stride, count in STAGES
        ]
        self.head = nn.Linear(2048, 1000)

    def __call__(self, pixels: Tensor) -> Tensor:
        x = ops.max_pool2d(ops.relu(self.stem(pixels)), 3, stride=2, padding=1)
        for stage in self.stages:
            for block in stage["layers"]:
                x = block(x)
        return self.head(x.mean((2, 3)))


def load() -> ResNet:
    weights = sdrt.load_weights(hf_hub_download(REPOSITORY, "model.safetensors"))
    for theirs, ours in [("resnet.embedder.embedder", "stem"), ("resnet.encoder.", ""), ("classifier.1", "head")]:
        weights = {name.replace(theirs, ours): weight for name, weight in weights.items()}
    return ResNet().load(weights)


def pixels_of(path: Path) -> np.ndarray:
    """Scale the shorter side to 256, keep the middle 224 by 224, and normalise as in training."""
    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    width, height = (256 * side // min(picture.size) for side in picture.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    middle = picture.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
    return ((np.asarray(middle) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)[None]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=pixels_of)
    pixels, model = parser.parse_args().picture, load()
    labels = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())["id2label"]
    chances, ids = sdrt.jit(lambda x: ops.top_k(ops.softmax(model(x)[0]), 5))(pixels)
    for chance, index in zip(np.asarray(chances), np.asarray(ids), strict=True):
        print(f"{chance:6.1%}  {labels[str(index)]}")
