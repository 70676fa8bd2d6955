"""`sdrt serve`, as its clients call it."""

import base64
import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import serving
from crowd import crowd
from helpers import run_cli
from PIL import Image
from serving import picture, png, until
from test_lora import kohya_lora, save

import sdrt

KEY, SMALL = "sesame", {"width": 16, "height": 16, "steps": 2}
LONG = {"width": 64, "height": 64, "steps": 1000, "batch_size": 8}
A1111 = "/sdapi/v1/"


@pytest.fixture(scope="module")
def folders(sd, tiny_ddpm, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    shutil.copytree(sd("sd1").folder, root / "first")
    (root / "loras/sub").mkdir(parents=True)
    sdrt.convert(tiny_ddpm, root / "models/second.gguf")
    (root / "models/broken.safetensors").write_text("<html>")
    for name in ("loras/sub/ink", "outside"):
        save(root / f"{name}.safetensors", kohya_lora(sd("sd1").pipeline, only="mid_block"))
    return root


@pytest.fixture(scope="module")
def running(folders):
    flags = ["-m", folders / "first", "--models-dir", folders / "models", "--lora-model-dir", folders / "loras"]
    flags += ["--api-key", KEY, "--allow-host", "box.example", "--allow-origin", "https://chat.example"]
    with serving.server(*flags, "--max-queue", 2, "--diffusion-fa") as client:
        client.headers["Authorization"] = f"Bearer {KEY}"
        yield client


@pytest.fixture
def client(running):
    yield running
    assert running.post(A1111 + "options", json={"sd_model_checkpoint": "first"}).status_code == 200


@pytest.fixture
def theirs(client):
    return serving.openai_client(client, KEY, max_retries=0)


@pytest.fixture
def local(folders):
    pipeline = sdrt.load(folders / "first", "cpu", lora_model_dir=folders / "loras")
    return lambda *prompt, **settings: pipeline.generate(*prompt, **{**SMALL, **settings})[0].tobytes()


def state(client):
    return client.get(A1111 + "progress").json()["state"]


@pytest.mark.slow
def test_the_openai_package(theirs, local):
    assert [model.id for model in theirs.models.list()] == ["first", "broken", "second"]
    make = lambda prompt="a kite", **extra: (
        theirs.images.generate(prompt=prompt, size="16x16", n=2, extra_body={"steps": 2, **extra}).data
    )
    first, second = make("a kite <lora:sub/ink:0.5>", seed=5)
    assert picture(first.b64_json).tobytes() == local("a kite <lora:sub/ink:0.5>", seed=5) != local("a kite", seed=5)
    assert (second.seed, picture(second.b64_json).tobytes()) == (6, local("a kite <lora:sub/ink:0.5>", seed=6))
    assert make()[0].seed != make()[0].seed
    assert "Model: second" in picture(make(model="second")[0].b64_json).info["parameters"]
    assert picture(make(output_format="webp")[0].b64_json).format == "WEBP"
    with pytest.raises(openai.BadRequestError, match="steps must be"):
        make(steps=0)


def test_an_edit_paints_where_the_mask_is_transparent(theirs, local):
    source, mask = Image.new("RGB", (16, 16), "teal"), Image.new("RGBA", (16, 16), "white")
    mask.paste((0, 0, 0, 0), (0, 0, 8, 16))
    painted = Image.fromarray(np.tile(np.repeat(np.uint8([255, 0]), 8), (16, 1)))
    options = {"prompt": "a kite", "extra_body": {"seed": 1, "steps": 2}}
    [masked] = theirs.images.edit(image=png(source), mask=png(mask), **options).data
    assert picture(masked.b64_json).tobytes() == local("a kite", init_img=source, mask=painted, strength=1, seed=1)
    [plain] = theirs.images.edit(image=[png(source)], **options).data
    assert picture(plain.b64_json).tobytes() == local("a kite", init_img=source, seed=1)


def test_open_webui(client):
    body = {"model": "dall-e-2", "prompt": "a kite", "n": 1, "size": "auto", "response_format": "b64_json"}
    assert picture(client.post("/v1/images/generations", json=body).json()["data"][0]["b64_json"]).size == (64, 64)

    options = client.get(A1111 + "options").json()
    models = {model["title"]: model["model_name"] for model in client.get(A1111 + "sd-models").json()}
    assert options["sd_model_checkpoint"] == "first" and "second" in models
    client.post(A1111 + "options", json=options | {"sd_model_checkpoint": "second"}).raise_for_status()
    body = {"prompt": "a kite", "batch_size": 2, "negative_prompt": "", **SMALL}
    reply = client.post(A1111 + "txt2img", json=body).json()
    assert len(reply["images"]) == 2 and json.loads(reply["info"])["model"] == "second"


def test_sillytavern(client, local):
    assert httpx.options(f"{client.base_url}/v1/images/generations", trust_env=False).is_success
    assert client.get("/v1/models").json()["data"][0]["id"] == "first"

    get = lambda route: client.get(A1111 + route, auth=("anyone", KEY)).raise_for_status().json()
    names = {
        x: [item["name"] for item in get(x)] for x in ("samplers", "schedulers", "upscalers", "latent-upscale-modes")
    }
    assert "DPM++ 2M" in names["samplers"] and "karras" in names["schedulers"] and get("sd-vae") == []
    client.post(A1111 + "options", json={"sd_model_checkpoint": get("sd-models")[0]["title"]}).raise_for_status()
    assert (get("progress")["progress"], get("progress")["state"]["job_count"]) == (0, 0)
    body = {"prompt": "a kite", "negative_prompt": "fog", "sampler_name": "DDIM", "scheduler": "normal", "seed": 3}
    body |= {
        "cfg_scale": 6,
        "restore_faces": False,
        "enable_hr": False,
        "hr_upscaler": "Latent",
        "hr_scale": 1,
        **SMALL,
    }
    body |= {"denoising_strength": 0.7, "override_settings": {"CLIP_stop_at_last_layers": 2}, "save_images": True}
    assert "forge_preset" not in get("options")
    [made] = client.post(A1111 + "txt2img", json=body).json()["images"]
    wanted = local("a kite", negative_prompt="fog", sampling_method="ddim_trailing", seed=3, cfg_scale=6, clip_skip=2)
    assert picture(made).tobytes() == wanted
    assert client.post(A1111 + "interrupt").is_success


def test_img2img(client, local, folders):
    source = Image.new("RGB", (16, 16), "teal")
    body = {"init_images": [f"data:image/png;base64,{base64.b64encode(png(source)).decode()}"], "seed": 1, "steps": 2}
    reply = client.post(A1111 + "img2img", json={**body, "denoising_strength": 0.3, "sampler_name": "DPM++ 2M Karras"})
    wanted = local(init_img=source, seed=1, strength=0.3, sampling_method="dpm++2m", scheduler="karras")
    assert (made := picture(reply.json()["images"][0])).tobytes() == wanted
    assert str(folders) not in reply.text + str(made.info)


def test_progress_the_queue_and_interrupting(client):
    with ThreadPoolExecutor(3) as pool:
        long = pool.submit(client.post, A1111 + "txt2img", json=LONG)
        until(lambda: state(client)["sampling_step"])
        now = client.get(A1111 + "progress").json()
        waiting = [pool.submit(client.post, A1111 + "txt2img", json=SMALL) for _ in range(2)]
        until(lambda: state(client)["job_count"] == 3)
        refused = client.post(A1111 + "txt2img", json=SMALL)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
        client.post(A1111 + "interrupt")
        assert [len(each.result().json()["images"]) for each in (long, *waiting)] == [0, 1, 1]
    assert 0 < now["progress"] < 1 and now["eta_relative"] > 0 and picture(now["current_image"]).size == (8, 8)


def test_a_client_that_leaves_cancels_its_job(client):
    with contextlib.suppress(httpx.TimeoutException):
        client.post(A1111 + "txt2img", json=LONG, timeout=1)
    until(lambda: not state(client)["job_count"])
    assert len(client.post(A1111 + "txt2img", json=SMALL).json()["images"]) == 1


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Basic ???"}, 401),
        ({"Host": "evil.example"}, 403),
        ({"Host": "evil.example", "Origin": "http://evil.example"}, 403),
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "Box.example:80"}, 200),
        ({"Origin": "https://chat.example"}, 200),
    ],
)
def test_who_is_let_in(headers, status, client):
    reply = client.get(A1111 + "options", headers=headers)
    assert reply.status_code == status
    assert reply.headers.get("Access-Control-Allow-Origin") == (headers.get("Origin") if status == 200 else None)


