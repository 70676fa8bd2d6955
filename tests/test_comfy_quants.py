"""ComfyUI's quantised layers, made by comfy-kitchen's quantisers."""

import json

import flow_files as files
import flow_miniatures as mini
import numpy as np
import pytest
import torch
from comfy_kitchen.backends import eager
from helpers import drawer, error, psnr

import sdrt
from sdrt import ops
from sdrt.graph.weight import gathered, rows_of
from sdrt.weights.retype import retyped, storage_type

F32 = torch.float32


def marker(**record):
    return {"comfy_quant": torch.tensor(list(json.dumps(record).encode()), dtype=torch.uint8)}


def int8(w, group=256, nested=False):
    q, scale = eager.quantize_int8_convrot_weight(w, group)
    options = {"convrot": True, "convrot_groupsize": group, "per_row": True}
    record = marker(format="int8_tensorwise", **{"params": options} if nested else options)
    return {"weight": q, "weight_scale": scale, **record}, eager.dequantize_int8_convrot_weight(q, scale, group)


def int8_plain(w):
    q, scale = eager.quantization.quantize_int8_tensorwise(w)
    return {"weight": q, "weight_scale": scale, **marker(format="int8_tensorwise")}, q * scale


def fp8(w, kind, scale_name=None, **others):
    scale = w.abs().max() / 400 if scale_name else torch.tensor(1.0)
    q = eager.quantize_per_tensor_fp8(w, scale, kind)
    tensors = {"weight": q, **others}
    if scale_name:
        tensors[scale_name] = scale
    return tensors, eager.dequantize_per_tensor_fp8(q, scale, F32)


def w4a4(w):
    q, scale = eager.quantize_convrot_w4a4_weight(w, 64)
    tensors = {"weight": q, "weight_scale": scale, **marker(format="convrot_w4a4", convrot_groupsize=64)}
    return tensors, eager.dequantize_convrot_w4a4_weight(q, scale, 64)


def w4a8(w, as_bits=False, **options):
    q, steps, scale, correction, book = eager.quantize_w4a8_int8_weight(w, **options)
    tensors = {"weight": q, "weight_s_rel": steps.view(torch.uint8) if as_bits else steps, "weight_s_channel": scale}
    tensors |= {name: x for name, x in (("weight_codebook", book), ("weight_correction", correction)) if x is not None}
    size = options.get("group_size", 16)
    want = eager.dequantize_w4a8_int8_weight(q, steps, scale, book, correction, size, output_dtype=F32)
    return tensors | marker(format="asym_w4a8_int8", group_size=size), want


def nvfp4(w, as_bits=False):
    whole = w.abs().max() / (448 * 6)
    q, scales = eager.quantize_nvfp4(w, whole)
    tensors = {"weight": q, "weight_scale": scales.view(torch.uint8) if as_bits else scales, "weight_scale_2": whole}
    want = eager.dequantize_nvfp4(q, whole, scales, F32)
    return tensors | {"input_scale": torch.tensor(3.0)} | marker(format="nvfp4"), want


def mxfp8(w, as_bits=False):
    q, scales = eager.quantize_mxfp8(w)
    tensors = {"weight": q, "weight_scale": scales.view(torch.uint8) if as_bits else scales}
    return tensors | marker(format="mxfp8"), eager.dequantize_mxfp8(q, scales, F32)


def uneven(w):
    """Three tiles of rows, the last one short, and blocks of very different sizes."""
    w = torch.cat([w, w.flip(0), w.flip(1)])[:, :416]
    return w * torch.logspace(-1, 1, len(w))[:, None] * torch.logspace(0, 1, w.shape[1])


FORMATS = {
    "int8 by 256": int8,
    "int8 by 64": lambda w: int8(w, 64, nested=True),
    "int8 by 16": lambda w: int8(w[:, :48], 16),
    "int8 tiny scales": lambda w: int8(w * 1e-6),
    "int8 unrotated": int8_plain,
    "e4m3": lambda w: fp8(w, torch.float8_e4m3fn),
    "e5m2": lambda w: fp8(w, torch.float8_e5m2),
    "e4m3 scaled": lambda w: fp8(
        w, torch.float8_e4m3fn, "weight_scale", input_scale=torch.tensor(2.0), **marker(format="float8_e4m3fn")
    ),
    "e5m2 scaled the old way": lambda w: fp8(w, torch.float8_e5m2, "scale_weight", scale_input=torch.tensor(1.0)),
    "nvfp4": nvfp4,
    "mxfp8": mxfp8,
    "w4a4": w4a4,
    "w4a8": w4a8,
    "w4a8 uniform": lambda w: w4a8(w, as_bits=True, codebook=False, group_size=32),
    "w4a8 asymmetric": lambda w: w4a8(w + 0.02, symmetric=False),
}


