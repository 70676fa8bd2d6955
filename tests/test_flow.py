"""The transformer families against their oracles, on miniatures."""

import flow_miniatures as mini
import numpy as np
import oracles
import pytest
import torch
from helpers import drawer, error, psnr, solve
from PIL import Image, ImageOps
from sd_miniatures import photograph

import sdrt
from sdrt.nets.layers import apply_layers
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.levels import flow_levels
from sdrt.sampling.schedules import SCHEDULES
from sdrt.sampling.solvers import SOLVERS

CLOSE = 42
each_family = pytest.mark.parametrize("family", mini.FAMILIES)


@each_family
def test_text_to_image(family, flow):
    model = flow(family)
    assert sdrt.load(model.folder, "cpu").family == family
    assert psnr(model.ours(), model.reference()) > CLOSE
    assert psnr(model.ours("a blue boat in the snow"), model.reference()) < CLOSE


@each_family
@pytest.mark.parametrize("stock", [False, True])
def test_on_a_card(family, stock, flow, cuda):
    """In F32 the card must be as close as the CPU, apart from ggml's TF32. test_likeness.py has 16 bits."""
    model = flow(family)
    assert psnr(model.ours(load={"device": cuda, "type": "f32", "stock": stock}), model.reference()) > CLOSE


def test_schnell_and_guidance(flow):
    schnell = flow("flux1", guided=False)
    assert psnr(schnell.ours(), mini.picture("flux1", schnell.pipeline, max_sequence_length=256)) > CLOSE
    model = flow("flux1")
    want = mini.picture("flux1", model.pipeline, guidance_scale=2, negative_prompt="fog", true_cfg_scale=3)
    assert psnr(model.ours(guidance=2, negative_prompt="fog", cfg_scale=3), want) > CLOSE
    assert psnr(model.ours(negative_prompt="fog", cfg_scale=3), want) < CLOSE


def test_the_negative_pass_of_moss_skips_its_block(flow):
    model = flow("moss-image")
    assert psnr(model.ours(), mini.picture("moss-image", model.pipeline, skip=(21,))) < CLOSE


@torch.no_grad()
def their_velocity(family, pipeline, latent, sigma, states, pooled):
    network, (_, height, width) = pipeline.transformer, latent.shape
    x, t, text = torch.from_numpy(latent)[None], torch.tensor([sigma]), torch.from_numpy(states)[None]
    if family == "moss-image":
        return network(x, 1000 * t, text)[0]
    if family == "z-image":
        return -network([x[0, :, None]], 1 - t, list(text)).sample[0][:, 0]
    if family == "flux2-klein":
        ids = pipeline._prepare_latent_ids(x), pipeline._prepare_text_ids(text)
        return network(pipeline._pack_latents(x), text, t, *ids).sample[0].T.reshape(latent.shape)
    ids = pipeline._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", x.dtype), torch.zeros(len(states), 3)
    packed = pipeline._pack_latents(x, *x.shape)
    out = network(packed, text, torch.from_numpy(pooled), t, *ids, guidance=torch.tensor([2.0])).sample
    return pipeline._unpack_latents(out, height * 8, width * 8, 8)[0]


