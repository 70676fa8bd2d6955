"""One step of the CIFAR-10 DDPM: sdrt, stock ggml and diffusers take turns in one process, on the same random weights.

    python benchmarks/ddpm_step.py [--device cuda:0] [--threads N]

sdrt's step is the one that `sdrt generate` runs, from host arrays to host arrays. diffusers is given tensors that are
already on its device, and is timed in both memory formats.
"""

import argparse
import functools

import diffusers
import numpy as np
import torch

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.weights import catalogue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=sdrt.device("cpu").info.processors)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    sdrt.device("cpu").set_threads(arguments.threads)
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True

    device, checkpoint = sdrt.device(arguments.device), random_checkpoint(catalogue.find_card("ddpm-cifar10"))
    asked = {"batch_count": arguments.batch}
    ours = bench.StepBench(checkpoint, device)
    runs = {"sdrt": ours.step(asked), "sdrt --stock": bench.StepBench(checkpoint, device, stock=True).step(asked)}
    runs["sdrt"]()
    jitted, inputs = ours.last_call

    unet, dtype = checkpoint.parts["unet"], torch.float32 if device.kind == "cpu" else torch.float16
    weights = {name: torch.tensor(weight.numpy()) for name, weight in unet.tensors.items()}
    x, timestep = (torch.tensor(array, device=device.name) for array in inputs)

    def peer_step(network, x):
        network(x, timestep)
        if x.is_cuda:
            torch.cuda.synchronize()

    for label, layout in (("", torch.contiguous_format), (", channels last", torch.channels_last)):
        network = diffusers.UNet2DModel.from_config(unet.config).eval()
        network.load_state_dict(weights)
        exact = network(x.cpu(), timestep.cpu()).sample.numpy()
        torch.nn.Module.to(network, device.name, dtype, memory_format=layout)
        runs[f"diffusers{label}"] = functools.partial(peer_step, network, x.to(dtype, memory_format=layout))

    seconds = dict(zip(runs, bench.median_seconds(list(runs.values()), arguments.repeats), strict=True))
    best_peer, plan = min(time for name, time in seconds.items() if "diffusers" in name), ours.explain()
    print(
        f"{device.description} ({device.info.architecture}), {arguments.threads} CPU threads, batch {arguments.batch}"
    )
    print(f"PyTorch {torch.__version__} in {dtype}, diffusers {diffusers.__version__}, median of {arguments.repeats}")
    for name, time in seconds.items():
        print(f"  {name:<26}{time * 1e3:9.2f} ms  {time / best_peer:5.2f} x the faster diffusers")
    difference = np.linalg.norm(np.asarray(jitted(*inputs)) - exact) / np.linalg.norm(exact)
    print(f"relative error against diffusers in F32 on the CPU: {difference:.1e}")
    print(f"{plan.splits} split(s), {len(plan.fallbacks)} operations left to the CPU")


if __name__ == "__main__":
    main()
