"""Sixteen clients with good and bad requests. Each good one must end in its own picture, or be told to retry.

    python tests/crowd.py MODEL SECONDS

Halfway, the server gets SIGTERM and is started again, on a socket that this script holds as a supervisor would.
"""

import contextlib
import io
import random
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import serving
from PIL import Image

BAD = [b"{", b"[]", b'{"steps": 0}', b'{"width": 99999}', b'{"prompt": "<lora:../x:1>"}', b'{"seed": "\\ud800"}']
TXT2IMG = "/sdapi/v1/txt2img"


def _picture(client, body, as_job):
    """None if the server said to retry."""
    reply = client.post("/sdrt/v1/jobs" if as_job else TXT2IMG, json=body)
    if reply.status_code in (429, 503):
        assert reply.headers["Retry-After"]
        return None
    if not as_job:
        [made] = map(serving.picture, reply.json()["images"])
        return made
    last = serving.states(client, reply.headers["Location"])[-1]
    if last["error"]:
        assert last["error"]["status"] == 503
        return None
    return Image.open(io.BytesIO(client.get(last["pictures"][0]["url"]).content))


def _client(served, number, end):
    pick, counts = random.Random(number), Counter()
    with httpx.Client(base_url=served.base_url, headers=served.headers, timeout=100, trust_env=False) as client:
        while time.monotonic() < end:
            kind = pick.choice(["good", "good", "job", "bad", "leaves", "looks"])
            seed, width = pick.getrandbits(31), pick.choice([8, 16, 24])
            body = {"prompt": f"kite {seed}", "seed": seed, "width": width, "height": 8, "steps": 2}
            if kind == "bad":
                assert client.post(TXT2IMG, content=pick.choice(BAD)).status_code in (400, 404)
            elif kind == "looks":
                assert client.get("/sdapi/v1/progress").status_code == 200
            elif kind == "leaves":
                with contextlib.suppress(httpx.TimeoutException):
                    client.post(TXT2IMG, json={**body, "steps": 500}, timeout=0.1)
            elif made := _picture(client, body, kind == "job"):
                assert made.size == (width, 8) and f"Seed: {seed}," in made.info["parameters"]
            else:
                kind = "told to retry"
                time.sleep(0.2)
            counts[kind] += 1
    return counts


def crowd(client, seconds):
    """Returns how often each thing happened."""
    with ThreadPoolExecutor(16) as pool:
        return sum(pool.map(_client, [client] * 16, range(16), [time.monotonic() + seconds] * 16), Counter())


def crowd_through_a_restart(model, seconds):
    """Also returns each server's resident MiB and open files, five times in its life."""

    def watch(client, end):
        process, start, levels = psutil.Process(client.process.pid), time.monotonic(), []
        for fifth in range(1, 6):
            time.sleep(max(start + (end - start) * fifth / 5 - time.monotonic(), 0))
            levels.append((process.memory_info().rss >> 20, process.num_fds()))
        return levels

    with socket.create_server(("127.0.0.1", 0)) as held, ThreadPoolExecutor(1) as pool:
        flags = ["-m", model, "--max-queue", 8, "--keep-mib", 1, "--fd", held.fileno()]
        with serving.server(*flags, pass_fds=[held.fileno()], exits_with=[0]) as first:
            start = time.monotonic()
            counts = pool.submit(crowd, first, seconds)
            levels = [watch(first, start + seconds / 2)]
            first.process.terminate()
            first.process.wait(60)
        with serving.server(*flags, pass_fds=[held.fileno()]) as second:
            levels.append(watch(second, start + seconds))
            return counts.result(), levels


if __name__ == "__main__":
    with contextlib.redirect_stdout(None):
        counts, levels = crowd_through_a_restart(sys.argv[1], float(sys.argv[2]))
    print(dict(counts))
    for each in levels:
        print(", ".join(f"{mib} MiB and {files} files" for mib, files in each))
