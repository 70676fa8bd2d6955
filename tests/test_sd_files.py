"""Every way that a Stable Diffusion checkpoint is stored, at miniature size; and the real layouts, without weights."""

import json
import os
import shutil

import gguf
import numpy as np
import pytest
import sd_miniatures as mini
import torch
from diffusers.loaders import single_file_utils
from helpers import psnr, run_cli
from real_layouts import header_only, real_layout
from safetensors.torch import save_file
from test_sd import CLOSE, FAMILIES, ours

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.pipeline.clips import stand_in_frame
from sdrt.pipeline.identify import identify
from sdrt.weights import catalogue
from sdrt.weights.locate import open_checkpoint


def parts_of(family, sd, **options):
    return mini.single_file_parts(family, sd(family, **options).pipeline)


def saved(path, tensors):
    save_file(tensors, path)
    return path


@pytest.mark.parametrize("family", FAMILIES)
def test_the_miniatures_original_names_are_those_that_diffusers_converts_from(family, sd):
    pipeline, tensors = sd(family).pipeline, mini.joined(parts_of(family, sd))
    for network, convert in (
        (pipeline.unet, single_file_utils.convert_ldm_unet_checkpoint),
        (pipeline.vae, single_file_utils.convert_ldm_vae_checkpoint),
    ):
        converted = convert(dict(tensors), network.config)
        assert all(torch.equal(converted[name], x) for name, x in network.state_dict().items())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_single_file_and_its_conversion(family, sd, tmp_path, caplog):
    path = saved(tmp_path / "m.safetensors", mini.joined(parts_of(family, sd)))
    pipeline = sdrt.load(path, "cpu")
    assert pipeline.family == family
    assert psnr(first := ours(pipeline), sd(family).reference()) > CLOSE
    sdrt.convert(path, tmp_path / "m.gguf")
    assert ours(tmp_path / "m.gguf").tobytes() == first.tobytes()
    assert "not used" not in caplog.text


def test_a_converted_folder_needs_nothing_beside_it(sd, tmp_path, monkeypatch):
    assert run_cli("-M", "convert", "-m", sd("sdxl").folder, "-o", tmp_path / "m.gguf")[0] == 0
    monkeypatch.delattr("sdrt.encoders.clip_files.standard_vocabulary")
    assert psnr(ours(tmp_path / "m.gguf"), sd("sdxl").reference()) > CLOSE


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q6_K", "q5_K", "q4_K", "q4_0"])
def test_types(kind, sd, tmp_path):
    """Against diffusers with the same rounded weights. Stock ggml quantises the activations too."""
    sdrt.convert(sd("sd1").folder, tmp_path / "m.gguf", kind)
    weights, pipeline = sdrt.load_weights(tmp_path / "m.gguf"), mini.build("sd1")
    assert kind in {str(x.dtype) for x in weights.values()}
    for part in ("unet", "vae", "text_encoder"):
        for name, parameter in getattr(pipeline, part).named_parameters():
            values = weights[f"{part}.{name.removeprefix('text_model.')}"].numpy().astype(np.float32)
            parameter.data = torch.tensor(values).reshape(parameter.shape)
    got = ours(tmp_path / "m.gguf")
    assert psnr(got, mini.picture(pipeline)) > (30 if kind.startswith("q") else CLOSE)
    assert got.tobytes() == ours(sdrt.load(sd("sd1").folder, "cpu", type=kind)).tobytes()


def test_markers_of_v_prediction_and_zero_terminal_snr(sd, tmp_path):
    options = {"scheduler": {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}}
    tensors = mini.joined(parts_of("sdxl", sd, **options)) | {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}
    assert psnr(ours(saved(tmp_path / "m.safetensors", tensors)), sd("sdxl", **options).reference()) > CLOSE


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickled_checkpoint_is_read_and_never_run(sd, tmp_path):
    tensors = mini.joined(parts_of("sd1", sd))
    name = "model.diffusion_model.time_embed.0.weight"
    tensors[name] = torch.cat([tensors[name].T] * 2)[len(tensors[name].T) :].T  # strided, and offset in its storage
    torch.save({"state_dict": tensors, "callbacks": {"x": Trap(tmp_path / "sprung")}, "epoch": 3}, tmp_path / "m.ckpt")
    assert psnr(ours(tmp_path / "m.ckpt"), sd("sd1").reference()) > CLOSE
    assert not (tmp_path / "sprung").exists()
    (tmp_path / "m.ckpt").write_bytes((tmp_path / "m.ckpt").read_bytes()[:100_000])
    with pytest.raises(sdrt.ModelError, match="incomplete"):
        sdrt.load(tmp_path / "m.ckpt")


