"""Hires fix and the refiner, against two of diffusers' pipelines in a row."""

import json
import shlex

import diffusers
import flow_files
import flow_miniatures
import numpy as np
import pytest
import sd_miniatures as mini
import serving
import torch
import torch.nn.functional as F
from helpers import drawer, error, psnr, run_cli
from PIL import Image
from release_pictures import model_file

import sdrt
from sdrt.codecs.base import Codec
from sdrt.pictures.a1111_reading import parse_parameters
from sdrt.sampling.upscalers import UPSCALERS

SMALL = {"width": 40, "height": 32}
LARGE = {"width": 80, "height": 64}
SETTINGS = mini.SETTINGS | SMALL | {"negative_prompt": mini.NEGATIVE}
HIRES = {"hires": True, "hires_steps": 3, "hires_denoising_strength": 0.5}  # the last three steps of six
TINY = {"width": 16, "height": 16, "steps": 2}


def record_of(picture):
    return json.loads(picture.info["sdrt"])["arguments"]


def redrawn(pipeline, kind, image, **options):
    """diffusers' second pipeline, with its generator seeded afresh."""
    second = kind(**pipeline.components, **({"add_watermarker": False} if "XL" in kind.__name__ else {}))
    second.set_progress_bar_config(disable=True)
    usual = {"negative_prompt": mini.NEGATIVE, "guidance_scale": 5, "generator": mini.seeded()}
    return second(mini.PROMPT, image=image, **usual | options).images[0]


@pytest.mark.parametrize(
    ("name", "options"),
    {
        "Latent": {"mode": "bilinear"},
        "Latent (antialiased)": {"mode": "bilinear", "antialias": True},
        "Latent (bicubic)": {"mode": "bicubic"},
        "Latent (bicubic antialiased)": {"mode": "bicubic", "antialias": True},
        "Latent (nearest)": {"mode": "nearest"},
        "Latent (nearest-exact)": {"mode": "nearest-exact"},
    }.items(),
)
def test_a_latent_upscaler_is_pytorchs(name, options):
    x = drawer(0)(2, 3, 5, 7)
    for size in ((10, 14), (7, 11), (5, 7)):
        assert error(UPSCALERS[name].of_latents(x, *size), F.interpolate(torch.from_numpy(x), size, **options)) < 1e-5


def test_packed_latents_are_unpacked_as_their_vae_does():
    x, codec = drawer(0)(2, 12, 3, 5), Codec(12, 16, packing=2)
    assert np.array_equal(codec.unpacked(x), diffusers.Flux2KleinPipeline._unpatchify_latents(torch.from_numpy(x)))
    assert np.array_equal(codec.packed(codec.unpacked(x)), x)


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
@pytest.mark.parametrize("upscaler", ["Latent", "Lanczos"])
def test_hires_fix(family, upscaler, sd):
    pipeline, ours = sd(family).pipeline, sdrt.load(sd(family).folder, "cpu")
    if upscaler == "Latent":
        latents = F.interpolate(mini.picture(pipeline, **SMALL, output_type="latent")[None], (8, 10), mode="bilinear")
    else:
        # The second pass magnifies a pixel that was rounded the other way, so both start from the same ones.
        [first] = ours.generate(mini.PROMPT, **SETTINGS)
        assert psnr(first, mini.picture(pipeline, **SMALL)) > 70
        larger = first.resize((80, 64), Image.Resampling.LANCZOS)
        with torch.no_grad():
            posterior = pipeline.vae.encode(pipeline.image_processor.preprocess(larger)).latent_dist
        latents = posterior.sample(mini.seeded()) * pipeline.vae.config.scaling_factor
    kind = diffusers.StableDiffusionXLImg2ImgPipeline if family == "sdxl" else diffusers.StableDiffusionImg2ImgPipeline
    want = redrawn(pipeline, kind, latents, num_inference_steps=6, strength=0.5)

    steps = []
    settings = SETTINGS | HIRES | {"hires_upscaler": upscaler}
    [got] = ours.generate(mini.PROMPT, **settings, progress=lambda *both: steps.append(both))
    assert psnr(got, want) > 70
    assert steps == [(done, 7) for done in range(1, 8)]
    assert psnr(ours.generate(mini.PROMPT, **settings | {"hires_denoising_strength": 0.4})[0], want) < 50


def test_hires_fix_on_a_flow_model_takes_the_shift_of_each_size(flow):
    model, size = flow("flux1"), flow_miniatures.SETTINGS
    first = flow_miniatures.picture("flux1", model.pipeline, output_type="latent")
    latents = model.pipeline._unpack_latents(first[None], size["height"], size["width"], 8)
    second = diffusers.FluxImg2ImgPipeline(**model.pipeline.components)
    want = second(
        flow_miniatures.PROMPT,
        image=F.interpolate(latents, scale_factor=2, mode="bilinear"),
        width=2 * size["width"],
        height=2 * size["height"],
        num_inference_steps=6,
        strength=0.5,
        guidance_scale=3.5,
        generator=torch.Generator().manual_seed(size["seed"]),
    )
    assert psnr(model.ours(**HIRES), want.images[0]) > 70


