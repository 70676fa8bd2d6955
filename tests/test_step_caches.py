"""Step caches against diffusers' hooks: the same steps are skipped, and the picture is the same."""

import copy
import logging

import diffusers
import flow_miniatures as mini
import numpy as np
import pytest
import torch
from diffusers.hooks import HookRegistry, apply_first_block_cache, apply_taylorseer_cache
from diffusers.hooks._helpers import TransformerBlockRegistry
from diffusers.hooks.hooks import CacheContext, _set_cache_context
from helpers import psnr, run_cli
from PIL import Image
from test_memory import watched

import sdrt
from sdrt.nets import compiled_stages
from sdrt.sampling.caches import EasyCache, cache_options
from sdrt.sampling.denoiser import Call, Denoiser
from sdrt.sampling.levels import flow_levels

STEPS = 12
SMALL = {**mini.SETTINGS, "width": 32, "height": 32, "prompt": "a kite"}


def our_full_calls(folder, device="cpu", **settings):
    """The picture, and the step of each call that ran all of the blocks."""
    pipeline, steps, full_calls = sdrt.load(folder, device), [0], []

    def watch(runner, arguments, result):
        if runner.repeats and (not callable(arguments[0]) or arguments[0] is compiled_stages._other_blocks):
            full_calls.append(steps[-1])

    pipeline.loaded.planner.watch = watch
    settings = {**mini.SETTINGS, "prompt": mini.PROMPT, "steps": STEPS, **settings}
    [picture] = pipeline.generate(progress=lambda done, _: steps.append(done), **settings)
    return picture, full_calls


def their_full_calls(family, pipeline, layer, **options):
    """The same for the oracle, whose `layer` runs only in a full call."""
    steps, full_calls = [0], []
    layer.register_forward_hook(lambda *_: full_calls.append(steps[-1]))

    def count(_, step, timestep, values):
        steps.append(step + 1)
        return values

    return mini.picture(family, pipeline, num_inference_steps=STEPS, callback_on_step_end=count, **options), full_calls


def with_own_transformer(pipeline):
    pipeline = copy.copy(pipeline)
    pipeline.transformer = copy.deepcopy(pipeline.transformer)
    HookRegistry.check_if_exists_or_initialize(pipeline.transformer).invalidate_child_registries_cache()
    return pipeline


def name_the_branch(transformer):
    """Z-Image's pipeline does not, and the hooks need it."""
    _set_cache_context(transformer, CacheContext("cond"))


@pytest.mark.parametrize(
    ("family", "cfg_scale", "threshold"), [("flux1", 1, 0.6), ("flux1", 3, 0.6), ("z-image", 1, 1.25)]
)
def test_firstblock_is_diffusers(family, cfg_scale, threshold, flow, monkeypatch):
    model = flow(family)
    oracle = with_own_transformer(model.pipeline)
    apply_first_block_cache(oracle.transformer, diffusers.FirstBlockCacheConfig(threshold))
    if family == "z-image":
        name_the_branch(oracle.transformer)
        metadata = TransformerBlockRegistry.get(type(oracle.transformer.layers[0]))
        monkeypatch.setattr(metadata, "_get_parameter_from_args_kwargs", lambda _, args, kwargs: args[0])  # it is `x`
        layer, options = oracle.transformer.layers[-1].feed_forward, {"guidance_scale": 0}
    else:
        layer = oracle.transformer.single_transformer_blocks[-1].proj_out
        options = {"true_cfg_scale": cfg_scale, "negative_prompt": "blurry"}
    want, theirs = their_full_calls(family, oracle, layer, **options)

    settings = {"cfg_scale": cfg_scale, "negative_prompt": "blurry"}
    got, ours = our_full_calls(model.folder, cache_mode="firstblock", cache_option=f"{threshold=}", **settings)
    assert ours == theirs
    assert 2 < len(set(ours)) < STEPS - 2
    assert psnr(got, want) > 60 > 45 > psnr(our_full_calls(model.folder, **settings)[0], want)


@pytest.mark.parametrize("family", ["flux2-klein", "moss-image"])
def test_firstblock_reuses_what_the_other_blocks_added(family, flow):
    """diffusers' hook cannot run these two, so the oracle has a plain one: all but its first calls are skipped."""
    model = flow(family)
    oracle = with_own_transformer(model.pipeline)
    if family == "moss-image":
        first, last = oracle.transformer.layers[0], oracle.transformer.layers[-1]
    else:
        first, last = oracle.transformer.transformer_blocks[0], oracle.transformer.single_transformer_blocks[-1]
    heads, residuals = [], {}

    def reuse(module, arguments, result):
        branch, full = (len(heads) - 1) % 2, len(heads) <= 4
        tail = result[..., -heads[-1].shape[-2] :, :]
        if full:
            residuals[branch] = tail - heads[-1]
        tail.copy_(heads[-1] + residuals[branch])

    first.register_forward_hook(lambda _, __, x: heads.append((x[1] if isinstance(x, tuple) else x).clone()))
    last.register_forward_hook(reuse)
    want = mini.picture(family, oracle)
    got = model.ours(cache_mode="firstblock", cache_option="threshold=10, warmup=2")
    assert psnr(got, want) > 60 > 45 > psnr(model.reference(), want)


