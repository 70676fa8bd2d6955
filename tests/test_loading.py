"""Loading weights on a card: in threads and slabs, and computing those that follow from others."""

import logging
import os
import threading
from unittest import mock

import flow_miniatures as mini
import numpy as np
import pytest
from helpers import drawer, error, kernels_of, psnr, run_cli
from PIL import Image
from safetensors.numpy import save_file

import sdrt
from sdrt import ops
from sdrt.cli import common
from sdrt.diagnostics.selftest import deriving
from sdrt.graph.weight import Weight, lazy_weight, stored_bytes
from sdrt.kernels.formats import Format
from sdrt.kernels.gpu import requantise
from sdrt.runtime.devices import loader, untried
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.devices.packing import size_of
from sdrt.weights.retype import retyped, storage_type

SMALL = {**mini.SETTINGS, "width": 16, "height": 16, "steps": 1}


@pytest.fixture
def card(gpu, monkeypatch):
    """Small weights count as large here, and take several slabs."""
    monkeypatch.setattr(loader, "_LARGE", 4096)
    monkeypatch.setattr(loader, "SLAB_BYTES", 40_000)
    gpu.loader.release()
    gpu.loader.threads = loader.MAX_THREADS
    yield gpu
    gpu.loader.release()


@pytest.fixture
def derived(monkeypatch):
    """The derivations that a card has computed."""
    seen, real = [], loader.WeightLoader._derive
    monkeypatch.setattr(loader.WeightLoader, "_derive", lambda *args: seen.append(args[2]) or real(*args))
    return seen


def in_type(name, values):
    return retyped("layers.0.weight", Weight(values), storage_type(name))


def test_every_weight_arrives_whole(card):
    draw = drawer(0)
    weights = [in_type(name, draw(draw.size(1, 300), 256)) for name in ["f32", "bf16", "q4_K", "q8_0"] * 5]
    with LOCK:
        card.weights.load([(weight, Format(weight.dtype)) for weight in weights])
        for weight in weights:
            copy, want = card.download(card.weights.get(weight, Format(weight.dtype))), stored_bytes(weight)
            assert np.array_equal(copy[: want.size], want) and not copy[want.size :].any()


@pytest.fixture
def saved(tmp_path):
    """Give a file of two matrices, and their values."""
    draw = drawer(1)
    values = {"first": draw(33, 101), "second": draw(300, 256)}
    save_file(values, tmp_path / "two.safetensors")
    return tmp_path / "two.safetensors", values


def test_weights_are_read_from_their_place_in_a_file(saved, card):
    path, values = saved
    second = sdrt.load_weights(path)["second"]
    weights = [second, second.slice_rows(7, 290)]
    path.unlink()
    with LOCK:
        card.weights.load([(weight, Format(weight.dtype)) for weight in weights])
        got = [card.download(card.weights.get(weight, Format(weight.dtype))).tobytes() for weight in weights]
    assert got == [values["second"].tobytes(), values["second"][7:290].tobytes()]


def test_a_file_that_is_cut_short_while_it_loads_is_named(saved, card):
    path, _ = saved
    weight = sdrt.load_weights(path)["second"]
    os.truncate(path, 100_000)
    with LOCK, pytest.raises(sdrt.ModelError, match=r"two\.safetensors was cut short"):
        card.weights.load([(weight, Format(weight.dtype))])


@pytest.mark.parametrize(
    ("source", "copy", "rank", "shape"),
    [
        *((*case, (53, 576)) for case in deriving.CASES),
        ("f32", "int8", 3, (90, 80)),  # groups of 16
        ("q4_K", "int8", 0, (40, 512)),  # groups of 256
        ("q6_K", "f16", 40, (40, 256)),
    ],
)
def test_the_card_computes_what_the_host_would(source, copy, rank, shape, card):
    outcome = deriving.check_case(card, source, copy, rank, shape)
    assert outcome.result is not None and not outcome.failed


@pytest.mark.parametrize("kind", ["int8", "bf16"])
def test_a_staging_buffer_gets_the_bytes_of_a_resident_copy(kind, card, derived):
    weight, layout = in_type("f16", drawer(0)(150, 256)), Format(storage_type(kind))
    weight = retyped("layers.0.weight", weight, layout.dtype) if kind == "int8" else weight
    with LOCK:
        staging = card.streamer.staging.allocate(512 + size_of(weight, layout), "a test")
        card.loader.write([loader.Transfer(weight, layout, staging, 512)], may_derive=True, to_host=True)
        card.weights.load([(weight, layout)], may_derive=True)
        resident = card.download(card.weights.get(weight, layout))
        assert np.array_equal(sdrt.device("cpu").download(staging)[512:], resident)
    assert len(derived) == 2


def test_stock_and_disable_leave_it_to_the_host(card, derived):
    x, values = drawer(0)(32, 256), drawer(1)(48, 256)
    for options, count in [({"stock": True}, 0), ({"disable": "derive_weight"}, 0), ({}, 1)]:
        weight = in_type("int8", values)
        product = sdrt.jit(lambda x, weight=weight: ops.linear(x, weight), card, precision="bf16", **options)
        assert error(product(x), x @ values.T) < 0.03
        assert len(derived) == count


