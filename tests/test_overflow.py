"""Real weights give activations past F16's 65,504. Random ones do not, so here they are made to."""

import copy

import flow_files as files
import flow_miniatures as mini
import numpy as np
import outliers
import pytest
import torch
from helpers import drawer, error, psnr

import sdrt
from sdrt import ops
from sdrt.weights.retype import retyped, storage_type


@pytest.mark.parametrize(
    "kind", ["f16", "bf16", "q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "q4_K", "q5_K", "q6_K", "int8", "fp8"]
)
@pytest.mark.parametrize("stock", [True, False])
@pytest.mark.parametrize("rows", [1, 70])
def test_products(kind, stock, rows, device):
    if device.name == "standin" and not stock and kind not in ("q5_0", "int8"):
        pytest.skip("each would take a compilation")
    draw = drawer(kind)
    weight, x = retyped("layers.0.weight", sdrt.Weight(draw(32, 256)), storage_type(kind)), 1e5 + 3e4 * draw(rows, 256)
    got = sdrt.jit(lambda x: ops.linear(x, weight), device, stock=stock, precision="bf16")(x)
    assert error(got, x @ weight.numpy().astype(np.float32).T) < (2e-2 if stock or kind != "fp8" else 6e-2)


@pytest.mark.parametrize("stock", [True, False])
def test_attention(stock, device):
    q, k, v = (drawer(i)(2, 40, 64) for i in range(3))
    got = sdrt.jit(ops.attention, device, stock=stock, precision="bf16")(q / 1e5, k * 1e5, v * 1e5)
    assert error(got, np.asarray(sdrt.jit(ops.attention, "cpu")(q, k, v)) * 1e5) < 2e-2


@pytest.mark.parametrize("stock", [True, False])
def test_norms_of_near_constant_values(stock, device):
    x = 100 + drawer(0)(2, 8, 6, 64) / 100
    by_group, by_row = sdrt.jit(lambda x: (ops.group_norm(x, 2), ops.layer_norm(x)), device, stock=stock)(x)
    exact = torch.from_numpy(x).double()
    assert error(by_group, torch.nn.functional.group_norm(exact, 2)) < 5e-3
    assert error(by_row, torch.nn.functional.layer_norm(exact, [64])) < 5e-3


# Each scales some layers up, and others down or not at all, so that what lies between them is of the order of 1e5.
PLACES = {
    "T5's last projection": ("flux1", "text_encoder_2", {"wi_1": 1e5, "DenseReluDense.wo": 1e-2}),
    "Z-Image's w2": ("z-image", "transformer", {"w3": 1e5}),
    "Z-Image's keys, values and output": ("z-image", "transformer", {"to_k": 1e5, "to_v": 1e5}),
    "FLUX.1's residual": (
        "flux1",
        "transformer",
        dict.fromkeys(["x_embedder", "to_out", "ff.net.2", "blocks.0.proj_out"], 1e5),
    ),
    "FLUX.2's residual": ("flux2-klein", "transformer", dict.fromkeys(["x_embedder", "to_out", "ff.linear_out"], 1e5)),
    "MOSS's residual": ("moss-image", "transformer", dict.fromkeys(["video_embedder", "proj.o", "proj.ffn_down"], 1e5)),
    "FLUX's VAE": ("flux1", "vae", {"decoder.up_blocks.0.resnets.1.conv2": 1e6}),
}


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("stock", [True, False])
@pytest.mark.parametrize("where", ["cpu", "cuda", "vulkan"])
def test_in_models(place, stock, where, flow, tmp_path, request):
    (family, part, gains), device = PLACES[place], request.getfixturevalue(where)
    pipeline = copy.deepcopy(flow(family).pipeline)
    for name, parameter in getattr(pipeline, part).named_parameters():
        parameter.data *= next((gain for words, gain in gains.items() if words in name), 1)
    outliers.round_weights(pipeline, torch.bfloat16)  # as published, so that the card's rounding of them does not count
    denoiser, parts = files.single_files(family, pipeline, tmp_path)
    got = flow(family).ours(model=denoiser, load={**parts, "device": device, "stock": stock}, steps=2)
    assert psnr(got, mini.picture(family, pipeline, num_inference_steps=2)) > 42
