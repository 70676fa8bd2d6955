"""Jobs that outlive a connection, OpenAI's streaming, and the schema that describes them."""

import base64
import io
import itertools
import subprocess
import sys
import time

import jsonschema_rs
import openai
import pytest
import serving
from PIL import Image, PngImagePlugin
from release_pictures import FOLDER, model_file
from serving import base64_of, picture, states, submit, until

import sdrt
from sdrt.server.jobs import Job, Picture
from sdrt.server.kept_jobs import KeptJobs
from sdrt.server.refusal import RefusalError

SMALL = {"prompt": "a kite", "width": 48, "height": 32, "steps": 2, "seed": 1}
LONG = SMALL | {"width": 256, "height": 256, "steps": 1000}
PHOTO = FOLDER / "photo.png"


@pytest.fixture(scope="module")
def client():
    with serving.server("-m", model_file("sd1"), "--keep-mib", 8, "--lora-model-dir", FOLDER) as client:
        yield client


@pytest.fixture(scope="module")
def local():
    pipeline = sdrt.load(model_file("sd1"), "cpu")
    return lambda **settings: [each.tobytes() for each in pipeline.generate(**SMALL | settings)]


def fetched(client, state):
    return [Image.open(io.BytesIO(client.get(each["url"]).content)) for each in state["pictures"]]


def test_submit_follow_fetch_and_delete(client, local):
    settings = {"steps": 20, "batch_count": 2, "seed": 2**63 + 1, "width": 45}
    job = submit(client, **SMALL | settings)
    last = states(client, job)[-1]
    assert last == client.get(job).json() and (last["status"], last["steps_done"]) == ("succeeded", 40)
    assert [each.tobytes() for each in fetched(client, last)] == local(**settings)
    assert [each["settings"]["seed"] for each in last["pictures"]] == [2**63 + 1, 2**63 + 2]
    assert "rounded up to 48" in last["warnings"][0]
    assert client.get(f"{job}/pictures/2").status_code == client.get(f"{job}/pictures/-1").status_code == 404
    assert client.delete(job).status_code == 204 and "submit it again" in client.get(job).json()["detail"]


def test_a_running_jobs_events_have_previews(client):
    job = submit(client, **LONG)
    with client.stream("GET", f"{job}/events?preview=true") as reply:
        assert any('"preview": "data:image/jpeg;base64,' in line for line in reply.iter_lines())
    assert client.get(job).json()["preview"] is None and client.delete(job).status_code == 204


def test_input_pictures_upscales_and_records(client, local):
    last = states(client, submit(client, **SMALL, init_img=base64_of(PHOTO), mask=base64_of(PHOTO)))[-1]
    [made] = fetched(client, last)
    assert [made.tobytes()] == local(init_img=PHOTO, mask=PHOTO)
    body = {"image": base64_of(PHOTO), "upscaler": "Lanczos", "scale": 3, "output_format": "webp"}
    [large] = fetched(client, states(client, client.post("/sdrt/v1/upscales", json=body).headers["Location"])[-1])
    assert (large.size, large.format) == ((144, 96), "WEBP")
    file = base64.b64encode(client.get(last["pictures"][0]["url"]).content).decode()
    assert client.post("/sdrt/v1/record", json={"image": file}).json()["settings"] == last["pictures"][0]["settings"]


def test_a_strangers_record_breaks_no_reply(client):
    for text in ("not JSON", '{"version": 1, "arguments": {"steps": NaN}}'):
        (chunks := PngImagePlugin.PngInfo()).add_text("sdrt", text)
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG", pnginfo=chunks)
        image = {"image": base64.b64encode(file.getvalue()).decode()}
        job = client.post("/sdrt/v1/upscales", json=image | {"upscaler": "Lanczos"}).headers["Location"]
        assert states(client, job)[-1]["pictures"][0]["settings"] == {}
        assert client.post("/sdrt/v1/record", json=image).json()["settings"] in ({}, {"steps": "NaN"})


def test_cancelling_keeps_what_is_finished(client):
    running = submit(client, **SMALL | {"steps": 300, "batch_count": 16, "cache_mode": "easycache"})
    waiting = [submit(client, **LONG) for _ in range(2)]
    assert [client.get(job).json()["queue_position"] for job in waiting] == [1, 2]
    assert [client.post(f"{job}/cancel").json()["status"] for job in waiting] == ["cancelled"] * 2
    until(lambda: client.get(running).json()["pictures"])
    client.post(f"{running}/cancel")
    last = states(client, running)[-1]
    assert last["status"] == "cancelled" and 0 < len(fetched(client, last)) < 16


def test_what_a_job_may_not_ask(client):
    for body, words in [({"sead": 1}, "Write seed"), ({"loras": "/etc"}, "no setting"), ({"mask": "a.png"}, "PNG")]:
        reply = client.post("/sdrt/v1/jobs", json=body)
        assert reply.status_code == 400 and words in reply.json()["detail"]
    for body, words in [
        ({"ref_images": [base64_of(PHOTO)]}, "takes no reference"),
        ({"width": 1024, "height": 1024, "batch_count": 3}, "keeps up to 8 MiB"),
    ]:
        last = states(client, submit(client, **body))[-1]
        assert (last["status"], last["error"]["status"]) == ("failed", 400) and words in last["error"]["message"]


