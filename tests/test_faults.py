"""Interruptions, full disks, shared caches, hostile files and limits."""

import errno
import itertools
import json
import os
import pickle
import pkgutil
import shutil
import signal
import struct
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fuzz_files
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import drawer, error, run_cli
from PIL import Image
from test_lora import kohya_lora, save

import sdrt
from sdrt import ops
from sdrt.kernels import compiling

SMALL = {"width": 16, "height": 16, "steps": 2}


@pytest.fixture
def lora(sd, tmp_path):
    save(tmp_path / "a.safetensors", kohya_lora(sd("sd1").pipeline, only="mid_block"))


@pytest.fixture
def interruptible():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


def test_eight_loras_on_quantised_weights(sd, lora, tmp_path):
    for i in range(8):
        shutil.copy(tmp_path / "a.safetensors", tmp_path / f"{i}.safetensors")
    pipeline = sdrt.load(sd("sd1").folder, "cpu", lora_model_dir=tmp_path, type="q8_0")
    prompts = ["".join(f"<lora:{i}:0.125>" for i in range(8)), "<lora:a:1>", ""]
    eight, one, none = (pipeline.generate(prompt, **SMALL)[0] for prompt in prompts)
    assert error(eight, one) < error(none, one) / 3


@pytest.mark.parametrize("size", [(64, 72), (8, 8)])
def test_vae_tiling_changes_nothing(size, sd, tmp_path):
    flags = ["-m", sd("sd1").folder, "-W", size[0], "-H", size[1], "--steps", 1]
    run_cli(*flags, "-o", tmp_path / "a.png")
    run_cli(*flags, "--vae-tiling", "-o", tmp_path / "b.png")
    plain = Image.open(tmp_path / "a.png")
    tiled = Image.open(tmp_path / "b.png")
    assert (tiled.size, tiled.tobytes()) == (size, plain.tobytes())


def test_a_part_given_as_the_model_is_named_with_its_flag(sd, lora, tmp_path):
    folder = sd("sd1").folder
    for path, words in [
        (tmp_path / "a.safetensors", "is a LoRA.*--lora-model-dir"),
        (folder / "vae/diffusion_pytorch_model.safetensors", "is a VAE.*--vae"),
        (folder / "text_encoder/model.safetensors", "is a text encoder.*--clip_l"),
    ]:
        with pytest.raises(sdrt.ModelError, match=words):
            sdrt.load(path)


def test_a_mistyped_or_dangling_part(sd, tmp_path):
    (tmp_path / "link.sft").symlink_to(tmp_path / "gone.sft")
    for name in ("nope.sft", "link.sft"):
        status, _, err = run_cli("-m", sd("sd1").folder, "--vae", tmp_path / name, "-o", tmp_path / "a.png")
        assert status == 1 and f"{name} for --vae" in err and not (tmp_path / "a.png").exists()


def test_every_path_may_be_unicode_in_any_locale(sd, lora, tmp_path):
    folder = tmp_path / "模型 é"
    folder.mkdir()
    sdrt.convert(sd("sd1").folder, folder / "模.gguf")
    (tmp_path / "a.safetensors").rename(folder / "墨.safetensors")
    Image.new("RGB", (16, 16), "red").save(folder / "入.png")
    flags = ["-m", folder / "模.gguf", "-i", folder / "入.png", "--lora-model-dir", folder, "-p", "猫 <lora:墨:1>"]
    command = [sys.executable, "-m", "sdrt", "generate", *flags, "--steps", "2", "-o", folder / "出.png"]
    subprocess.run(command, env={**os.environ, "LC_ALL": "C"}, check=True, capture_output=True)
    assert Image.open(folder / "出.png").info["parameters"].startswith("猫 <lora:墨:1>")


