"""sdrt generate, with the flags of stable-diffusion.cpp."""

import argparse
import functools
from pathlib import Path

from sdrt.cli import common, convert, flags, listings, records, sdcpp_flags, upscale
from sdrt.cli.parsing import Parser
from sdrt.declarations.parts import ADD_ONS, HUB_OPTIONS, PARTS
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError
from sdrt.weights import catalogue

# These say how the work is done, and so ask for nothing that any mode could fail to do.
_HARMLESS = {
    *("run", "mode", "verbose", "dry_run", "idle_switch", "idle_value", "threads", "device", "max_vram", "max_ram"),
    *("clip_on_cpu", "vae_on_cpu", "stock", "disable_kernel", "no_capture", "rpc_servers"),
}
_OUTPUT = ("output", "output_begin_idx", "compression_quality", "disable_image_metadata")
_USED_BY_MODE = {
    "convert": {"model", "diffusion_model", *PARTS, *HUB_OPTIONS, "prediction", "type", "output"},
    "metadata": {"image", "init_img"},
    "upscale": {"init_img", "upscale_model", "upscale_repeats", "models_dir", "type", *_OUTPUT},
}


def add_to(commands: common.Commands) -> None:
    parser = common.add_command(
        commands, "generate", "make pictures or videos", run, usage='%(prog)s -m MODEL -p "PROMPT" [flags]'
    )
    parser.epilog = f"catalogue (see `sdrt models`): {' '.join(card.name for card in catalogue.cards())}"
    parser.set_defaults(run=functools.partial(run, parser))
    add_flags(parser)


def add_flags(parser: Parser) -> None:
    flags.add_model_flags(parser)
    add = parser.add_argument
    flags.add_declared(add, SETTINGS, "prompt")
    flags.add_setting_flags(parser)
    flags.add_declared(add, PICTURES, "init_img", "ref_images")
    flags.add_declared(flags.page(parser, "inpainting"), PICTURES, "mask")
    flags.add_declared(flags.page(parser, "control"), PICTURES, "control_image", "ip_adapter_image")
    flags.add_declared(flags.page(parser, "video"), PICTURES, "end_img")
    add("--from", dest="source", metavar="PICTURE", help="take the flags that are not given from this picture's record")
    add("--compare", action="append", metavar="NAME=A,B", help="try these values side by side; twice makes a grid")

    add = flags.page(parser, "faces")
    flags.add_declared(add, PICTURES, "pm_id_images")
    add("--pm-id-images-dir", metavar="FOLDER", help="take all the pictures in a folder, in the order of their names")

    add = flags.page(parser, "settings")
    add("--without", action="append", metavar="NAME", help="leave one of the flags of --from out; may be repeated")
    add("--prompt-file", metavar="FILE", help="read the prompt from a file")
    add("--negative-prompt-file", metavar="FILE", help="likewise")

    add = flags.page(parser, "output")
    common.add_output_flags(parser.add_argument, add)
    add("--sheet", action="store_true", help="write the batch side by side, as one picture")
    add("--preview", choices=["none", "proj", "tae", "vae"], help="small and rough, by --taesd, or by the VAE")
    add("--preview-path", metavar="FILE", help="%%03d keeps each (default: preview.png, or the next free name)")
    add("--preview-interval", type=int, metavar="N", help="the steps from one preview to the next (default: 1)")
    add("--dry-run", action="store_true", help="print the plan (parts, devices, bytes, kernels) and stop")
    flags.add_runtime_flags(parser)

    add = flags.page(parser, "sdcpp")
    modes = "img_gen or vid_gen (which the model implies), adetailer (as --ad-only), upscale, convert or metadata"
    add("-M", "--mode", choices=["img_gen", "vid_gen", "adetailer", *_USED_BY_MODE], metavar="X", help=modes)
    add("--image", help="the picture for --mode metadata")
    add("--high-noise-sampling-method", metavar="X", help="accepted if it is the sampler of all the steps")
    add("--list-devices", action="store_true", help="as `sdrt devices`")
    sdcpp_flags.add_idle_flags(add)


def run(parser: Parser, arguments: argparse.Namespace, load: flags.Loader | None = None) -> None:
    _check_mode(parser, arguments)
    if arguments.list_devices:
        listings.list_devices(arguments)
    elif arguments.mode == "metadata":
        if bool(arguments.image) == bool(arguments.init_img):
            raise SettingError("--mode metadata needs one picture; give it with --image")
        records.print_command(Path(arguments.image or arguments.init_img))
    elif arguments.mode == "convert":
        _convert(arguments)
    elif arguments.mode == "upscale":
        if not arguments.init_img:
            raise SettingError("--mode upscale needs a picture; give it with -i")
        upscale.run(common.changed(arguments, pictures=[arguments.init_img]))
    else:
        from sdrt.cli import comparing, drawing

        if arguments.mode == "adetailer":
            arguments = common.changed(arguments, ad_only=True)
        arguments = records.with_recorded(parser, _with_portraits(_with_prompt_files(arguments)))
        (comparing.compare if arguments.compare else drawing.draw)(arguments, load or flags.Loader())


def _check_mode(parser: Parser, arguments: argparse.Namespace) -> None:
    """Refuse a flag that the mode has no use for."""
    if arguments.mode in _USED_BY_MODE:
        given = {name for name, value in vars(arguments).items() if value != parser.get_default(name)}
        if unused := given - _USED_BY_MODE[arguments.mode] - _HARMLESS:
            known = {name: each.flag for name, each in (PARTS | PICTURES | ADD_ONS).items()} | {"source": "--from"}
            spelled = (known.get(name, f"--{name.replace('_', '-')}") for name in sorted(unused))
            raise SettingError(f"--mode {arguments.mode} has no use for {', '.join(spelled)}; leave that out")
    elif arguments.image is not None:
        raise SettingError("--image is only for --mode metadata; give a picture to start from with -i (--init-img)")


def _with_prompt_files(arguments: argparse.Namespace) -> argparse.Namespace:
    from sdrt.batch.text import read_text

    prompts = {}
    for name in ("prompt", "negative_prompt"):
        if path := getattr(arguments, f"{name}_file"):
            if getattr(arguments, name) is not None:
                raise SettingError(f"give either {SETTINGS[name].flag} or {SETTINGS[name].flag}-file, and not both")
            prompts[name] = read_text(Path(path).expanduser(), None).strip()
    return common.changed(arguments, **prompts)


def _with_portraits(arguments: argparse.Namespace) -> argparse.Namespace:
    from PIL import Image

    if not arguments.pm_id_images_dir:
        return arguments
    folder = Path(arguments.pm_id_images_dir).expanduser()
    files = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in Image.registered_extensions()]
    if not files:
        raise SettingError(f"there are no pictures in {folder}. Check the folder for --pm-id-images-dir.")
    return common.changed(arguments, pm_id_images=[*(arguments.pm_id_images or ()), *map(str, files)])


def _convert(arguments: argparse.Namespace) -> None:
    """Convert a model. As in stable-diffusion.cpp, a part that is given by its flag with no model goes alone."""
    parts = [name for name in PARTS if name != "tokenizer" and getattr(arguments, name)]
    if len(parts) == 1 and not arguments.model and not arguments.diffusion_model:
        arguments.model = getattr(arguments, parts[0])
        setattr(arguments, parts[0], None)
    arguments.model = flags.chosen_model(arguments)
    convert.run(arguments)