def test_a_value_that_is_not_finite_is_not_lost(card):
    values = drawer(1)(48, 256)
    values[5, 7] = np.nan
    weight = in_type("int8", values)
    result = np.asarray(sdrt.jit(lambda x: ops.linear(x, weight), card, precision="bf16")(drawer(0)(32, 256)))
    assert np.array_equal(np.isfinite(result).all(0), np.arange(48) != 5)


def test_an_untried_card_that_gets_it_wrong_leaves_it_to_the_host(card, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("sdrt.diagnostics.selftest.vetting._verdicts", {})
    monkeypatch.setattr(card, "is_kernel_sound", lambda name: not isinstance(name, str) or untried._check(card, name))
    monkeypatch.setattr(loader.WeightLoader, "_derive", lambda *_: None)
    x, values = drawer(0)(32, 256), drawer(1)(48, 256)
    weight = in_type("int8", values)
    with np.errstate(all="ignore"):
        assert error(sdrt.jit(lambda x: ops.linear(x, weight), card, precision="bf16")(x), x @ values.T) < 0.03
    assert "derive_weight is not used" in caplog.text


def test_a_failure_stops_every_thread_and_the_next_load_works(card):
    values, failures = drawer(0)(64, 256), [OSError("the disk failed")]

    def read():
        if failures:
            raise failures.pop()
        return values.view(np.uint8).ravel()

    wanted = [(lazy_weight("w", values.shape, storage_type("f32"), read), Format()) for _ in range(20)]
    with LOCK:
        with pytest.raises(OSError, match="the disk failed"):
            card.weights.load(wanted)
        assert not any((id(weight), layout) in card.weights for weight, layout in wanted)
        card.weights.load(wanted)
        assert all(card.download(card.weights.get(*pair)).tobytes() == values.tobytes() for pair in wanted)


@pytest.mark.parametrize("kind", ["bf16", "int8"])
def test_a_lora_is_merged_on_the_card(kind, card, derived, flow, tmp_path):
    draw, layer = drawer(0), "transformer.transformer_blocks.0.ff.net.0.proj"
    save_file(
        {f"{layer}.lora_A.weight": draw(4, 64) / 4, f"{layer}.lora_B.weight": draw(256, 4)}, tmp_path / "a.safetensors"
    )
    models = [sdrt.load(flow("flux1").folder, device, type=kind) for device in (card, "cpu")]
    for model in models:
        model.plan(loras=tmp_path / "a.safetensors", **SMALL)
    on_card, on_cpu = (model.loaded.model.networks["transformer"].double_blocks[0].img.mlp.up for model in models)
    assert on_card.low_rank is None
    x = draw(32, 64)
    assert error(sdrt.jit(on_card, card, precision="bf16")(x), sdrt.jit(on_cpu, "cpu")(x)) < 0.02
    assert [derivation.rank for derivation in derived] == [4]

    on_host = sdrt.load(flow("flux1").folder, card, type=kind, disable="derive_weight")
    on_host.plan(loras=tmp_path / "a.safetensors", **SMALL)
    layer = on_host.loaded.model.networks["transformer"].double_blocks[0].img.mlp.up
    assert (layer.low_rank is not None) == (kind == "int8")


@pytest.mark.slow
def test_kernels_are_loaded_while_the_weights_are(gpu, flow, monkeypatch):
    loaded_by, real = {}, gpu.driver.load

    def load(image, name, *rest):
        loaded_by.setdefault((image, name), threading.current_thread().name)
        return real(image, name, *rest)

    monkeypatch.setenv("SDRT_TUNE", "0")
    monkeypatch.setattr(gpu.driver, "load", load)
    sdrt.load(flow("flux1").folder, {"diffusion": "cpu", "te": "cpu", "vae": gpu}).generate(**SMALL)
    ahead = [name for (_, name), thread in loaded_by.items() if thread.startswith("sdrt-compiler")]
    assert len(ahead) > len(loaded_by) / 2


def test_fast_picks_int8_for_the_denoiser_and_long_attention(card, flow, sd, caplog, tmp_path):
    def types(pipeline, part):
        return {weight.dtype.name for weight in pipeline.loaded.model.networks[part].named_weights().values()}

    folder = flow("z-image").folder
    sdrt.convert(folder, tmp_path / "small.gguf", "q4_0")
    with caplog.at_level(logging.INFO, "sdrt"):
        fast = sdrt.load(folder, card, fast=True)
        assert types(fast, "transformer") == {"f32", "int8"} and types(fast, "text_encoder") == {"f32"}
        assert "int8" not in types(sdrt.load(tmp_path / "small.gguf", card, fast=True), "transformer")
        assert "int8" not in types(sdrt.load(folder, card, fast=True, type="f16", attention="sage1"), "transformer")
        assert types(sdrt.load(folder, "cpu", fast=True), "transformer") == {"f32"}
        assert types(sdrt.load(sd("sd1").folder, card, fast=True), "unet") == {"f32"}
    assert [line.removeprefix("fast: ") for line in caplog.messages if "fast: " in line] == [
        "INT8 products in the denoiser; 8-bit attention from 4,096 tokens on",
        "INT8 products in the denoiser; 8-bit attention from 4,096 tokens on",
        "weights in their own type",
        "nothing changes, since a CPU needs sdrt's kernels, weights of 16 bits or less, and AMX or AVX-512 BF16",
        "nothing changes, since 8 bits would cost a UNet more than they save",
    ]

    attend = sdrt.jit(lambda x: ops.attention(x, x, x), card, precision="bf16", attention="auto")
    for tokens, is_sage in [(4095, False), (4096, True)]:
        assert ("sage" in kernels_of(attend.explain(np.ones((1, 1, tokens, 64), np.float32)))[-1]) == is_sage


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["q4_0", "int8"])
def test_a_quantised_files_layer_and_its_lora_share_an_int8_input(kind, card, flow, tmp_path):
    draw, name = drawer(0), "transformer.transformer_blocks.0.ff.net.0.proj"
    factors = {f"{name}.lora_A.weight": draw(4, 64) / 8, f"{name}.lora_B.weight": draw(256, 4) / 2}
    save_file(factors, tmp_path / "a.safetensors")
    sdrt.convert(flow("flux1").folder, tmp_path / "small.gguf", kind)
    models = [sdrt.load(tmp_path / "small.gguf", device, fast=True) for device in (card, "cpu")]
    on_card, on_cpu = (model.loaded.model.networks["transformer"].double_blocks[0].img.mlp.up for model in models)
    x = draw(512, 64)
    without_lora = sdrt.jit(on_cpu, "cpu")(x)
    for model in models:
        model.plan(loras=tmp_path / "a.safetensors", **SMALL)

    run, want = sdrt.jit(on_card, card, precision="bf16"), sdrt.jit(on_cpu, "cpu")(x)
    kernels = [kernel.split(".")[1] for kernel in kernels_of(run.explain(x))]
    assert kernels == ["rows", *["requantise"] * (kind == "q4_0"), "linear", "linear"]
    assert on_card.weight.dtype.name == kind
    assert error(run(x), want) < 0.02 and error(without_lora, want) > 0.2
    assert error(sdrt.jit(on_card, card, precision="bf16", disable=["cuda.requantise"])(x), want) < 0.02
    assert error(run(x[:20]), np.asarray(want)[:20]) < 0.02  # too few rows to requantise for