def write_gguf(path, tensors, comfy):
    """Q8_0 where the converter would use it. Returns the values that the file holds."""
    writer, kind, held = gguf.GGUFWriter(path, "sdxl"), gguf.GGMLQuantizationType.Q8_0, {}
    for name, tensor in tensors.items():
        values = tensor.numpy()
        if comfy and values.ndim > 1 and values.size >= 512 and values.size % 256 == 0 and values.shape[-1] % 256:
            writer.add_key_value(
                f"comfy.gguf.orig_shape.{name}", values.shape, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32
            )
            values = values.reshape(-1, 256)
        if values.ndim and values.shape[-1] % 32 == 0 and (values.ndim > 1 if comfy else not name.endswith(".bias")):
            writer.add_tensor(name, raw := gguf.quantize(values, kind), raw_dtype=kind)
            values = gguf.dequantize(raw, kind)
        else:
            writer.add_tensor(name, np.atleast_1d(values))
        held[name] = torch.tensor(values).reshape(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return held


@pytest.mark.parametrize("comfy", [False, True])
def test_other_converters_ggufs(comfy, sd, tmp_path):
    parts = parts_of("sdxl", sd)
    if comfy:  # the denoiser alone, in diffusers' names
        held = write_gguf(tmp_path / "m.gguf", mini.joined({"": sd("sdxl").pipeline.unet.state_dict()}), comfy)
        given = zip(("vae", "clip_l", "clip_g"), list(parts.values())[1:], strict=True)
        options = {flag: saved(tmp_path / f"{flag}.safetensors", mini.joined({"": part})) for flag, part in given}
    else:
        held, options = write_gguf(tmp_path / "m.gguf", mini.joined(parts), comfy), {}
    want = ours(sdrt.load(saved(tmp_path / "held.safetensors", held), "cpu", **options))
    assert psnr(want, sd("sdxl").reference()) > 25
    assert psnr(ours(sdrt.load(tmp_path / "m.gguf", "cpu", **options)), want) > 30


def test_parts_are_replaced(sd, tmp_path):
    expected = mini.build("sd1")
    expected.text_encoder = mini.clip(32, "quick_gelu")
    expected.vae = mini.perturbed(expected.vae, seed=5)
    expected.vae.save_pretrained(tmp_path / "vae")
    expected.text_encoder.save_pretrained(tmp_path / "clip")
    want = mini.picture(expected)
    assert psnr(sd("sd1").reference(), want) < CLOSE
    for vae in (tmp_path / "vae", tmp_path / "vae/diffusion_pytorch_model.safetensors"):
        pipeline = sdrt.load(sd("sd1").folder, "cpu", vae=vae, clip_l=tmp_path / "clip/model.safetensors")
        assert psnr(ours(pipeline), want) > CLOSE


def test_a_tokenizer_in_the_older_files_with_windows_line_ends(sd, tmp_path):
    vocabulary = mini.standard_vocabulary()
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary["vocab"]))
    (tmp_path / "merges.txt").write_bytes("\r\n".join(["#version: 0.2", *vocabulary["merges"], ""]).encode("utf-8-sig"))
    assert psnr(ours(sdrt.load(sd("sd2").folder, "cpu", tokenizer=tmp_path)), sd("sd2").reference()) > CLOSE