@pytest.mark.parametrize("switch_at", [0.5, 0.7])
def test_the_refiner(switch_at, sd):
    base, refiner = sd("sdxl"), sd("sdxl-refiner")
    latents = mini.picture(base.pipeline, **SMALL, denoising_end=switch_at, output_type="latent")[None]
    options = {"num_inference_steps": 4, "guidance_scale": 5, "denoising_start": switch_at}
    want = refiner.pipeline(mini.PROMPT, negative_prompt=mini.NEGATIVE, image=latents, **options).images[0]

    ours = sdrt.load(base.folder, "cpu", refiner=refiner.folder)
    [got] = ours.generate(mini.PROMPT, **SETTINGS, refiner_switch_at=switch_at)
    assert psnr(got, want) > 70
    assert record_of(got).items() > {"refiner": refiner.folder.name, "refiner_switch_at": switch_at}.items()
    [unrefined] = ours.generate(mini.PROMPT, **SETTINGS, refiner_switch_at=1)
    assert psnr(unrefined, mini.picture(base.pipeline, **SMALL)) > 70 and psnr(unrefined, want) < 50

    embeds = {"prompt_embeds": ours.encode_prompt(mini.PROMPT), "refiner_switch_at": switch_at}
    assert ours.generate(**SETTINGS, **embeds)[0].tobytes() == got.tobytes()


@pytest.mark.parametrize(
    "settings",
    [
        {"sampling_method": "euler_a", "prompt": "a [red:blue:0.8] kite"},
        {"init_img": mini.photograph(0), "mask": mini.photograph(1), "strength": 0.6},
        {"init_img": mini.photograph(0), "strength": 0.2},
        HIRES,
    ],
)
def test_a_model_that_refines_itself_changes_nothing(settings):
    settings = {"prompt": "a kite", "sampling_method": "euler", **TINY, "steps": 5, **settings}
    [alone] = sdrt.load(model_file("sd1"), "cpu").generate(**settings)
    [refined] = sdrt.load(model_file("sd1"), "cpu", refiner=model_file("sd1")).generate(
        **settings, refiner_switch_at=0.6
    )
    assert refined.tobytes() == alone.tobytes()


@pytest.mark.slow
def test_the_refiner_as_a_single_file_and_converted(sd, tmp_path):
    base, refiner = sd("sdxl").folder, sd("sdxl-refiner")
    parts = mini.single_file_parts("sdxl-refiner", refiner.pipeline)
    single = flow_files.save(tmp_path / "refiner.safetensors", mini.joined(parts))
    sdrt.convert(single, tmp_path / "refiner.gguf")
    sdrt.convert(refiner.folder / "unet", tmp_path / "unet.gguf")
    settings = SETTINGS | {"refiner_switch_at": 0.5, "negative_prompt": ""}
    want, *others = (
        sdrt.load(base, "cpu", refiner=each).generate("a kite", **settings)[0]
        for each in (refiner.folder, single, tmp_path / "refiner.gguf", tmp_path / "unet.gguf")
    )
    assert min(psnr(other, want) for other in others) > 60
    assert sdrt.load(single, "cpu").family == "sdxl-refiner"


def test_both_passes_keep_to_the_memory_cap(sd, rpc):
    options = {"refiner": sd("sdxl-refiner").folder, "type": "f32", "stock": True}
    settings = {"prompt": "a kite", **TINY, **HIRES, "hires_scale": 4, "refiner_switch_at": 0.7}
    with sdrt.load(sd("sdxl").folder, rpc, **options) as free:
        [want] = free.generate(**settings)
        peaks = {part.name: part.peak_bytes for part in free.plan(**settings).parts}
        first_pass = {part.name: part.peak_bytes for part in free.plan("a kite", **TINY).parts}
    assert peaks["denoiser"] > first_pass["denoiser"] and "refiner's denoiser" in peaks

    room = max(peaks.values())
    rpc.make_room(0, {}, 0, 0, 0)
    rpc.allocator.peak = before = rpc.allocator.allocated
    with sdrt.load(sd("sdxl").folder, rpc, **options, max_vram=room / 2**30) as capped:
        assert psnr(capped.generate(**settings)[0], want) > 50
    assert rpc.allocator.peak - before <= room < sum(peaks.values()) / 2


