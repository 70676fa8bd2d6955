"""Qwen-Image and its 2.1, Krea 2 and FLUX.3 klein, against diffusers."""

import flow_miniatures as mini
import numpy as np
import oracles
import pytest
import qwen_miniatures
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from helpers import psnr, run_cli
from PIL import Image
from sd_miniatures import photograph

import sdrt
from sdrt.encoders.qwen_vl import DESCRIBE_IMAGE
from sdrt.families import qwen_image, qwen_image_21
from sdrt.text.subwords import SubwordTokenizer

each_family = pytest.mark.parametrize("family", qwen_miniatures.FAMILIES)
SIZE = {"width": 96, "height": 64}
FIRST, SECOND = photograph(0).resize((85, 70)), photograph(1).resize((64, 128))
TRANSPARENT = SECOND.copy()
TRANSPARENT.putalpha(Image.linear_gradient("L").resize(SECOND.size))


@each_family
def test_a_picture_matches_diffusers(family, flow):
    model = flow(family, attentive=True, **{"version": None} if family == "qwen-image" else {})
    want = mini.picture(family, model.pipeline, **SIZE)
    assert psnr(model.ours(**SIZE), want) > 50
    assert psnr(model.ours("a blue boat under a grey sky, far from any shore", **SIZE), want) < 35


@pytest.mark.parametrize("family", ["qwen-image-2.1", "krea2", "flux3-klein"])
def test_a_distilled_version_matches_diffusers_with_its_own_defaults(family, flow):
    model = flow(family, attentive=True, distilled=True)
    steps = {"qwen-image-2.1": 3, "krea2": 8, "flux3-klein": 16}[family]
    want = mini.picture(family, model.pipeline, **SIZE, guidance_scale=1, num_inference_steps=steps)
    assert psnr(model.ours(**SIZE, steps=None, cfg_scale=None), want) > 50
    assert psnr(model.ours(**SIZE, steps=None, cfg_scale=None, flow_shift=1.5), want) < 42


def test_qwen_edits_as_diffusers_does(flow, monkeypatch):
    monkeypatch.setattr(qwen_image_21, "USUAL_AREA", 96**2)
    model = flow("qwen-image-2.1", attentive=True)
    own_size = {"width": None, "height": None}
    want = mini.picture("qwen-image-2.1", model.pipeline, image=[FIRST, TRANSPARENT], output_resolution=96, **own_size)
    got = model.ours(ref_images=[FIRST, TRANSPARENT], **own_size)
    assert (got.mode, got.size) == ("RGBA", (64, 128))
    assert psnr(got, want) > 50
    assert psnr(model.ours(ref_images=[FIRST, SECOND], **own_size), want) < 40


@pytest.mark.parametrize("version", [{"version": 2509}, {}], ids=["2509", "2511"])
def test_the_older_qwen_edits_as_diffusers_does(version, flow, monkeypatch):
    for ours, theirs, area in [("USUAL_AREA", "VAE_IMAGE_SIZE", 64**2), ("SEEN_AREA", "CONDITION_IMAGE_SIZE", 160**2)]:
        monkeypatch.setattr(qwen_image, ours, area)
        monkeypatch.setattr(pipeline_qwenimage_edit_plus, theirs, area)
    model = flow("qwen-image", attentive=True, **version)
    want = mini.picture("qwen-image", model.pipeline, image=[FIRST, SECOND], **SIZE)
    assert psnr(model.ours(ref_images=[FIRST, SECOND], **SIZE), want) > 50
    assert psnr(model.ours(ref_images=[SECOND, FIRST], **SIZE), want) < 40


@pytest.mark.parametrize("distilled", [False, True])
@pytest.mark.parametrize(("references", "size"), [([FIRST], (85, 70)), ([FIRST, SECOND], (80, 64))])
def test_flux3_edits_as_diffusers_does(references, size, distilled, flow):
    model = flow("flux3-klein", attentive=True, distilled=distilled)
    settings = {"width": None, "height": None}
    want = mini.picture("flux3-klein", model.pipeline, image=references, **settings)
    settings |= {"cfg_scale": None}
    assert want.size == size and psnr(model.ours(ref_images=references, **settings), want) > 50
    mirrored = [picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for picture in references]
    assert psnr(model.ours(ref_images=mirrored, **settings), want) < 40


def test_a_flow_map_takes_only_eulers_steps(flow):
    with pytest.raises(sdrt.SettingError, match="must be euler"):
        flow("flux3-klein", attentive=True, distilled=True).ours(sampling_method="heun")


def test_transparency_is_saved_and_a_jpeg_gets_white(flow, tmp_path):
    small = ["-m", flow("qwen-image-2.1", attentive=True).folder, "--device", "cpu", "-W", 64, "-H", 64, "--steps", 1]
    for name in ("a.png", "a.webp", "a.jpg"):
        assert run_cli("generate", *small, "-o", tmp_path / name)[0] == 0
    png, webp, jpeg = (np.asarray(Image.open(tmp_path / name), float) for name in ("a.png", "a.webp", "a.jpg"))
    alpha = png[..., 3:] / 255
    assert alpha.min() < 0.5 and np.array_equal(png[..., 3], webp[..., 3])
    assert abs(jpeg.mean() - (png[..., :3] * alpha + 255 * (1 - alpha)).mean()) < 2


@pytest.mark.slow
def test_the_preambles_have_their_known_lengths_in_the_real_vocabulary():
    vocabulary, merges = oracles.qwen_vocabulary("qwen")
    added = {token: len(vocabulary) + i for i, token in enumerate(qwen_miniatures.SPECIAL)}
    tokenizer = SubwordTokenizer({"vocab": vocabulary, "merges": list(map(" ".join, merges)), "added": added}, "qwen3")
    assert [len(tokenizer.encode([], text).ids) for text in (DESCRIBE_IMAGE, qwen_image.EDIT_PREAMBLE)] == [34, 64]
