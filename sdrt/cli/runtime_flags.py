"""The flags for devices, memory and kernels."""

import argparse
import logging
import re
from collections.abc import Callable
from typing import Any

import sdrt

_DEVICE_HELP = "cpu, cuda:0, or by part: te=cpu,vae=cuda0,diffusion=cuda0+cuda1 (default: the first GPU)"
_VRAM_HELP = "the most to use on each GPU, or on some: cuda0=6,cuda1=8; -1 spares 1 GiB (default: what is free)"
# stable-diffusion.cpp's names for each role. The empty one stands for all that are not named.
_ROLE_NAMES = {
    "": "all default *",
    "diffusion": "model unet dit",
    "te": "clip text textencoder textencoders conditioner cond llm t5 t5xxl",
    "vae": "firststage autoencoder tae",
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names.split()}
# Its roles for networks that here run with another.
_COMPANIONS = {
    **dict.fromkeys(["controlnet", "control"], "diffusion"),
    **dict.fromkeys(["clipvision", "vision"], "te"),
    **dict.fromkeys(["upscaler", "esrgan", "hires"], "vae"),
}


def add_to(add: Callable[..., Any]) -> None:
    add("--device", "--backend", action="append", metavar="X", help=_DEVICE_HELP)
    add("--rpc-servers", metavar="HOST:PORT,…", help="ggml servers, for --device to call RPC0, RPC1 and so on")
    add("--max-vram", type=gibibytes, metavar="GIB", help=_VRAM_HELP)
    add("--max-ram", type=float, metavar="GIB", help="the most host memory to use (default: what is free)")
    add("--clip-on-cpu", action="store_true", help="as te=cpu")
    add("--vae-on-cpu", action="store_true", help="as vae=cpu")
    add("-t", "--threads", type=int, metavar="N", help="CPU threads (default, or 0 and below: the cores available)")
    add("--stock", action="store_true", help="turn sdrt's kernels off")
    add("--disable-kernel", action="append", metavar="NAME", help="turn one kernel off; may be repeated")
    add("--no-capture", action="store_true", help="do not capture and replay GPU work")


def gibibytes(text: str) -> float | dict[str, float]:
    """Read a number, or one for each of some devices."""
    if "=" not in text:
        return float(text)
    return {device.strip(): float(size) for device, size in (entry.split("=") for entry in text.split(","))}


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Apply --threads, and return the rest as arguments for a pipeline."""
    if (arguments.threads or 0) > 0:
        sdrt.device("cpu").set_threads(arguments.threads)
    return {
        "device": _devices(arguments),
        "type": arguments.type,
        "stock": arguments.stock,
        "disable": arguments.disable_kernel or [],
        "capture": not arguments.no_capture,
        "max_vram": arguments.max_vram,
        "max_ram": arguments.max_ram,
    } | {name: getattr(arguments, name) for name in ("attention", "fast") if getattr(arguments, name)}


def device_text(arguments: argparse.Namespace) -> str:
    """Join what --device says, with the address of each server for its number."""
    text = ",".join(arguments.device or ())
    for number, address in enumerate(filter(None, (arguments.rpc_servers or "").split(","))):
        text = re.sub(rf"(?i)\brpc{number}\b", f"rpc:{address.strip()}".replace("\\", ""), text)
    return text


def _devices(arguments: argparse.Namespace) -> dict[str, Any]:
    """Read a list such as `cuda0,te=cpu`, where an entry without a role stands for the others."""
    from sdrt.pipeline.placement import devices_by_role

    named = {}
    for entry in filter(None, device_text(arguments).split(",")):
        role, _, device = entry.rpartition("=")
        role = re.sub(r"[-_\s]", "", role.lower())
        if role in _COMPANIONS:
            logging.getLogger("sdrt").warning("%s has no effect; that runs where %s does", entry, _COMPANIONS[role])
        else:
            named[_ROLES.get(role, role)] = "auto" if device.lower() in ("gpu", "default") else device
    if arguments.clip_on_cpu:
        named["te"] = "cpu"
    if arguments.vae_on_cpu:
        named["vae"] = "cpu"
    others = devices_by_role(named.pop("", None))
    return devices_by_role(others | named)
