"""Flags that several subcommands share, and what they ask for."""

import argparse
import os
from collections.abc import Callable
from typing import Any

import sdrt
from sdrt.errors import SettingError

MODEL_HELP = "a catalogue name, a hub repository, a diffusers folder, or a GGUF or safetensors file"
TYPE_HELP = "store the weights as f32, f16, bf16, int8, fp8, q8_0, q6_K, q5_K, q4_K, q4_0, ... (default: as they are)"
_DEVICE_HELP = "cpu, cuda:0, or by part: te=cpu,vae=cuda0,diffusion=cuda0+cuda1 (default: the first GPU)"
_PARTS = {
    "vae": "the VAE",
    "clip_l": "the first text encoder",
    "clip_g": "SDXL's second one",
    "t5xxl": "FLUX.1's T5",
    "llm": "the language model that encodes the text",
    "tokenizer": "the vocabulary",
}
# sdrt decides these by itself. They are in many pasted commands.
_IDLE_SWITCHES = (
    "--diffusion-fa --fa --vae-tiling --offload-to-cpu --vae-conv-direct --diffusion-conv-direct --mmap --color "
    "--stream-layers --auto-fit"
)
_IDLE_VALUES = "--vae-tile-size --vae-tile-overlap --lora-apply-mode"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", help=MODEL_HELP)
    add("--diffusion-model", help="the denoiser alone, in place of -m")
    add("--update", action="store_true", help="download the model's newest version, even if one is in the cache")
    add_part_flags(add)
    add("--lora-model-dir", help="where the LoRAs that the prompt names are (default: here; for a server, nowhere)")
    add("--embd-dir", help="a folder of textual inversions, each used by its file's name")


def chosen_model(arguments: argparse.Namespace) -> str:
    if bool(arguments.model) == bool(arguments.diffusion_model):
        raise SettingError("give a model with either -m or --diffusion-model; `sdrt generate --help` lists some")
    return str(arguments.model or arguments.diffusion_model)


def folder_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: (x := getattr(arguments, name)) and os.path.expanduser(x) for name in ("lora_model_dir", "embd_dir")}


def load(arguments: argparse.Namespace) -> "sdrt.Pipeline":
    options = part_options(arguments) | folder_options(arguments) | runtime_options(arguments)
    return sdrt.load(chosen_model(arguments), update=arguments.update, **options)


def add_setting_flags(parser: argparse.ArgumentParser, title: str) -> None:
    add = parser.add_argument_group(title).add_argument
    add("-n", "--negative-prompt")
    add("--prompt-syntax", help="a1111, prose or literal (default: a1111 for SD and SDXL, otherwise prose)")
    add_size_flags(add)
    add("--strength", type=float, help="how much of that picture to redo, from 0 to 1 (default: 0.75)")
    add("-b", "--batch-count", type=int, default=1, help="how many pictures; each takes the next seed")
    add("--steps", type=int)
    add("--cfg-scale", type=float, help="classifier-free guidance; 1 or 0 turns it off")
    add("--guidance", type=float, help="the guidance that FLUX.1 dev takes as an input (default: 3.5)")
    add("--flow-shift", type=float, help="how much a flow model dwells on high noise; for FLUX, its logarithm")
    add("-s", "--seed", type=int, help="negative for a random one (default: 42)")
    add(
        "--sampling-method",
        help="euler, euler_a, heun, dpm2, dpm++2m, dpm++2s_a, dpm++2m_sde, lcm, ddim, ddim_trailing",
    )
    add(
        "--scheduler",
        help="discrete, karras, exponential, simple, sgm_uniform, trailing, leading, leading_dpm, lcm, flow, moss",
    )
    add("--clip-skip", type=int, help="use the text encoder's layer that is this far from its end")
    add("--rng", help="cuda (default) or std_default, as in stable-diffusion.cpp; cpu, as in PyTorch on a CPU")
    add("--sampler-rng", help="for the noise added during sampling (default: as --rng)")


def add_idle_flags(add: Callable[..., Any]) -> None:
    add(*_IDLE_SWITCHES.split(), dest="idle_switch", action="store_true", help="accepted, with no effect")
    add(*_IDLE_VALUES.split(), dest="idle_value", metavar="X", help="accepted, with no effect")


def add_size_flags(add: Callable[..., Any]) -> None:
    add("-W", "--width", type=int, help="in pixels (default: the model's)")
    add("-H", "--height", type=int, help="in pixels (default: the model's)")


def add_part_flags(add: Callable[..., Any]) -> None:
    for name, what in _PARTS.items():
        add(f"--{name}", *["--qwen2vl"] * (name == "llm"), help=f"a file or folder to use as {what}")
    add("--prediction", choices=["eps", "v"], help="what the model predicts, for a file that does not say")


def part_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in (*_PARTS, "prediction")}


def add_runtime_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("runtime").add_argument
    add("--device", "--backend", default="", help=_DEVICE_HELP)
    add("--max-vram", type=float, metavar="GIB", help="the most to use on each GPU (default: what is free)")
    add("--max-ram", type=float, metavar="GIB", help="the most host memory to use (default: what is free)")
    add("--clip-on-cpu", action="store_true", help="as te=cpu")
    add("--vae-on-cpu", action="store_true", help="as vae=cpu")
    add("-t", "--threads", type=int, help="CPU threads (default, or 0 and below: the physical cores available)")
    add("--type", help=TYPE_HELP)
    add("--attention", help="sage (or sage1, sage2, sage2++): faster and lossy, on a GPU (default: exact)")
    add("--stock", action="store_true", help="turn sdrt's kernels off")
    add("--disable-kernel", action="append", default=[], metavar="NAME", help="turn one kernel off; may be repeated")
    add("--no-capture", action="store_true", help="do not capture and replay GPU work")


def runtime_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Applies --threads, and returns the rest as arguments for a pipeline."""
    from sdrt.pipeline.placement import devices_by_role

    if (arguments.threads or 0) > 0:
        sdrt.device("cpu").set_threads(arguments.threads)
    switches = {"stock": arguments.stock, "disable": arguments.disable_kernel, "capture": not arguments.no_capture}
    entries = [*arguments.device.split(","), *["te=cpu"] * arguments.clip_on_cpu, *["vae=cpu"] * arguments.vae_on_cpu]
    named = {role.strip(): name for role, _, name in (entry.rpartition("=") for entry in entries if entry)}
    devices = devices_by_role(devices_by_role(named.pop("", None)) | named)
    switches |= {"max_vram": arguments.max_vram, "max_ram": arguments.max_ram}
    return {"device": devices, "type": arguments.type, **switches} | (
        {"attention": arguments.attention} if arguments.attention else {}
    )