def test_ctrl_c_stops_a_run_on_the_cpu_between_kernels(cpu, interruptible):
    reached = []
    weight = sdrt.Weight(drawer(0)(512, 512) / 23)
    mark = sdrt.define_op("end_mark", lambda x: (x.shape, x.dtype))

    @sdrt.numpy_kernel("end_mark", mark)
    def note_the_end(x):
        reached.append(1)
        return x

    @sdrt.jit(device=cpu)
    def long(x):
        for _ in range(200):
            x = ops.tanh(ops.linear(x, weight))
        return mark(x)

    x = drawer(1)(2048, 512)
    wanted = np.asarray(long(x))
    runs = cpu.stats().eager_runs

    def interrupt():
        while cpu.counters.eager == runs:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        long(x)
    assert len(reached) == 1
    assert np.array_equal(long(x), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "call"),
    [
        ("sdrt.runtime.devices.store.chunks_of", 9),
        ("sdrt.lora.adapters._set_weight", 3),
        ("sdrt.runtime.schedule.Schedule.compute", 4),
        ("sdrt.families.base.Family.decode", 2),
    ],
)
def test_a_pipeline_works_after_an_interruption(place, call, sd, lora, tmp_path, monkeypatch):
    load = lambda: sdrt.load(sd("sd1").folder, "cpu", lora_model_dir=tmp_path)
    pipeline = load()
    real = pkgutil.resolve_name(place)
    calls = itertools.count(1)

    def interrupted(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(place, interrupted)
    with pytest.raises(KeyboardInterrupt):
        pipeline.generate("<lora:a:1>", **SMALL)
    for prompt in ("", "<lora:a:1>"):
        assert pipeline.generate(prompt, **SMALL)[0].tobytes() == load().generate(prompt, **SMALL)[0].tobytes()


@pytest.mark.parametrize(("fault", "status"), [(OSError(errno.ENOSPC, "No space left"), 1), (KeyboardInterrupt(), 130)])
def test_a_save_that_fails_keeps_what_is_written(fault, status, tiny_ddpm, tmp_path, monkeypatch):
    real = Path.write_bytes
    calls = itertools.count()

    def write(path, content):
        if next(calls) == 2:
            real(path, content[:40])
            raise fault
        real(path, content)

    (tmp_path / "2.png").write_bytes(b"older")
    monkeypatch.setattr(Path, "write_bytes", write)
    got, out, _ = run_cli("-m", tiny_ddpm, "--steps", 1, "-b", 4, "-o", tmp_path / "%d.png")
    assert (got, sorted(os.listdir(tmp_path)), out.count("seed")) == (status, ["0.png", "1.png", "2.png"], 2)
    assert Image.open(tmp_path / "1.png").load() and (tmp_path / "2.png").read_bytes() == b"older"


def test_threads_share_a_pipeline(sd, lora, tmp_path):
    pipeline = sdrt.load(sd("sd1").folder, "cpu", lora_model_dir=tmp_path)
    jobs = [("a <lora:a:1>", 16), ("b", 24), ("c <lora:a:-1>", 8)]
    settings = {"steps": 1, "height": 8, "batch_count": 3}

    def make(job):
        prompt, width = job
        return [picture.tobytes() for picture in pipeline.generate(prompt, width=width, **settings)]

    alone = list(map(make, jobs))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(make, jobs)) == alone

    streams = [pipeline.stream(prompt, width=width, **settings) for prompt, width in jobs]
    interleaved = [[] for _ in jobs]
    for one_of_each in zip(*streams, strict=True):
        for pictures, picture in zip(interleaved, one_of_each, strict=True):
            pictures.append(picture.tobytes())
    assert interleaved == alone


def test_processes_agree_on_the_tuners_winners(tmp_path):
    stored = "winners.store(str(i), sys.argv[1], 'abc') for i in range(300)"
    script = f"import sys; from sdrt.kernels import winners; print(*({stored}))"
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    children = [
        subprocess.Popen([sys.executable, "-c", script, x], env=environment, stdout=subprocess.PIPE) for x in "abc"
    ]
    assert len({child.communicate()[0] for child in children}) == 1
    assert len(os.listdir(tmp_path / "sdrt/tuning")) == 300


COMPILING = """
import subprocess, sys, time, types
from sdrt import cli
from sdrt.kernels import tuner

def make():
    assembler = subprocess.Popen(["sleep", "2"])
    print("started", flush=True)
    print("assembler", assembler.wait(), flush=True)
    time.sleep(600)

def run(_):
    autotuner = tuner.Autotuner(None, (), [tuner.Candidate("slow", make)])
    autotuner._key = "key"
    with tuner.compiling_ahead([autotuner]):
        try:
            time.sleep(600)
        finally:
            time.sleep(3)  # for the assembler to report

cli.make_parser = lambda: types.SimpleNamespace(parse_args=lambda _: types.SimpleNamespace(verbose=False, run=run))
sys.exit(cli.main())
"""


