"""A step with a ControlNet, a tiny VAE and both upscalers, at their published sizes: sdrt and the peer take turns.

    python benchmarks/add_ons.py [--device cuda:0] [--side 512]

Weights are random. The peers are diffusers and spandrel: in F32 on the CPU, and on a GPU in F16 and channels-last.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import peers
import torch
from PIL import Image
from safetensors.torch import save_file

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.weights import catalogue

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import upscalers

Run = Callable[[], Any]


def saved(network: torch.nn.Module, path: Path) -> Path:
    for parameter in network.parameters():
        if not parameter.any():  # as a ControlNet's last layers start
            torch.nn.init.normal_(parameter, std=0.02)
    save_file({name: x.half().contiguous() for name, x in network.state_dict().items()}, path)
    return path


def cases(folder: Path, device: str, side: int) -> Iterator[tuple[str, Run, Run]]:
    """Yield each case's name, sdrt's run and the peer's. Both end with their result on the host."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    rng = np.random.default_rng(0)
    checkpoint = random_checkpoint(catalogue.find_card("sd-1.5"))

    def placed(value: Any) -> Any:
        value = value.to(device, dtype)
        return value if getattr(value, "ndim", 4) != 4 else value.to(memory_format=torch.channels_last)

    def noise(width: int) -> Image.Image:
        return Image.fromarray(rng.integers(0, 256, (width, width, 3), np.uint8))

    unet, inputs = peers.network_and_arguments("sd-1.5", side)
    control = diffusers.ControlNetModel.from_unet(unet)
    stepper = bench.StepBench(checkpoint, device, control_net=saved(control, folder / "control.safetensors"))
    unet, control, hint = placed(unet.eval()), placed(control.eval()), placed(torch.rand(2, 3, side, side))
    inputs = [placed(x) if torch.is_tensor(x) else x for x in inputs]

    def steered() -> Any:
        skips, middle = control(*inputs[:3], hint, return_dict=False)
        return unet(*inputs[:3], down_block_additional_residuals=skips, mid_block_additional_residual=middle)[0].cpu()

    yield "SD 1.5 step with a ControlNet", stepper.step({"control_image": noise(side), "width": side}), steered

    tiny = diffusers.AutoencoderTiny().eval()
    pipeline = sdrt.Pipeline(checkpoint, device, taesd=saved(tiny, folder / "taesd.safetensors"))
    latent = rng.standard_normal((1, 4, side // 8, side // 8), np.float32)
    tiny = placed(tiny)
    yield "TAESD", lambda: pipeline.decode(latent), lambda: tiny.decoder(placed(torch.tensor(latent))).cpu()

    for name, network in {
        "RRDBNet": upscalers.esrgan.ESRGAN(),
        "compact upscaler": upscalers.compact.Compact(),
    }.items():
        upscaler = sdrt.load_upscaler(saved(network, folder / f"{name}.safetensors"), device)
        picture, network = noise(side // 2), placed(network.eval())
        pixels = placed(torch.rand(1, 3, side // 2, side // 2))
        yield name, lambda: upscaler.upscale(picture), lambda: network(pixels).cpu()  # noqa: B023


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--side", type=int, default=512, help="of the picture; an upscaler reads half of that")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    diffusers.utils.logging.set_verbosity_error()
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(sdrt.device("cpu").info.processors)
    print(f"{sdrt.device(arguments.device).description}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for name, *runs in cases(Path(folder), arguments.device, arguments.side):
            ours, theirs = bench.median_seconds(runs, arguments.repeats)
            print(
                f"{name:<32}sdrt {ours * 1e3:9.1f} ms   peer {theirs * 1e3:9.1f} ms   {ours / theirs:.2f}", flush=True
            )


if __name__ == "__main__":
    main()
