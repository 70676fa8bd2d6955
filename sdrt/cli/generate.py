"""sdrt generate, with the flags of stable-diffusion.cpp."""

import argparse
from pathlib import Path

from sdrt import catalogue
from sdrt.cli import common, convert, flags, inspect, listings
from sdrt.errors import SettingError


def add_to(commands: common.Commands) -> None:
    known = "catalogue:\n" + "".join(f"  {card.name:<22}{card.description}\n" for card in catalogue.cards())
    parser = common.add_command(
        commands, "generate", "make pictures", run, epilog=known, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flags.add_model_flags(parser)
    add = parser.add_argument_group("picture").add_argument
    add("-p", "--prompt", default="", help="may hold (more), [less], (weighted:1.3), BREAK and <lora:name:0.8>")
    add("-i", "--init-img", help="a picture to start from; it also sets the default size")
    add("--mask", help="white where that picture is to be repainted")
    add("-o", "--output", help=".png, .jpg or .webp; %%03d counts from 0 (default: output.png)")
    add("--sheet", action="store_true", help="write the batch side by side, as one picture")
    add("--disable-image-metadata", action="store_true", help="do not record the settings in the picture")

    flags.add_setting_flags(parser, "settings (the defaults are the model's)")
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


def run(arguments: argparse.Namespace) -> None:
    if arguments.list_devices:
        return listings.list_devices(arguments)
    if arguments.mode == "metadata":
        if not (picture := arguments.image or arguments.init_img):
            raise SettingError("--mode metadata needs a picture; give one with --image")
        return inspect.print_command(Path(picture))
    arguments.model, arguments.diffusion_model = flags.chosen_model(arguments), None
    arguments.output = arguments.output or ("output.gguf" if arguments.mode == "convert" else "output.png")
    return convert.run(arguments) if arguments.mode == "convert" else _generate(arguments)


def _generate(arguments: argparse.Namespace) -> None:
    from sdrt import settings
    from sdrt.atomic import check_writable
    from sdrt.pictures import writing

    asked = {name: getattr(arguments, name) for name in settings.TYPES}
    settings.check(asked)
    paths = writing.output_paths(arguments.output, 1 if arguments.sheet else arguments.batch_count)
    for path in () if arguments.dry_run else paths:
        check_writable(path)
    pipeline = flags.load(arguments)
    if arguments.dry_run:
        return print(pipeline.plan(init_img=arguments.init_img, mask=arguments.mask, **asked))
    written = []
    try:
        with common.progress_bar(f"sampling on {pipeline.device.name}") as progress:
            made = pipeline.stream(init_img=arguments.init_img, mask=arguments.mask, progress=progress, **asked)
            for path, batch in zip(paths, [list(made)] if arguments.sheet else ([one] for one in made), strict=True):
                writing.save(
                    writing.sheet(batch) if arguments.sheet else batch[0], path, not arguments.disable_image_metadata
                )
                seeds = dict.fromkeys(str(picture.info["seed"]) for picture in (batch[0], batch[-1]))
                written.append(f"{common.printable(path)} (seed {' to '.join(seeds)})")
    finally:
        for line in written:
            print(line)
