"""sdrt selftest"""

import argparse
import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import sdrt
from sdrt.cli import common, flags, runtime_flags
from sdrt.declarations.parts import HUB_OPTIONS, PARTS, HubOptions
from sdrt.errors import KernelError, SettingError

if TYPE_CHECKING:
    from sdrt.diagnostics.selftest import Outcome


def add_to(commands: common.Commands) -> None:
    summary = "check sdrt's kernels against NumPy, or with --model, each part of a model against a plain F32 run"
    parser = common.add_command(commands, "selftest", summary, run, usage="%(prog)s [WORD ...] [flags]")
    add = parser.add_argument
    add("names", nargs="*", metavar="WORD", help="run only the cases whose name has one of these")
    add("--precision", choices=["f16", "bf16"], help="what a GPU multiplies the cases in (default: bf16)")
    add("-W", "--width", type=int, help="with --model (default: 256, or the model's if that is less)")
    add("-H", "--height", type=int, help="likewise")
    flags.add_model_flags(parser)
    flags.add_runtime_flags(parser)
    parser.set_defaults(default_of=parser.get_default)


def run(arguments: argparse.Namespace) -> None:
    if arguments.model or arguments.diffusion_model:
        return _check_model(arguments)
    changed = (name for name, value in vars(arguments).items() if value != arguments.default_of(name))
    if for_a_model := [
        name for name in changed if name not in ("names", "precision", "device", "rpc_servers", "verbose")
    ]:
        raise SettingError(f"--{for_a_model[0].replace('_', '-')} is for checking a model; give one with --model")
    return _check_kernels(arguments)


def _check_model(arguments: argparse.Namespace) -> None:
    from sdrt.diagnostics.diagnosis import diagnose
    from sdrt.pipeline.loading import open_named
    from sdrt.weights import hub_cache
    from sdrt.weights.model_folders import ModelFolders

    if arguments.names or arguments.precision:
        raise SettingError("words and --precision choose among the kernels' cases; leave them out with --model")
    if arguments.refiner:
        raise SettingError("a refiner is checked by itself; give it with --model")
    options = runtime_flags.options(arguments)
    parts = flags.values_of(arguments, PARTS)
    folders = ModelFolders(arguments.models_dir)
    hub = HubOptions(**flags.values_of(arguments, HUB_OPTIONS))
    with hub_cache.using(hub.cache_dir, hub.local_files_only):
        checkpoint, _ = open_named(flags.chosen_model(arguments), parts, arguments.prediction, hub, folders)
        for line in diagnose(checkpoint, arguments.width, arguments.height, **options):
            print(common.printable(line), flush=True)


def _check_kernels(arguments: argparse.Namespace) -> None:
    from sdrt.diagnostics.selftest import cases, tile_cases
    from sdrt.diagnostics.selftest.deriving import check_deriving
    from sdrt.diagnostics.selftest.suite import check_all
    from sdrt.kernels.cpu.native import tile_unit
    from sdrt.runtime.devices.loader import DERIVE_WEIGHT

    device = sdrt.device(runtime_flags.device_text(arguments) or None)
    every = cases.CPU | tile_cases.BY_UNIT[tile_unit()] if device.kind == "cpu" else cases.GPU | cases.LARGE
    if device.info.architecture == "sm_90":
        every |= cases.HOPPER
    precision = "f32" if device.kind == "cpu" else arguments.precision or "bf16"
    names = [*every, *[DERIVE_WEIGHT] * device.loader.can_derive]
    chosen = [name for name in names if any(word in name for word in arguments.names or [""])]
    if not chosen:
        raise SettingError(f"no case has such a name; there are: {', '.join(names)}")

    failed = []
    with contextlib.closing(check_all([every[name] for name in chosen if name in every], device, precision)) as checks:
        for number, name in enumerate(chosen, 1):
            outcomes = next(checks) if name in every else check_deriving(device)
            if not _report(f"{number:>3}/{len(chosen)} {name:<28}", outcomes):
                failed.append(name)
    if failed:
        raise KernelError(
            f"wrong results on {device.description}: {', '.join(failed)}. "
            "Turn those kernels off with --disable-kernel or --stock, and report this output."
        )


def _report(label: str, outcomes: Iterable["Outcome"]) -> bool:
    """Print a line for each variant of a case, and say whether none gave a wrong result."""
    is_right = True
    try:
        for outcome in outcomes:
            verdict = f"{outcome.error:.1e}{' FAILED' * outcome.failed}"
            if outcome.result is None:
                verdict = f"cannot run here: {outcome.refusal}"
            print(f"{label}{outcome.variant:<41} {verdict}", flush=True)
            is_right &= not outcome.failed
    except KernelError as error:
        print(f"{label}not checked: {error}")
    return is_right
