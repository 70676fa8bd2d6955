"""A family of models from outside sdrt: a small flow on pixels. Samplers, devices and conversion come with it.

A package would name this module in the entry point group `sdrt.families`, and `sdrt generate` would then know it.
"""

import dataclasses
import tempfile

import numpy as np
from safetensors.numpy import save_file

import sdrt
from sdrt import extend, nn, ops


class Network(nn.Module):
    def __init__(self, width: int) -> None:
        self.pixels_in = nn.Conv2d(3, width, 3, padding=1)
        self.pixels_out = nn.Conv2d(width, 3, 3, padding=1)

    def __call__(self, x: sdrt.Tensor, sigma: sdrt.Tensor) -> sdrt.Tensor:
        return self.pixels_out(ops.silu(self.pixels_in(x) + sigma))


@extend.register_family
class PixelFlow(extend.Family):
    name = "pixel-flow"

    @classmethod
    def recognise(cls, checkpoint: extend.Checkpoint) -> extend.Checkpoint | None:
        tensors = checkpoint.parts.get("unet", extend.Part()).tensors  # a single file arrives as this part
        if "pixels_in.weight" not in tensors:
            return None
        config = {"width": len(tensors["pixels_in.weight"])}
        return dataclasses.replace(checkpoint, parts={"unet": extend.Part(config, tensors)})

    @classmethod
    def build(cls, checkpoint: extend.Checkpoint) -> dict[str, nn.Module]:
        return {"unet": Network(checkpoint.parts["unet"].config["width"])}

    def __init__(self, checkpoint: extend.Checkpoint, compile) -> None:
        super().__init__(checkpoint, compile)
        self.run = compile("diffusion", self.networks["unet"], self.networks["unet"])
        self.defaults = {"width": 32, "height": 32, "steps": 8, "sampling_method": "euler", "scheduler": "flow"}
        self.size_multiple = 1

    def denoiser(self, settings: extend.Settings, embeddings) -> extend.Denoiser:
        def velocity(x: np.ndarray, sigma: float) -> sdrt.DeviceArray:
            return self.run(x, np.float32(sigma))

        return extend.Denoiser(velocity, extend.flow_levels(1), "flow")


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    shapes = Network(16).named_weights()
    with tempfile.TemporaryDirectory() as folder:
        save_file({name: rng.normal(0, 0.1, x.shape) for name, x in shapes.items()}, f"{folder}/flow.safetensors")
        sdrt.convert(f"{folder}/flow.safetensors", f"{folder}/flow.gguf", "f16")
        pipeline = sdrt.load(f"{folder}/flow.gguf")
        print(pipeline.family, pipeline.generate(seed=1)[0].info["parameters"])
