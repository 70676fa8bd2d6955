"""Weights in several files, folders that lack some, and names that lead nowhere."""

import json
import shutil

import flow_files as files
import gguf
import numpy as np
import pytest
import torch
from helpers import run_cli
from safetensors.torch import load_file

import sdrt
from sdrt.weights.files import open_tensors
from sdrt.weights.locate import open_checkpoint

WEIGHTS = "diffusion_pytorch_model"


def picture(model):
    with sdrt.load(model, "cpu") as pipeline:
        return pipeline.generate(steps=1)[0].tobytes()


def sharded(tiny_ddpm, folder, naming, index):
    """Copy the model with its UNet in three shards, and return their paths."""
    unet = shutil.copytree(tiny_ddpm, folder) / "unet"
    state = load_file(unet / f"{WEIGHTS}.safetensors")
    paths = [unet / naming.format(i + 1) for i in range(3)]
    weight_map = {name: paths[i % 3].name for i, name in enumerate(state)}
    for path in paths:
        tensors = {name: x for name, x in state.items() if weight_map[name] == path.name}
        if path.suffix == ".bin":
            torch.save(tensors, path)
        else:
            files.save(path, tensors)
    if index:
        (unet / index).write_text(json.dumps({"weight_map": weight_map}))
    (unet / f"{WEIGHTS}.safetensors").unlink()
    return paths


NAMINGS = [
    (WEIGHTS + "-{:05}-of-00003.safetensors", f"{WEIGHTS}.safetensors.index.json"),
    (WEIGHTS + "-{:05}-of-00003.safetensors", None),
    (WEIGHTS + "-{:05}-of-00003.fp16.safetensors", f"{WEIGHTS}.safetensors.fp16.index.json"),
    (WEIGHTS + "-{:05}-of-00003.bin", f"{WEIGHTS}.bin.index.json"),
    ("model.safetensors-{:05}-of-00003.safetensors", "model.safetensors.index.json"),
    ("part{}.safetensors", "model.safetensors.index.json"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("naming", "index"), NAMINGS)
def test_shards_load_from_their_folder_or_from_any_one(tiny_ddpm, tmp_path, naming, index):
    paths = sharded(tiny_ddpm, tmp_path / "m", naming, index)
    want = picture(tiny_ddpm)
    assert [picture(model) for model in (tmp_path / "m", paths[0], paths[2])] == [want] * 3
    assert len(sdrt.load_weights(paths[0])) < len(open_checkpoint(paths[0]).parts["unet"].tensors)
    paths[1].unlink()
    for model in (tmp_path / "m", paths[0]):
        with pytest.raises(sdrt.ModelError, match=f"lacks {paths[1].name}, of the 3 files"):
            sdrt.load(model)


def test_layers_listed_in_each_shards_header(tmp_path):
    for i, layer in enumerate("ab"):
        listed = {"_quantization_metadata": json.dumps({"layers": {layer: {"format": "int8_tensorwise"}}})}
        tensors = {"weight": torch.ones(2, 4, dtype=torch.int8), "weight_scale": torch.tensor(3.0)}
        path = files.save(tmp_path / f"m-0000{i + 1}-of-00002.safetensors", tensors, f"{layer}.", listed)
    assert [x.numpy().mean() for x in open_tensors(path).tensors.values()] == [3, 3]


def test_a_split_gguf(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "qwen3", split_max_tensors=2)
    writer.add_token_list(["a", "b"])
    for i in range(5):
        writer.add_tensor(f"t{i}", np.full(4, i, "f"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second, _ = sorted(tmp_path.iterdir())
    for path in (first, second):
        file = open_tensors(path)
        assert [x.numpy()[0] for x in file.tensors.values()] == [0, 1, 2, 3, 4]
        assert file.metadata["tokenizer.ggml.tokens"] == ["a", "b"]
    second.unlink()
    with pytest.raises(sdrt.ModelError, match=r"lacks m-00002-of-00003\.gguf"):
        sdrt.load(first)
    with pytest.raises(sdrt.ModelError, match="one of the 3 parts of a split GGUF"):
        sdrt.load(first.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(sdrt.ModelError, match="Join them"):
        sdrt.load((tmp_path / "renamed.gguf").rename(tmp_path / "m.gguf.part1of2"))


@pytest.mark.parametrize("lost", ["unet", "unet/*.safetensors", "*/"])
def test_an_unfinished_folder_says_so(tiny_ddpm, tmp_path, lost):
    folder = shutil.copytree(tiny_ddpm, tmp_path / "m")
    for path in list(folder.glob(lost)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    with pytest.raises(sdrt.ModelError, match="is incomplete: its unet has no weights"):
        sdrt.load(folder)


def test_the_yaml_beside_a_file(tmp_path):
    path = files.save(tmp_path / "v2.1.safetensors", {"w": torch.ones(2)})
    (tmp_path / "v2.1.yaml").write_text("model:\n  parameterization: v\n")
    checkpoint = open_checkpoint(path)
    assert checkpoint.yaml == {"model": {"parameterization": "v"}}
    assert tmp_path / "v2.1.yaml" in [file.path for file in checkpoint.files]
    (tmp_path / "v2.1.yaml").write_text("model: [")
    with pytest.raises(sdrt.ModelError, match="not valid YAML"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        (["-m", "sdxl-trubo"], "sdxl-turbo"),
        (["-m", "./runs/fnal.gguf"], "runs/final.gguf"),
        (["-m", "runs/final.gguf", "--vae", "Runs/final"], "runs/final.gguf"),
    ],
)
def test_the_nearest_name_is_suggested(arguments, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/final.gguf").touch()
    assert f"Did you mean {meant}?" in run_cli("generate", *arguments)[2]
