"""What Winograd's convolution costs in accuracy: one step of google/ddpm-cifar10-32, against diffusers in F64.

python benchmarks/winograd_error.py
"""

import diffusers
import numpy as np
import torch

import sdrt

MODEL = "google/ddpm-cifar10-32"
x = np.random.default_rng(0).standard_normal((4, 3, 32, 32), np.float32)
exact = diffusers.UNet2DModel.from_pretrained(MODEL).double()
for timestep in (10, 500, 990):
    wanted = exact(torch.tensor(x).double(), timestep).sample.detach().numpy()
    for label, disable in (("Winograd", []), ("direct", ["cpu.conv2d_winograd"])):
        got = sdrt.load(MODEL, "cpu", disable=disable).loaded.model.predict(x, timestep)
        print(f"timestep {timestep:3} {label:<9}{np.linalg.norm(got - wanted) / np.linalg.norm(wanted):.1e}")
