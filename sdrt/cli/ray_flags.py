"""The flags by which a batch or a server runs on Ray."""

import argparse
import contextlib
import os
import re
from collections.abc import Callable
from typing import Any

from sdrt import cluster, host
from sdrt.cli import common, runtime_flags
from sdrt.errors import SettingError


def add_to(add: Callable[..., Any]) -> None:
    add("--ray", nargs="?", const="", metavar="ADDRESS", help="run on Ray (default: $RAY_ADDRESS, or a local cluster)")
    add("--workers", type=int, metavar="N", help="on Ray (default: one for each GPU, or else for each machine)")


def check(arguments: argparse.Namespace) -> None:
    if arguments.workers is not None and (arguments.workers < 1 or arguments.ray is None):
        raise SettingError("--workers must be at least 1, and needs --ray")
    if arguments.ray is None:
        return
    common.require_extra("ray", "ray")
    devices = runtime_flags.device_text(arguments).lower()
    if card := re.search(r"\b(cuda|rocm|musa|vulkan):?0*[1-9]\d*", devices):
        raise SettingError(
            f"on Ray each worker sees one card, so there is no {card[0]}. Give --device {card[1]}, "
            "and choose the cards with a variable such as CUDA_VISIBLE_DEVICES where Ray starts."
        )


def joined(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[cluster.Cluster]:
    address = arguments.ray or os.environ.get("RAY_ADDRESS") or "local"
    return cluster.joined(address, arguments.workers, runtime_flags.device_text(arguments).lower() != "cpu")


def in_worker(arguments: argparse.Namespace, folder: str, threads: int | None) -> argparse.Namespace:
    """Go to the command's working `folder`, and return its flags as they hold for a worker with these `threads`."""
    with contextlib.suppress(OSError):  # where there is no such folder, only relative paths fail
        os.chdir(folder)
    threads = arguments.threads or min(threads or 512, host.cpu_count(physical=True))
    return common.changed(arguments, threads=threads, update=False)  # the command has updated the model
