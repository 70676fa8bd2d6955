"""sdrt tune"""

import argparse
import os
from pathlib import Path

from sdrt.cli import common, flags
from sdrt.declarations import checking


def add_to(commands: common.Commands) -> None:
    summary = "compile and tune a model's GPU kernels ahead of time, into a folder that can be shipped"
    usage = "%(prog)s -m MODEL -o DIR [--warm-up WxH ...] [the flags that it will be run with]"
    parser = common.add_command(commands, "tune", summary, run, usage=usage)
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="later, set $SDRT_KERNEL_CACHE to it")
    flags.add_warm_up_flag(parser.add_argument)
    flags.add_model_flags(parser)
    flags.add_setting_flags(parser)
    flags.add_runtime_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from sdrt.atomic import check_writable
    from sdrt.kernels import binaries
    from sdrt.pipeline.warming import warm_up

    settings = checking.check(flags.setting_values(arguments))
    folder = Path(arguments.output).expanduser().absolute()
    check_writable(folder / "binaries" / "kernel.zip")
    (folder / "binaries").mkdir(parents=True, exist_ok=True)
    os.environ[binaries.VARIABLE] = str(folder)
    pipeline = flags.load(arguments)
    warm_up(pipeline, settings, arguments.warm_up)
    kernels, choices = (len(list(folder.glob(f"{name}/*"))) for name in ("binaries", "tuning"))
    print(f"{common.printable(folder)} has {kernels} compiled kernels and {choices} tuned choices")
    if not pipeline.device.driver:
        print(f"{pipeline.device.name} needs neither")
