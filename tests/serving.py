"""A real `sdrt serve` on loopback."""

import base64
import contextlib
import http.client
import io
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families


@contextlib.contextmanager
def server(*flags, exits_with=(130,), **options):
    """Yields a client, with the server's `process` and a function `log`. It must stop cleanly on Ctrl-C."""
    with tempfile.NamedTemporaryFile() as log:
        child = subprocess.Popen(
            [sys.executable, "-m", "sdrt", "serve", "--listen-port", "0", *_on_cpu(flags), *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=log,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
            **options,
        )
        read_log = Path(log.name).read_text
        try:
            found = until(lambda: re.search(r"listening at (\S+)\n", read_log()) or child.poll() is not None)
            assert child.stdout.readline().split()[-1].decode() == found[1]
            with httpx.Client(base_url=found[1], timeout=100, trust_env=False) as client:
                client.process, client.log = child, read_log
                yield client
        finally:
            child.send_signal(signal.SIGINT)
            child.wait(60)
            child.stdout.close()
            text = read_log()
            print(re.sub(r".* event=request .*\n", "", text)[-20_000:])
    assert child.returncode in exits_with and "Traceback" not in text, (
        child.returncode,
        text.partition("Traceback")[2][:5000],
    )


def _on_cpu(flags):
    return [] if "--device" in flags else ["--device", "cpu"]


def openai_client(client, key="none", **options):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{client.base_url}/v1", api_key=key, http_client=direct, **options)


def submit(client, **body):
    """Queue a job, and return its path."""
    reply = client.post("/sdrt/v1/jobs", json=body)
    assert reply.status_code == 202, reply.text
    return reply.headers["Location"]


def states(client, job):
    """Follow a job's events to their end."""
    with client.stream("GET", f"{job}/events?preview=true") as reply:
        return [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: ")]


def metrics(client):
    """Each sample's value, by its name and the values of its labels."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(x.name, *x.labels.values()): x.value for family in families for x in family.samples}


@contextlib.contextmanager
def leaving(client, route, body):
    """Send a request without waiting for its reply. Yields a function that hangs up."""
    with contextlib.closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        connection.request("POST", route, json.dumps(body))
        yield connection.close


def picture(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def base64_of(source):
    """A file's bytes, or a picture as a PNG."""
    return base64.b64encode(png(source) if isinstance(source, Image.Image) else source.read_bytes()).decode()


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def until(condition):
    for _ in range(3000):
        if result := condition():
            return result
        time.sleep(0.02)
    raise TimeoutError
