"""FP8 with a scale for each block, as transformers saves it, and the quantised layouts that are refused."""

import json
import shutil

import flow_files as files
import numpy as np
import pytest
import torch
from helpers import drawer, psnr, run_cli
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import sdrt
from sdrt.weights.files import open_tensors
from sdrt.weights.folders import read_part

FP8 = torch.float8_e4m3fn
WEIGHT = torch.from_numpy(drawer("fp8")(200, 300)) * torch.logspace(-2, 0, 200)[:, None] * torch.logspace(-1, 0, 300)


def in_blocks(w, height, width):
    """The codes, their scales, and what transformers decodes them to. It takes whole blocks only, hence the padding."""
    padded = torch.nn.functional.pad(w, (0, -w.shape[1] % width, 0, -len(w) % height))
    blocks = padded.reshape(len(padded) // height, height, -1, width)
    scales = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scales[:, None, :, None]).reshape(padded.shape).to(FP8)
    decoded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return codes[: len(w), : w.shape[1]], scales, decoded[: len(w), : w.shape[1]]


def part_folder(folder, tensors, quantization):
    files.save(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return folder


@pytest.mark.parametrize("block", [(128, 128), (64, 32), (1, 128), (100, 100), (256, 128)])
@pytest.mark.parametrize("spelling", ["weight_scale_inv", "weight_scale"])
def test_the_block_is_inferred_from_shapes(block, spelling, tmp_path):
    w = WEIGHT if block != (100, 100) else WEIGHT[:100].repeat(1, 3)  # no power of two makes 9 blocks of these
    codes, scales, want = in_blocks(w, *block)
    path = files.save(tmp_path / "m.safetensors", {"weight": codes, spelling: scales}, "a.")
    tensors = open_tensors(path).tensors
    assert list(tensors) == ["a.weight"]
    np.testing.assert_array_equal(tensors["a.weight"].numpy(), want.half().numpy())


def test_a_configuration_gives_the_block(tmp_path):
    codes, scales, want = in_blocks(WEIGHT, 100, 100)
    tensors = {"a.weight": codes, "a.weight_scale_inv": scales, "a.activation_scale": torch.tensor(2.0)}
    part = read_part("llm", part_folder(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [100, 100]}))
    assert (part.config, list(part.tensors)) == ({}, ["a.weight"])
    np.testing.assert_array_equal(part.tensors["a.weight"].numpy(), want.half().numpy())


def test_other_forms_of_scales(tmp_path):
    codes, scales, want = in_blocks(WEIGHT, 1, 64)
    exponents = torch.tensor([[120, 127, 130], [110, 125, 126]], dtype=torch.uint8)
    tensors = {
        "trainer.weight": codes,
        "trainer.scale_weight": scales[..., None],
        "powers.weight": codes,
        "powers.weight_scale_inv": exponents.view(torch.float8_e8m0fnu),
        "whole.weight": codes,
        "whole.weight_scale_inv": torch.tensor(0.25),
        "plain.weight": WEIGHT,
        "plain.scale_weight": torch.ones(1),
    }
    powers = (exponents - 127.0).exp2().repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :300]
    wanted = {"trainer": want.half(), "powers": (codes.float() * powers).half(), "whole": codes.float() / 4}
    got = open_tensors(files.save(tmp_path / "m.safetensors", tensors)).tensors
    assert all(name.endswith(".weight") for name in got)
    for name, values in wanted.items():
        np.testing.assert_array_equal(got[f"{name}.weight"].numpy(), values.numpy())


def test_kleins_own_encoder(flow, tmp_path):
    """Each scale lies in another shard than its codes."""
    model = flow("flux2-klein")
    plain = dict(model.pipeline.text_encoder.state_dict())
    shards = [dict(plain), {}]
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        shards[0][name], shards[1][f"{name}_scale_inv"], plain[name] = in_blocks(plain[name], 32, 32)
    folder = shutil.copytree(model.folder / "text_encoder", tmp_path / "fp8", ignore=lambda *_: ["model.safetensors"])
    paths = [files.save(folder / f"model-0000{i + 1}-of-00002.safetensors", x) for i, x in enumerate(shards)]
    homes = {name: path.name for path, shard in zip(paths, shards, strict=True) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    config = json.loads((folder / "config.json").read_text())
    quantization = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [32, 32]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))

    want = model.ours(load={"llm": files.save(tmp_path / "plain.safetensors", plain)})
    assert psnr(model.ours(load={"llm": folder}), want) > 50
    sdrt.convert(model.folder, tmp_path / "m.gguf", llm=paths[0])
    assert psnr(model.ours(model=tmp_path / "m.gguf"), want) > 50


CODES = WEIGHT.to(FP8)
BYTES = torch.zeros(8, 4, dtype=torch.uint8)
FLOATS = torch.ones(8)


@pytest.mark.parametrize(
    ("tensors", "quantization", "words"),
    [
        ({"weight": BYTES, "weight.absmax": FLOATS, "weight.quant_state.bitsandbytes__nf4": BYTES}, {}, "bitsandbytes"),
        ({"weight": WEIGHT, "weight.absmax": FLOATS}, {}, "bitsandbytes"),
        ({"weight": BYTES.char(), "SCB": FLOATS}, {}, "bitsandbytes"),
        ({"qweight": BYTES.int(), "qzeros": BYTES.int(), "scales": FLOATS}, {}, "GPTQ or AWQ"),
        ({"qweight": BYTES.char(), "wscales": FLOATS}, {}, "SVDQuant"),
        ({"weight_packed": BYTES.int(), "weight_scale": FLOATS}, {}, "compressed-tensors"),
        ({"weight._data": CODES, "weight._scale": FLOATS}, {}, "Quanto"),
        ({"weight": BYTES, "weight_scale": CODES, "weight_scale_2": FLOATS[0]}, {}, "ModelOpt's NVFP4"),
        ({"weight": BYTES.char(), "weight_scale": FLOATS}, {}, "i8 in an unknown layout, at 'a.weight'"),
        ({"weight": WEIGHT}, {"quant_method": "awq"}, "quantised as 'awq'"),
        ({"weight": WEIGHT}, {"load_in_8bit": True}, "bitsandbytes"),
        ({"weight": WEIGHT}, {"quant_method": "compressed-tensors", "transform_config": {"R1": {}}}, "transform"),
        ({"weight": CODES}, {"quant_method": "fp8", "weight_block_size": [4.5, 40]}, "weight_block_size of"),
        ({"weight": CODES}, {"quant_method": "fp8"}, "lacks its scales"),
        ({"weight": CODES, "b.weight": CODES, "b.weight_scale_inv": torch.ones(2, 3)}, {}, "lacks its scales"),
        ({"weight": CODES, "weight_scale": torch.ones(1, 300)}, {}, "do not fit"),
        (
            {"weight": CODES, "weight_scale_inv": torch.ones(2, 3)},
            {"quant_method": "fp8", "weight_block_size": [64, 64]},
            "do not fit",
        ),
    ],
)
def test_refusals(tensors, quantization, words, tiny_ddpm, tmp_path):
    part_folder(tmp_path, {f"a.{name}": x for name, x in tensors.items()}, quantization)
    status, _, message = run_cli("generate", "-m", tiny_ddpm, "--llm", tmp_path, "-o", tmp_path / "a.png")
    assert status == 1
    assert words in message