def test_every_missing_or_mismatched_part_is_listed(sd, tmp_path):
    unet, vae, clip_l, _ = ({"": part} for part in parts_of("sdxl", sd).values())
    denoiser, narrow = (
        saved(tmp_path / "unet.safetensors", mini.joined(unet)),
        saved(tmp_path / "l.safetensors", mini.joined(clip_l)),
    )
    with pytest.raises(
        sdrt.ModelError, match=r"(?s)no vae.*--vae.*no text_encoder;.*--clip_l.*no text_encoder_2.*--clip_g"
    ):
        sdrt.load(denoiser)
    with pytest.raises(sdrt.ModelError, match=r"(?s)64 wide, but its unet needs 160.*no vae"):
        sdrt.load(denoiser, clip_l=narrow, clip_g=narrow)
    with pytest.raises(sdrt.ModelError, match="no file .*nope.sft for --vae"):
        sdrt.load(sd("sdxl").folder, vae=tmp_path / "nope.sft")
    with pytest.raises(sdrt.ModelError, match="in its vae.*is missing"):
        sdrt.load(sd("sdxl").folder, vae=narrow)
    with pytest.raises(sdrt.SettingError, match="no use for --clip_g"):
        sdrt.load(sd("sd1").folder, clip_g=narrow)
    lora = {"lora_unet_x.lora_up.weight": torch.ones(1)}
    for tensors, words in (
        (mini.joined(vae), "a VAE.*--vae"),
        (mini.joined(clip_l), "text encoder.*--clip_l"),
        (lora, "a LoRA"),
    ):
        with pytest.raises(sdrt.ModelError, match=words):
            sdrt.load(saved(tmp_path / "other.safetensors", tensors))


def test_a_safety_checker_is_left_unread(sd, tmp_path):
    index = shutil.copytree(sd("sd1").folder, tmp_path / "m") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"safety_checker": ["stable_diffusion", "Checker"]}))
    assert sdrt.load(tmp_path / "m").family == "sd1"


@pytest.mark.parametrize(
    ("family", "card", "values"),
    [("sd1", "sd-1.5", 859520964), ("sd2", "sd-2.1", 865910724), ("sdxl", "sdxl", 2567463684)],
)
def test_real_layouts(family, card, values, tmp_path, caplog):
    shapes = real_layout(family)
    kind, checkpoint = identify(open_checkpoint(header_only(tmp_path / "m.safetensors", shapes)))
    assert kind.name == family
    networks = kind(checkpoint, lambda role, network, function, *_, **__: function).networks  # raises if any is missing
    used = {weight.name for network in networks.values() for weight in network.named_weights().values()}
    assert "not used" not in caplog.text
    denoiser_and_vae = {name for name in shapes if name.startswith(("model.diffusion_model.", "first_stage_model."))}
    assert denoiser_and_vae <= used
    assert sum(x.size for x in networks["unet"].named_weights().values()) == values

    published = kind.build(random_checkpoint(catalogue.find_card(card)))
    for name, network in networks.items():
        assert {k: x.shape for k, x in network.named_weights().items()} == {
            k: x.shape for k, x in published[name].named_weights().items()
        }
    heads = [
        np.broadcast_to(x["unet"].config.attention_head_dim, len(x["unet"].down_blocks)).tolist()
        for x in (networks, published)
    ]
    assert heads[0] == heads[1]


def test_sd2_files_that_predict_v_are_told_by_one_bias(tmp_path):
    path = header_only(tmp_path / "m.safetensors", real_layout("sd2"))
    assert identify(open_checkpoint(path))[1].parts["scheduler"].config["prediction_type"] == "epsilon"
    with open(path, "r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        file.seek(
            header["model.diffusion_model.output_blocks.11.1.transformer_blocks.0.norm1.bias"]["data_offsets"][0], 1
        )
        file.write(np.resize(np.float16([0.1, -0.1]), 320).tobytes())
    parts = identify(open_checkpoint(path))[1].parts
    assert (parts["scheduler"].config["prediction_type"], parts["unet"].config["sample_size"]) == ("v_prediction", 96)


@pytest.mark.slow
@pytest.mark.parametrize("card", catalogue.cards(), ids=lambda card: card.name)
def test_every_card_describes_a_model_that_loads(card):
    pipeline = bench.StepBench(random_checkpoint(card), "cpu")
    assert pipeline.family == card.family
    assert pipeline.checker()(stand_in_frame(pipeline.loaded.model)).settings.steps == card.defaults["steps"]


def test_a_card_downloads_its_repository_and_brings_its_defaults(sd, tmp_path, monkeypatch):
    fetched = []
    monkeypatch.setattr("sdrt.weights.hub.fetch", lambda *wanted: fetched.append(wanted) or sd("sd2").folder)
    assert run_cli("generate", "-m", "sd-turbo", "-p", "a kite", "-o", tmp_path / "a.png")[0] == 0
    assert fetched == [("stabilityai/sd-turbo", "fp16", "main")]
    assert "--width 512 --height 512 --steps 1 --cfg-scale 1.0" in run_cli("inspect", tmp_path / "a.png")[1]