def loaded(name, tmp_path, edit=lambda tensors: tensors, metadata=None):
    """Save one layer in a format, and return it as sdrt loads it and as comfy-kitchen decodes it."""
    tensors, want = FORMATS[name](torch.from_numpy(drawer(name)(96, 512)) / 20)
    state = {f"layer.{key}": x for key, x in edit(tensors).items()} | {
        "scaled_fp8": torch.empty(0),
        "a.comfy_attention.config": torch.zeros(2, dtype=torch.uint8),
    }
    weights = sdrt.load_weights(files.save(tmp_path / "m.safetensors", state, metadata=metadata))
    assert list(weights) == ["layer.weight"]
    return weights["layer.weight"], want.float().numpy()


@pytest.mark.parametrize("name", FORMATS)
def test_values(name, tmp_path):
    weight, want = loaded(name, tmp_path)
    assert error(weight.numpy(), want) < 1e-3
    assert error(rows_of(weight, 32, 64).numpy(), want[32:64]) < 1e-3
    assert error(gathered(weight, [7, 90, 7]), want[[7, 90, 7]]) < 1e-3


@pytest.mark.parametrize("quantise", [nvfp4, mxfp8])
@pytest.mark.parametrize("as_bits", [False, True])
def test_tiled_scales(quantise, as_bits, tmp_path):
    tensors, want = quantise(uneven(torch.from_numpy(drawer(0)(96, 512))), as_bits)
    weight = sdrt.load_weights(files.save(tmp_path / "m.safetensors", tensors))["weight"]
    np.testing.assert_array_equal(weight.numpy(), want.half().numpy())
    np.testing.assert_array_equal(rows_of(weight, 100, 270).numpy(), want[100:270].half().numpy())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("size", [1, 1e5])
def test_stock_lowering(name, size, device, tmp_path):
    weight, want = loaded(name, tmp_path)
    draw = drawer(0)
    x = draw(2, 19, want.shape[1]) * size
    bias = draw(96) * want.std()
    down = draw(4, want.shape[1])
    up = draw(96, 4) * want.std()

    with_bias = sdrt.jit(lambda x: ops.linear(x, weight, bias), device, stock=True)
    assert error(with_bias(x), x @ want.T + bias) < 2e-2
    with_lora = sdrt.jit(lambda x: ops.linear(x, weight, None, (down, up)), device, stock=True)
    assert error(with_lora(x), x @ (want + up @ down).T) < 2e-2
    look_up = sdrt.jit(lambda ids: ops.embedding(ids, weight), device, stock=True)
    assert error(look_up(np.array([95, 3])), want[[95, 3]]) < 2e-3


@pytest.mark.parametrize("name", ["int8 unrotated", "e4m3 scaled", "w4a8"])
def test_weights_stay_in_eight_bits(name, cpu, tmp_path):
    weight, want = loaded(name, tmp_path)
    x = np.ones((3, 512))
    sdrt.jit(lambda x: ops.linear(x, loaded(name, tmp_path)[0]), cpu)(x)  # the rotation's matrix is made once
    run = sdrt.jit(lambda x: ops.linear(x, weight), cpu)
    before = cpu.stats().weight_bytes
    run(x)
    assert cpu.stats().weight_bytes - before < 1.1 * want.size