def test_ctrl_c_spares_the_assembler_and_does_not_wait_for_compiling():
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-c", COMPILING]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=restore)
    try:
        assert child.stdout.readline() == "started\n"
        time.sleep(0.2)
        os.killpg(child.pid, signal.SIGINT)  # as a terminal does
        assert (child.communicate(timeout=60)[0], child.returncode) == ("assembler 0\n", 130)
    finally:
        child.kill()


@pytest.mark.parametrize("name", ["*.cubin", "__grp__*", "combine.json"])
def test_a_damaged_compiled_kernel_is_compiled_again(name, tmp_path, monkeypatch):
    from sdrt.kernels.gpu.attention import combine

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SDRT_KERNEL_CACHE", os.devnull)
    monkeypatch.setattr(compiling, "_read_or_compiled", compiling._read_or_compiled.__wrapped__)
    kinds = [("parts", "*fp32"), ("log_sum_exp", "*fp32"), ("out", "*fp32"), ("count", "i32")]
    parameters = [*kinds, *((constant, "constexpr", 16) for constant in ("E", "BLOCK_E", "PARTS"))]
    request = combine, tuple(compiling.Parameter(*each) for each in parameters), "sm_90", 1, 1
    wanted = compiling.compile_for(*request)
    [entry] = tmp_path.glob(f"*/{name}")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiling.compile_for(*request) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("form", ["folder", "gguf", "pickled"])
def test_damaged_models_work_or_are_refused(form, tiny_ddpm, tmp_path):
    model = {"folder": tiny_ddpm, "gguf": tmp_path / "m.gguf", "pickled": tmp_path / "pickled"}[form]
    if form == "gguf":
        sdrt.convert(tiny_ddpm, model, "q8_0")
    elif form == "pickled":
        [weights] = shutil.copytree(tiny_ddpm, model).rglob("*.safetensors")
        torch.save(safetensors.torch.load_file(weights), weights.with_suffix(".bin"))
        weights.unlink()
    assert 5 < fuzz_files.fuzz(model, 0, 60) < 60


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("unet/config.json", {"layers_per_block": 100000}, "far more layers"),
        ("unet/config.json", {"norm_eps": "small"}, "cannot have 'small' as norm_eps"),
        ("scheduler/scheduler_config.json", {"num_train_timesteps": 10**10}, "num_train_timesteps"),
    ],
)
def test_a_configuration_cannot_ask_for_endless_work(file, changes, words, tiny_ddpm, tmp_path):
    path = shutil.copytree(tiny_ddpm, tmp_path / "m") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(sdrt.ModelError, match=words):
        sdrt.load(tmp_path / "m")


def test_a_header_cannot_either(tmp_path):
    for kind, count, words in [(8, 5_000_000, "over 4,000,000 items"), (0, 200_000_000, "over 100,000,000 bytes")]:
        path = tmp_path / "m.gguf"
        path.write_bytes(b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, kind, count))
        os.truncate(path, 1 << 28)
        with pytest.raises(sdrt.ModelError, match=words):
            sdrt.load_weights(path)
    with zipfile.ZipFile(tmp_path / "m.ckpt", "w") as archive:
        archive.writestr("m/data.pkl", pickle.EMPTY_DICT + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f" + pickle.STOP)
    with pytest.raises(sdrt.ModelError, match="out of bounds"):
        sdrt.load_weights(tmp_path / "m.ckpt")
    os.mkfifo(tmp_path / "pipe.gguf")
    with pytest.raises(sdrt.ModelError, match="not an ordinary file"):
        sdrt.load(tmp_path / "pipe.gguf")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"width": 16000, "height": 16000}, "pixels"),
        ({"prompt": "a" * 50_001}, "characters"),
        ({"steps": 1001}, "steps"),
    ],
)
def test_limits(settings, words, tiny_ddpm):
    with pytest.raises(sdrt.SettingError, match=words):
        sdrt.load(tiny_ddpm).generate(**settings)