@pytest.mark.parametrize(
    ("family", "warmup", "interval", "order"),
    [("flux1", 3, 5, 1), ("flux2-klein", 4, 3, 2), ("z-image", 2, 2, 0)],
)
def test_taylorseer_is_diffusers(family, warmup, interval, order, flow):
    model = flow(family)
    oracle = with_own_transformer(model.pipeline)
    config = diffusers.TaylorSeerCacheConfig(interval, warmup, None, order, torch.float32, use_lite_mode=True)
    settings, options = {"cfg_scale": mini.CFG[family]}, {}
    if family == "z-image":  # lite mode does not know its layers' names
        config.use_lite_mode, config.cache_identifiers = False, [r"all_final_layer\.2-1"]
        layer = oracle.transformer.all_final_layer["2-1"].linear
        settings, options = {"cfg_scale": 1}, {"guidance_scale": 0}
    else:
        layer = oracle.transformer.transformer_blocks[0].attn
    apply_taylorseer_cache(oracle.transformer, config)
    if family == "z-image":
        name_the_branch(oracle.transformer)
    want, theirs = their_full_calls(family, oracle, layer, **options)

    option = "" if family == "flux1" else f"{warmup=},{interval=},{order=}"
    got, ours = our_full_calls(model.folder, cache_mode="taylorseer", cache_option=option, **settings)
    assert ours == theirs
    assert len(set(ours)) < STEPS - 2
    assert psnr(got, want) > 60 > 45 > psnr(our_full_calls(model.folder, **settings)[0], want)


def test_easycache_by_hand():
    """The input falls by 1 at each step, and the outputs are 2x and -x."""
    cache, full_steps, outputs = EasyCache(cache_options("easycache", "threshold=0.04,end=0.8"), range(10)), [], []

    def network(x, sigma, factor):
        full_steps.append(cache.step)
        return factor * x

    denoiser = Denoiser(network, flow_levels(1), "flow", branches=[(2,), (-1,)])
    for step in range(10):
        x = np.full((1, 1, 2, 2), 100.0 - step, np.float32)
        outputs.append([y.mean() for y in cache.at_step(step)(Call(denoiser, x, 0.5, x, denoiser.branches))])
    # From a full step, the predicted changes are about 1%, 2% and 3%, whose sum passes 4% with the third.
    assert full_steps[::2] == [0, 1, 4, 7, 8, 9]
    assert outputs[3] == [2 * 99 - 2, -99 - 2]


@pytest.mark.slow
def test_easycache_keeps_the_real_ddpms_picture(caplog):
    pipeline, settings = sdrt.load("ddpm-cifar10", "cpu"), {"steps": 30, "seed": 1}
    with caplog.at_level(logging.INFO, "sdrt"):
        [cached] = pipeline.generate(cache_mode="easycache", **settings)
    saved = int(caplog.messages[-1].removeprefix("easycache saved ").removesuffix(" of 30 steps"))
    assert saved >= 5
    assert psnr(cached, pipeline.generate(**settings)[0]) > 25


@pytest.mark.parametrize("mode", ["firstblock", "easycache"])
def test_a_threshold_of_zero_skips_nothing(mode, flow):
    model = flow("moss-image")
    assert psnr(model.ours(cache_mode=mode, cache_option="threshold=0"), model.ours()) > 70


def test_each_picture_and_each_prompt_starts_afresh(sd, tiny_ddpm):
    pipeline, settings = sdrt.load(tiny_ddpm, "cpu"), {"steps": 10, "cache_mode": "easycache"}
    settings["cache_option"] = "threshold=1"
    together = pipeline.generate(batch_count=2, seed=1, **settings)
    assert together[1].tobytes() == pipeline.generate(seed=2, **settings)[0].tobytes()
    assert together[1].tobytes() != pipeline.generate(seed=2, steps=10)[0].tobytes()

    settings = {**SMALL, "cache_mode": "easycache", "cache_option": "threshold=10", "steps": 10, "cfg_scale": 2}
    assert our_full_calls(sd("sd1").folder, **settings)[1] == [0, 1, 9]
    assert our_full_calls(sd("sd1").folder, **settings | {"prompt": "a [kite:boat:5]"})[1] == [0, 1, 5, 6, 9]


