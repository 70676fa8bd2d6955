"""The DDPM's picture and a miniature transformer's on a device, against the CPU. Too slow on a software driver for CI.

GGML_VK_VISIBLE_DEVICES=0 python tests/other_device.py vulkan:0
"""

import sys
import tempfile
from pathlib import Path

import flow_miniatures
from helpers import psnr

import sdrt

with tempfile.TemporaryDirectory() as folder:
    flow_miniatures.build("flux1").save_pretrained(Path(folder))
    for name, model, settings in [
        ("DDPM", "google/ddpm-cifar10-32", {"steps": 10}),
        ("FLUX.1 miniature", folder, {"prompt": flow_miniatures.PROMPT, **flow_miniatures.SETTINGS}),
    ]:
        pictures = [sdrt.load(model, device).generate(**settings)[0] for device in (sys.argv[1], "cpu")]
        print(f"{name} on {sdrt.device(sys.argv[1]).description}: {psnr(*pictures):.1f} dB", flush=True)
    print(sdrt.device(sys.argv[1]).stats())
