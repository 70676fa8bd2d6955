"""A ComfyUI or A1111 tree: everything in it is found by name, from the command line, Python, batches and the server."""

import json
import shutil

import control_miniatures as controls
import diffusers
import flow_files
import numpy as np
import pytest
import sd_miniatures as mini
import serving
import torch
import upscalers
from helpers import psnr, run_cli
from PIL import Image
from release_pictures import FOLDER
from safetensors.torch import load_file, save_file
from serving import base64_of, picture

import sdrt

SMALL = {"prompt": "a kite", "width": 32, "height": 32, "steps": 2, "seed": 1, "cfg_scale": 1}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", value)]
HINT = mini.photograph(1)
A1111_NAMES = {"checkpoints": "Stable-diffusion", "vae": "VAE", "upscale_models": "ESRGAN", "controlnet": "ControlNet"}


@pytest.fixture(scope="module")
def comfy(sd, flow, tmp_path_factory):
    root = tmp_path_factory.mktemp("ComfyUI")
    models, unet = root / "models", sd("sd1").pipeline.unet
    for (
        name
    ) in "checkpoints diffusion_models text_encoders vae vae_approx loras embeddings controlnet upscale_models".split():  # noqa: SIM905
        (models / name).mkdir(parents=True)
    (models / "checkpoints/linked").symlink_to(elsewhere := tmp_path_factory.mktemp("disk"))
    parts = mini.single_file_parts("sd1", sd("sd1").pipeline)
    save_file(mini.joined(parts), elsewhere / "Dreamy.safetensors")
    (models / "checkpoints/folder").symlink_to(sd("sdxl").folder)
    other_vae = {name: (x * 1.1).contiguous() for name, x in parts["first_stage_model."].items()}
    save_file(other_vae, models / "vae/vae-ft-mse-840000.safetensors")
    save_file(other_vae, models / "checkpoints/Dreamy.vae.safetensors")
    save_file(controls.control_net(unet).state_dict(), models / "controlnet/canny.safetensors")
    torch.save(upscalers.random_state("compact", upscale=2), models / "upscale_models/RealESRGAN_x4plus.pth")
    torch.save(diffusers.AutoencoderTiny().decoder.layers.state_dict(), models / "vae_approx/taesd_decoder.pth")
    layer = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_v"
    lora = {f"{layer}.lora_down.weight": torch.ones(2, 32) / 9, f"{layer}.lora_up.weight": torch.ones(128, 2)}
    save_file(lora, models / "loras/ink.safetensors")
    shutil.copy(FOLDER / "ink.safetensors", models / "checkpoints/astray.safetensors")
    save_file({"emb_params": torch.ones(2, 32)}, models / "embeddings/sparkle.safetensors")

    for family in ("flux1", "z-image"):
        denoiser, apart = flow_files.single_files(family, flow(family).pipeline, tmp_path_factory.mktemp("apart"))
        shutil.copy(
            denoiser, models / "diffusion_models" / ("flux-dev.safetensors" if family == "flux1" else denoiser.name)
        )
        for flag in apart.keys() & {"clip_l", "t5xxl"}:
            shutil.copy(apart[flag], models / "text_encoders")
        if family == "flux1":
            shutil.copy(apart["vae"], models / "vae/ae.safetensors")
            (root / "tokenizer").symlink_to(apart["tokenizer"])
    same_shapes = {name: x.double() * 2 for name, x in load_file(models / "vae/ae.safetensors").items()}
    save_file({name: x.float() for name, x in same_shapes.items()}, models / "vae/sd3_vae.safetensors", {"a": "b" * 99})
    return root


