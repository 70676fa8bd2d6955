"""Running the server as a service: probes, metrics, the log, stopping, and workers that fail."""

import io
import os
import re
import shlex
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import serving
from crowd import crowd_through_a_restart
from fastapi.testclient import TestClient
from helpers import run_cli
from PIL import Image
from release_pictures import model_file
from serving import metrics, states, submit, until

import sdrt
from sdrt.ggml.library import lib
from sdrt.server import app, library, monitoring, orders, service

SMALL = {"prompt": "a secret kite", "width": 48, "height": 32, "steps": 2, "seed": 1}
LONG = SMALL | {"width": 256, "height": 256, "steps": 1000}
TXT2IMG, GENERATIONS = "/sdapi/v1/txt2img", "/v1/images/generations"


def lines(client, event):
    found = [dict(x.split("=", 1) for x in shlex.split(line)[1:]) for line in re.findall(".* event=.*", client.log())]
    return [line for line in found if line["event"] == event]


def says_to_retry(reply):
    return reply.status_code == 503 and int(reply.headers["Retry-After"]) > 0


def test_metrics_and_the_log():
    with serving.server("-m", model_file("sd1"), "--api-key", "sesame") as client:
        assert [client.get(x).status_code for x in ("/health", "/ready", "/metrics")] == [200, 200, 401]
        client.headers["Authorization"] = "Bearer sesame"
        assert metrics(client)["sdrt_memory_bytes", "cpu", "weights", "0"] > 0  # before any request
        made = client.post(TXT2IMG, json=SMALL | {"batch_count": 2})
        refused = client.post(TXT2IMG, json=SMALL | {"slg_scale": 2}, headers={"X-Request-ID": "from-the-proxy"})
        odd = client.get("/a%0Asdrt: event=job?id_task=secret", headers={"X-Request-ID": "a b=c"})
        job = submit(client, **SMALL)
        states(client, job)

        now = metrics(client)
        assert now["sdrt_pictures_total",] == 3 and now["sdrt_job_errors_total", "400"] == 1
        assert now["sdrt_requests_total", TXT2IMG, "200"] == now["sdrt_requests_total", "other", "404"] == 1
        assert now["sdrt_jobs", "queued"] == 0 and now["sdrt_kept_bytes",] > 0 and now["process_open_fds",] > 0
        for stage in ("queue", "prepare", "condition", "sample", "decode", "encode"):
            assert now["sdrt_stage_seconds_sum", stage] > 0

        requests = {line["request"]: line for line in lines(client, "request")}
        assert [requests[x.headers["X-Request-ID"]]["status"] for x in (made, refused, odd)] == ["200", "400", "404"]
        first, second, _ = lines(client, "job")
        assert (first["request"], first["pictures"], first["size"]) == (made.headers["X-Request-ID"], "2", "48x32")
        assert (second["request"], second["status"]) == ("from-the-proxy", "failed")
        assert not any(word in client.log() for word in ("secret", "sesame", job.rpartition("/")[2]))


class Held(orders.Worker):
    """It waits before it starts, and fails with its `errors` in turn."""

    def __init__(self, models):
        super().__init__(models)
        self.go, self.errors = threading.Event(), []

    def run(self, order, report, stop):
        self.go.wait()
        if self.errors and isinstance(order, orders.Generate | orders.Probe):
            raise self.errors.pop(0)
        super().run(order, report, stop)


def test_readiness_follows_the_warm_up_and_the_device(caplog):
    models = library.Library(str(model_file("sd1")), {}, {"device": "cpu"})
    worker, limits = Held(models), service.Limits(4, 64, 1, 60, 1)
    served = service.Service(models, [worker], orders.Start(), limits, monitoring.Monitor(log_prompts=True))
    probes = lambda: [client.get(x).status_code for x in ("/health", "/ready")]
    with TestClient(app.make_app(served, None, ["testserver"], [])) as client, caplog.at_level("INFO", "sdrt"):
        early = submit(client, **SMALL)
        assert probes() == [200, 503]
        worker.go.set()
        until(lambda: client.get(early).json()["status"] == "succeeded")
        assert probes() == [200, 200] and 'prompt="a secret kite"' in caplog.text

        worker.errors = [sdrt.KernelError("for this shape alone")]
        assert client.post(TXT2IMG, json=SMALL).status_code == 500 and probes() == [200, 200]
        worker.errors = [sdrt.DeviceError("an illegal address")] * 2
        assert says_to_retry(client.post(TXT2IMG, json=SMALL)) and says_to_retry(client.post(GENERATIONS, json=SMALL))
        assert probes() == [503, 503] and "an illegal address" in caplog.text
    served.pool.close()


