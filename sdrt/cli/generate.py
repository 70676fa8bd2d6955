"""sdrt generate"""

import argparse
import dataclasses

import sdrt
from sdrt import catalogue
from sdrt.cli import common


def add_to(commands: common.Commands) -> None:
    known = "catalogue:\n" + "".join(f"  {card.name:<18}{card.description}\n" for card in catalogue.cards())
    parser = common.add_command(
        commands, "generate", "make pictures", run, epilog=known, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-m", "--model", required=True, help=common.MODEL_HELP)
    add("-p", "--prompt", default="")
    add("-n", "--negative-prompt")
    add("-o", "--output", default="output.png", help=".png, .jpg or .webp; %%03d counts from 0 (default: %(default)s)")
    add("--sheet", action="store_true", help="write the batch side by side, as one picture")
    common.add_size_flags(parser)
    add("--steps", type=int, help="(default: the model's)")
    add("-b", "--batch-count", type=int, default=1, help="how many pictures; each takes the next seed")
    add("--cfg-scale", type=float, help="classifier-free guidance, for models that take a prompt")
    add("-s", "--seed", type=int, help="negative for a random one (default: 42)")
    add("--sampling-method", help="euler, euler_a, dpm++2m or ddim_trailing (default: the model's)")
    add("--scheduler", help="discrete or trailing (default: the sampling method's)")
    add("--rng", help="cuda: noise as in stable-diffusion.cpp (default); cpu: as in PyTorch on a CPU")
    add("--sampler-rng", help="for the noise added during sampling (default: as --rng)")
    common.add_runtime_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from sdrt import pictures, settings
    from sdrt.atomic import check_writable

    asked = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(settings.Settings)}
    settings.check(asked)
    paths = pictures.output_paths(arguments.output, 1 if arguments.sheet else arguments.batch_count)
    for path in paths:
        check_writable(path)
    pipeline = sdrt.load(arguments.model, **common.runtime_options(arguments))
    written = []
    try:
        with common.progress_bar(f"sampling on {pipeline.device.name}") as progress:
            made = pipeline.stream(progress=progress, **asked)
            for path, batch in zip(paths, [list(made)] if arguments.sheet else ([one] for one in made), strict=True):
                pictures.save(pictures.sheet(batch) if arguments.sheet else batch[0], path)
                seeds = dict.fromkeys(str(picture.info["seed"]) for picture in (batch[0], batch[-1]))
                written.append(f"{common.printable(path)} (seed {' to '.join(seeds)})")
    finally:
        for line in written:
            print(line)
