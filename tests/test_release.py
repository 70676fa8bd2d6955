"""What commit cb94898 promised: its documented interface, the files that it wrote, and its pictures.

The lists here and in data/release are frozen. They are never brought up to date with later docs or code.
"""

import argparse
import ast
import inspect
import json
import operator
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import release_pictures
import serving
from helpers import psnr, run_cli
from PIL import Image
from release_pictures import FOLDER, model_file, picture_file

import sdrt

TINY = {"width": 16, "height": 16, "steps": 2}


def frozen_lines(name):
    return [line for line in (FOLDER / name).read_text().splitlines() if not line.startswith("#")]


def assert_pinned(picture, name):
    """CPU variants differ in the last bit of a sum. That can tip a pixel's rounding, or an 8-bit activation's."""
    least = 50 if name.split(".")[0] in release_pictures.QUANTISED else 72
    assert psnr(picture, Image.open(picture_file(name))) > least


@pytest.mark.parametrize("name", release_pictures.NAMES)
def test_a_converted_model_makes_its_pinned_picture(name, caplog):
    assert_pinned(release_pictures.make(name), name)
    assert "tensor" not in caplog.text  # every one of them is still known


def test_converted_models_keep_their_families():
    families = {"ddpm": "ddpm", "sd1": "sd1", "sd2": "sd2", "sdxl": "sdxl", "moss-image": "moss-image"}
    families |= {"flux1-dev": "flux1", "flux2-klein": "flux2-klein", "z-image": "z-image"}
    assert {model: sdrt.load(model_file(model), "cpu").family for model in families} == families


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_a_picture_record_opens_whole(suffix, monkeypatch):
    monkeypatch.chdir(FOLDER)
    status, out, _ = run_cli("inspect", f"record.{suffix}")
    [command] = [shlex.split(line) for line in out.splitlines() if line.startswith("sdrt generate")]
    assert status == 0 and dict(zip(command[2::2], command[3::2], strict=True)) == release_pictures.RECORDED


def test_a_half_finished_batch_makes_only_what_is_missing(tmp_path, monkeypatch):
    shutil.copytree(FOLDER / "batch", tmp_path / "batch")
    for name in ("prompts.csv", "sd1.gguf", "photo.png", "ink.safetensors"):
        shutil.copy(FOLDER / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    command = ["batch", "prompts.csv", "-m", "sd1.gguf", "-o", "batch", *release_pictures.BATCH_FLAGS]

    def pictures():
        return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in tmp_path.glob("batch/*.png")}

    finished = pictures()
    status, out, _ = run_cli(*command)
    assert status == 0 and "2 made, 3 there already" in out
    assert len(pictures()) == 5 and pictures().items() > finished.items()
    assert_pinned(Image.open("batch/plain.png"), "sd1.plain")
    assert "0 made, 5 there already" in run_cli(*command)[1]