def test_easycache_serves_an_inpainting_unet(sd):
    picture, mask = Image.new("RGB", (32, 32), "red"), Image.new("L", (32, 32), 255)
    settings = {**SMALL, "init_img": picture, "mask": mask, "strength": 1, "steps": 5, "cache_mode": "easycache"}
    folder = sd("sd1", in_channels=9).folder
    assert our_full_calls(folder, cache_option="threshold=10", **settings)[1] == [0, 1, 4]


def test_firstblock_keeps_its_state_on_the_device_and_is_captured(gpu, flow, monkeypatch):
    folder = flow("moss-image").folder
    settings = {
        **SMALL,
        "steps": 6,
        "cfg_scale": 3,
        "cache_mode": "firstblock",
        "cache_option": "threshold=10,warmup=3",
    }
    [want] = sdrt.load(folder, "cpu").generate(**settings)
    pipeline = sdrt.load(folder, {"diffusion": gpu, "te": "cpu", "vae": "cpu"}, stock=gpu.name != "cuda:0", type="f32")
    for _ in range(2):  # the text's layers run once for a request
        pipeline.generate(**settings)

    downloads, download = [], gpu.download
    monkeypatch.setattr(gpu, "download", lambda span: downloads.append(span.nbytes) or download(span))
    before = gpu.stats()
    [got] = pipeline.generate(**settings)
    assert psnr(got, want) > 50
    assert set(downloads) == {2 * 4, 16 * 2 * 2 * 4}  # two means, and a velocity
    assert gpu.stats().eager_runs == before.eager_runs
    assert gpu.stats().replays - before.replays >= 2 * 2 * 6


def test_firstblock_keeps_to_the_memory_cap(flow, rpc):
    folder, devices = flow("z-image").folder, {"diffusion": rpc, "te": "cpu", "vae": "cpu"}
    settings = {**SMALL, "width": 256, "height": 256, "cfg_scale": 3, "cache_mode": "firstblock"}
    settings["cache_option"] = "threshold=10,warmup=2"
    options = {"stock": True, "type": "f32"}
    with sdrt.load(folder, devices, **options) as free:
        [want] = free.generate(**settings)
        whole = max(part.peak_bytes for part in free.plan(**settings).parts if part.device == rpc.name)
    prompts = 2 * 64 * 96 * 4  # which come out of the reserve
    for room in (whole, whole - 500_000):
        peak = watched(rpc)
        with sdrt.load(folder, devices, **options) as pipeline:
            budget = pipeline.loaded.planner.budget
            budget.max_vram_bytes = room + budget.reserve(rpc)
            assert (room < whole) == any(part.streamed_bytes for part in pipeline.plan(**settings).parts)
            assert pipeline.generate(**settings)[0].tobytes() == want.tobytes()
        assert peak() <= room + prompts


def test_the_command_reports_and_the_picture_records(flow, tmp_path, caplog):
    flags = ["--cache-mode", "taylorseer", "--cache-option", "warmup=2,interval=3"]
    small = ["-p", "a kite", "-W", 32, "-H", 32, "--steps", 8, "-o", tmp_path / "a.png"]
    status, _, _ = run_cli("generate", "-m", flow("flux1").folder, "--device", "cpu", *small, *flags)
    assert status == 0
    assert [line for line in caplog.messages if "saved" in line] == ["taylorseer saved 4 of 8 steps"]
    assert " ".join(flags) in run_cli("inspect", tmp_path / "a.png")[1]
    assert 'Cache option: "warmup=2,interval=3"' in Image.open(tmp_path / "a.png").info["parameters"]
    assert "cache" not in flow("flux1").ours(cache_mode="").info["parameters"].lower()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache_mode": "dbcache"}, "firstblock, easycache, taylorseer; got 'dbcache'"),
        ({"cache_mode": "firstblock"}, "for transformers.*use the cache_mode easycache"),
        ({"cache_mode": "taylorseer", "sampling_method": "euler_a"}, "fresh noise"),
        ({"cache_mode": "easycache", "cache_option": "Fn=8"}, "no cache_option 'fn'; it takes threshold, warmup"),
        ({"cache_mode": "easycache", "cache_option": "threshold"}, "threshold must be a number"),
        ({"cache_mode": "easycache", "cache_option": "threshold=nan"}, "threshold must be a number"),
        ({"cache_mode": "easycache", "cache_option": "warmup=1.5"}, "warmup must be a whole number"),
        ({"cache_mode": "easycache", "cache_option": "start=0.96"}, "start must be less than end"),
    ],
)
def test_refusals_come_before_any_work(settings, message, tiny_ddpm):
    with pytest.raises(sdrt.SettingError, match=message):
        sdrt.load(tiny_ddpm, "cpu").checker()(settings)
