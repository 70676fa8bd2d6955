"""Fitting a model to the memory that there is."""

import re

import flow_miniatures
import numpy as np
import pytest
import rpc_server
import sd_miniatures as mini
from helpers import drawer, error, psnr, run_cli

import sdrt
from sdrt.diagnostics.random_models import random_weight
from sdrt.graph.dtypes import as_dtype
from sdrt.nets.t5 import T5
from sdrt.pipeline.memory import budget, fitting
from sdrt.pipeline.memory.planner import Planner
from sdrt.pipeline.placement import Compiler, KernelOptions
from sdrt.pipeline.rehearsing import rehearse
from sdrt.runtime.footprint import Block

GIB = 2**30


def capped(model, device, room, **options):
    """A pipeline that may allocate `room` bytes on its device."""
    pipeline = sdrt.load(model, device, **options)
    cap = room + pipeline.loaded.planner.budget.reserve(device)
    setattr(pipeline.loaded.planner.budget, "max_ram_bytes" if device.kind == "cpu" else "max_vram_bytes", cap)
    return pipeline


def part(plan, name):
    return next(each for each in plan.parts if each.name == name)


def watched(device):
    """Returns a function that gives the most that sdrt has held there since now, its buffers having been emptied."""
    device.make_room(0, {}, 0, 0, 0)
    device.allocator.peak = before = device.allocator.allocated
    return lambda: device.allocator.peak - before


def least_room(model, device, settings, **options):
    return max(x.peak_bytes for x in rehearsed(capped(model, device, 1, **options), settings).parts)


def rehearsed(pipeline, settings):
    return rehearse(pipeline.loaded, pipeline.checker()(settings))


