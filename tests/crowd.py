"""Sixteen clients with good and bad requests. Every job that is accepted must give its own picture.

python tests/crowd.py MODEL SECONDS
"""

import contextlib
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import serving

BAD = [b"{", b"[]", b'{"steps": 0}', b'{"width": 99999}', b'{"prompt": "<lora:../x:1>"}', b'{"seed": "\\ud800"}']


def _client(served, number, end):
    pick, counts = random.Random(number), Counter()
    with httpx.Client(base_url=served.base_url, headers=served.headers, timeout=100, trust_env=False) as client:
        while time.monotonic() < end:
            kind = pick.choice(["good"] * 3 + ["bad", "leaves", "looks"])
            seed, width = pick.getrandbits(31), pick.choice([8, 16, 24])
            body = {"prompt": f"kite {seed}", "seed": seed, "width": width, "height": 8, "steps": 2}
            if kind == "bad":
                assert client.post("/sdapi/v1/txt2img", content=pick.choice(BAD)).status_code in (400, 404)
            elif kind == "looks":
                assert client.get("/sdapi/v1/progress").status_code == 200
            elif kind == "leaves":
                with contextlib.suppress(httpx.TimeoutException):
                    client.post("/sdapi/v1/txt2img", json={**body, "steps": 500}, timeout=0.1)
            elif (response := client.post("/sdapi/v1/txt2img", json=body)).status_code == 429:
                kind = "turned away"
                time.sleep(0.2)
            else:
                [made] = map(serving.picture, response.json()["images"])
                assert made.size == (width, 8) and f"Seed: {seed}," in made.info["parameters"]
            counts[kind] += 1
    return counts


def crowd(client, seconds):
    """Returns what happened, and afterwards the server's resident MiB and its open files."""
    with ThreadPoolExecutor(16) as pool:
        counts = sum(pool.map(_client, [client] * 16, range(16), [time.monotonic() + seconds] * 16), Counter())
    serving.until(lambda: not client.get("/sdapi/v1/progress").json()["state"]["job_count"])
    process = Path(f"/proc/{client.process.pid}")
    resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    return counts, resident, len(os.listdir(process / "fd"))


if __name__ == "__main__":
    with serving.server("-m", sys.argv[1], "--max-queue", 8) as served:
        for _ in range(4):
            print("{}; then {:.0f} MiB and {} open files".format(*crowd(served, float(sys.argv[2]) / 4)), flush=True)