def test_what_a_request_may_not_do(client, folders):
    cut = base64.b64encode(png(Image.effect_noise((16, 16), 50))[:-60]).decode()
    huge = base64.b64encode(png(Image.new("1", (9000, 9000)))).decode()
    for route, body, status, words in [
        ("txt2img", {"prompt": "<lora:../outside:1>"}, 404, "no LoRA"),
        ("txt2img", {"prompt": f"<lora:{folders}/outside.safetensors:1>"}, 404, "no LoRA"),
        ("txt2img", {"override_settings": {"sd_model_checkpoint": "../first"}}, 404, "no model"),
        ("options", {"sd_model_checkpoint": "ddpm-cifar10"}, 404, "no model"),
        ("options", {"sd_model_checkpoint": "broken"}, 400, "web page"),
        ("txt2img", {"width": 8192}, 400, "up to 4096"),
        ("txt2img", {"batch_size": 5, "n_iter": 5}, 400, "up to 16"),
        ("txt2img", {"cfg_scale": 10**400}, 400, "cfg_scale must be"),
        ("txt2img", {"prompt": ["a"]}, 400, "must be a string"),
        ("txt2img", {"sampler_name": "Restart"}, 400, "must be one of"),
        ("txt2img", {"restore_faces": True}, 400, "no restore_faces"),
        ("img2img", {"init_images": [str(folders / "a.png")]}, 400, "must be a PNG"),
        ("img2img", {"init_images": [cut]}, 400, "cannot read the picture"),
        ("img2img", {"init_images": [huge]}, 413, "pixels"),
        ("nonesuch", {}, 404, "Not Found"),
    ]:
        reply = client.post(A1111 + route, json=body)
        assert reply.status_code == status and words in reply.json()["error"]["message"], body
    assert client.post(A1111 + "txt2img", content=(b" " * 2**20 for _ in range(33))).status_code == 413
    assert client.get(A1111 + "options").json()["sd_model_checkpoint"] == "first"


def test_listening_elsewhere_needs_a_key(tiny_ddpm, monkeypatch):
    monkeypatch.delenv("SDRT_API_KEY", raising=False)
    status, _, err = run_cli("serve", "-m", tiny_ddpm, "--listen-ip", "0.0.0.0")
    assert status == 2 and "--api-key" in err


def test_a_crowd_loses_no_job(client):
    counts = crowd(client, 3)
    assert min(counts[kind] for kind in ("good", "bad", "told to retry")) > 0