@pytest.fixture
def configured(comfy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sdrt").mkdir()
    (path := tmp_path / "sdrt/config.toml").write_text(f"\ufeffmodels_dir = ['{comfy}', '/no/such/disk']\r\n")
    return path


def test_everything_is_found_by_name_and_found_again_from_the_record(comfy, configured):
    models = comfy / "models"
    names = ["-m", "dreamy", "--vae", "vae-ft-mse-840000", "--control-net", "canny", "--taesd", "taesd_decoder"]
    names += ["--upscale-model", "RealESRGAN_x4plus", "--hires", "--hires-upscaler", "R-ESRGAN 4x+"]
    HINT.save("hint.png")
    flags = [*FLAGS, "-p", "a sparkle<lora:ink:1>", "--control-image", "hint.png"]
    assert run_cli(*names, *flags, "-o", "a.png")[0] == 0

    paths = {"vae": "vae/vae-ft-mse-840000.safetensors", "control_net": "controlnet/canny.safetensors"}
    paths |= {"taesd": "vae_approx/taesd_decoder.pth", "upscale_model": "upscale_models/RealESRGAN_x4plus.pth"}
    paths |= {"lora_model_dir": "loras", "embd_dir": "embeddings"}
    model = models / "checkpoints/linked/Dreamy.safetensors"
    pipeline = sdrt.load(model, models_dir=[], **{name: models / path for name, path in paths.items()})
    settings = {"prompt": "a sparkle<lora:ink:1>", "hires": True, "hires_upscaler": "RealESRGAN_x4plus"}
    assert np.array_equal(Image.open("a.png"), pipeline.generate(**SMALL | settings, control_image=HINT)[0])

    assert run_cli("inspect", "a.png")[2] == "" and run_cli("--from", "a.png", "-o", "b.png")[0] == 0
    assert Image.open("a.png").tobytes() == Image.open("b.png").tobytes()
    assert str(comfy) not in str(Image.open("a.png").info)


def test_a1111s_tree(comfy, tmp_path):
    (tmp_path / "models").mkdir()
    for ours, theirs in (A1111_NAMES | {"loras": "Lora", "embeddings": "../embeddings"}).items():
        (tmp_path / "models" / theirs).symlink_to(comfy / "models" / ours)
    for root in (tmp_path, tmp_path / "models"):
        pipeline = sdrt.load("linked/Dreamy", models_dir=root, control_net="canny", upscale_model="realesrgan_x4plus")
        assert len(pipeline.checker()({"prompt": "sparkle <lora:ink>", "control_image": HINT}).files) == 4


def test_a_bare_denoiser_finds_its_parts_and_says_which(comfy, flow, caplog):
    caplog.set_level("INFO", "sdrt")
    made = flow("flux1").ours(model="flux-dev", load={"models_dir": comfy, "tokenizer": comfy / "tokenizer"})
    assert psnr(made, flow("flux1").reference()) > 50
    assert all(f"--{x}" in caplog.text for x in ("clip_l", "t5xxl")) and "vae/ae.safetensors" in caplog.text
    assert json.loads(made.info["sdrt"])["arguments"]["vae"] == "ae.safetensors"
    with pytest.raises(sdrt.ModelError, match="it has no text_encoder; give one with --llm"):
        sdrt.load("z_image_turbo", models_dir=comfy)


def test_the_listing(configured):
    status, out, _ = run_cli("models")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}
    assert status == 0 and rows["linked/Dreamy"][0] == "sd1" and rows["folder"][0] == "sdxl"
    assert rows["flux-dev"][3:] == [] and rows["z_image_turbo"][3:] == ["--llm"]
    assert [rows[name][0] for name in ("ae", "ink", "canny", "sparkle")] == ["VAE", "LoRA", "ControlNet", "embedding"]
    assert not {"astray", "Dreamy.vae"} & rows.keys()
    assert rows["sdxl"][:3] == ["sdxl", "6.5", "GiB"]


@pytest.mark.parametrize("text", ["models_dir = ", "model_dir = 'a'", "models_dir = 5", 'models_dir = "C:\\Users"'])
def test_a_bad_configuration_is_named(text, configured):
    configured.write_text(text)
    status, _, err = run_cli("-m", "dreamy")
    assert status == 2 and "config.toml" in err and "such as: models_dir" in err


