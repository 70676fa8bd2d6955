"""What each of the CPU's kinds of arithmetic costs on trained weights, against diffusers in F32.

    python benchmarks/cpu_error.py [--emulate]

It gives the relative error of a step of the DDPM, and the PSNR of a photograph that Stable Diffusion's VAE decodes.
The weights are rounded to F16 first. `--emulate` is for a processor without AMX.
"""

import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))
if "--emulate" in sys.argv:
    importlib.import_module("emulated_tiles")

import diffusers  # noqa: E402
import numpy as np  # noqa: E402
import sd_miniatures  # noqa: E402
import torch  # noqa: E402
from helpers import error, psnr  # noqa: E402
from PIL import Image  # noqa: E402

import sdrt  # noqa: E402

# The value of $SDRT_CPU_BF16, and the options of `sdrt.load`.
WAYS: dict[str, tuple[str, dict[str, Any]]] = {
    "F32, direct": ("off", {"disable": ["cpu.conv2d_winograd"]}),
    "F32, Winograd": ("off", {}),
    "BF16": ("amx", {}),
    "--fast": ("amx", {"fast": True}),
}


def report(title: str, pipeline: Any, ours: Callable[[Any], Any], theirs: Callable[[Any], Any], measure: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pipeline.to(torch.float16).save_pretrained(folder)
        want = theirs(pipeline.to(torch.float32))
        for label, (unit, options) in WAYS.items():
            os.environ["SDRT_CPU_BF16"] = unit
            got = ours(sdrt.load(folder, "cpu", **options).loaded.model)
            print(f"{title:<12}{label:<18}{measure(got, want):.3g}", flush=True)
    print(f"{title:<12}{'PyTorch in BF16':<18}{measure(theirs(pipeline.to(torch.bfloat16)), want):.3g}")


def pixels(values: Any) -> Any:
    return np.clip(np.asarray(values) * 127.5 + 127.5, 0, 255).round()


torch.set_grad_enabled(False)
photograph = Image.open(TESTS / "data/astronaut.webp").convert("RGB").resize((128, 128))
clean = torch.tensor(np.asarray(photograph)).permute(2, 0, 1)[None] / 127.5 - 1

ddpm = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
noise = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
noisy = ddpm.scheduler.add_noise(torch.nn.functional.avg_pool2d(clean, 4), noise, torch.tensor([300]))
report(
    "DDPM step",
    ddpm,
    lambda model: model.predict(noisy.numpy(), 300),
    lambda pipeline: pipeline.unet(noisy.to(pipeline.dtype), 300).sample.float().numpy(),
    error,
)

sd = sd_miniatures.build("sd1")
sd.vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
latent = sd.vae.encode(clean).latent_dist.mean
report(
    "VAE, in dB",
    sd,
    lambda model: pixels(model.decode(latent.numpy() * sd.vae.config.scaling_factor)),
    lambda pipeline: pixels(pipeline.vae.decode(latent.to(pipeline.vae.dtype)).sample.float()),
    psnr,
)