def test_layers_listed_in_the_header(tmp_path):
    listed = {
        "_quantization_metadata": json.dumps({"layers": {"layer": {"format": "int8_tensorwise", "convrot": True}}})
    }
    weight, want = loaded("int8 by 256", tmp_path, lambda x: {k: x[k] for k in ("weight", "weight_scale")}, listed)
    assert error(weight.numpy(), want) < 1e-3


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("w4a4", marker(format="w6a8_int8"), "quantised as 'w6a8_int8' at layer"),
        ("nvfp4", marker(format="nvfp4", convrot=True), "nvfp4 with ConvRot"),
        ("nvfp4", {"weight_scale": torch.ones(96, 32, dtype=torch.uint8)}, "are not the tiles"),
        ("mxfp8", marker(format="float8_e4m3fn"), "MXFP8 without ComfyUI's marker"),
        ("e4m3 scaled", {"scale_weight": torch.tensor(2.0)}, "both a weight_scale and a scale_weight"),
        ("w4a8", {"weight": torch.zeros(96, 192, dtype=torch.int8)}, "3-bit"),
        ("int8 by 256", {"weight_scale": torch.ones(95, 1)}, "damaged at layer: its weight_scale has shape"),
        ("int8 by 16", marker(format="int8_tensorwise", convrot=True), "48 inputs cannot be rotated in groups of 256"),
        ("int8 by 256", {"comfy_quant": torch.ones(3, dtype=torch.uint8)}, "damaged at layer"),
    ],
)
def test_refusals(name, change, words, tmp_path):
    with pytest.raises(sdrt.ModelError, match=words):
        loaded(name, tmp_path, lambda tensors: tensors | change)


@pytest.mark.parametrize(("width", "group"), [(512, 256), (192, 64), (48, 16)])
def test_our_int8_is_theirs(width, group):
    w = drawer(width)(700, width)
    ours = retyped("layers.0.weight", sdrt.Weight(w), storage_type("int8"))
    codes, scales = eager.quantize_int8_convrot_weight(torch.from_numpy(w), group)
    assert ours.group == group and error(ours.scales().numpy(), scales[:, 0]) < 1e-6
    assert np.mean(ours.codes.values(slice(0, 700)) != codes.numpy()) < 1e-4  # ties may round either way


def test_a_model_in_mixed_formats(flow, tmp_path):
    """Fused INT8 layers in the transformer; W4A8 and a rotated INT8 embedding in the encoder."""
    model = flow("moss-image")
    _, parts = files.single_files("moss-image", model.pipeline, tmp_path)

    def save_packed_and_plain(stem, state, quantise):
        """`quantise` gives a matrix's tensors and their values, or False to leave it alone."""
        packed = dict(state)
        plain = dict(state)
        for name, w in state.items():
            quantised = w.ndim == 2 and quantise(name, w)
            if quantised:
                tensors, values = quantised
                packed |= {name.removesuffix("weight") + key: x for key, x in tensors.items()}
                plain[name] = values.float()
        return [files.save(tmp_path / f"{stem}{i}.safetensors", x) for i, x in enumerate((packed, plain))]

    def small_w4a8(w):
        q, steps, scale, _, book = eager.quantize_w4a8_int8_weight(w, convrot_groupsize=16)
        tensors = {"weight": q, "weight_s_rel": steps, "weight_s_channel": scale, "weight_codebook": book}
        want = eager.dequantize_w4a8_int8_weight(q, steps, scale, book, convrot_groupsize=16, output_dtype=F32)
        return tensors | marker(format="asym_w4a8_int8", convrot_groupsize=16), want

    def quantise_denoiser(name, w):
        return name.startswith("layers.") and int8(w, 16 if w.shape[1] % 64 else 64)

    def quantise_encoder(name, w):
        if "embed" in name:
            return int8(w, 64)
        return "mlp" in name and small_w4a8(w)

    state = files.original_state("moss-image", model.pipeline.transformer)
    denoisers = save_packed_and_plain("dit", state, quantise_denoiser)
    encoders = save_packed_and_plain("llm", model.pipeline.text_encoder.state_dict(), quantise_encoder)
    got, want = (model.ours(mini.PROMPT, x, parts | {"llm": y}) for x, y in zip(denoisers, encoders, strict=True))
    assert psnr(got, want) > 35


def test_an_encoder_with_nvfp4_mxfp8_and_fp8_layers(flow, tmp_path):
    model = flow("flux2-klein")
    plain = dict(model.pipeline.text_encoder.state_dict())
    packed = dict(plain)

    def quantise(name, w):
        if "mlp" in name:
            return nvfp4(w)
        if "q_proj" in name:
            return mxfp8(w)
        return fp8(w, torch.float8_e4m3fn, "weight_scale")

    for name, w in list(plain.items()):
        if name.endswith("_proj.weight"):
            tensors, plain[name] = quantise(name, w)
            packed |= {name.removesuffix("weight") + key: x for key, x in tensors.items()}
    got = model.ours(load={"llm": files.save(tmp_path / "packed.safetensors", packed)})
    want = model.ours(load={"llm": files.save(tmp_path / "plain.safetensors", plain)})
    assert psnr(got, want) > 45