@pytest.mark.parametrize(
    ("settings", "size"),
    [({}, (64, 32)), ({"hires_scale": 1.3}, (48, 24)), ({"hires_height": 24}, (48, 24))]
    + [({"hires_width": 40, "hires_height": 40}, (40, 40))],
)
def test_the_size_and_the_command_that_repeats_it(settings, size, tmp_path, monkeypatch):
    pipeline = sdrt.load(model_file("sd1"), "cpu")
    [picture] = pipeline.generate("a kite", width=32, height=16, steps=2, hires=True, **settings)
    assert picture.size == size
    read = parse_parameters(picture.info["parameters"])
    assert read["hires"] and read["hires_denoising_strength"] == "0.7" and "strength" not in read
    assert all(float(read[name]) == value for name, value in settings.items())

    sdrt.save(picture, tmp_path / "a.png")
    monkeypatch.chdir(model_file("sd1").parent)
    command = shlex.split(run_cli("inspect", tmp_path / "a.png")[1])[1:]
    assert run_cli(*command, "--device", "cpu", "-o", tmp_path / "b.png")[0] == 0
    assert Image.open(tmp_path / "b.png").tobytes() == picture.tobytes()


def test_stable_diffusion_cpps_text():
    text = "a\nSteps: 3, Seed: 1, Size: 8x8, Hires upscale: Lanczos, Hires scale: 1.5, Hires resize: 0x0, "
    read = parse_parameters(text + "Denoising strength: 0.5")
    hires = {"hires": True, "hires_upscaler": "Lanczos", "hires_scale": "1.5", "hires_denoising_strength": "0.5"}
    assert {name: value for name, value in read.items() if "hires" in name} == hires


def test_a_picture_of_a_batch_is_as_if_made_alone_and_few_steps_keep_the_first_pass(tiny_ddpm):
    pipeline = sdrt.load(tiny_ddpm, "cpu")
    settings = {**TINY, "hires": True, "hires_denoising_strength": 0.9, "hires_scale": 4, "sampling_method": "euler_a"}
    assert psnr(pipeline.generate(**settings, batch_count=3)[2], pipeline.generate(**settings, seed=44)[0]) > 60
    [_, second] = pipeline.checker()(settings).passes
    assert (second.settings.steps, second.settings.hires_steps) == (3, 2)


def test_what_cannot_be_done_is_said(sd, caplog):
    pipeline = sdrt.load(model_file("sd1"), "cpu", refiner=model_file("sd1"))
    for settings, words in [
        ({"hires_width": 8}, "16x16 into 8x8"),
        ({"hires_upscaler": "R-ESRGAN 4x+"}, "one of Latent"),
        ({"width": 8192, "height": 8192}, "over the limit"),
        ({"init_img": mini.photograph(0), "mask": mini.photograph(1)}, "Inpaint first"),
    ]:
        with pytest.raises(sdrt.SettingError, match=words):
            pipeline.generate(**TINY | settings, hires=True)
    with pytest.raises(sdrt.ModelError, match="cannot refine sd1"):
        sdrt.load(model_file("sd1"), "cpu", refiner=model_file("sdxl"))

    [picture] = pipeline.generate(**TINY, hires_scale=3, scheduler="trailing")
    assert "hires_scale has no effect without hires (--hires)" in caplog.text and "hires_scale" not in record_of(
        picture
    )
    assert caplog.text.count("no step is left for the refiner") == 1


@pytest.mark.slow
def test_batches_and_routes(tmp_path):
    settings = {"prompt": "a kite", **TINY, "seed": 1}
    [want] = sdrt.load(model_file("sd1"), "cpu").generate(**settings, **HIRES, hires_upscaler="Lanczos")

    rows = "prompt,seed,hires,name\na kite,1,TRUE,large\na kite,1,no,small"
    (tmp_path / "p.csv").write_text(rows)
    flags = ["-W", 16, "-H", 16, "--steps", 2, "--hires-steps", 3, "--hires-denoising-strength", 0.5]
    flags += ["--hires-upscaler", "lanczos", "--device", "cpu"]
    assert run_cli("batch", tmp_path / "p.csv", "-m", model_file("sd1"), "-o", tmp_path / "out", *flags)[0] == 0
    assert Image.open(tmp_path / "out/large.png").tobytes() == want.tobytes()
    assert Image.open(tmp_path / "out/small.png").size == (16, 16)

    fields = {"enable_hr": True, "hr_second_pass_steps": 3, "denoising_strength": 0.5, "hr_upscaler": "Lanczos"}
    with serving.server("-m", model_file("sd1"), "--max-side", 32) as client:
        post = lambda **more: client.post("/sdapi/v1/txt2img", json=settings | fields | more)
        assert psnr(serving.picture(post(hr_resize_x=0, hr_prompt="").json()["images"][0]), want) > 60
        assert "up to 32 pixels" in post(hr_scale=3).text and "hr_prompt" in post(hr_prompt="a boat").text
        assert post(enable_hr=False, hr_upscaler="R-ESRGAN 4x+", hr_prompt="a boat").is_success
        assert {"name": "Latent"} in client.get("/sdapi/v1/latent-upscale-modes").json()
