"""The server does what a request asks or refuses it, and keeps each client's job and its own paths to itself."""

import base64
import contextlib
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import serving
from fastapi.testclient import TestClient
from PIL import Image, ImageFilter
from release_pictures import FOLDER, model_file
from safetensors.numpy import save_file
from serving import base64_of, picture, png, until

import sdrt
from sdrt.pictures.a1111_reading import parse_parameters
from sdrt.server import guard
from sdrt.server.library import Library

A1111 = "/sdapi/v1/"
SMALL = {"prompt": "a kite", "width": 48, "height": 32, "steps": 2, "seed": 1, "cfg_scale": 1}
LONG = {**SMALL, "width": 256, "steps": 1000, "batch_count": 16}
PHOTO = Image.open(FOLDER / "photo.png")
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, (16, 8, 32, 24))
IMG2IMG = {"init_images": [base64_of(PHOTO)]}
MASKED = {**IMG2IMG, "mask": base64_of(MASK)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("served") / "ann's private files"
    for folder in ("models/cut/unet", "loras/sub", "embeddings", "else where"):
        (root / folder).mkdir(parents=True)
    shutil.copy(model_file("sd1"), root)
    shutil.copy(model_file("sd2"), root / "models")
    shutil.copy(FOLDER / "ink.safetensors", root / "loras/sub")
    for name in ("models/broken.gguf", "loras/broken.safetensors", "embeddings/broken.pt", "else where/x.gguf"):
        (root / name).write_text("<html>")
    (root / "models/linked.gguf").symlink_to(root / "else where/x.gguf")
    (root / "models/cut/model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    layer = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_v"
    wide = {f"{layer}.lora_down.weight": np.ones((2, 99), "f"), f"{layer}.lora_up.weight": np.ones((99, 2), "f")}
    save_file(wide, root / "loras/wide.safetensors")
    return root


@pytest.fixture(scope="module")
def client(root):
    flags = ["--models-dir", root / "models", "--lora-model-dir", root / "loras", "--embd-dir", root / "embeddings"]
    with serving.server("-m", root / "sd1.gguf", *flags) as client:
        yield client


@pytest.fixture(scope="module")
def local():
    pipeline = sdrt.load(model_file("sd1"), "cpu", lora_model_dir=FOLDER)
    return lambda **settings: pipeline.generate(**SMALL | settings)[0].tobytes()


def post(client, **fields):
    return client.post(A1111 + ("img2img" if "init_images" in fields else "txt2img"), json=SMALL | fields)


def pixels(reply):
    assert reply.status_code == 200, reply.text
    content = reply.json()
    return picture(content["images"][0] if "images" in content else content["data"][0]["b64_json"]).tobytes()


def edit(client, image, mask=None, /, **fields):
    files = {name: x if isinstance(x, bytes) else png(x) for name, x in {"image": image, "mask": mask}.items() if x}
    return client.post("/v1/images/edits", data=SMALL | fields, files=files)


def assert_refused(reply, words):
    assert reply.status_code == 400 and words in reply.json()["detail"], (words, reply.text[:300])


def test_the_automatic_schedule_is_the_samplers_own(client):
    def schedule(**fields):
        return json.loads(post(client, **fields).json()["info"])["scheduler"]

    models_own = schedule()
    for sampler, wanted in {"2M": "karras", "2S a": "karras", "2M SDE": "exponential"}.items():
        assert schedule(sampler_name=f"DPM++ {sampler}", scheduler="Automatic") == wanted != models_own
        assert schedule(sampler_index=f"DPM++ {sampler}") == wanted
        text = f"a\nSteps: 2, Sampler: DPM++ {sampler}, Schedule type: Automatic, Seed: 1"
        assert parse_parameters(text)["scheduler"] == wanted
    assert schedule(sampler_name="DPM++ 2M", scheduler="Simple") == "simple"
    assert schedule(sampler_name="DPM++ 2M SDE Karras", scheduler="automatic") == "karras"
    assert schedule(sampler_name="Euler", scheduler="Automatic") == schedule(sampling_method="dpm++2m") == models_own


def test_a_field_that_would_change_the_picture_is_refused(client):
    for fields, words in [
        ({"seed_resize_from_w": 64}, "seed_resize_from_w"),
        ({"s_noise": 0.9, "sampler_name": "DPM++ 2M SDE"}, "s_noise"),
        ({"s_churn": 1}, "s_churn"),
        ({"styles": ["ink"]}, "styles"),
        ({"sd_vae": "other.pt"}, "sd_vae"),
        ({"override_settings": {"sd_vae": "other.pt"}}, "sd_vae"),
        ({"override_settings": {"eta_noise_seed_delta": 31337}}, "eta_noise_seed_delta"),
        ({"override_settings": {"CLIP_stop_at_last_layer": 2}}, "Write CLIP_stop_at_last_layers"),
        ({"override_settings": {"steps": 3}}, "top level"),
        ({"alwayson_scripts": {"ADetailer": {"args": [True, {"ad_model": "face"}]}}}, "ADetailer"),
        ({"alwayson_scripts": {"controlnet": {"args": [{"enabled": False}, {"model": "canny"}]}}}, "controlnet"),
        ({"guidance_scale": 0}, "Write cfg_scale"),
        ({"sead": 5}, "Write seed"),
        ({"sampler_name": "Euler", "sampling_method": "heun"}, "one setting"),
        ({"mask": MASKED["mask"]}, "img2img"),
        ({**IMG2IMG, "width": 32, "resize_mode": 2}, "resize_mode"),
        ({**IMG2IMG, "width": 96, "height": 64, "resize_mode": 3}, "resize_mode"),
        ({**IMG2IMG, "initial_noise_multiplier": 1.1}, "initial_noise_multiplier"),
        ({**MASKED, "inpainting_fill": 7}, "inpainting_fill"),
        ({**MASKED, "mask_blur": "soft"}, "mask_blur"),
        ({**MASKED, "mask": base64_of(MASK.resize((32, 32))), "width": 32, "resize_mode": 0}, "another shape"),
    ]:
        assert_refused(post(client, **fields), words)
    assert_refused(client.post(A1111 + "options", json={"sd_vae": "other.pt"}), "sd_vae")
    for fields, words in [
        ({"guidance_scale": 3}, "Write cfg_scale"),
        ({"sead": 5}, "Write seed"),
        ({"num_inference_steps": 5}, "Write steps"),
        ({"background": "transparent"}, "background"),
        ({"size": "64x32"}, "one setting"),
        ({"mask": "a.png"}, "files of a form"),
        ({"response_format": "file"}, "b64_json"),
        ({"partial_images": 2}, "needs stream"),
    ]:
        assert_refused(client.post("/v1/images/generations", json=SMALL | fields), words)
        assert_refused(edit(client, PHOTO, **fields), words)


def test_the_values_that_clients_send_by_default_are_accepted(client, local):
    usual = {"styles": [], "subseed": -1, "subseed_strength": 0, "seed_resize_from_h": -1, "eta": 1.0, "s_churn": 0}
    usual |= {"s_tmax": 0, "s_noise": 1, "tiling": False, "hr_scale": 2, "hr_upscaler": "Latent", "script_name": None}
    usual |= {"refiner_checkpoint": "", "refiner_switch_at": 0.8, "url": "http://localhost:7860", "auth": "a:b"}
    usual |= {"alwayson_scripts": {"ControlNet": {"args": []}, "ADetailer": {"args": [False, {"ad_model": "face"}]}}}
    usual |= {"override_settings": {"sd_vae": "Automatic", "CLIP_stop_at_last_layers": 1}, "model": "sd1"}
    usual |= {"resize_mode": 0, "mask_blur": 4, "inpainting_fill": 0, "inpaint_full_res": True, "image_cfg_scale": 1.5}
    usual |= {"sampler_name": "Euler a", "sampler_index": "Euler", "denoising_strength": 0.7, "save_images": True}
    reply = post(client, **usual)
    assert pixels(reply) == local(sampling_method="euler_a") and not any(
        "unknown" in x for x in reply.json()["warnings"]
    )
    assert set(reply.json()["ignored"]) == {
        *("subseed", "hr_scale", "hr_upscaler", "refiner_switch_at", "url", "auth", "mask_blur", "inpaint_full_res"),
        *("image_cfg_scale", "denoising_strength", "save_images"),
    }
    assert pixels(post(client, **usual | IMG2IMG)) == local(sampling_method="euler_a", init_img=PHOTO, strength=0.7)
    reply = post(client, eta=0, s_noise=0, sampler_name="Euler", ticket_of_my_bot=5)
    assert pixels(reply) == local(sampling_method="euler") and "ticket_of_my_bot" in reply.json()["warnings"][0]
    usual = {"quality": "standard", "style": "vivid", "background": "auto", "stream": False, "user": "ann"}
    assert pixels(client.post("/v1/images/generations", json=SMALL | usual)) == local()
    assert pixels(edit(client, PHOTO, output_compression=100, **usual)) == local(init_img=PHOTO)


def test_fields_that_are_honoured(client, local):
    narrow = {**IMG2IMG, "width": 32, "denoising_strength": 0.5}
    stretched = local(init_img=PHOTO.resize((32, 32), Image.Resampling.LANCZOS), width=32, strength=0.5)
    cropped = local(init_img=PHOTO, width=32, strength=0.5)
    assert pixels(post(client, **narrow, resize_mode=0)) == stretched != cropped
    assert pixels(post(client, **narrow, resize_mode=1)) == pixels(post(client, **narrow)) == cropped
    feathered = local(init_img=PHOTO, mask=MASK.filter(ImageFilter.GaussianBlur(2)))
    assert pixels(post(client, **MASKED, mask_blur=2, inpainting_fill=1, inpaint_full_res=False)) == feathered
    assert pixels(post(client, **MASKED)) == local(init_img=PHOTO, mask=MASK) != feathered
    inverted = local(init_img=PHOTO, mask=MASK.point(lambda grey: 255 - grey))
    assert pixels(post(client, **MASKED, inpainting_mask_invert=1)) == inverted
    assert json.loads(post(client, prompt_syntax="literal").json()["info"])["prompt_syntax"] == "literal"
    assert pixels(post(client, prompt="a kite<lora:ink>")) == local(prompt="a kite<lora:ink>") != local()


def test_the_fields_for_sampling_and_inpainting(client, local):
    varied = {"variation_seed": 5, "variation_strength": 0.5}
    for fields, settings in [
        ({"subseed": 5, "subseed_strength": 0.5}, varied),
        ({"eta": 0.3, "sampler_name": "Euler a"}, {"eta": 0.3, "sampling_method": "euler_a"}),
        ({"tiling": True}, {"circular": True}),
        ({"cfg_rescale": 0.7, "cfg_scale": 9}, {"guidance_rescale": 0.7, "cfg_scale": 9}),
        ({**MASKED, "inpainting_fill": 0}, {"masked_content": "fill"}),
        ({**MASKED, "mask_blur_x": 3}, {"mask_blur": (3, 0)}),
        ({**MASKED, "inpaint_full_res": 1, "inpaint_full_res_padding": 2}, {"only_masked": True, "mask_padding": 2}),
    ]:
        inputs = {"init_img": PHOTO, "mask": MASK} if "mask" in fields else {}
        reply = post(client, **fields)
        assert pixels(reply) == local(**settings, **inputs) != local(**inputs) and not reply.json()["ignored"], fields
    assert pixels(client.post("/v1/images/generations", json=SMALL | varied)) == local(**varied)
    assert pixels(edit(client, PHOTO, outpaint="8,0", width=64)) == local(init_img=PHOTO, outpaint=(8, 0), width=64)


def test_openais_further_fields(client):
    def made(**fields):
        return client.post("/v1/images/generations", json=SMALL | fields).json()

    [old] = made(model="dall-e-2")["data"]
    assert old["url"].endswith(old["b64_json"]) and made(model="chatgpt-image-latest")["data"][0]["b64_json"]
    small, large = (made(output_format="jpeg", output_compression=x)["data"][0]["b64_json"] for x in (10, 100))
    assert len(small) < 0.7 * len(large)
    assert made(output_compression=10, user="ann", negative_prompt="fog")["ignored"] == ["output_compression", "user"]


@pytest.mark.slow
def test_idle_connections_neither_block_others_nor_stay(client):
    address = client.base_url.host, client.base_url.port
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(260)]
        idle[0].sendall(b"GET /v1/mod")
        assert client.get("/v1/models").status_code == 200
        assert all(each.recv(1) == b"" for each in idle)


def test_a_crowd_gets_an_error_in_json(monkeypatch):
    monkeypatch.setattr(guard, "MAX_REQUESTS", 0)
    reply = TestClient(guard.Guard(None, None, ["testserver"], [])).get("/v1/models")
    assert reply.status_code == 503 and "try again" in reply.json()["error"]["message"]


def test_options_hold_for_later_requests(client, local):
    usual = client.get(A1111 + "options").json()
    client.post(A1111 + "options", json={"CLIP_stop_at_last_layers": 2, "randn_source": "CPU"}).raise_for_status()
    try:
        assert client.get(A1111 + "options").json()["CLIP_stop_at_last_layers"] == 2
        assert pixels(post(client)) == local(clip_skip=2, rng="cpu") != local(rng="cpu")
        assert pixels(post(client, override_settings={"CLIP_stop_at_last_layers": 1})) == local(rng="cpu")
        assert_refused(client.post(A1111 + "options", json={"CLIP_stop_at_last_layers": "two"}), "clip_skip")
    finally:
        client.post(A1111 + "options", json=usual | {"randn_source": "NV"}).raise_for_status()
    assert pixels(post(client)) == local()


def test_an_edit_paints_only_what_is_fully_transparent(client, local):
    nearly_opaque = PHOTO.convert("RGBA")
    nearly_opaque.putpixel((0, 0), (*PHOTO.getpixel((0, 0)), 254))
    assert pixels(edit(client, nearly_opaque)) == local(init_img=nearly_opaque)
    holed = PHOTO.copy()
    holed.putalpha(MASK.point(lambda grey: 0 if grey else 200))
    painted = pixels(edit(client, PHOTO, holed))
    assert painted == pixels(edit(client, PHOTO, MASK)) == local(init_img=PHOTO, mask=MASK, strength=1)
    changed = (np.frombuffer(painted, np.uint8).reshape(32, 48, 3) != np.asarray(PHOTO)).any(2)
    assert changed[8:24, 16:32].all() and changed.sum() == 16 * 16
    assert_refused(edit(client, PHOTO, holed.resize((32, 32))), "another shape")


def test_broken_exif_is_no_failure(client, tmp_path):
    PHOTO.convert("RGBA").save(tmp_path / "a.png", exif=b"Exif\0\0not a TIFF header")
    content = (tmp_path / "a.png").read_bytes()
    assert pixels(edit(client, content)) == pixels(edit(client, PHOTO))
    both = {"init_images": [base64.b64encode(content).decode()], "mask": base64.b64encode(content).decode()}
    assert post(client, **both, inpainting_mask_invert=1).status_code == 200


def test_no_reply_has_a_path_of_the_server(client, root):
    failures = [post(client, prompt=text) for text in ("<lora:wide:1>", "<lora:broken:1>", "<lora:none:1>", "broken")]
    failures += [post(client, model=name) for name in ("broken", "linked", "cut", "none")]
    assert [reply.status_code for reply in failures] == [400, 400, 404, 400, 400, 400, 400, 404]
    assert "broken.gguf" in failures[4].text
    made = post(client, prompt="<lora:sub/ink:1>", model="sd1")
    texts = [reply.text for reply in (*failures, made)] + [str(picture(made.json()["images"][0]).info)]
    texts += [client.get(A1111 + route).text for route in ("sd-models", "loras", "options")]
    for text in texts:
        assert not any(word in text for word in ("private", "else where", root.parent.name)), text

    library = Library(str(root / "sd1.gguf"), {}, {})
    message = "cannot read '/home/ann/.cache/hub/a.bin'; see https://huggingface.co/owner/name and/or unet/config.json"
    assert library.without_paths(message) == message.replace("/home/ann/.cache/hub/", "")


@pytest.mark.parametrize("route", ["/v1/images/generations", A1111 + "txt2img"])
def test_a_job_is_reached_only_by_its_own_client(route, client):
    def progress(job_id=""):
        return client.get(A1111 + "progress", params={"id_task": job_id}).json()

    with ThreadPoolExecutor(3) as pool, serving.leaving(client, route, LONG | {"force_task_id": "hers"}) as leave:
        # A job that waits behind hers shows that hers is running.
        while True:
            behind = pool.submit(post, client, force_task_id="behind")
            until(lambda: behind.done() or progress("behind")["queue_position"] == 1)  # noqa: B023
            if not behind.done():
                break
        if route.startswith(A1111):
            until(lambda: progress("hers")["current_image"])
        else:
            assert progress("hers")["queue_position"] is None
        for seen in (progress(), progress("a guess")):
            assert (seen["current_image"], seen["progress"], seen["state"]["job_count"]) == (None, 0, 0)

        nameless = pool.submit(post, client)
        until(lambda: progress()["queue_position"] == 2)
        for _ in range(2):
            client.post(A1111 + "interrupt")
        client.post(A1111 + "interrupt?id_task=a+guess")
        assert nameless.result().json()["images"] == []
        assert progress("behind")["queue_position"] == 1
        assert not progress("hers")["state"]["interrupted"]

        if route.startswith(A1111):
            client.post(A1111 + "interrupt?id_task=hers")
        else:
            leave()
        assert len(behind.result().json()["images"]) == 1
