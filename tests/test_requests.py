"""The names and values of settings, what is recorded of them, and checking them before any work."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import sd_miniatures as mini
from helpers import run_cli
from PIL import Image
from release_pictures import model_file

import sdrt
from sdrt.declarations import checking
from sdrt.declarations.settings import SETTINGS
from sdrt.pictures import inputs
from sdrt.pipeline import recording

SMALL = {"width": 16, "height": 16, "steps": 1}


@pytest.fixture(scope="module")
def pipeline():
    return sdrt.load(model_file("sd1"), "cpu")


def record_of(picture):
    return json.loads(picture.info["sdrt"])["arguments"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("num_inference_steps", "Write steps"),
        ("guidance_scale", "Write cfg_scale"),
        ("sead", "Write seed"),
        ("negativePrompt", "Write negative_prompt"),
        ("image", "Write init_img"),
        ("mask_image", "Write mask"),
        ("size", "width and height"),
        ("lora", "Write loras"),
        ("colour", "the settings are prompt"),
    ],
)
def test_another_name_is_refused_with_ours(name, advice, pipeline):
    with pytest.raises(sdrt.SettingError, match=advice):
        pipeline.generate(**{name: 1})


def test_advice_uses_the_names_of_the_caller_and_leaves_its_own_alone():
    with pytest.raises(sdrt.SettingError, match="Write denoising_strength"):
        checking.refuse_misspelt("strength", ["steps", "denoising_strength"])
    for name in ("notes", "id", "steps"):
        assert checking.refuse_misspelt(name, SETTINGS) is None
    with pytest.raises(sdrt.SettingError, match="Write type"):
        sdrt.load("never-opened", torch_dtype="f16")


@pytest.mark.parametrize(
    ("flag", "ours"), [("--num-inference-steps", "--steps"), ("--cfg_scale", "--cfg-scale"), ("--clip-l", "--clip_l")]
)
def test_another_flag_is_refused_with_ours(flag, ours):
    status, _, err = run_cli("generate", "-m", "never-opened", flag, 4)
    assert status == 2
    assert f"Write {ours}." in err


def test_a_cfg_scale_of_zero_is_no_guidance(pipeline):
    zero, one = (pipeline.generate("a kite", cfg_scale=scale, **SMALL)[0] for scale in (0, 1))
    assert zero.tobytes() == one.tobytes()
    assert zero.info == one.info


@pytest.mark.parametrize(
    "idle", [{"negative_prompt": "fog"}, {"strength": 0.5}, {"guidance": 2}, {"flow_shift": 2}, {"sampler_rng": "cpu"}]
)
def test_an_idle_setting_gets_a_notice_and_is_not_recorded(idle, pipeline, caplog):
    [plain] = pipeline.generate(cfg_scale=1, sampling_method="euler", **SMALL)
    assert "no effect" not in caplog.text
    [picture] = pipeline.generate(cfg_scale=1, sampling_method="euler", **SMALL, **idle)
    assert f"{next(iter(idle))} has no effect" in caplog.text
    assert (picture.tobytes(), picture.info) == (plain.tobytes(), plain.info)


def test_a_model_without_text_records_no_prompt(tiny_ddpm, caplog):
    [picture] = sdrt.load(tiny_ddpm, "cpu").generate("a kite", cfg_scale=3, steps=1)
    assert "prompt has no effect" in caplog.text
    assert "kite" not in str(picture.info)
    assert "cfg_scale" not in record_of(picture)


def test_a_checker_finds_faults_without_running_a_network(pipeline, tiny_ddpm, cpu):
    check, before = pipeline.checker(), cpu.stats()
    assert check({"prompt": "a kite", "width": 30}).settings.width == 32
    for asked, words in [({"clip_skip": 50}, "at most"), ({"prompt": "<lora:absent:1>"}, "absent")]:
        with pytest.raises(sdrt.SdrtError, match=words):
            check(asked)
    with pytest.raises(sdrt.SettingError, match="no input picture"):
        sdrt.load(tiny_ddpm, "cpu").checker()({"init_img": mini.photograph(0)})
    assert cpu.stats().eager_runs == before.eager_runs


def test_a_photo_is_read_once_until_it_changes(pipeline, tmp_path, monkeypatch):
    reads, read_picture = [], inputs.read_picture
    monkeypatch.setattr(inputs, "read_picture", lambda path, x: reads.append(path.name) or read_picture(path, x))
    for i, name in enumerate(["a.png", "b.png"]):
        mini.photograph(i).save(tmp_path / name)
    check = pipeline.checker()
    digests = [check({"init_img": tmp_path / name}).inputs.picture.tobytes() for name in ["a.png", "b.png"] * 3]
    assert reads == ["a.png", "b.png"]
    mini.photograph(2).save(tmp_path / "a.png")
    assert check({"init_img": tmp_path / "a.png"}).inputs.picture.tobytes() not in digests
    for seed in range(2):
        pipeline.generate(init_img=tmp_path / "b.png", seed=seed, **SMALL)
    assert reads == ["a.png", "b.png", "a.png", "b.png"]


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_a_picture_records_names_and_inspect_says_which_files_to_give(suffix, sd, tmp_path, monkeypatch):
    from test_lora import kohya_lora, save

    private = tmp_path / "alice"
    (private / "loras").mkdir(parents=True)
    shutil.copytree(sd("sd1").folder, private / "mine")
    shutil.copytree(sd("sd1").folder / "vae", private / "my-vae")
    save(private / "loras/ink.safetensors", kohya_lora(sd("sd1").pipeline, only="mid_block.attentions.0.proj_in"))
    for name in ("photo.png", "mask.png"):
        Image.new("L", (16, 16), 200).save(private / name)
    names = {"--model": "mine", "--vae": "my-vae", "--lora-model-dir": "loras"}
    names |= {"--init-img": "photo.png", "--mask": "mask.png"}
    flags = [word for flag, name in names.items() for word in (flag, private / name)]
    made = tmp_path / f"a.{suffix}"
    assert run_cli("generate", *flags, "--embd-dir", private, "-p", "<lora:ink:1>", "--steps", 1, "-o", made)[0] == 0
    assert b"alice" not in made.read_bytes().replace(b"\0", b"")

    _, command, notes = run_cli("inspect", made)
    for flag, name in names.items():
        assert f"{flag} {name} " in command
        assert f"{name!r} is not in this folder; give its path with {flag}\n" in notes
    monkeypatch.chdir(private)
    assert run_cli("inspect", made)[1:] == (command, "")


def test_the_name_of_a_model_finds_that_model_and_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    folders = {
        "hub/models--some-one--a--b/snapshots/0123": "some-one/a--b",
        "runs/sdxl": "./sdxl",
        "runs/final/": "final",
    }
    for folder in folders:
        os.makedirs(folder)
    for model, name in {**folders, "sdxl": "sdxl", "owner/name": "owner/name"}.items():
        assert recording.model_name(model, "some-one/a--b" * ("hub" in model)) == name
    assert recording.folder_name(tmp_path / "alice") == "~"


_FORKING = """
import os, signal, sys, threading, sdrt

def in_child():
    if not (pid := os.fork()):
        signal.alarm(60)
        try:
            print(pipeline.generate(steps=1)[0].tobytes() == want, flush=True)
        except sdrt.DeviceError as error:
            print(error, flush=True)
        os._exit(0)
    os.waitpid(pid, 0)

sdrt.device("cpu").set_threads(2)
pipeline = sdrt.load(sys.argv[1], "cpu")
want = pipeline.generate(steps=1)[0].tobytes()
in_child()
print(pipeline.generate(steps=1)[0].tobytes() == want, flush=True)

meeting = threading.Barrier(2)
settings = {"steps": 1, "progress": lambda *_: (meeting.wait(), meeting.wait())}
threading.Thread(target=pipeline.generate, kwargs=settings).start()
meeting.wait()
in_child()
meeting.wait()
"""


def test_a_forked_child_generates_or_is_told_to_spawn(tiny_ddpm):
    result = subprocess.run([sys.executable, "-c", _FORKING, tiny_ddpm], capture_output=True, text=True, check=True)
    child, parent, busy_child = result.stdout.splitlines()
    assert (child, parent) == ("True", "True")
    assert "spawn" in busy_child
