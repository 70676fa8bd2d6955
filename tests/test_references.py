"""Editing with reference pictures, and FLUX.1 Fill: against diffusers, and from each front end."""

import json
import shlex

import flow_miniatures as mini
import numpy as np
import pytest
import serving
import torch
from diffusers.pipelines.flux import pipeline_flux_kontext
from edited_folders import edited
from helpers import psnr, run_cli
from PIL import Image
from sd_miniatures import photograph

import sdrt
from sdrt.families import flux

FIRST, SECOND = photograph(0).resize((85, 70)), photograph(1).resize((64, 96))
QUICK = {"steps": 1, "cfg_scale": 1, "seed": 1, "width": 32, "height": 32}
QUICK_FLAGS = [word for name, value in QUICK.items() for word in (f"--{name.replace('_', '-')}", value)]


@pytest.fixture(scope="module")
def editor(flow):
    return sdrt.load(flow("flux2-klein").folder, "cpu")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FIRST.save("a.png")
    SECOND.save("b.png")


@pytest.fixture(scope="module")
def edit(editor):
    return np.asarray(editor.generate("a kite", ref_images=[FIRST, SECOND], **QUICK)[0])


def test_klein_matches_diffusers(flow):
    model = flow("flux2-klein", attentive=True)
    want = mini.picture("flux2-klein", model.pipeline, image=[FIRST, SECOND])
    assert psnr(model.ours(ref_images=[FIRST, SECOND]), want) > 50
    assert psnr(model.ours(ref_images=[SECOND, FIRST]), want) < 40
    assert psnr(model.reference(), want) < 30


def test_kontext_matches_diffusers(flow, monkeypatch):
    assert flux.KONTEXT_SIZES == pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS
    sizes = [(32, 64), (48, 48), (64, 48)]
    monkeypatch.setattr(flux, "KONTEXT_SIZES", sizes)
    monkeypatch.setattr(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", sizes)
    model = flow("flux1", attentive=True, version="FluxKontext")
    want = mini.picture("flux1", model.pipeline, image=FIRST, guidance_scale=2.5, max_area=80 * 48)
    assert psnr(model.ours(ref_images=FIRST), want) > 50
    assert psnr(model.ours(), want) < 35 and psnr(model.ours(ref_images=[FIRST, SECOND]), want) < 40
    assert model.ours(ref_images=SECOND, width=None, height=None, steps=1).size == (32, 64)


def test_fill_matches_diffusers(flow, monkeypatch):
    model = flow("flux1", version="FluxFill")
    photo, mask = photograph(0).resize((80, 48)), Image.new("L", (80, 48))
    mask.paste(255, (5, 3, 66, 41))
    # sdrt draws the masked picture's latent second from a generator of the VAE's own.
    vae_generator = mini.seeded()
    encode = model.pipeline.vae.encode

    def encode_with_own_noise(pixels):
        posterior = encode(pixels)
        sample = posterior.latent_dist.sample(vae_generator)
        posterior.latent_dist.sample = lambda generator: sample
        return posterior

    monkeypatch.setattr(model.pipeline.vae, "encode", encode_with_own_noise)
    with torch.no_grad():
        want = mini.picture("flux1", model.pipeline, image=photo, mask_image=mask, guidance_scale=30)
    want = Image.composite(want, photo, mask)
    assert psnr(model.ours(init_img=photo, mask=mask), want) > 50
    other_photo = Image.composite(photo, photograph(1).resize(photo.size), mask)
    assert psnr(Image.composite(model.ours(init_img=other_photo, mask=mask), photo, mask), want) < 40


def test_the_first_reference_sets_the_size_and_a_large_one_is_shrunk(editor):
    def size(*pictures, **settings):
        settings = editor.checker()({"ref_images": pictures, **settings}).settings
        return settings.width, settings.height

    assert size(FIRST, SECOND) == (80, 64) and size(SECOND, height=32) == (64, 32)
    assert size(FIRST, init_img=SECOND) == (64, 96)
    assert size(Image.new("RGB", (4032, 3024))) == (1168, 880)


@pytest.mark.parametrize(
    ("references", "message"),
    [
        ([FIRST] * 11, "may have 10 references"),
        ([FIRST, FIRST.resize((63, 100))], "reference 2 is 63x100"),
        (FIRST.resize((600, 70)), "neither over 8 times"),
        ("missing.png", "cannot read the picture missing.png"),
        ([3], "cannot read the picture"),
    ],
)
def test_bad_references_are_refused(references, message, editor):
    with pytest.raises(sdrt.SdrtError, match=message):
        editor.generate(ref_images=references)


def test_a_model_that_takes_none_says_so(flow, tmp_path):
    kv = edited(
        flow("flux2-klein").folder, tmp_path / "model", {"model_index.json": {"_class_name": "Flux2KleinKVPipeline"}}
    )
    for folder, remedy in [(flow("flux1").folder, "flux1-kontext-dev"), (flow("z-image").folder, "klein"), (kv, "KV")]:
        with pytest.raises(sdrt.SettingError, match=f"takes no reference pictures.*{remedy}.*init_img"):
            sdrt.load(folder, "cpu").generate(ref_images=FIRST)


def test_the_command_and_its_record(flow, edit, files):
    model = ["-m", flow("flux2-klein").folder, "--device", "cpu"]
    assert run_cli("generate", *model, "-p", "a kite", "-r", "a.png", "-r", "b.png", *QUICK_FLAGS)[0] == 0
    assert np.array_equal(Image.open("output.png"), edit)
    command = shlex.split(run_cli("inspect", "output.png")[1])
    assert run_cli(*command[1:], *model, "-o", "again.png")[0] == 0
    assert np.array_equal(Image.open("again.png"), edit)
    status, _, err = run_cli("generate", *model, "-r", "a.png", "-r", "b.png", "-o", "b.png")
    assert status and "is one of the inputs" in err


def test_a_reference_without_a_name_is_noted(editor, files):
    assert editor.checker()({"ref_images": ["a.png", SECOND]}).recorded["unrecorded"] == ["ref_images"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "prompt,ref_image,name\na kite,a.png | b.png,x"),
        ("rows.jsonl", json.dumps({"prompt": "a kite", "ref_images": ["a.png", "b.png"], "name": "x"})),
    ],
)
def test_a_batch(name, text, flow, edit, files, tmp_path):
    (tmp_path / name).write_text(text)
    command = ["batch", name, "-m", flow("flux2-klein").folder, "--device", "cpu", *QUICK_FLAGS, "-o", "out"]
    assert run_cli(*command)[0] == 0
    assert np.array_equal(Image.open("out/x.png"), edit)
    FIRST.save("b.png")
    assert run_cli(*command)[0] == 0
    assert not np.array_equal(Image.open("out/x.png"), edit)


@pytest.mark.slow
def test_openais_edits(flow, editor, edit):
    def edited_by_server(*pictures, **fields):
        files = [("image[]", ("a.png", serving.png(picture))) for picture in pictures]
        reply = client.post("/v1/images/edits", files=files, data={"prompt": "a kite", **QUICK, **fields})
        return np.asarray(serving.picture(reply.json()["data"][0]["b64_json"]))

    with serving.server("-m", flow("flux2-klein").folder) as client:
        assert np.array_equal(edited_by_server(FIRST, SECOND), edit)
        assert np.array_equal(edited_by_server(FIRST), editor.generate("a kite", ref_images=FIRST, **QUICK)[0])
        redrawn = editor.generate("a kite", init_img=FIRST, strength=0.5, **QUICK)[0]
        assert np.array_equal(edited_by_server(FIRST, strength=0.5), redrawn)
