"""Stable Diffusion miniatures against diffusers' pipelines."""

import copy
import gc
import os
import resource

import diffusers
import numpy as np
import pytest
import sd_miniatures as mini
import torch
from helpers import psnr
from PIL import Image
from sd_miniatures import NEGATIVE, PROMPT, SETTINGS

import sdrt

FAMILIES = ["sd1", "sd2", "sdxl"]
CLOSE = 42


def ours(model, prompt=PROMPT, device="cpu", **changes):
    pipeline = model if isinstance(model, sdrt.Pipeline) else sdrt.load(model, device)
    return pipeline.generate(prompt, **{**SETTINGS, "negative_prompt": NEGATIVE, **changes})[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_text_to_image(family, sd):
    pipeline = sdrt.load(sd(family).folder, "cpu")
    assert pipeline.family == family
    assert psnr(ours(pipeline), sd(family).reference()) > CLOSE
    assert psnr(ours(pipeline, "a blue boat in the snow"), sd(family).reference()) < CLOSE
    assert psnr(ours(pipeline, negative_prompt="rain"), sd(family).reference()) < CLOSE
    assert psnr(ours(pipeline, cfg_scale=1), mini.picture(sd(family).pipeline, guidance_scale=1)) > CLOSE


@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_card(family, sd, cuda):
    assert psnr(ours(sdrt.load(sd(family).folder, cuda, type="f32")), sd(family).reference()) > CLOSE
    assert psnr(ours(sd(family).folder, device=cuda), sd(family).reference()) > 45  # in 16 bits


def test_parts_go_on_their_own_devices(sd, standin):
    before = standin.stats().weight_bytes
    pipeline = sdrt.load(sd("sd1").folder, {"te": standin, "diffusion": "cpu", "vae": "cpu"}, stock=True)
    assert psnr(ours(pipeline), sd("sd1").reference()) > CLOSE
    assert standin.stats().weight_bytes > before


@pytest.mark.parametrize(
    ("family", "scheduler"),
    [
        ("sd2", {"prediction_type": "v_prediction"}),
        ("sdxl", {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}),
    ],
)
def test_v_prediction(family, scheduler, sd):
    model = sd(family, scheduler=scheduler)
    assert psnr(ours(model.folder), model.reference()) > CLOSE
    assert psnr(ours(sdrt.load(model.folder, "cpu", prediction="eps")), model.reference()) < CLOSE


def test_an_absent_sdxl_negative_prompt_is_zeros(sd):
    got = ours(sd("sdxl").folder, negative_prompt="")
    assert psnr(got, mini.picture(sd("sdxl").pipeline, negative=None)) > CLOSE
    assert psnr(got, mini.picture(sd("sdxl").pipeline, negative="")) < CLOSE


@pytest.mark.parametrize(("family", "skip", "theirs"), [("sd1", 2, 1), ("sd2", 3, 1), ("sdxl", 3, 1)])
def test_clip_skip(family, skip, theirs, sd):
    """diffusers counts from the model's usual layer, and leaves the negative prompt alone."""
    pipeline = copy.deepcopy(sd(family).pipeline)
    vars(pipeline.text_encoder).setdefault("text_model", pipeline.text_encoder)  # where diffusers looks for the norm
    want = mini.picture(pipeline, clip_skip=theirs, guidance_scale=1)
    assert psnr(ours(sd(family).folder, clip_skip=skip, cfg_scale=1), want) > CLOSE
    assert psnr(ours(sd(family).folder, clip_skip=-1, cfg_scale=1), want) < CLOSE


def test_ddim_ends_as_stable_diffusion_does(sd, tmp_path):
    pipeline = copy.deepcopy(sd("sd1").pipeline)
    options = {"timestep_spacing": "trailing", "set_alpha_to_one": False, "clip_sample": False}
    pipeline.scheduler = diffusers.DDIMScheduler(**mini.BETAS, **options)
    pipeline.save_pretrained(tmp_path)
    assert psnr(ours(tmp_path, sampling_method=None, scheduler=None), mini.picture(pipeline)) > CLOSE


def test_turbo_takes_its_sampler_from_the_folder(sd, tmp_path):
    pipeline = copy.deepcopy(sd("sdxl").pipeline)
    pipeline.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(pipeline.scheduler.config)
    pipeline.save_pretrained(tmp_path)
    want = mini.picture(pipeline, num_inference_steps=2, guidance_scale=0)
    assert psnr(ours(tmp_path, sampling_method=None, scheduler=None, steps=2, cfg_scale=1), want) > CLOSE


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_latent_consistency(family, sd):
    model = sd(family, time_cond_proj_dim=16)
    pipeline = copy.deepcopy(model.pipeline)
    pipeline.scheduler = diffusers.LCMScheduler(**mini.BETAS)
    want = mini.picture(pipeline)
    assert psnr(ours(model.folder, sampling_method=None, scheduler=None), want) > CLOSE
    assert psnr(ours(model.folder, sampling_method=None, scheduler=None, cfg_scale=2), want) < CLOSE


def latent_of(pipeline, pixels, generator):
    with torch.no_grad():
        return pipeline.vae.encode(pixels).latent_dist.sample(generator) * pipeline.vae.config.scaling_factor


def repainted(model, photo, strength, mask=None):
    """sd-cli keeps one more step than diffusers, and samples the latent with a generator of its own."""
    task = diffusers.AutoPipelineForInpainting if mask else diffusers.AutoPipelineForImage2Image
    pipeline, generator = task.from_pipe(model.pipeline), mini.seeded()
    pixels = pipeline.image_processor.preprocess(photo)
    options = {"image": latent_of(pipeline, pixels, generator), "strength": (int(4 * strength) + 1.1) / 4}
    if mask:
        options |= {
            "mask_image": mask,
            "masked_image_latents": latent_of(pipeline, pixels * torch.tensor(np.asarray(mask) < 128), generator),
        }
    return mini.picture(pipeline, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_image_to_image(family, sd):
    want = repainted(sd(family), mini.photograph(0), 0.25)
    assert psnr(ours(sd(family).folder, init_img=mini.photograph(0), strength=0.25), want) > CLOSE
    assert psnr(ours(sd(family).folder, init_img=mini.photograph(1), strength=0.25), want) < CLOSE


@pytest.mark.parametrize("channels", [4, 9])
@pytest.mark.parametrize("family", FAMILIES)
def test_inpainting(family, channels, sd):
    model, mask = sd(family, channels=9) if channels == 9 else sd(family), Image.new("L", (88, 72))
    mask.paste(255, (16, 8, 64, 48))
    want = Image.composite(repainted(model, mini.photograph(0), 0.5, mask), mini.photograph(0), mask)
    assert psnr(ours(model.folder, init_img=mini.photograph(0), mask=mask, strength=0.5), want) > CLOSE
    assert psnr(ours(model.folder, init_img=mini.photograph(1), mask=mask, strength=0.5), want) < CLOSE
    assert psnr(ours(model.folder, init_img=mini.photograph(0), strength=0.5), want) < CLOSE


@pytest.mark.parametrize(("strength", "steps"), [(0, 1), (0.3, 4), (0.7, 8), (0.95, 10), (1, 10)])
def test_the_steps_that_a_strength_gives(strength, steps, sd):
    seen = []
    ours(
        sd("sd1").folder,
        init_img=mini.photograph(0),
        strength=strength,
        steps=10,
        width=8,
        height=8,
        progress=lambda *x: seen.append(x),
    )
    assert seen[-1] == (steps, steps)


def overflowing(sd, folder):
    pipeline = copy.deepcopy(sd("sdxl").pipeline)
    pipeline.vae.decoder.conv_in.weight.data *= 20000
    largest = []
    pipeline.vae.decoder.up_blocks[0].upsamplers[0].conv.register_forward_pre_hook(
        lambda _, x: largest.append(x[0].abs().max())
    )
    pipeline.vae.decoder.conv_in.weight.data = pipeline.vae.decoder.conv_in.weight.data.half().float()
    want = mini.picture(pipeline)
    assert largest[0] > 65504
    pipeline.save_pretrained(folder)
    return want


@pytest.mark.parametrize("stock", [False, True])
def test_a_vae_that_overflows_f16_needs_no_flag(stock, sd, tmp_path):
    want = overflowing(sd, tmp_path)
    assert psnr(ours(sdrt.load(tmp_path, "cpu", type="f16", stock=stock)), want) > CLOSE


def test_nor_does_it_on_a_card(sd, tmp_path, cuda):
    want = overflowing(sd, tmp_path)
    assert psnr(ours(tmp_path, device=cuda), want) > 45


@pytest.mark.parametrize(
    ("asked", "made"), [((72, 88), (72, 88)), ((8, 8), (8, 8)), ((100, 20), (104, 24)), ((200, 296), (200, 296))]
)
def test_sizes(asked, made, sd, caplog):
    picture = ours(sd("sd1").folder, width=asked[0], height=asked[1], steps=1)
    assert picture.size == made
    assert f"Size: {made[0]}x{made[1]}" in picture.info["parameters"]
    assert ("rounded up" in caplog.text) == (asked != made)


def test_seeds(sd):
    pipeline = sdrt.load(sd("sd1").folder, "cpu")
    settings = {"steps": 2, "sampling_method": "euler_a", "init_img": mini.photograph(0)}
    batch = [picture.tobytes() for picture in pipeline.generate(seed=5, batch_count=3, **settings)]
    assert len(set(batch)) == 3
    assert batch[2] == pipeline.generate(seed=7, **settings)[0].tobytes()


def test_closing_frees_the_weights_without_waiting_for_the_collector(sd, cpu):
    folder = sd("sdxl").folder
    gc.collect()
    gc.disable()
    try:
        before = cpu.stats().weight_bytes
        with sdrt.load(folder, cpu) as pipeline:
            ours(pipeline, steps=1)
            assert cpu.stats().weight_bytes > before
        assert (cpu.stats().weight_bytes, cpu.stats().workspace_bytes) == (before, 0)
    finally:
        gc.enable()


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_two_hundred_generations_leak_nothing(kind, sd, tmp_path, request):
    from test_lora import kohya_lora, save

    save(tmp_path / "a.safetensors", kohya_lora(sd("sd1").pipeline, only="mid_block.attentions.0.proj_in"))
    device = request.getfixturevalue(kind)
    pipeline, levels = sdrt.load(sd("sd1").folder, device, lora_model_dir=tmp_path), []
    for i in range(200):
        prompt = "word " * (i % 3 * 40) + f"<lora:a:{i // 10 / 100}>" * (i // 10 % 2)
        pipeline.generate(prompt, steps=1, width=8 + i % 5 * 8, height=8, seed=i)
        if i in (79, 199):
            gc.collect()
            resident = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()  # noqa: SIM115
            used = 0 if kind == "cpu" else -device.memory()[0]
            levels.append(
                (resident + used, device.stats().weight_bytes, len(os.listdir("/proc/self/fd")), len(gc.get_objects()))
            )
    memory, weights, files, objects = np.subtract(levels[1], levels[0])
    assert (weights, files) == (0, 0)
    assert objects < 5000
    assert memory < 50e6
