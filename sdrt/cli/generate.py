"""sdrt generate, with the flags of stable-diffusion.cpp."""

import argparse
import functools
from pathlib import Path
from typing import Any

from sdrt.cli import common, convert, flags, inspect, listings
from sdrt.declarations import checking
from sdrt.declarations.parts import PARTS
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError
from sdrt.weights import catalogue

# These say how the work is done, and so ask for nothing that any mode could fail to do.
_HARMLESS = {
    *("run", "mode", "verbose", "dry_run", "idle_switch", "idle_value", "threads", "device", "max_vram", "max_ram"),
    *("clip_on_cpu", "vae_on_cpu", "stock", "disable_kernel", "no_capture"),
}
_USED_BY_MODE = {
    "convert": {"model", "diffusion_model", *PARTS, "prediction", "type", "output"},
    "metadata": {"image", "init_img"},
}


def add_to(commands: common.Commands) -> None:
    known = "catalogue:\n" + "".join(f"  {card.name:<22}{card.description}\n" for card in catalogue.cards())
    parser = common.add_command(
        commands, "generate", "make pictures", run, epilog=known, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(run=functools.partial(_run_checked, parser))
    flags.add_model_flags(parser)
    add = parser.add_argument_group("picture").add_argument
    flags.add_declared(add, SETTINGS, "prompt")
    flags.add_declared(add, PICTURES)
    add("-o", "--output", help=".png, .jpg or .webp; %%03d counts from 0 (default: output.png, or the next free name)")
    add("--sheet", action="store_true", help="write the batch side by side, as one picture")
    add("--disable-image-metadata", action="store_true", help="do not record the settings in the picture")

    flags.add_setting_flags(parser, "settings")
    flags.add_runtime_flags(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="print the plan (parts, devices, bytes, kernels) and stop"
    )

    add = parser.add_argument_group("from stable-diffusion.cpp").add_argument
    add(
        "-M",
        "--mode",
        choices=["img_gen", "convert", "metadata"],
        default="img_gen",
        help="the others are commands here",
    )
    add("--image", help="the picture for --mode metadata")
    add("--list-devices", action="store_true", help="as `sdrt devices`")
    flags.add_idle_flags(add)


def _run_checked(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Refuse a flag that the mode has no use for, and then run."""
    if arguments.mode in _USED_BY_MODE:
        given = {name for name, value in vars(arguments).items() if value != parser.get_default(name)}
        if unused := given - _USED_BY_MODE[arguments.mode] - _HARMLESS:
            known = PARTS | PICTURES
            spelled = (known[name].flag if name in known else f"--{name.replace('_', '-')}" for name in sorted(unused))
            raise SettingError(f"--mode {arguments.mode} has no use for {', '.join(spelled)}; leave that out")
    elif arguments.image is not None:
        raise SettingError("--image is only for --mode metadata; give a picture to start from with -i (--init-img)")
    run(arguments)


def run(arguments: argparse.Namespace) -> None:
    if arguments.list_devices:
        listings.list_devices(arguments)
    elif arguments.mode == "metadata":
        if bool(arguments.image) == bool(arguments.init_img):
            raise SettingError("--mode metadata needs one picture; give it with --image")
        inspect.print_command(Path(arguments.image or arguments.init_img))
    elif arguments.mode == "convert":
        _convert(arguments)
    else:
        _generate(arguments)


def _convert(arguments: argparse.Namespace) -> None:
    """Convert a model. As in stable-diffusion.cpp, a part that is given by its flag with no model goes alone."""
    parts = [name for name in PARTS if name != "tokenizer" and getattr(arguments, name)]
    if len(parts) == 1 and not arguments.model and not arguments.diffusion_model:
        arguments.model = getattr(arguments, parts[0])
        setattr(arguments, parts[0], None)
    arguments.model = flags.chosen_model(arguments)
    convert.run(arguments)


def _generate(arguments: argparse.Namespace) -> None:
    from sdrt.atomic import Inputs, check_writable
    from sdrt.pictures import writing
    from sdrt.pictures.references import listed

    flags.chosen_model(arguments)
    asked = flags.values_of(arguments, SETTINGS)
    checking.check(asked)
    sources = flags.values_of(arguments, PICTURES)
    output = writing.picture_output(arguments.output, 1 if arguments.sheet else arguments.batch_count)
    Inputs(path for source in sources.values() for path in listed(source)).protect(output.path)
    if not arguments.dry_run:
        check_writable(output.path)
    pipeline = flags.load(arguments)
    if output.path.exists():
        request = pipeline.checker()(asked | sources)
        Inputs([*(file.path for file in pipeline.files), *request.files]).protect(output.path)
    if arguments.dry_run:
        print(pipeline.plan(**sources, **asked))
        return
    written = []

    def write(batch: list[Any]) -> None:
        picture = writing.sheet(batch) if arguments.sheet else batch[0]
        writing.save_to(picture, output, not arguments.disable_image_metadata)
        seeds = dict.fromkeys(str(each.info["seed"]) for each in (batch[0], batch[-1]))
        written.append(f"{common.printable(output.path)} (seed {' to '.join(seeds)})")

    device = pipeline.device
    try:
        with (
            common.progress_bar(f"sampling on {device.name}") as progress,
            common.writer(device.kind != "cpu") as start,
        ):
            made = pipeline.stream(progress=progress, **sources, **asked)
            batches = [list(made)] if arguments.sheet else ([picture] for picture in made)  # one for each file
            for batch in batches:
                start(functools.partial(write, batch))
    finally:
        for line in written:
            print(line)
