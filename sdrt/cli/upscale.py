"""sdrt upscale"""

import argparse

import sdrt
from sdrt.cli import common, flags, runtime_flags
from sdrt.declarations.parts import ADD_ONS, FOLDERS
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError


def add_to(commands: common.Commands) -> None:
    usage = "%(prog)s PICTURE [PICTURE ...] --upscale-model FILE [flags]"
    parser = common.add_command(commands, "upscale", "enlarge pictures with an ESRGAN upscaler", run, usage=usage)
    add = parser.add_argument
    add("pictures", nargs="+", metavar="PICTURE")
    flags.add_declared(add, ADD_ONS, "upscale_model")
    flags.add_declared(add, SETTINGS, "upscale_repeats")
    flags.add_declared(add, FOLDERS, "models_dir")
    common.add_output_flags(add, add)
    flags.add_runtime_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from sdrt.atomic import Inputs, check_writable

    if not arguments.upscale_model:
        raise SettingError("give an upscaler with --upscale-model, such as RealESRGAN_x4plus.pth")
    output = common.picture_output(arguments, len(arguments.pictures))
    options = runtime_flags.options(arguments)
    options.pop("fast", None)  # which is for denoisers
    upscaler = sdrt.load_upscaler(arguments.upscale_model, models_dir=arguments.models_dir, **options)
    Inputs([*arguments.pictures, upscaler.path]).protect(output.path)
    if getattr(arguments, "dry_run", False):
        return
    check_writable(output.path)
    for picture in arguments.pictures:
        result = upscaler.upscale(picture, 1 if arguments.upscale_repeats is None else arguments.upscale_repeats)
        common.save(result, output, arguments)
        print(f"{common.printable(output.path)} ({result.width}x{result.height})", flush=True)
