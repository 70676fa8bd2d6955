"""The pictures that are pinned in data/release/pictures, and how to make one again.

A picture changes only where a wrong result is corrected. Then remake it, and add a row to the README beside it:

    python tests/release_pictures.py sd1.masked
"""

import functools
import sys
from pathlib import Path

from PIL import Image

import sdrt

FOLDER = Path(__file__).resolve().parent / "data/release"
SIZE = (48, 32)
PAINTED = (16, 0, 48, 16)  # the mask's box, which is whole latent cells in every family


def _mask():
    mask = Image.new("L", SIZE)
    mask.paste(255, PAINTED)
    return mask


# Every setting is stated, so that a better default changes no picture.
_PLAIN = {"prompt": "a red kite", "width": 48, "height": 32, "steps": 3, "cfg_scale": 1, "seed": 3}
_PLAIN |= {"sampling_method": "euler"}
_FROM_PHOTO = {"init_img": FOLDER / "photo.png", "steps": 4, "strength": 0.5}
_CASES = {
    "plain": {},
    "guided": {"cfg_scale": 3, "negative_prompt": "fog", "rng": "cpu"},
    "sampler": {"sampling_method": "dpm++2s_a", "scheduler": "karras", "rng": "std_default"},
    "weighted": {"prompt": "(a red:1.5) (kite:0.5)", "cfg_scale": 4, "negative_prompt": "fog"},
    "redrawn": _FROM_PHOTO,
    "masked": {**_FROM_PHOTO, "strength": 1, "steps": 3, "mask": _mask()},
    "lora": {"prompt": "a red kite <lora:ink:0.8>"},
    "ddim": {"sampling_method": "ddim_trailing"},
    "lcm": {"sampling_method": "lcm", "scheduler": "lcm", "cfg_scale": 4},
}
_USUAL = "plain guided sampler weighted redrawn masked"
_UNWEIGHTED = "plain guided sampler redrawn masked"

# For each model: its cases, and its own settings.
_MODELS = {
    "ddpm": ("ddim", {"prompt": "", "scheduler": "trailing"}),
    "sd1": (f"{_USUAL} lora", {"scheduler": "discrete", "clip_skip": 1}),
    "sd1-inpainting": ("masked", {"scheduler": "discrete", "clip_skip": 1}),
    "sd1-lcm": ("lcm", {"clip_skip": 1}),
    "sd2": (_USUAL, {"scheduler": "trailing", "clip_skip": 2}),
    "sdxl": (_USUAL, {"scheduler": "sgm_uniform", "clip_skip": 2}),
    "flux1-dev": (_USUAL, {"scheduler": "flow", "guidance": 3.5}),
    "flux1-schnell": ("plain", {"scheduler": "flow"}),
    "flux2-klein": (_USUAL, {"scheduler": "flow"}),
    "z-image": (_UNWEIGHTED, {"scheduler": "flow", "flow_shift": 3}),
    "moss-image": (_USUAL, {"scheduler": "moss"}),
}
QUANTISED = ("sd1-lcm", "sd2", "flux1-schnell")  # whose activations are rounded to 8 bits
NAMES = [f"{model}.{case}" for model, (cases, _) in _MODELS.items() for case in cases.split()]

# The flags that record.png, .jpg and .webp were made with, and those of the batch.
RECORDED = {
    "--model": "sd1.gguf",
    "--prompt": "a (red:1.2) kite, 猫 <lora:ink:0.8>",
    "--negative-prompt": 'fog, "Zoë"',
    "--init-img": "photo.png",
    "--strength": "0.5",
    "--width": "48",
    "--height": "32",
    "--steps": "3",
    "--cfg-scale": "2.5",
    "--seed": "7",
    "--sampling-method": "euler_a",
    "--scheduler": "karras",
    "--clip-skip": "2",
    "--rng": "cpu",
    "--sampler-rng": "cuda",
}
BATCH_FLAGS = ["-W", "48", "-H", "32", "--steps", "3", "--cfg-scale", "1", "--device", "cpu"]
BATCH_FLAGS += ["--sampling-method", "euler", "--scheduler", "discrete"]


def model_file(model):
    return FOLDER.parent / "format-1.gguf" if model == "ddpm" else FOLDER / f"{model}.gguf"


def picture_file(name):
    return FOLDER / "pictures" / f"{name}.png"


@functools.lru_cache(maxsize=1)
def _pipeline(model):
    return sdrt.load(model_file(model), "cpu", lora_model_dir=FOLDER)


def make(name, **changes):
    """Make a pinned picture with the sdrt at hand. Of a masked one, only what is painted is kept."""
    model, case = name.split(".")
    settings = _PLAIN | _MODELS[model][1] | _CASES[case] | changes
    [picture] = _pipeline(model).generate(**settings)
    return picture.crop(PAINTED) if "mask" in settings else picture


if __name__ == "__main__":
    if not sys.argv[1:] or set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"name the pictures to make again, of: {' '.join(NAMES)}")
    for name in sys.argv[1:]:
        make(name).save(picture_file(name), optimize=True)