@pytest.fixture
def card(request, standin, rpc):
    """Stock ggml stands in for the Triton kernels, whose interpreter is slow."""
    return {"standin": standin, "rpc": rpc}[request.param]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "card"), [("sdxl", "rpc"), ("z-image", "rpc"), ("moss-image", "standin")], indirect=["card"]
)
def test_every_cap_gives_the_same_picture_and_is_kept(family, card, sd, flow):
    folder = (sd if family == "sdxl" else flow)(family).folder
    settings = {**flow_miniatures.SETTINGS, "width": 32, "height": 32, "steps": 2, "cfg_scale": 3, "prompt": "a kite"}
    options = {"stock": True, "type": "f32"}
    with sdrt.load(folder, "cpu", **options) as free:
        [wanted] = free.generate(**settings)
    with sdrt.load(folder, card, **options) as free:
        whole = max(each.peak_bytes for each in free.plan(**settings).parts if each.device == card.name)
    least = least_room(folder, card, settings, **options)
    assert least < whole
    embedded = 0 if family == "sdxl" else 2 * 128 * 64 * 4  # two prompts of up to 128 tokens come out of the reserve
    for room in (whole, (whole + least) // 2, least):
        peak = watched(card)
        with capped(folder, card, room, **options) as pipeline:
            assert room > least or any(each.streamed_bytes for each in pipeline.plan(**settings).parts)
            first, again = (pipeline.generate(**settings)[0] for _ in range(2))
        assert psnr(first, wanted) > 50 and first.tobytes() == again.tobytes()
        assert peak() <= room + embedded


def test_a_run_is_told_what_fits_as_its_rehearsal_was(standin):
    x, answers = drawer(0)(64, 64), []
    planner = Planner(budget.Budget(max_vram=1 + 5 * x.nbytes / GIB), [standin])
    run = Compiler({"vae": [standin]}, planner, KernelOptions(stock=True))("vae", sdrt.nn.Module(), sdrt.ops.tanh)

    def work():
        run.keep([x] * 4)
        answers.append(run.fits(x))

    planner.plan(lambda: answers.append(run.fits(x)), 0)
    planner.plan(work, 0)
    work()
    assert answers == [True, False, False]


def test_the_next_block_is_copied_during_this_one_and_blocks_replay(standin):
    blocks = [sdrt.nn.Linear(128, 128) for _ in range(9)]
    for i, layer in enumerate(blocks):
        layer.load({"weight": drawer(i)(128, 128) / 11, "bias": drawer(-i)(128)})

    def network(x):
        for layer in blocks:
            with sdrt.block():
                x = layer(x)
        return x

    x, one = drawer(0)(4, 128), 128 * 129 * 4
    planner = Planner(budget.Budget(max_vram=1 + 4.5 * one / GIB), [standin])
    run = Compiler({"diffusion": [standin]}, planner, KernelOptions(stock=True), exact=True)(
        "diffusion", sdrt.nn.Module(), network
    )
    [planned] = planner.plan(lambda: run(x), 0).parts
    assert (planned.resident_bytes, planned.streamed_bytes) == (2 * one, 7 * one)
    for _ in range(3):
        before, copies = standin.stats(), standin.library.standin_queued_copies()
        assert error(run(x), sdrt.jit(network, "cpu")(x)) < 1e-5
    assert (standin.stats().replays - before.replays, standin.stats().eager_runs) == (9, before.eager_runs)
    assert standin.library.standin_queued_copies() - copies == 7


def test_a_streamed_encoder_gives_the_same_bytes_through_our_kernels(gpu):
    """It runs once for a prompt, so its blocks are not staged: they go from the file to a single slot."""
    t5 = T5({"vocab_size": 8, "d_model": 64, "d_ff": 128, "num_heads": 1, "num_layers": 4})
    t5.load({name: random_weight(name, x.shape, as_dtype("q8_0")) for name, x in t5.named_weights().items()})
    x = drawer(0)(5, 64)

    def encoded(cap):
        planner = Planner(budget.Budget(max_vram=cap), [gpu])
        run = Compiler({"te": [gpu]}, planner, KernelOptions())("te", t5, t5)
        [planned] = planner.plan(lambda: run(x), 0).parts
        return planned, np.asarray(run(x))

    whole, wanted = encoded(None)
    cut, got = encoded(1 + (whole.peak_bytes - whole.resident_bytes // 3) / GIB)
    assert cut.streamed_bytes > whole.resident_bytes // 2 and "cuda.attention.v1" in cut.kernels
    assert np.isfinite(got).all() and got.tobytes() == wanted.tobytes()


class Chain(sdrt.nn.Module):
    """Blocks of two weights, between which a row has this width."""

    def __init__(self, blocks, width):
        draw = np.random.default_rng(width)
        self.ups = [sdrt.Weight(draw.standard_normal((width, 128), np.float32) / 11) for _ in range(blocks)]
        self.downs = [sdrt.Weight(draw.standard_normal((128, width), np.float32) / width**0.5) for _ in range(blocks)]

    def __call__(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            with sdrt.block("layer"):
                x = sdrt.ops.linear(sdrt.ops.linear(x, up), down)
        return x


@pytest.mark.parametrize("denoiser_blocks", [8, 16], ids=["resident", "streamed"])
def test_a_new_prompt_leaves_the_denoiser_as_it_lies(standin, denoiser_blocks, monkeypatch):
    room = 12 * 2 * 4 * 256 * 128
    planner = Planner(budget.Budget(), [standin])
    planner.budget.max_vram_bytes = planner.budget.reserve(standin) + room
    networks = {"te": Chain(8, 288), "diffusion": Chain(denoiser_blocks, 256), "vae": Chain(1, 64)}
    compile = Compiler(dict.fromkeys(networks, (standin,)), planner, KernelOptions(stock=True), exact=True)
    encode, denoise, decode = (compile(role, network, network) for role, network in networks.items())
    x = np.random.default_rng(0).standard_normal((1, 128), np.float32)

    def picture():
        return np.asarray(decode(np.repeat(np.asarray(denoise(denoise(encode(x)))), 100, 0)))

    peak = watched(standin)
    planner.plan(picture, 0)
    first, _, _ = picture(), picture(), picture()
    before, loaded, add = standin.stats(), [], standin.weights._add
    monkeypatch.setattr(standin.weights, "_add", lambda weight, *rest: (loaded.append(id(weight)), add(weight, *rest)))
    assert np.array_equal(picture(), first)
    assert peak() <= room
    assert not set(loaded) & set(map(id, networks["diffusion"].named_weights().values()))
    if denoiser_blocks == 16:
        assert (standin.stats().eager_runs, standin.stats().captures) == (before.eager_runs, before.captures)


@pytest.mark.parametrize(("blocks_of_room", "loaded_first"), [(40, {"te", "vae"}), (6, {"te"})])
def test_the_first_call_loads_every_network_if_all_can_stay(standin, blocks_of_room, loaded_first):
    planner = Planner(budget.Budget(), [standin])
    planner.budget.max_vram_bytes = planner.budget.reserve(standin) + blocks_of_room * 2 * 4 * 256 * 128
    networks = {"te": Chain(4, 256), "vae": Chain(4, 256)}
    compile = Compiler(dict.fromkeys(networks, (standin,)), planner, KernelOptions(stock=True), exact=True)
    encode, decode = (compile(role, network, network) for role, network in networks.items())
    x = np.ones((1, 128), np.float32)
    watched(standin)
    assert not any(each.streamed_bytes for each in planner.plan(lambda: decode(encode(x)), 0).parts)
    encode(x)
    held = {weight for weight, _ in standin.weights._copies}
    assert {
        role for role, each in networks.items() if held & set(map(id, each.named_weights().values()))
    } == loaded_first


def test_results_of_many_sizes_are_planned_at_what_they_hold(standin, monkeypatch):
    def network(x):
        for _ in range(12):
            with sdrt.block():
                x = sdrt.ops.softmax(x[1:])
        return x

    x = drawer(0)(32, 256)
    monkeypatch.setattr("sdrt.runtime.devices.memory.POOL_LIMIT", 2 * x.nbytes)
    run, peak = sdrt.jit(network, standin, cut=True, stock=True), watched(standin)
    planned = run.traced_for((x,)).footprints[standin].working
    for _ in range(2):
        run(x)
    assert planned - 2 * x.nbytes < peak() <= planned


def test_an_argument_of_many_blocks_is_uploaded_once(standin, monkeypatch):
    def network(x, context):
        for _ in range(5):
            with sdrt.block():
                x = sdrt.ops.softmax(x + context)
        return x

    x, context, uploads, upload = drawer(0)(4, 8), drawer(1)(8), [], standin.upload
    monkeypatch.setattr(standin, "upload", lambda to, array: uploads.append(array.shape) or upload(to, array))
    got = sdrt.jit(network, standin, cut=True, stock=True)(x, context)
    assert sorted(uploads) == [(4, 8), (8,)] and error(got, sdrt.jit(network, "cpu")(x, context)) < 1e-6


def test_blocks_that_hide_their_copying_are_streamed_first_and_tiny_ones_last():
    sizes = {"tiny": (1, 4096), "deep": (64, 256), "fine": (16, 4096)}
    blocks = [Block({(name, None): nbytes}, values) for name, (nbytes, values) in sizes.items()]
    assert fitting.streaming_order(blocks) == [{"fine"}, {"deep"}, {"tiny"}]


def test_on_the_cpu_blocks_come_from_the_file(flow, cpu):
    model, settings = flow("flux1"), {**flow_miniatures.SETTINGS, "width": 32, "height": 32, "prompt": "a kite"}
    pipeline = capped(model.folder, cpu, least_room(model.folder, cpu, settings))
    assert any(each.streamed_bytes for each in pipeline.plan(**settings).parts)
    assert psnr(pipeline.generate(**settings)[0], sdrt.load(model.folder, cpu).generate(**settings)[0]) > 50


def test_guidance_passes_run_one_at_a_time_before_anything_is_streamed(sd, standin):
    folder, settings = sd("sd1").folder, {**mini.SETTINGS, "width": 32, "height": 32, "steps": 1}
    places = {"diffusion": standin, "te": "cpu", "vae": "cpu"}
    free = sdrt.load(folder, places, stock=True, type="f32")
    both = part(free.plan(**settings), "denoiser")
    pipeline = sdrt.load(folder, places, stock=True, type="f32", max_vram=1 + (both.peak_bytes - 1) / GIB)
    one = part(pipeline.plan(**settings), "denoiser")
    assert one.peak_bytes < both.peak_bytes and not one.streamed_bytes
    assert psnr(pipeline.generate(**settings)[0], free.generate(**settings)[0]) > 50


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd1", "flux2-klein"])
@pytest.mark.parametrize("direction", ["encode", "decode"])
def test_a_vae_in_strips_gives_the_whole_result(direction, family, sd, flow, cpu):
    """The picture has an odd latent side, and its top differs from its bottom."""
    pipeline = sdrt.load((sd if family == "sd1" else flow)(family).folder, cpu)
    model, planner = pipeline.loaded.model, pipeline.loaded.planner
    c, size = model.networks["vae"].config, np.array([45, 6])
    shape = (1, c.channels, *size) if direction == "decode" else (1, 3, *size * c.reduction)
    x = drawer(0)(*shape) * np.linspace(0.1, 2, shape[2], dtype=np.float32)[:, None] + np.float32(0.5)
    work = lambda: np.asarray(getattr(model, direction)(x))
    wanted = work()
    pipeline.loaded.planner.budget.max_ram_bytes = pipeline.loaded.planner.budget.reserve(cpu) + 1
    assert len(planner.plan(work, 0).parts) == len(c.block_out_channels)
    calls = []
    planner.watch = lambda *call: calls.append(call)
    assert error(work(), wanted) < 2e-5
    assert len(calls) > 20


def test_a_decoder_that_does_not_fit_is_found_out_before_sampling(sd, rpc):
    settings, places = (
        {**mini.SETTINGS, "width": 64, "height": 264, "steps": 1},
        {"vae": rpc, "te": "cpu", "diffusion": "cpu"},
    )
    free = sdrt.load(sd("sd1").folder, places, type="f32")
    room = part(free.plan(**settings), "VAE decoder").peak_bytes // 2
    wanted, peak = free.generate(**settings)[0], watched(rpc)
    pipeline = sdrt.load(sd("sd1").folder, places, type="f32", max_vram=room / GIB)
    assert psnr(pipeline.generate(**settings)[0], wanted) > 60 and peak() <= room
    with pytest.raises(sdrt.OutOfMemoryError, match="VAE decoder, level .* needs at least .* No weight type"):
        sdrt.load(sd("sd1").folder, places, max_vram=1e-5).generate(**settings, progress=lambda *_: 1 / 0)


def test_the_error_names_a_cap_and_a_type_that_would_do(flow, rpc):
    folder, settings = flow("flux1").folder, {"width": 16, "height": 16, "steps": 1}
    places = {"diffusion": rpc, "te": "cpu", "vae": "cpu"}
    plan = rehearsed(sdrt.load(folder, places, max_vram=1e-9), settings)
    cap = (max(each.peak_bytes for each in plan.too_large) - 1) / GIB
    with pytest.raises(sdrt.OutOfMemoryError) as caught:
        sdrt.load(folder, places, max_vram=cap).generate(**settings)
    [(needed, kind)] = re.findall(r"--max-vram ([\d.]+) in all.* --type (\w+) would fit", str(caught.value))
    assert sdrt.load(folder, places, max_vram=float(needed)).generate(**settings)
    assert sdrt.load(folder, places, max_vram=cap, type=kind).generate(**settings)


@pytest.mark.parametrize("family", ["sdxl", "moss-image"])
def test_blocks_are_spread_over_devices(family, sd, flow, rpc, cpu):
    folder = (sd if family == "sdxl" else flow)(family).folder
    settings = {"prompt": "a kite", "width": 32, "height": 32, "steps": 2}
    pipeline = sdrt.load(folder, f"cpu+{rpc.name}", type="f32")
    shares = [x.resident_bytes for x in pipeline.plan(**settings).parts if x.name == "denoiser"]
    assert len(shares) == 2 and min(shares) > max(shares) / 3
    assert psnr(pipeline.generate(**settings)[0], sdrt.load(folder, cpu).generate(**settings)[0]) > 50


def test_a_dry_run_prints_the_plan_and_does_nothing(sd, rpc, cpu, tmp_path):
    before = [(x.stats().eager_runs, x.stats().workspace_allocations) for x in (cpu, rpc)]
    flags = ["-m", sd("sd1").folder, "--backend", f"cpu,vae={rpc.name}", "-o", tmp_path / "new/a.png", "--dry-run"]
    status, out, _ = run_cli("generate", *flags)
    assert (status, list(tmp_path.iterdir())) == (0, [])
    assert re.search(r"denoiser +cpu +[\d.]+ MiB +- +[\d.]+ MiB +cpu.attention.v1", out)
    assert re.search(rf"VAE decoder +{rpc.name} .* ggml", out) and "all parts stay" in out
    assert [(x.stats().eager_runs, x.stats().workspace_allocations) for x in (cpu, rpc)] == before
    assert run_cli("generate", *flags, "--max-vram", "nan")[0] == 2
    status, _, err = run_cli("generate", *flags, "--max-ram", "0.01")
    assert status == 1 and "--max-ram" in err


def test_a_server_that_is_not_there():
    with rpc_server.running() as (_, name):
        pass
    with pytest.raises(sdrt.DeviceError, match="nothing answers"):
        sdrt.device(name)
