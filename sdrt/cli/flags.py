"""Flags that several subcommands share, and what they ask for."""

import argparse
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sdrt
from sdrt.cli import runtime_flags, sdcpp_flags
from sdrt.cli.parsing import Parser
from sdrt.declarations.parts import ADD_ONS, FOLDERS, HUB_OPTIONS, MODEL_OPTIONS, PARTS
from sdrt.declarations.settings import GROUPS, SETTINGS
from sdrt.declarations.table import Declaration
from sdrt.errors import SettingError

MODEL_HELP = "a name that `sdrt models` lists, a hub repository, a diffusers folder, or a GGUF or safetensors file"
_TITLES = {
    "model": "the model's parts, and where files are found",
    "hub": "revisions and downloads",
    "settings": "samplers, schedulers, seeds and prompts",
    "sampling": "eta, sigmas, more guidance, variations, tiling and step caches",
    "upscaling": "hires fix, the refiner and upscalers",
    "inpainting": "masks and outpainting",
    "control": "ControlNet and IP-Adapter",
    "faces": "ADetailer, PhotoMaker and PuLID",
    "video": "length, rate, the last frame, and two experts",
    "output": "files, sheets and previews",
    "runtime": "devices, memory and precision",
    "sdcpp": "from stable-diffusion.cpp",
}
_FIRST_PAGE = ("negative_prompt", "width", "height", "steps", "cfg_scale", "seed", "batch_count")
_ADD_ON_PAGES = {"upscale_model": "upscaling", "taesd": "model", "taesd_preview_only": "model"}
_ADD_ON_PAGES |= dict.fromkeys(
    ["ad_model", "photo_maker", "pm_id_embed_path", "pulid_weights", "pulid_id_embedding"], "faces"
)


def page(parser: Parser, name: str) -> Callable[..., Any]:
    """Return the function that adds a flag to a page of the help."""
    return parser.page(name, _TITLES.get(name, "")).add_argument


def add_declared(add: Callable[..., Any], table: Mapping[str, Declaration], *names: str) -> None:
    """Add a flag for each argument of a table, or for those with these `names`. One that is not given is None."""
    for name in names or table:
        declared = table[name]
        options: dict[str, Any] = {"dest": name, "help": declared.describe()}
        if declared.type is bool:
            options |= {"action": "store_true", "default": None}
        elif declared.is_list:
            options |= {"action": _Joined, "metavar": "A,B"}
            options |= {"nargs": "?", "const": "true"} if declared.item_type is bool else {}
        elif declared.item_type in (int, float):
            options |= {"type": declared.item_type, "metavar": "N"}
        else:
            options |= {"action": "append" if declared.repeated else "store", "metavar": "X"}
        add(*declared.flags, **options)


class _Joined(argparse.Action):
    """Giving the flag again adds to its list."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, f"{earlier},{value}" if earlier else value)


def values_of(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(arguments, name, None) for name in names}


def add_model_flags(parser: Parser) -> None:
    parser.add_argument("-m", "--model", help=MODEL_HELP)
    add = page(parser, "model")
    add("--diffusion-model", metavar="X", help="the denoiser alone, in place of -m")
    add_declared(add, PARTS)
    add_declared(add, MODEL_OPTIONS, "prediction", "refiner")
    add_declared(add, FOLDERS)
    add_declared(page(parser, "hub"), HUB_OPTIONS)


def add_setting_flags(parser: Parser) -> None:
    """Add a flag for every setting but the prompt, and for the add-ons."""
    add_declared(parser.add_argument, SETTINGS, *_FIRST_PAGE)
    add_declared(page(parser, "settings"), SETTINGS, *(x for x in GROUPS["basic"] if x not in ("prompt", *_FIRST_PAGE)))
    for name in ("sampling", "upscaling", "inpainting", "control", "faces", "video"):
        add_declared(page(parser, name), GROUPS[name])
    for name in ADD_ONS:
        add_declared(page(parser, _ADD_ON_PAGES.get(name, "control")), ADD_ONS, name)


def add_runtime_flags(parser: Parser) -> None:
    add = page(parser, "runtime")
    runtime_flags.add_to(add)
    add_declared(add, MODEL_OPTIONS, "type", "attention", "fast")


def add_warm_up_flag(add: Callable[..., Any]) -> None:
    summary = "a size to prepare for; may be repeated (default: on a GPU, that of -W and -H or the model's)"
    add("--warm-up", action="append", type=size, default=[], metavar="WxH", help=summary)


def size(text: str) -> tuple[int, int]:
    width, height = map(int, text.lower().split("x"))
    return width, height


def chosen_model(arguments: argparse.Namespace) -> str:
    if bool(arguments.model) == bool(arguments.diffusion_model):
        raise SettingError("give a model with either -m or --diffusion-model; `sdrt models` lists some")
    return str(arguments.model or arguments.diffusion_model)


def part_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `sdrt.load` that belong to the model itself."""
    return values_of(arguments, [*PARTS, "prediction", "refiner", "revision", "update", *ADD_ONS])


def folder_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `sdrt.load` that say where files are found.

    A path for --hires-upscaler stands for its folder and its name.
    """
    folders = values_of(arguments, [*FOLDERS, "cache_dir", "local_files_only"])
    if _names_a_file(upscaler := getattr(arguments, "hires_upscaler", None)):
        folders["hires_upscalers_dir"] = os.path.dirname(str(upscaler)) or "."
    return {name: os.path.expanduser(folder) if isinstance(folder, str) else folder for name, folder in folders.items()}


def setting_values(arguments: argparse.Namespace) -> dict[str, Any]:
    asked = values_of(arguments, SETTINGS)
    if _names_a_file(asked["hires_upscaler"]):
        asked["hires_upscaler"] = os.path.basename(asked["hires_upscaler"])
    return asked


def _names_a_file(value: str | None) -> bool:
    return bool(value and os.path.isfile(os.path.expanduser(value)))


class Loader:
    """Loads the model that a command asks for, and keeps it while later commands ask for the same."""

    def __init__(self) -> None:
        self._options: dict[str, Any] = {}
        self._pipeline: sdrt.Pipeline | None = None

    def __call__(self, arguments: argparse.Namespace) -> "sdrt.Pipeline":
        options = part_options(arguments) | folder_options(arguments) | runtime_flags.options(arguments)
        options |= {"model": chosen_model(arguments)}
        kept = self._pipeline
        if not kept or options != self._options or any(file.has_changed() for file in kept.files):
            self._pipeline = sdrt.load(**options)  # which only maps it, so the old one stays if this fails
            self._options = options
            if kept:
                kept.close()
        assert self._pipeline
        sdcpp_flags.check_model_args(arguments, self._pipeline.loaded.model)
        return self._pipeline


def load(arguments: argparse.Namespace) -> "sdrt.Pipeline":
    return Loader()(arguments)