@pytest.mark.parametrize("family", ["flux1", "z-image"])
def test_fast_requantises_a_whole_model(family, cuda, flow, tmp_path, monkeypatch):
    """The stand-in card would take minutes."""
    monkeypatch.setattr("sdrt.graph.ops.products._ROWS_TO_REQUANTISE", 17)
    sdrt.convert(flow(family).folder, tmp_path / "small.gguf", "q5_1")
    launches = mock.Mock(side_effect=requantise._launches)
    monkeypatch.setattr(requantise, "_launches", launches)
    settings = {**SMALL, "width": 32, "height": 32}
    [want] = sdrt.load(tmp_path / "small.gguf", "cpu").generate(**settings)
    [got] = sdrt.load(tmp_path / "small.gguf", {"diffusion": cuda, "te": "cpu", "vae": "cpu"}, fast=True).generate(
        **settings
    )
    assert launches.called and psnr(got, want) > 38


def test_fast_is_recorded(flow, tmp_path):
    small = ["-W", 16, "-H", 16, "--steps", 1, "--device", "cpu", "-o", tmp_path / "a.png"]
    assert run_cli("generate", "-m", flow("z-image").folder, "--fast", *small)[0] == 0
    assert " --fast --" in run_cli("inspect", tmp_path / "a.png")[1].replace(" -W", " --").replace(" -p", " --")


def test_a_picture_is_written_while_the_next_is_made():
    may_end, ended = threading.Event(), []
    with pytest.raises(KeyboardInterrupt), common.writer(in_background=True) as start:
        start(lambda: ended.append(may_end.wait(60)))
        assert not ended
        may_end.set()
        raise KeyboardInterrupt
    assert ended == [True]
    with pytest.raises(ZeroDivisionError), common.writer(in_background=True) as start:
        start(lambda: 1 / 0)


def test_the_commands_write_in_the_background_beside_another_device(tiny_ddpm, rpc, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,seed,name\nx,1,a\nx,2,b")
    shared = ["-m", tiny_ddpm, "--steps", 1, "--device", rpc.name]
    status, out, _ = run_cli("generate", *shared, "-s", 1, "-b", 2, "-o", tmp_path / "g.png")
    assert (status, out.splitlines()) == (0, [f"{tmp_path}/g_0.png (seed 1)", f"{tmp_path}/g_1.png (seed 2)"])
    assert run_cli("batch", tmp_path / "rows.csv", *shared, "-o", tmp_path / "out")[0] == 0
    assert psnr(Image.open(tmp_path / "out/b.png"), Image.open(tmp_path / "g_1.png")) > 50