@each_family
@pytest.mark.parametrize("stock", [False, True])
def test_transformer_alone(family, stock, flow):
    model, draw = flow(family), drawer(family)
    network = model.networks()["transformer"]
    latent = draw(network.config.channels // network.patch**2, 4 * network.patch, 5 * network.patch)
    states, pooled = draw(11, network.config.text_width), draw(1, 32)
    given = (states, pooled, np.array([2.0])) if family == "flux1" else (states,)
    run = sdrt.jit(lambda x, t, *text: network(x, t, network.embed_text(*text)), "cpu", stock=stock)
    want = their_velocity(family, model.pipeline, latent, 0.75, states, pooled)
    assert error(run(latent, np.array([0.75]), *given), want) < 1e-4


@pytest.mark.parametrize("family", ["flux1", "moss-image", "flux2-klein"])
def test_vae_alone(family, flow):
    model, pixels = flow(family), drawer(0)(1, 3, 32, 48)
    ours, theirs = model.networks()["vae"], model.pipeline.vae
    mean, deviation = encoded(theirs, torch.from_numpy(pixels))
    for got, want in zip(sdrt.jit(apply_layers, "cpu")(ours.encoding(), pixels), (mean, deviation), strict=True):
        assert error(got, want) < 1e-4
    with torch.no_grad():
        want = theirs(torch.from_numpy(pixels)).sample
    assert error(sdrt.jit(apply_layers, "cpu")(ours.decoding(), mean.numpy()), want) < 1e-4


@torch.no_grad()
def encoded(vae, pixels):
    posterior = vae.encode(pixels).latent_dist
    if not hasattr(vae, "bn"):
        return (
            posterior.mean - vae.config.shift_factor
        ) * vae.config.scaling_factor, posterior.std * vae.config.scaling_factor
    mean, deviation = (torch.nn.functional.pixel_unshuffle(x, 2) for x in (posterior.mean, posterior.std))
    spread = (vae.bn.running_var[:, None, None] + 1e-4).sqrt()
    return (mean - vae.bn.running_mean[:, None, None]) / spread, deviation / spread


def repainted(family, model, picture, mask=None):
    """The oracle runs the last two of four steps. Outside the mask, it is put back on the line to the input."""
    pipeline, pixels = (
        model.pipeline,
        torch.from_numpy(np.array(picture, np.float32) / 127.5 - 1).permute(2, 0, 1)[None],
    )
    mean, deviation = encoded(pipeline.vae, pixels)
    noise = torch.randn(mean.shape, generator=mini.seeded())
    clean, step = mean + deviation * noise, picture.height // mean.shape[2]
    painted = (
        torch.ones_like(clean)
        if mask is None
        else torch.nn.functional.max_pool2d(torch.from_numpy(np.array(mask) > 0)[None].float(), step).expand_as(clean)
    )
    at = lambda sigma: (1 - sigma) * clean + sigma * noise
    if family == "moss-image":
        keep = lambda x, sigma: torch.lerp(at(sigma), x, painted)
        return mini.picture(family, pipeline, latents=at(oracles.moss_sigmas(4)[2]), first=2, callback_on_step_end=keep)
    model.reference.__wrapped__()  # which leaves the schedule of four steps in the scheduler
    sigmas, set_timesteps = pipeline.scheduler.sigmas[2:].clone(), pipeline.scheduler.set_timesteps
    pack = {"flux1": lambda x: pipeline._pack_latents(x, *x.shape), "z-image": lambda x: x}.get(
        family
    ) or pipeline._pack_latents

    def last_two(num_inference_steps=None, device=None, sigmas=None, mu=None, kept=sigmas):
        set_timesteps(sigmas=[1, 0.5], mu=1)
        pipeline.scheduler.sigmas, pipeline.scheduler.timesteps = kept, kept[:-1] * 1000

    def keep(_, i, t, tensors):
        return {"latents": torch.lerp(pack(at(sigmas[i + 1])), tensors["latents"], pack(painted))}

    start = pack(at(sigmas[0])) if family == "flux1" else at(sigmas[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline.scheduler, "set_timesteps", last_two)
        return mini.picture(family, pipeline, latents=start, callback_on_step_end=keep)


@each_family
def test_image_to_image_and_masks(family, flow):
    model, (first, second) = flow(family), (photograph(i).resize(tuple(mini.SIZE.values())) for i in range(2))
    want = repainted(family, model, first)
    assert psnr(model.ours(init_img=first, strength=0.25), want) > CLOSE
    assert psnr(model.ours(init_img=second, strength=0.25), want) < CLOSE
    mask = Image.new("L", first.size)
    mask.paste(255, (24, 8, 64, 40))
    want = Image.composite(repainted(family, model, first, mask), first, mask)
    assert psnr(model.ours(init_img=first, strength=0.25, mask=mask), want) > CLOSE
    assert psnr(model.ours(init_img=first, strength=0.25, mask=ImageOps.invert(mask)), want) < CLOSE


def test_sizes_are_rounded_aloud(flow, caplog):
    assert flow("z-image").ours(width=72, height=72, steps=1).size == (80, 80)
    assert "rounded up to 80" in caplog.text


def moss_sigmas(steps, shift=5):
    return [step.sigma for step in SCHEDULES["moss"](flow_levels(shift), steps)]


def test_the_known_sigmas_of_moss():
    assert moss_sigmas(4) == [1, 0.910, 0.717, 0.024]
    assert moss_sigmas(5) == [1, 0.938, 0.835, 0.630, 0.024]
    for steps, shift in [(1, 5), (25, 5), (50, 5), (50, 3), (400, 5)]:
        assert moss_sigmas(steps, shift) == pytest.approx(oracles.moss_sigmas(steps, shift), abs=1e-6)


# lcm needs a consistency model. The weights of dpm++2mv2 sum to 1 only where two steps have the same length.
@pytest.mark.parametrize("solver", [name for name in SOLVERS if name not in ("lcm", "dpm++2mv2")])
def test_every_solver_reaches_the_data_of_an_exact_flow(solver):
    """For data from N(2, 0.25), the velocity is known in closed form."""

    def velocity(x, t):
        clean = 2 + (1 - t) * 0.25 / ((1 - t) ** 2 * 0.25 + t**2) * (x - (1 - t) * 2)
        return (x - clean) / t

    draw, levels = drawer(solver), flow_levels(1)
    noise = lambda: draw(1, 40000)
    x = solve(solver, Denoiser(velocity, levels, "flow"), noise(), SCHEDULES["flow"](levels, 200), noise)
    assert (x.mean(), x.std()) == pytest.approx((2, 0.5), abs=0.02)


def test_lcm_adds_noise_as_a_flow_does():
    levels, seen = flow_levels(1), []
    denoise = Denoiser(lambda x, t: seen.append(x) or (x - 2) / t, levels, "flow")
    solve("lcm", denoise, np.zeros(1), SCHEDULES["flow"](levels, 4), lambda: np.full(1, 10))
    assert seen[1] == pytest.approx(0.25 * 2 + 0.75 * 10)
