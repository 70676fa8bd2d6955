"""sdrt download"""

import argparse

import sdrt
from sdrt.cli import common, flags
from sdrt.declarations.parts import HUB_OPTIONS


def add_to(commands: common.Commands) -> None:
    add = common.add_command(
        commands, "download", "fetch a model ahead of time, and print its folder", run
    ).add_argument
    add("model", metavar="MODEL", help="a name that `sdrt models` lists, or a hub repository")
    flags.add_declared(add, HUB_OPTIONS)


def run(arguments: argparse.Namespace) -> None:
    print(common.printable(sdrt.download(arguments.model, **flags.values_of(arguments, HUB_OPTIONS))))