def test_a_batch_steers_row_by_row_and_notices_another_control_net(comfy, configured, tmp_path):
    HINT.save("hint.png")
    shutil.copy(comfy / "models/controlnet/canny.safetensors", "mine.safetensors")
    (tmp_path / "p.csv").write_text(
        "name,prompt,control_image,control_strength,variation_strength\n"
        'a,a kite,hint.png|hint.png,"0.5,1",\nb,a kite,,,0.5\n'
    )
    flags = ["batch", "p.csv", "-o", "out", "-m", "dreamy", "--control-net", "mine.safetensors", *FLAGS[2:]]
    assert run_cli(*flags)[1].startswith("2 made")
    pipeline = sdrt.load("dreamy", control_net="canny")
    assert np.array_equal(
        Image.open("out/a.png"), pipeline.generate(**SMALL, control_image=[HINT] * 2, control_strength=[0.5, 1])[0]
    )
    assert np.array_equal(Image.open("out/b.png"), pipeline.generate(**SMALL, variation_strength=0.5)[0])
    assert run_cli(*flags)[1].startswith("0 made")
    save_file({name: x * 1.01 for name, x in load_file("mine.safetensors").items()}, "new.safetensors")
    shutil.move("new.safetensors", "mine.safetensors")
    assert run_cli(*flags)[1].startswith("1 made")


@pytest.mark.slow
def test_the_server(comfy):
    local = lambda load={}, **settings: sdrt.load("dreamy", models_dir=comfy, **load).generate(**SMALL | settings)[0]
    with serving.server("-m", "dreamy", "--models-dir", comfy, *FLAGS[2:]) as client:
        names = lambda route, key="model_name": [each[key] for each in client.get(f"/sdapi/v1/{route}").json()]
        assert names("sd-models") == ["dreamy", "flux-dev", "folder", "linked/Dreamy", "z_image_turbo"]
        assert "ae" in names("sd-vae") and "RealESRGAN_x4plus" in names("upscalers", "name")
        assert names("loras", "name") == ["ink"] and client.get("/controlnet/model_list").json()["model_list"] == [
            "canny"
        ]

        def made(route="/sdapi/v1/txt2img", **fields):
            reply = client.post(route, json={"prompt": "a kite", **fields})
            assert reply.status_code == 200 and not reply.json()["ignored"], reply.text[:500]
            return picture(reply.json()["images"][0] if "sdapi" in route else reply.json()["data"][0]["b64_json"])

        assert np.array_equal(made(), local()) and made(width=16).size == (16, 32)
        vae = "vae-ft-mse-840000.safetensors"
        assert np.array_equal(made(override_settings={"sd_vae": vae}), local({"vae": vae}))
        assert np.array_equal(
            made(enable_hr=True, hr_upscaler="R-ESRGAN 4x+"), local(hires=True, hires_upscaler="R-ESRGAN 4x+")
        )

        unit = {"image": base64_of(HINT), "model": "canny [d14c016b]", "module": "canny", "weight": 0.7}
        unit |= {"guidance_end": 0.5, "threshold_a": 30, "threshold_b": 60, "control_mode": "Balanced"}
        steered = {"control_strength": 0.7, "control_end": 0.5, "canny": True, "canny_thresholds": [30, 60]}
        want = local({"control_net": "canny"}, control_image=HINT, **steered)
        assert (
            np.array_equal(made(alwayson_scripts={"controlnet": {"args": [unit]}}), want) and psnr(want, local()) < 45
        )
        own = {"control_image": base64_of(HINT), "control_model": "canny", **steered}
        assert np.array_equal(made("/v1/images/generations", **own), want)
        for change in (
            {"module": "depth_midas"},
            {"control_mode": 2},
            {"model": str(comfy / "models/controlnet/canny")},
        ):
            reply = client.post(
                "/sdapi/v1/txt2img", json={"alwayson_scripts": {"ControlNet": {"args": [unit | change]}}}
            )
            assert reply.status_code == 400, change

        body = {"image": base64_of(HINT), "upscaler_1": "RealESRGAN_x4plus", "upscaling_resize": 2}
        enlarged = picture(client.post("/sdapi/v1/extra-single-image", json=body).json()["image"])
        assert np.array_equal(enlarged, sdrt.load_upscaler("RealESRGAN_x4plus", models_dir=comfy).upscale(HINT))
