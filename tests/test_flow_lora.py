"""LoRAs on the transformer families, whose layers trainers split and fuse in different ways."""

import copy
import re

import flow_files as files
import flow_miniatures as mini
import numpy as np
import pytest
import torch
from helpers import psnr

CLOSE = 42
SPELLINGS = {
    "peft": lambda path, role: f"transformer.{path}.lora_{'A' if role == 'down' else 'B'}.weight",
    "comfy": lambda path, role: f"diffusion_model.{path}.lora_{role}.weight",
    "kohya": lambda path, role: f"lora_unet_{path.replace('.', '_')}.lora_{role}.weight",
}


def tag(folder, lora):
    files.save(folder / "l.safetensors", lora)
    return "<lora:l:1>"


def adapted(state, spell, wanted=".", gain=0.1):
    """A LoRA for the matrices whose names match, and `state` with it merged."""
    generator, lora, merged = torch.Generator().manual_seed(1), {}, dict(state)
    for name, x in state.items():
        if x.ndim == 2 and name.endswith(".weight") and re.search(wanted, name):
            down, up = torch.randn(4, x.shape[1], generator=generator), torch.randn(len(x), 4, generator=generator)
            down *= gain * x.shape[1] ** -0.5
            lora |= {spell(name[:-7], "down"): down, spell(name[:-7], "up"): up}
            merged[name] = x + up @ down
    return lora, merged


@pytest.mark.parametrize("family", mini.FAMILIES)
def test_split_layers_on_a_fused_file(family, flow, tmp_path, caplog):
    model = flow(family)
    pipeline, (denoiser, parts) = copy.deepcopy(model.pipeline), files.single_files(family, model.pipeline, tmp_path)
    lora, merged = adapted(pipeline.transformer.state_dict(), SPELLINGS["peft"])
    pipeline.transformer.load_state_dict(merged)
    prompt, want = (
        mini.PROMPT + tag(tmp_path, lora),
        mini.picture(family, pipeline),
    )
    assert (
        psnr(model.ours(prompt, denoiser, parts | {"lora_model_dir": tmp_path}), want)
        > CLOSE
        > psnr(model.reference(), want)
    )
    assert "were applied" not in caplog.text


def with_original_lora(model, family, tmp_path, lora, merged, **load):
    """The picture from the diffusers folder with the LoRA, and that from a file with it merged."""
    _, parts = files.single_files(family, model.pipeline, tmp_path)
    want = model.ours(model=files.save(tmp_path / "merged.safetensors", merged), load=parts)
    assert psnr(model.reference(), want) < CLOSE - 5
    return model.ours(mini.PROMPT + tag(tmp_path, lora), load=load | {"lora_model_dir": tmp_path}), want


@pytest.mark.parametrize(
    ("family", "spelling"), list(zip(mini.FAMILIES, ["kohya", "kohya", "comfy", "comfy"], strict=True))
)
def test_fused_layers_on_a_split_file(family, spelling, flow, tmp_path):
    state = files.original_state(family, flow(family).pipeline.transformer)
    assert psnr(*with_original_lora(flow(family), family, tmp_path, *adapted(state, SPELLINGS[spelling]))) > CLOSE


def test_xlabs_and_a_fused_layer_without_its_mlp(flow, tmp_path):
    def spell(path, role):
        path = re.sub(r"(img|txt)_attn\.(\w+)", lambda x: f"processor.{x[2]}_lora{1 + (x[1] == 'txt')}", path)
        return f"{path.replace('linear1', 'processor.qkv_lora')}.{role}.weight"

    state = files.original_state("flux1", flow("flux1").pipeline.transformer)
    lora, merged = adapted(state, spell, r"_attn\.|linear1", gain=0.3)
    for i in range(2):
        lora[f"single_blocks.{i}.processor.qkv_lora.up.weight"] = lora[
            f"single_blocks.{i}.processor.qkv_lora.up.weight"
        ][:192]
        merged[f"single_blocks.{i}.linear1.weight"][192:] = state[f"single_blocks.{i}.linear1.weight"][192:]
    assert psnr(*with_original_lora(flow("flux1"), "flux1", tmp_path, lora, merged)) > CLOSE


def test_on_rotated_int8(flow, tmp_path):
    model = flow("flux1")
    lora, merged = adapted(files.original_state("flux1", model.pipeline.transformer), SPELLINGS["comfy"])
    got, want = with_original_lora(model, "flux1", tmp_path, lora, merged, type="int8")
    assert psnr(got, want) > psnr(model.ours(load={"type": "int8"}), model.reference()) - 3


@pytest.mark.parametrize(
    ("family", "part", "prefix"),
    [("flux1", "text_encoder_2", "lora_te3_"), ("z-image", "text_encoder", "lora_te_model_")],
)
def test_on_text_encoders(family, part, prefix, flow, tmp_path):
    model, pipeline = flow(family), copy.deepcopy(flow(family).pipeline)
    spell = lambda path, role: f"{prefix}{path.replace('.', '_')}.lora_{role}.weight"
    lora, merged = adapted(getattr(pipeline, part).state_dict(), spell, r"Dense|_proj", gain=0.5)
    getattr(pipeline, part).load_state_dict(merged)
    want = mini.picture(family, pipeline)
    got = model.ours(mini.PROMPT + tag(tmp_path, lora), load={"lora_model_dir": tmp_path})
    assert psnr(got, want) > CLOSE > psnr(np.asarray(model.reference()), want)
