"""Tiny VAEs against diffusers, the trained TAEF2 on a photograph, and previews."""

from pathlib import Path

import diffusers
import numpy as np
import pytest
import sd_miniatures as mini
import torch
from helpers import psnr, run_cli
from PIL import Image
from safetensors.torch import save_file
from test_guidance import ours
from test_upscaling import PHOTO
from torch.nn import functional

import sdrt
from sdrt.codecs.base import Codec
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.weights import catalogue

TAEF2 = Path(__file__).parents[2] / "shared/data/taef2"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.manual_seed(0)
    network = diffusers.AutoencoderTiny(encoder_block_out_channels=[16] * 4, decoder_block_out_channels=[16] * 4)
    for parameter in network.parameters():
        parameter.data *= 1.7
    network.decoder.layers[-1].bias.data += 0.5
    network.save_pretrained(folder := tmp_path_factory.mktemp("tiny") / "taesd")
    return network.eval(), folder


def test_decoding_from_each_of_its_files(sd, tiny, tmp_path):
    model, (network, folder) = sd("sd1"), tiny
    want = mini.picture(type(model.pipeline).from_pipe(model.pipeline, vae=network))
    made = ours(model, {"taesd": folder})
    assert psnr(made, want) > 50 > psnr(model.reference(), want) and np.std(want) > 10 and "taesd" in made.info["sdrt"]

    pairs = (name.removeprefix("layers.").split(".", 1) for name in network.decoder.state_dict())
    original = dict(zip((f"{int(a) + 1}.{b}" for a, b in pairs), network.decoder.state_dict().values(), strict=True))
    torch.save(original, tmp_path / "taesd_decoder.pth")
    save_file({f"taesd_decoder.{name}": x for name, x in original.items()}, tmp_path / "both.safetensors")
    for file in (tmp_path / "taesd_decoder.pth", tmp_path / "both.safetensors", next(folder.glob("*.safetensors"))):
        assert np.array_equal(ours(model, {"taesd": file}), made)
    assert psnr(ours(model, {"taesd": folder, "taesd_preview_only": True}), model.reference()) > 50


def test_one_for_other_latents_is_refused(sd, flow, tiny, tmp_path):
    torch.save(tiny[0].encoder.layers.state_dict(), tmp_path / "taesd_encoder.pth")
    for folder, file, words in [
        (sd("sdxl").folder, tiny[1], "Use TAESDXL"),
        (flow("flux1").folder, next(tiny[1].glob("*.safetensors")), "Use TAEF1"),
        (sd("sd1").folder, tmp_path / "taesd_encoder.pth", "encoder alone"),
    ]:
        with pytest.raises(sdrt.ModelError, match=words):
            sdrt.load(folder, "cpu", taesd=file)


def test_previews(sd, tiny):
    model, load = sd("sd1"), {"taesd": tiny[1], "taesd_preview_only": True}
    seen = {method: [] for method in ("proj", "tae", "vae", None)}
    for method, previews in seen.items():
        made = ours(model, load, preview=previews.append, preview_method=method, preview_interval=2)
    assert [[each.size for each in previews] for previews in seen.values()] == [[(11, 9)] * 2] + [[(88, 72)] * 2] * 3
    assert psnr(seen["vae"][-1], made) > 50 > psnr(seen["vae"][0], made)
    assert psnr(seen["tae"][-1], ours(model, {"taesd": tiny[1]})) > 50 and seen[None] == seen["tae"]
    with pytest.raises(sdrt.SettingError, match="give one with --taesd"):
        ours(model, preview=print, preview_method="tae")


def test_previews_are_files_that_replace_only_one_another(sd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("preview.png").write_text("mine")
    flags = ["-m", sd("sd1").folder, "--steps", 4, "-W", 16, "-H", 16, "-o", "a.png"]
    assert run_cli(*flags, "--preview", "vae")[0] == 0
    assert Path("preview.png").read_text() == "mine" and psnr(Image.open("preview_1.png"), Image.open("a.png")) > 50
    assert run_cli(*flags, "--preview", "proj", "--preview-path", "p/%02d.jpg", "--preview-interval", 2)[0] == 0
    assert sorted(path.name for path in Path().rglob("*.*")) == [
        "00.jpg",
        "01.jpg",
        "a.png",
        "preview.png",
        "preview_1.png",
    ]
    assert "both the preview and the picture" in run_cli(*flags, "--preview-path", "a.png")[2]


def taef2_latents(picture):
    """Its makers' encoder: a convolution, and then blocks, with a strided convolution before each three."""
    state = {name: x.float() for name, x in torch.load(TAEF2 / "taef2_encoder.pth").items()}
    conv = lambda x, name, **options: functional.conv2d(
        x, state[f"{name}.weight"], state.get(f"{name}.bias"), **options
    )
    x = torch.tensor(np.asarray(picture) / np.float32(255)).permute(2, 0, 1)[None]
    for i in range(15):
        if f"{i}.weight" in state:
            x = conv(x, i, padding=1, stride=2 if 0 < i < 14 else 1)
            continue
        if f"{i}.pool.0.weight" in state:
            normed = functional.group_norm(
                conv(x, f"{i}.pool.0"), 4, state[f"{i}.pool.1.weight"], state[f"{i}.pool.1.bias"]
            )
            x = x + conv(normed.relu(), f"{i}.pool.3")
        h = conv(conv(x, f"{i}.conv.0", padding=1).relu(), f"{i}.conv.2", padding=1).relu()
        x = (conv(h, f"{i}.conv.4", padding=1) + x).relu()
    return x.numpy()


@pytest.mark.skipif(not TAEF2.exists(), reason="needs TAEF2's trained weights")
def test_a_photograph_through_the_trained_taef2():
    checkpoint = random_checkpoint(catalogue.find_card("flux2-klein-4b"))  # of which nothing is read
    pipeline = sdrt.Pipeline(checkpoint, "cpu", taesd=TAEF2 / "taef2_decoder.pth")
    [decoded] = pipeline.decode(Codec(packing=2).packed(taef2_latents(PHOTO)))
    assert psnr(decoded, PHOTO) > 31
