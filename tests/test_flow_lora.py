"""LoRAs on the transformer families, whose layers trainers split and fuse in different ways."""

import copy
import re

import flow_files as files
import flow_miniatures as mini
import numpy as np
import pytest
import torch
from helpers import psnr
from test_lora import kohya_lora

import sdrt

CLOSE = 42
SPELLINGS = {
    "peft": lambda path, role: f"transformer.{path}.lora_{'A' if role == 'down' else 'B'}.weight",
    "comfy": lambda path, role: f"diffusion_model.{path}.lora_{role}.weight",
    "kohya": lambda path, role: f"lora_unet_{path.replace('.', '_')}.lora_{role}.weight",
}


def tag(folder, lora):
    folder.mkdir(exist_ok=True)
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
    want = model.ours(model=files.save(tmp_path / "merged-turbo.safetensors", merged), load=parts)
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


def weights_with(model, folder, lora):
    pipeline = sdrt.load(model.folder, "cpu", lora_model_dir=folder)
    pipeline.plan(tag(folder, lora), width=16, height=16)
    return {name: x.numpy() for name, x in pipeline.loaded.model.networks["transformer"].named_weights().items()}


@pytest.mark.parametrize("family", ["flux1", pytest.param("flux2-klein", marks=pytest.mark.slow)])
def test_onetrainers_numbered_pieces_of_a_fused_layer(family, flow, tmp_path, caplog):
    state = files.original_state(family, flow(family).pipeline.transformer)
    fused, _ = adapted(state, SPELLINGS["comfy"], r"qkv|linear1|img_mlp")
    apart = {}
    for name, x in fused.items():
        path, role = name.replace("diffusion_model", "transformer").split(".lora_")
        if "img_mlp" in path:
            apart[f"{path}.lora_{role}"] = x
            continue
        up = fused[name.replace("lora_down", "lora_up")]
        for i, rows in enumerate(up.tensor_split([64, 128, 192] if "linear1" in path else 3)):
            apart[f"{path}.{i}.lora_{role}"] = (rows if role == "up.weight" else x).clone()
    want = weights_with(flow(family), tmp_path / "fused", fused)
    got = weights_with(flow(family), tmp_path / "apart", apart)
    assert all(np.array_equal(got[name], x) for name, x in want.items())
    assert "were applied" not in caplog.text


def test_z_images_double_underscore(flow, tmp_path):
    state = flow("z-image").pipeline.transformer.state_dict()
    known, _ = adapted(state, SPELLINGS["kohya"], r"^layers")
    other = {name.replace("lora_unet_", "lora_unet__"): x for name, x in known.items()}
    want = weights_with(flow("z-image"), tmp_path / "known", known)
    got = weights_with(flow("z-image"), tmp_path / "other", other)
    assert all(np.array_equal(got[name], x) for name, x in want.items())


@pytest.mark.parametrize("parts", [("unet", "te1", "te2"), ("unet", "te1"), ("te1", "te2")])
def test_an_sdxl_lora_on_flux_is_refused_though_clip_fits(parts, flow, sd, tmp_path):
    lora = {name: x for name, x in kohya_lora(sd("sdxl").pipeline).items() if name.split("_")[1] in parts}
    with pytest.raises(sdrt.ModelError, match=r"the LoRA 'l' was made for SDXL.* this flux1 model") as raised:
        weights_with(flow("flux1"), tmp_path, lora)
    assert tmp_path.name not in str(raised.value)


def test_a_flux_1_lora_on_klein_is_refused_though_attention_fits(flow, tmp_path):
    state = files.original_state("flux1", flow("flux1").pipeline.transformer)
    lora, _ = adapted(state, SPELLINGS["kohya"], r"_attn\.|img_mod")
    with pytest.raises(sdrt.ModelError, match=r"made for FLUX\.1.* this flux2-klein model"):
        weights_with(flow("flux2-klein"), tmp_path, lora)