def test_results_are_kept_for_a_time_and_within_a_size():
    kept = KeptJobs(seconds=60, max_bytes=250_000)
    jobs = [Job(None, pictures=[Picture(bytes(100_000), (1, 1), {})]) for _ in range(4)]
    for job in jobs:
        kept.add(job)
    for job in jobs[:3]:
        kept.note_end(job)
    assert [kept.get(job.id) for job in jobs[1:]] == jobs[1:] and 200_000 < kept.nbytes < 250_000
    with pytest.raises(RefusalError, match="expired"):
        kept.get(jobs[0].id)
    kept._ended.expire(time.monotonic() + 61)
    assert kept.nbytes == 0 and kept.get(jobs[3].id)  # which has not ended


def test_openais_stream(client, local):
    images = serving.openai_client(client, max_retries=0).images
    options = {"prompt": "a kite", "size": "48x32", "stream": True, "extra_body": {"steps": 400, "seed": 1}}
    *partials, last = images.generate(partial_images=3, **options)
    assert [(x.type, x.partial_image_index) for x in partials] == [
        ("image_generation.partial_image", i) for i in range(3)
    ]
    assert all(picture(x.b64_json).size == (48, 32) for x in partials) and len({x.b64_json for x in partials}) == 3
    assert last.type == "image_generation.completed" and [picture(last.b64_json).tobytes()] == local(steps=400)
    type(last).model_validate(last.to_dict())

    options["extra_body"] = {"steps": 2, "seed": 1}
    edited = list(images.edit(image=PHOTO.read_bytes(), n=2, **options))
    assert [x.type for x in edited] == ["image_edit.completed"] * 2
    assert [picture(x.b64_json).tobytes() for x in edited] == local(init_img=PHOTO, batch_count=2)
    with pytest.raises(openai.BadRequestError, match="no convolutions|skip-layer"):
        images.generate(**options | {"extra_body": {"slg_scale": 2}})

    with images.generate(**options | {"size": "256x256", "extra_body": {"steps": 1000}}):
        assert serving.metrics(client)["sdrt_jobs", "running"] == 1
    until(lambda: not serving.metrics(client)["sdrt_jobs", "running"])
    assert "status=cancelled" in [line for line in client.log().splitlines() if "event=job" in line][-1]


def test_openais_retry_joins_the_job_that_it_gave_up_on(client, local):
    """The job waits behind another until the client has run out of time twice."""
    before = client.log().count("event=job")
    blocking = submit(client, **LONG)
    attempts = itertools.count(1)
    theirs = serving.openai_client(client, timeout=1, max_retries=8)
    theirs._client.event_hooks["request"].append(lambda _: next(attempts) == 3 and client.delete(blocking))
    [made] = theirs.images.edit(image=PHOTO.read_bytes(), prompt="a kite", extra_body={"steps": 2, "seed": 1}).data
    assert [picture(made.b64_json).tobytes()] == local(init_img=PHOTO)
    assert client.log().count("event=job") == before + 2


def test_real_replies_are_in_the_schema(client):
    """schemathesis seldom gets as far as a picture, so each route is also called here as it is meant to be."""
    described = client.get("/openapi.json").json()
    job = submit(client, **SMALL).rpartition("/")[2]
    image = {"image": base64_of(PHOTO)}
    bodies = dict.fromkeys(["jobs", "generations", "txt2img"], SMALL) | {
        "img2img": SMALL | {"init_images": [image["image"]]},
        "upscales": image | {"upscaler": "Nearest"},
        "extra-single-image": image | {"upscaler_1": "Nearest"},
        "record": image,
    }
    states(client, f"/sdrt/v1/jobs/{job}")
    routes = [(method, path, x) for path, methods in described["paths"].items() for method, x in methods.items()]
    for method, path, route in sorted(routes, key=lambda each: each[0] == "delete"):
        body = bodies.get(path.rpartition("/")[2], {})
        sent = {"data": SMALL, "files": {"image": PHOTO.read_bytes()}} if "edits" in path else {"json": body}
        reply = client.request(method, path.format(id=job, number=0), **sent if method == "post" else {})
        assert reply.is_success, (path, reply.text)
        contents = route["responses"][str(reply.status_code)].get("content")
        kind = reply.headers.get("content-type", "").partition(";")[0]
        assert kind in contents if contents else not reply.content, path
        schemas = [(contents[kind]["schema"], reply.json())] if kind == "application/json" else []
        schemas += [(route["requestBody"]["content"]["application/json"]["schema"], body)] if body else []
        for schema, value in schemas:
            assert schema, path
            jsonschema_rs.validate(schema | {"components": described["components"]}, value)
    assert len(routes) > 30


@pytest.mark.exhaustive
def test_schemathesis_finds_no_500_and_no_reply_outside_the_schema(tiny_ddpm, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with serving.server("-m", tiny_ddpm, "--max-side", 32, "--max-batch", 2, "--steps", 1, "--api-key", "k") as client:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.base_url}/openapi.json", "--seed", "1"]
        command += ["--checks", checks, "--max-examples", "20", "--header", "Authorization: Bearer k"]
        command += ["--request-timeout", "100", "--phases", "examples,fuzzing,stateful"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:]
        assert client.log().count("event=request") > 300 and "status=500" not in client.log()
