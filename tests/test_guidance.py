"""Sigmas, eta, guidance rescale, skip-layer guidance, variations and tiling, through whole pipelines."""

import copy

import diffusers
import flow_miniatures
import numpy as np
import pytest
import sd_miniatures as mini
import torch
from helpers import psnr
from test_memory import capped, least_room

import sdrt


def ours(model, load=None, **settings):
    pipeline = sdrt.load(model.folder, "cpu", **load or {})
    return pipeline.generate(mini.PROMPT, negative_prompt=mini.NEGATIVE, **mini.SETTINGS | settings)[0]


def with_scheduler(model, kind, **changes):
    scheduler = kind.from_config(model.pipeline.scheduler.config, **changes)
    return type(model.pipeline).from_pipe(model.pipeline, scheduler=scheduler)


def test_sigmas(sd, flow, caplog):
    model, sigmas = sd("sd1"), [14.6, 4.0, 0.9, 0.0]
    want = mini.picture(model.pipeline, sigmas=sigmas, num_inference_steps=None)
    assert psnr(ours(model, sigmas=sigmas), want) > 50 > psnr(ours(model, steps=3), want)
    assert "steps has no effect beside sigmas" in caplog.text and "scheduler has no effect" in caplog.text
    assert np.array_equal(ours(model, sigmas="[14.6, 4, 0.9]"), ours(model, sigmas=np.array(sigmas)))
    for bad in ([1, 2], [3, 0, 0], [0], "a,b"):
        with pytest.raises(sdrt.SettingError, match="sigmas must"):
            ours(model, sigmas=bad)
    with pytest.raises(sdrt.SettingError, match="run from 1 to 0"):
        flow("z-image").ours(sigmas=sigmas)


def test_hires_sigmas_are_the_second_pass(sd):
    seen = []
    ours(sd("sd1"), hires=True, hires_scale=1, hires_sigmas="2,0.5", callback=lambda _, sigma, __: seen.append(sigma))
    assert seen[3:] == [0, 0.5, 0]


def test_eta_and_the_pndm_of_sd_15s_folder(sd, tmp_path):
    model = sd("sd1")
    want = mini.picture(with_scheduler(model, diffusers.DDIMScheduler, clip_sample=False), eta=0.7)
    assert (
        psnr(ours(model, sampling_method="ddim", eta=0.7), want) > 50 > psnr(ours(model, sampling_method="ddim"), want)
    )

    pndm = with_scheduler(model, diffusers.PNDMScheduler, skip_prk_steps=True, timestep_spacing="leading")
    pndm.save_pretrained(tmp_path)
    settings = mini.SETTINGS | {"sampling_method": None, "scheduler": None, "negative_prompt": mini.NEGATIVE}
    assert psnr(sdrt.load(tmp_path, "cpu").generate(mini.PROMPT, **settings)[0], mini.picture(pndm)) > 50


def test_guidance_rescale(sd):
    model = sd("sd1")
    want = mini.picture(model.pipeline, guidance_rescale=0.7, guidance_scale=12)
    assert psnr(ours(model, guidance_rescale=0.7, cfg_scale=12), want) > 50 > psnr(ours(model, cfg_scale=12), want)


def test_cfg_pp_reads_the_negative_prompt_at_a_scale_of_1(sd):
    pictures = [ours(sd("sd1"), sampling_method=name, cfg_scale=1) for name in ("euler", "euler_cfg_pp")]
    assert psnr(*pictures) < 45


def test_skip_layer_guidance(flow):
    model = flow("sd3", attentive=True)
    theirs = {"skip_guidance_layers": [1], "skip_layer_guidance_scale": 2.8, "skip_layer_guidance_stop": 0.6}
    want = flow_miniatures.picture("sd3", model.pipeline, **theirs)
    guided = {"slg_scale": 2.8, "skip_layers": [1]}
    assert (
        psnr(model.ours(**guided, skip_layer_end=0.6), want) > 50 > psnr(model.ours(**guided, skip_layer_end=0.3), want)
    )
    with pytest.raises(sdrt.SettingError, match="skip_layers must be below"):
        model.ours(slg_scale=1, skip_layers=[70])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", sorted(flow_miniatures.CFG.keys() - {"flux2-dev", "flux3-klein", "sd3"}))
def test_each_block_can_be_skipped(family, flow):
    model = flow(family) if family in flow_miniatures.FAMILIES else flow(family, attentive=True)
    last = model.networks()["transformer"].block_count - 1
    small = {"width": 32, "height": 32, "steps": 2, "skip_layer_end": 1, "cfg_scale": 1}
    plain, first, second = (model.ours(**small, slg_scale=x, skip_layers=n) for x, n in [(0, 0), (2, 0), (2, last)])
    assert max(psnr(plain, first), psnr(plain, second), psnr(first, second)) < 60


def test_variations(sd):
    model = sd("sd1")
    low, high = (torch.randn(4, 9, 11, generator=torch.Generator().manual_seed(seed)) for seed in (3, 8))
    angle = torch.acos(torch.cosine_similarity(low, high, 1))[:, None]
    start = (torch.sin(0.7 * angle) * low + torch.sin(0.3 * angle) * high) / torch.sin(angle)
    settings = mini.SETTINGS | {"negative_prompt": mini.NEGATIVE, "variation_seed": 7, "variation_strength": 0.3}
    first, second = sdrt.load(model.folder, "cpu").generate(mini.PROMPT, **settings, batch_count=2)
    assert psnr(second, mini.picture(model.pipeline, latents=start[None])) > 50 > psnr(first, second)
    assert (second.info["seed"], second.info["variation_seed"]) == (3, 8)


def test_tiling(sd, flow):
    model = sd("sd1")
    wrapped = copy.deepcopy(model.pipeline)
    for layer in (*wrapped.unet.modules(), *wrapped.vae.modules()):
        layer.padding_mode = "circular"
    pipeline = sdrt.load(model.folder, "cpu")
    make = lambda **x: pipeline.generate(mini.PROMPT, negative_prompt=mini.NEGATIVE, **mini.SETTINGS | x)[0]
    assert psnr(make(circular=True), mini.picture(wrapped)) > 50 > psnr(make(), mini.picture(wrapped))
    assert psnr(make(), model.reference()) > 50
    with pytest.raises(sdrt.SettingError, match="cannot tile"):
        flow("z-image").ours(circular=True)


@pytest.mark.parametrize(("name", "axis"), [("circularx", 1), ("circulary", 0)])
def test_on_a_circular_axis_shifted_noise_gives_the_picture_shifted(name, axis, sd):
    noise = np.random.default_rng(0).standard_normal((4, 8, 8))
    make = lambda latents: ours(sd("sd1"), width=64, height=64, steps=2, latents=latents, **{name: True})
    plain = make(noise)
    assert psnr(make(np.roll(noise, 2, 1 + axis)), np.roll(plain, 16, axis)) > 60
    assert psnr(make(np.roll(noise, 2, 2 - axis)), np.roll(plain, 16, 1 - axis)) < 40


def test_tiling_holds_when_the_vae_runs_in_strips(sd, rpc):
    folder, settings = sd("sd1").folder, {"width": 64, "height": 256, "steps": 1, "circular": True, "cfg_scale": 1}
    pipeline = capped(folder, rpc, least_room(folder, rpc, settings))
    assert any("level" in part.name for part in pipeline.plan(**settings).parts)
    assert psnr(pipeline.generate(**settings)[0], sdrt.load(folder, rpc).generate(**settings)[0]) > 50
