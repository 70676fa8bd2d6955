"""A real `sdrt serve` on loopback."""

import base64
import contextlib
import http.client
import io
import json
import signal
import subprocess
import sys
import tempfile
import time

import httpx
from PIL import Image


@contextlib.contextmanager
def server(*flags):
    """Yields a client, with the server's `process`. It must then stop cleanly on Ctrl-C."""
    child = subprocess.Popen(
        [sys.executable, "-m", "sdrt", "serve", "--listen-port", "0", "--device", "cpu", *map(str, flags)],
        stdout=subprocess.PIPE,
        stderr=(log := tempfile.TemporaryFile()),  # noqa: SIM115
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    try:
        with httpx.Client(
            base_url=child.stdout.readline().split()[-1].decode(), timeout=100, trust_env=False
        ) as client:
            client.process = child
            client.get("/")
            yield client
    finally:
        child.send_signal(signal.SIGINT)
        child.wait(30)
        log.seek(0)
        print(text := log.read().decode())
    assert child.returncode == 130 and "Traceback" not in text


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