def test_memory_is_not_freed_on_a_card_that_has_failed(standin, monkeypatch):
    def fail(backend):
        raise sdrt.GgmlError("an illegal memory access was encountered")

    standin.allocator.empty_pool()
    freed, spans = [], [standin.allocator.allocate(64, "a test") for _ in range(2)]
    monkeypatch.setattr(lib, "ggml_backend_buffer_free", freed.append)
    spans.pop()
    monkeypatch.setattr(lib, "ggml_backend_synchronize", fail)
    spans.pop()
    assert len(freed) == 1


def test_a_model_that_cannot_start_ends_the_command(tiny_ddpm):
    status, out, err = run_cli("serve", "-m", tiny_ddpm, "--port", 0, "--device", "cpu", "--slg-scale", 2)
    assert (status, out) == (2, "") and "skip-layer" in err
    assert "no TCP socket" in run_cli("serve", "-m", tiny_ddpm, "--fd", 0)[2]


@pytest.mark.slow
def test_sigterm_finishes_the_running_job_and_sends_the_rest_away():
    with serving.server("-m", model_file("sd1"), exits_with=[0]) as client, ThreadPoolExecutor(2) as pool:
        running = submit(client, **SMALL | {"steps": 400})
        queued = submit(client, **SMALL)
        waiting = [pool.submit(client.post, route, json=SMALL) for route in (TXT2IMG, GENERATIONS)]
        until(lambda: metrics(client)["sdrt_jobs", "queued"] == 3)
        client.process.terminate()
        assert all(says_to_retry(each.result()) for each in waiting)
        assert says_to_retry(client.get("/ready")) and says_to_retry(client.post("/sdrt/v1/jobs", json=SMALL))
        assert client.get("/health").is_success and client.get(queued).json()["error"]["status"] == 503
        [made] = states(client, running)[-1]["pictures"]
        assert Image.open(io.BytesIO(client.get(made["url"]).content)).size == (48, 32)
        client.process.wait(60)


def test_a_job_that_outlasts_the_grace_period_is_told_to_retry():
    flags = ["-m", model_file("sd1"), "--grace-seconds", 1]
    with serving.server(*flags, exits_with=[0]) as client, ThreadPoolExecutor(1) as pool:
        long = pool.submit(client.post, GENERATIONS, json=LONG)
        until(lambda: metrics(client)["sdrt_jobs", "running"])
        client.process.terminate()
        assert says_to_retry(long.result())
        client.process.wait(60)


@pytest.mark.exhaustive
def test_a_crowd_loses_nothing_through_a_restart():
    counts, _ = crowd_through_a_restart(model_file("sd1"), seconds=12)
    assert min(counts[kind] for kind in ("good", "job", "bad", "told to retry")) > 0


@pytest.mark.slow
def test_on_ray_workers_share_the_queue_and_a_killed_one_loses_nothing():
    settings = SMALL | {"steps": 60, "batch_count": 16, "seed": None, "cache_mode": "easycache"}
    with serving.server("-m", model_file("sd1"), "--ray", "local", "--workers", 2) as client:
        until(lambda: metrics(client)["sdrt_workers", "ready"] == 2)
        actors = [x for x in psutil.Process(client.process.pid).children(True) if "ServingActor" in str(x.cmdline())]
        jobs = [submit(client, **settings) for _ in range(2)]
        until(lambda: all(client.get(job).json()["pictures"] for job in jobs))
        os.kill(actors[0].pid, signal.SIGKILL)
        assert len(actors) == 2 and all(client.get(job).json()["status"] != "succeeded" for job in jobs)

        pipeline = sdrt.load(model_file("sd1"), "cpu")
        for last in [states(client, job)[-1] for job in jobs]:
            wanted = pipeline.generate(**settings | {"seed": last["pictures"][0]["settings"]["seed"]})
            made = [Image.open(io.BytesIO(client.get(each["url"]).content)) for each in last["pictures"]]
            assert [x.tobytes() for x in made] == [x.tobytes() for x in wanted]
        assert until(lambda: "was lost" in client.log()) and client.get("/ready").is_success
        until(lambda: metrics(client)["sdrt_workers", "ready"] == 2)

        edit = client.post("/v1/images/edits", data=SMALL, files={"image": serving.png(made[0])})
        assert edit.is_success and client.post(TXT2IMG, json=SMALL | {"slg_scale": 2}).status_code == 400
        long = submit(client, **LONG)
        until(lambda: client.get(long).json()["steps_done"])
        client.post(f"{long}/cancel")
        assert states(client, long)[-1]["status"] == "cancelled"
