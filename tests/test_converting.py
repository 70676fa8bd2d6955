"""Converting one part alone, and files with blemishes."""

import json
import shutil
from pathlib import Path

import flow_files
import pytest
import sd_miniatures
import torch
from helpers import run_cli
from safetensors.torch import load_file, save_file

import sdrt
from sdrt.weights.model_folders import ModelFolders


def picture(model, **options):
    return sdrt.load(model, "cpu", **options).generate("a kite", steps=1, width=16, height=16)[0].tobytes()


def converted(source, folder, kind="q8_0"):
    path = folder / f"{source.stem}-{kind}.gguf"
    status, _, err = run_cli("convert", source, "-o", path, "--type", kind)
    assert status == 0, err
    return path


@pytest.mark.parametrize(
    ("family", "kind"), [("flux1", "q8_0"), pytest.param("moss-image", "int8", marks=pytest.mark.slow)]
)
def test_parts_converted_alone_equal_the_model_converted_whole(family, kind, flow, tmp_path):
    denoiser, parts = flow_files.single_files(family, flow(family).pipeline, tmp_path)
    alone = {flag: path if flag == "tokenizer" else converted(path, tmp_path, kind) for flag, path in parts.items()}
    sdrt.convert(denoiser, tmp_path / "whole.gguf", kind, **parts)
    assert picture(converted(denoiser, tmp_path, kind), **alone) == picture(tmp_path / "whole.gguf")


def test_the_folders_of_parts_convert_too(flow, tmp_path):
    folder = flow("flux2-klein").folder
    denoiser, llm, vae = (converted(folder / name, tmp_path) for name in ("transformer", "text_encoder", "vae"))
    wanted = picture(folder, type="q8_0")
    assert picture(denoiser, llm=llm, vae=vae, tokenizer=folder / "tokenizer") == wanted


def test_a_unet_alone_keeps_what_it_predicts(sd, tmp_path):
    parts = sd_miniatures.single_file_parts("sdxl", sd("sdxl").pipeline)
    whole = flow_files.save(tmp_path / "whole.safetensors", sd_miniatures.joined(parts))
    unet = {name: x for name, x in load_file(whole).items() if name.startswith("model.diffusion_model.")}
    sdrt.convert(flow_files.save(tmp_path / "unet.safetensors", unet), tmp_path / "unet.gguf", prediction="v")
    others = dict.fromkeys(["vae", "clip_l", "clip_g"], whole)
    assert picture(tmp_path / "unet.gguf", **others) == picture(whole, prediction="v") != picture(whole)


def test_an_encoder_keeps_its_own_vocabulary(flow, tmp_path):
    model = flow("z-image")
    denoiser, parts = flow_files.single_files("z-image", model.pipeline, tmp_path)
    llm = flow_files.llama_cpp_file(tmp_path / "llm.gguf", model.pipeline.text_encoder, model.pipeline.tokenizer)
    assert run_cli("-M", "convert", "--llm", llm, "-o", tmp_path / "ours.gguf")[0] == 0
    assert picture(denoiser, vae=parts["vae"], llm=tmp_path / "ours.gguf") == picture(denoiser, **parts)


def test_a_whole_converted_model_lends_its_parts():
    model = Path(__file__).with_name("data") / "release/sdxl.gguf"
    assert picture(model, vae=model, clip_l=model, clip_g=model) == picture(model)


def test_a_model_that_lacks_only_some_parts_is_refused(flow, tmp_path):
    denoiser, parts = flow_files.single_files("z-image", flow("z-image").pipeline, tmp_path)
    with pytest.raises(sdrt.ModelError, match="--llm"):
        sdrt.convert(denoiser, tmp_path / "m.gguf", vae=parts["vae"])


@pytest.mark.parametrize("part", ["denoiser", "llm"])
def test_a_part_with_a_tensor_that_would_be_dropped_is_refused(part, flow, tmp_path):
    denoiser, parts = flow_files.single_files("z-image", flow("z-image").pipeline, tmp_path)
    state = load_file(parts.get(part, denoiser))
    layer = next(name for name, x in state.items() if "layers.0." in name and x.ndim == 2).removesuffix("weight")
    path = flow_files.save(tmp_path / "odd.safetensors", state | {f"{layer}gain": torch.ones(1)})
    with pytest.raises(sdrt.ModelError, match="gain"):
        sdrt.convert(path, tmp_path / "m.gguf")


@pytest.mark.slow
def test_nan_converts_only_in_the_layer_that_sdxl_does_not_run(sd, tmp_path):
    folder = shutil.copytree(sd("sdxl").folder, tmp_path / "model")
    path = folder / "text_encoder/model.safetensors"
    state = load_file(sd("sdxl").folder / "text_encoder/model.safetensors")

    def spoil(layer):
        save_file({name: x * torch.nan if f"layers.{layer}." in name else x for name, x in state.items()}, path)

    spoil(sd("sdxl").pipeline.text_encoder.config.num_hidden_layers - 1)
    assert picture(converted(folder, tmp_path)) == picture(sd("sdxl").folder, type="q8_0")
    assert "--clip-skip 2" in run_cli("-m", tmp_path / "model-q8_0.gguf", "--clip-skip", 1, "-o", tmp_path / "a.png")[2]
    spoil(0)
    with pytest.raises(sdrt.ModelError, match="not finite"):
        sdrt.convert(folder, tmp_path / "m.gguf", "q8_0")


def test_no_path_of_the_users_is_stored(tiny_ddpm, tmp_path):
    config = shutil.copytree(tiny_ddpm, tmp_path / "secret/model") / "unet/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_name_or_path": "runs/secret/model"}))
    sdrt.convert(tmp_path / "secret/model", tmp_path / "m.gguf")
    assert b"secret" not in (tmp_path / "m.gguf").read_bytes()


def test_a_smaller_type_gives_a_smaller_file_where_rows_are_no_whole_blocks(flow, tmp_path, caplog):
    folder = flow("flux1").folder
    sizes = [converted(folder, tmp_path, kind).stat().st_size for kind in ("q8_0", "q5_K", "q4_K", "q3_K")]
    assert sizes == sorted(set(sizes), reverse=True)
    errors = {line.split()[0]: float(line.split()[-1][:-1]) for line in caplog.text.splitlines() if line.endswith("%")}
    assert errors["f32"] == 0 < errors["q8_0"] < 1 < errors["q5_1"] < errors["q4_1"] < errors["q4_0"] < 12
    assert picture(tmp_path / f"{folder.stem}-q4_K.gguf") == picture(folder, type="q4_K")


@pytest.mark.parametrize("family", ["flux1", "flux2-klein"])
def test_converted_files_are_found_in_the_model_folders_as_what_they_are(family, flow, tmp_path):
    folder = flow(family).folder
    parts = [folder / name for name in ("transformer", "vae", "text_encoder", "text_encoder_2")]
    for source in [folder, *filter(Path.exists, parts)]:
        sdrt.convert(source, tmp_path / f"{source.name}.gguf")
    found = lambda kind: {file.name for file in ModelFolders(tmp_path).listed(kind)}
    assert found("model") == {folder.name, "transformer"} and found("vae") == {"vae"}
    assert found("text_encoder") == {part.name for part in parts[2:] if part.exists()}
