"""The peers on the CPU: a PyTorch network as it is, and converted to OpenVINO."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

TYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


class _OfTensors(torch.nn.Module):
    """Takes a network's tensors as one flat list, and returns its first result."""

    def __init__(self, network: torch.nn.Module, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.network = network
        self.leaves, self.structure = pytree.tree_flatten(arguments)

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        result = self.network(*pytree.tree_unflatten(leaves, self.structure))
        return result if torch.is_tensor(result) else result[0]


def in_openvino(
    network: torch.nn.Module, arguments: Sequence[Any], precision: str, threads: int, file: Path
) -> Callable[[], Any]:
    """Compile a UNet or a VAE for fixed shapes and for latency. As by optimum-intel, it is first saved in F16."""
    import openvino

    flat = _OfTensors(network, arguments).eval()
    latent, *others = (leaf.float() for leaf in flat.leaves if torch.is_tensor(leaf))
    if not file.exists():
        small = latent[..., :8, :8].contiguous(), *others
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(
                flat.to(torch.float32, memory_format=torch.contiguous_format), small, check_trace=False
            )
        openvino.save_model(openvino.convert_model(traced, example_input=small), file)

    arrays = [tensor.numpy() for tensor in (latent, *others)]
    model = openvino.Core().read_model(file)
    model.reshape({number: list(array.shape) for number, array in enumerate(arrays)})
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = openvino.compile_model(model, "CPU", options).create_infer_request()
    return lambda: request.infer(arrays)
