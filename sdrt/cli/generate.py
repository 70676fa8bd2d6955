"""sdrt generate, with the flags of stable-diffusion.cpp."""

import argparse
import dataclasses
from pathlib import Path

import sdrt
from sdrt import catalogue
from sdrt.cli import common, convert, inspect, listings
from sdrt.errors import SettingError

# sdrt decides these by itself. They are in many pasted commands.
_IDLE_SWITCHES = (
    "--diffusion-fa --fa --vae-tiling --offload-to-cpu --vae-conv-direct --diffusion-conv-direct --mmap --color "
    "--stream-layers --auto-fit"
)
_IDLE_VALUES = "--vae-tile-size --vae-tile-overlap --lora-apply-mode"


def add_to(commands: common.Commands) -> None:
    known = "catalogue:\n" + "".join(f"  {card.name:<22}{card.description}\n" for card in catalogue.cards())
    parser = common.add_command(
        commands, "generate", "make pictures", run, epilog=known, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", help=common.MODEL_HELP)
    add("--diffusion-model", help="the denoiser alone, in place of -m")
    common.add_part_flags(add)
    add("--lora-model-dir", help="where the LoRAs that the prompt names are (default: here)")
    add("--embd-dir", help="a folder of textual inversions, each used by its file's name")

    add = parser.add_argument_group("picture").add_argument
    add("-p", "--prompt", default="", help="may hold (more), [less], (weighted:1.3), BREAK and <lora:name:0.8>")
    add("-n", "--negative-prompt")
    common.add_size_flags(add)
    add("-i", "--init-img", help="a picture to start from; it also sets the default size")
    add("--strength", type=float, help="how much of that picture to redo, from 0 to 1 (default: 0.75)")
    add("--mask", help="white where that picture is to be repainted")
    add("-o", "--output", help=".png, .jpg or .webp; %%03d counts from 0 (default: output.png)")
    add("-b", "--batch-count", type=int, default=1, help="how many pictures; each takes the next seed")
    add("--sheet", action="store_true", help="write the batch side by side, as one picture")
    add("--disable-image-metadata", action="store_true", help="do not record the settings in the picture")

    add = parser.add_argument_group("sampling (the defaults are the model's)").add_argument
    add("--steps", type=int)
    add("--cfg-scale", type=float, help="classifier-free guidance; 1 turns it off")
    add("--guidance", type=float, help="the guidance that FLUX.1 dev takes as an input (default: 3.5)")
    add("--flow-shift", type=float, help="how much a flow model dwells on high noise; for FLUX, its logarithm")
    add("-s", "--seed", type=int, help="negative for a random one (default: 42)")
    add("--sampling-method", help="euler, euler_a, heun, dpm2, dpm++2m, dpm++2s_a, dpm++2m_sde, lcm or ddim_trailing")
    add("--scheduler", help="discrete, karras, exponential, simple, sgm_uniform, trailing, lcm, flow or moss")
    add("--clip-skip", type=int, help="use the text encoder's layer that is this far from its end")
    add("--rng", help="cuda (default) or std_default, as in stable-diffusion.cpp; cpu, as in PyTorch on a CPU")
    add("--sampler-rng", help="for the noise added during sampling (default: as --rng)")
    common.add_runtime_flags(parser)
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
    add(*_IDLE_SWITCHES.split(), dest="idle_switch", action="store_true", help="accepted, with no effect")
    add(*_IDLE_VALUES.split(), dest="idle_value", metavar="X", help="accepted, with no effect")


def run(arguments: argparse.Namespace) -> None:
    if arguments.list_devices:
        return listings.list_devices(arguments)
    if arguments.mode == "metadata":
        if not (picture := arguments.image or arguments.init_img):
            raise SettingError("--mode metadata needs a picture; give one with --image")
        return inspect.print_command(Path(picture))
    if bool(arguments.model) == bool(arguments.diffusion_model):
        raise SettingError("give a model with either -m or --diffusion-model; `sdrt generate --help` lists some")
    arguments.model = arguments.model or arguments.diffusion_model
    arguments.output = arguments.output or ("output.gguf" if arguments.mode == "convert" else "output.png")
    return convert.run(arguments) if arguments.mode == "convert" else _generate(arguments)


def _generate(arguments: argparse.Namespace) -> None:
    from sdrt import settings
    from sdrt.atomic import check_writable
    from sdrt.pictures import writing

    asked = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(settings.Settings)}
    settings.check(asked)
    paths = writing.output_paths(arguments.output, 1 if arguments.sheet else arguments.batch_count)
    for path in () if arguments.dry_run else paths:
        check_writable(path)
    folders = {"lora_model_dir": arguments.lora_model_dir, "embd_dir": arguments.embd_dir}
    pipeline = sdrt.load(
        arguments.model, **common.part_options(arguments), **folders, **common.runtime_options(arguments)
    )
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