def test_the_example_of_a_new_family_runs():
    result = subprocess.run([sys.executable, FOLDER / "new_family.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("pixel-flow") and "Steps: 8, Sampler: Euler" in result.stdout


def check_call(today, parameters):
    """Bind the shortest call that `parameters` allow, the longest, and the one with the most keywords."""
    then = ast.parse(f"def then({parameters}): pass").body[0].args
    positional = [each.arg for each in then.posonlyargs + then.args]
    keywords = {each.arg: None for each in then.kwonlyargs}
    today.bind(*positional[: len(positional) - len(then.defaults)])
    today.bind(*positional, *["more"] * bool(then.vararg), **keywords)
    today.bind(*then.posonlyargs, **{each.arg: None for each in then.args}, **keywords)
    named = [each.arg for each in then.args]
    assert list(today.parameters)[len(then.posonlyargs) : len(positional)] == named


def test_documented_names_take_their_arguments():
    broken = {}
    for line in frozen_lines("names.txt"):
        path, bracket, parameters = line.removesuffix(")").partition("(")
        try:
            assert path.split(".")[0] in sdrt.__all__
            found = operator.attrgetter(path)(sdrt)
            if bracket:
                check_call(inspect.signature(found), parameters)
        except (AssertionError, AttributeError, TypeError) as error:
            broken[line] = error
    assert not broken


def test_documented_errors_keep_their_parents():
    parents = dict.fromkeys(["SettingError", "ModelError", "DeviceError", "GraphError"], "SdrtError")
    parents |= {"KernelError": "SdrtError", "GgmlError": "SdrtError", "OutOfMemoryError": "DeviceError"}
    parents |= {"ShapeError": "GraphError", "DTypeError": "GraphError"}
    for name, parent in parents.items():
        assert issubclass(getattr(sdrt, name), getattr(sdrt, parent))


def test_documented_options_of_a_pipeline(tmp_path):
    options = {"type": "f32", "attention": "exact", "stock": False, "disable": ["cpu.rows"], "capture": False}
    options |= {"max_vram": 64, "max_ram": 64, "lora_model_dir": FOLDER, "embd_dir": tmp_path}
    steps, previews = [], []
    with sdrt.load(model_file("sd1"), device={"te": "cpu", "vae": "cpu", "diffusion": ["cpu"]}, **options) as pipe:
        assert (pipe.name, pipe.device.kind) == ("sd1", "cpu")
        assert "vae" in str(pipe.plan("a kite", **TINY)).lower()
        watchers = {"progress": lambda *both: steps.append(both), "preview": previews.append}
        pictures = list(pipe.stream("a kite", seed=1, batch_count=2, sampler_rng="cpu", **TINY, **watchers))
    assert [picture.info["seed"] for picture in pictures] == [1, 2]
    assert steps[-1] == (4, 4) and isinstance(previews[0], Image.Image)
    sdrt.save(pictures[0], tmp_path / "a.png")
    chunks = Image.open(tmp_path / "a.png").text
    assert chunks["parameters"].startswith("a kite\n") and json.loads(chunks["sdrt"])["arguments"]["seed"] == 1


def test_documented_values_of_settings(tmp_path):
    choices = {
        "sampling_method": "euler euler_a heun dpm2 dpm++2m dpm++2s_a dpm++2m_sde lcm ddim_trailing",
        "scheduler": "discrete karras exponential simple sgm_uniform trailing lcm flow flux flux2 moss",
        "rng": "cuda std_default cpu",
    }
    pipe = sdrt.load(model_file("moss-image"), "cpu")
    for name, values in choices.items():
        for value in values.split():
            assert pipe.generate("a kite", cfg_scale=1, **TINY, **{name: value})[0].size == (16, 16)
    for stored in "f32 f16 bf16 int8 fp8 q8_0 q6_K q5_K q5_1 q5_0 q4_K q4_1 q4_0 q3_K q2_K".split():  # noqa: SIM905
        assert sdrt.load(model_file("ddpm"), "cpu", type=stored).family == "ddpm"


def test_the_catalogue_keeps_its_names():
    names = """ddpm-cifar10 flux1-dev flux1-schnell flux2-klein-4b flux2-klein-9b lcm-dreamshaper moss-image
        moss-image-base sd-1.5 sd-1.5-inpainting sd-2.1 sd-2.1-base sd-turbo sdxl sdxl-inpainting sdxl-turbo z-image
        z-image-turbo"""
    assert set(names.split()) <= set(run_cli("generate", "--help")[1].split())


def test_documented_members_of_a_traced_function():
    run = sdrt.jit(lambda x: sdrt.ops.relu(x) ** 2, device="cpu")
    x = np.array([[-1, 2]], np.float32)
    assert np.from_dlpack(run(x)).tolist() == [[0, 4]]
    plan = run.explain(x)
    assert all(hasattr(plan, name) for name in ("refusals", "fallbacks", "splits", "workspace_bytes"))
    assert hasattr(plan.steps[0], "kernel") and "relu" in plan.listing() and "digraph" in plan.graphviz()
    assert [step for step, seconds in run.profile(x)] == list(plan.steps)


def test_documented_commands_are_understood(monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments):
        parse(*arguments)
        raise SystemExit("understood")

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for line in frozen_lines("commands.txt"):
        status, _, err = run_cli(*shlex.split(line))
        assert status == "understood", f"{line}\n{err}"


def test_the_command_line_makes_a_pinned_picture(tmp_path):
    flags = ["-p", "a red kite", "-n", "fog", "--cfg-scale", 3, "-s", 3, "--rng", "cpu", "-W", 48, "-H", 32]
    flags += ["--steps", 3, "--sampling-method", "euler", "--scheduler", "discrete", "--device", "cpu"]
    assert run_cli("generate", "-m", model_file("sd1"), *flags, "-o", tmp_path / "kite.png")[0] == 0
    assert_pinned(Image.open(tmp_path / "kite.png"), "sd1.guided")


@pytest.fixture(scope="module")
def client():
    with serving.server("-m", model_file("sd1"), "--lora-model-dir", FOLDER) as client:
        yield client


def test_documented_routes_of_openai(client):
    assert client.get("/v1/models").json()["data"][0]["id"] == "sd1"
    fields = {"prompt": "a red kite", "n": 1, "size": "48x32", "model": "dall-e-2", "output_format": "png"}
    fields |= {"response_format": "b64_json", "seed": 3, "cfg_scale": 1, "sampling_method": "euler"}
    fields |= {"scheduler": "discrete"}
    [made] = client.post("/v1/images/generations", json=fields | {"steps": 3}).json()["data"]
    assert_pinned(serving.picture(made["b64_json"]), "sd1.plain")
    fields |= {"steps": 4, "strength": 0.5, "response_format": "url"}
    photo = {"image": (FOLDER / "photo.png").read_bytes()}
    [made] = client.post("/v1/images/edits", data=fields, files=photo).json()["data"]
    assert_pinned(serving.picture(made["url"].removeprefix("data:image/png;base64,")), "sd1.redrawn")


def test_documented_routes_of_a1111(client):
    fields = {"prompt": "a red kite", "negative_prompt": "", "seed": 3, "steps": 3, "cfg_scale": 1, "width": 48}
    fields |= {"height": 32, "sampler_name": "Euler", "scheduler": "discrete", "batch_size": 1, "n_iter": 1}
    fields |= {"distilled_cfg_scale": 3.5, "clip_skip": 1, "force_task_id": "mine"}
    fields |= {"override_settings": {"sd_model_checkpoint": "sd1", "CLIP_stop_at_last_layers": 1}}
    [made] = client.post("/sdapi/v1/txt2img", json=fields).json()["images"]
    assert_pinned(serving.picture(made), "sd1.plain")
    fields |= {"init_images": [serving.base64_of(FOLDER / "photo.png")], "denoising_strength": 0.5, "steps": 4}
    [made] = client.post("/sdapi/v1/img2img", json=fields | {"mask": None, "inpainting_mask_invert": 0}).json()[
        "images"
    ]
    assert_pinned(serving.picture(made), "sd1.redrawn")

    assert client.get("/sdapi/v1/progress?id_task=mine&skip_current_image=true").json()["progress"] == 0
    assert client.post("/sdapi/v1/interrupt").status_code == 200
    assert client.post("/sdapi/v1/options", json={"sd_model_checkpoint": "sd1"}).status_code == 200
    assert client.get("/sdapi/v1/options").json()["sd_model_checkpoint"] == "sd1"
    for name in ("sd-models", "loras", "samplers", "schedulers", "upscalers", "latent-upscale-modes", "sd-vae"):
        assert isinstance(client.get(f"/sdapi/v1/{name}").json(), list)
    missing = client.get("/sdapi/v1/nothing")
    assert missing.status_code == 404 and missing.json()["error"]["message"] == missing.json()["detail"]
    assert "<html" in client.get("/").text
