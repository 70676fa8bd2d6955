"""sdrt selftest"""

import argparse

import sdrt
from sdrt.cli import common
from sdrt.errors import KernelError, SettingError


def add_to(commands: common.Commands) -> None:
    add = common.add_command(commands, "selftest", "check sdrt's kernels on a device against NumPy", run).add_argument
    add("names", nargs="*", metavar="WORD", help="run only the cases whose name has one of these")
    add("--device", help="cpu or cuda:0 (default: the first GPU)")
    add("--precision", choices=["f16", "bf16"], default="bf16", help="what a GPU multiplies in (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    from sdrt.selftest import cases, check

    device, failed = sdrt.device(arguments.device), []
    every, precision = (cases.CPU, "f32") if device.kind == "cpu" else (cases.GPU | cases.LARGE, arguments.precision)
    if not (chosen := [name for name in every if any(word in name for word in arguments.names or [""])]):
        raise SettingError(f"no case has such a name; there are: {', '.join(every)}")
    for name in chosen:
        try:
            for outcome in check(every[name], device, precision):
                verdict = (
                    f"cannot run here: {outcome.refusal}"
                    if outcome.result is None
                    else f"{outcome.error:.1e}{' FAILED' * outcome.failed}"
                )
                print(f"{name:<26}{outcome.way:<42}{verdict}", flush=True)
                failed += [name] * outcome.failed
        except KernelError as error:
            print(f"{name:<26}not checked: {error}")
    if failed:
        raise KernelError(
            f"wrong results on {device.description}: {', '.join(dict.fromkeys(failed))}. "
            "Turn those kernels off with --disable-kernel or --stock, and report this output."
        )
