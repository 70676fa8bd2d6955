"""Flags that several subcommands share, and what they ask for."""

import argparse
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sdrt
from sdrt.declarations.parts import FOLDERS, MODEL_OPTIONS, PARTS
from sdrt.declarations.settings import SETTINGS
from sdrt.declarations.table import Declaration
from sdrt.errors import SettingError

MODEL_HELP = "a catalogue name, a hub repository, a diffusers folder, or a GGUF or safetensors file"
_DEVICE_HELP = "cpu, cuda:0, or by part: te=cpu,vae=cuda0,diffusion=cuda0+cuda1 (default: the first GPU)"

# sdrt decides these by itself. They are in many pasted commands.
_IDLE_SWITCHES = (
    "--diffusion-fa --fa --vae-tiling --offload-to-cpu --vae-conv-direct --diffusion-conv-direct --mmap --color "
    "--stream-layers --auto-fit"
)
_IDLE_VALUES = "--vae-tile-size --vae-tile-overlap --lora-apply-mode --hires-upscale-tile-size"


def add_declared(add: Callable[..., Any], table: Mapping[str, Declaration], *names: str) -> None:
    """Add a flag for each argument of a table, or for those with these `names`. One that is not given is None."""
    for name in names or table:
        declared = table[name]
        if declared.type is bool:
            add(*declared.flags, action="store_true", default=None, help=declared.describe())
        elif declared.repeated:
            add(*declared.flags, dest=name, action="append", help=declared.describe())
        else:
            convert = declared.type if declared.type in (int, float) else str
            add(*declared.flags, type=convert, help=declared.describe())


def values_of(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(arguments, name, None) for name in names}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", help=MODEL_HELP)
    add("--diffusion-model", help="the denoiser alone, in place of -m")
    add("--update", action="store_true", help="download the model's newest version, even if one is in the cache")
    add_declared(add, PARTS)
    add_declared(add, MODEL_OPTIONS, "prediction", "refiner")
    add_declared(add, FOLDERS)


def chosen_model(arguments: argparse.Namespace) -> str:
    if bool(arguments.model) == bool(arguments.diffusion_model):
        raise SettingError("give a model with either -m or --diffusion-model; `sdrt generate --help` lists some")
    return str(arguments.model or arguments.diffusion_model)


def part_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `sdrt.load` that belong to the model itself."""
    return values_of(arguments, [*PARTS, "prediction", "refiner"])


def folder_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: folder and os.path.expanduser(folder) for name, folder in values_of(arguments, FOLDERS).items()}


def load(arguments: argparse.Namespace) -> "sdrt.Pipeline":
    options = part_options(arguments) | folder_options(arguments) | runtime_options(arguments)
    return sdrt.load(chosen_model(arguments), update=arguments.update, **options)


def add_setting_flags(parser: argparse.ArgumentParser, title: str) -> None:
    """Add a flag for every setting but the prompt."""
    names = [name for name in SETTINGS if name != "prompt"]
    add_declared(parser.add_argument_group(title).add_argument, SETTINGS, *names)
    parser.set_defaults(batch_count=1)


def add_idle_flags(add: Callable[..., Any]) -> None:
    add(*_IDLE_SWITCHES.split(), dest="idle_switch", action="store_true", help="accepted, with no effect")
    add(*_IDLE_VALUES.split(), dest="idle_value", metavar="X", help="accepted, with no effect")


def add_runtime_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("runtime").add_argument
    add("--device", "--backend", default="", help=_DEVICE_HELP)
    add("--max-vram", type=float, metavar="GIB", help="the most to use on each GPU (default: what is free)")
    add("--max-ram", type=float, metavar="GIB", help="the most host memory to use (default: what is free)")
    add("--clip-on-cpu", action="store_true", help="as te=cpu")
    add("--vae-on-cpu", action="store_true", help="as vae=cpu")
    add("-t", "--threads", type=int, help="CPU threads (default, or 0 and below: the cores available)")
    add_declared(add, MODEL_OPTIONS, "type", "attention", "fast")
    add("--stock", action="store_true", help="turn sdrt's kernels off")
    add("--disable-kernel", action="append", default=[], metavar="NAME", help="turn one kernel off; may be repeated")
    add("--no-capture", action="store_true", help="do not capture and replay GPU work")


def runtime_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Apply --threads, and return the rest as arguments for a pipeline."""
    if (arguments.threads or 0) > 0:
        sdrt.device("cpu").set_threads(arguments.threads)
    options = {
        "device": _devices(arguments),
        "type": arguments.type,
        "stock": arguments.stock,
        "disable": arguments.disable_kernel,
        "capture": not arguments.no_capture,
        "max_vram": arguments.max_vram,
        "max_ram": arguments.max_ram,
    }
    return options | {name: value for name, value in values_of(arguments, ["attention", "fast"]).items() if value}


def _devices(arguments: argparse.Namespace) -> dict[str, Any]:
    """Read a list such as `cuda0,te=cpu`, where an entry without a role stands for the others."""
    from sdrt.pipeline.placement import devices_by_role

    named = {}
    for entry in filter(None, arguments.device.split(",")):
        role, _, device = entry.rpartition("=")
        named[role.strip()] = device
    if arguments.clip_on_cpu:
        named["te"] = "cpu"
    if arguments.vae_on_cpu:
        named["vae"] = "cpu"
    others = devices_by_role(named.pop("", None))
    return devices_by_role(others | named)
