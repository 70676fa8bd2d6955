"""Whoever can reach a Ray cluster can run code on it, so the one that a bare `--ray` starts stays on loopback."""

import contextlib
import ipaddress
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from release_pictures import model_file

_LISTENING = "0A"


def processes_in(session):
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(folder.name)) == session:
                yield folder


def listeners_of(folder):
    """The address and port of each TCP socket that a process listens on, from the kernel's own tables."""
    links = set()
    for descriptor in (folder / "fd").iterdir():
        with contextlib.suppress(OSError):
            links.add(os.readlink(descriptor))
    for table in folder.glob("net/tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == _LISTENING and f"socket:[{row[9]}]" in links:
                words, port = row[1].split(":")
                address = ipaddress.ip_address(np.frombuffer(bytes.fromhex(words), ">u4").astype("=u4").tobytes())
                yield getattr(address, "ipv4_mapped", None) or address, int(port, 16)


@pytest.mark.slow
def test_a_local_cluster_listens_on_loopback_alone(tmp_path):
    (tmp_path / "prompts.txt").write_text("a kite\n" * 12)
    command = [sys.executable, "-m", "sdrt", "batch", tmp_path / "prompts.txt", "-o", tmp_path / "out", "--ray"]
    command += ["-m", model_file("sd1"), "--device", "cpu", "--steps", "40"]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    listeners = {}
    with subprocess.Popen(command, env=environment, start_new_session=True) as child:
        while child.poll() is None:
            for folder in processes_in(child.pid):
                with contextlib.suppress(OSError):
                    listeners |= dict.fromkeys(listeners_of(folder), (folder / "cmdline").read_text()[:200])
            time.sleep(0.2)
    assert child.returncode == 0 and len(list(tmp_path.glob("out/*.png"))) == 12
    for process in ("gcs_server", "raylet", "ray::Worker"):
        assert any(process in title for title in listeners.values())
    assert not {place: title for place, title in listeners.items() if not place[0].is_loopback}
