"""The record of a model's files, their fingerprints, and the name of a model in the hub's cache."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import sdrt
from sdrt.weights import fingerprints
from sdrt.weights.locate import open_checkpoint


@pytest.fixture
def folder(tiny_ddpm, tmp_path):
    return shutil.copytree(tiny_ddpm, tmp_path / "copy")


def weights_of(folder):
    return folder / "unet/diffusion_pytorch_model.safetensors"


def test_every_file_that_was_opened_is_recorded(folder, tmp_path):
    save_file({"w": np.ones(3, "f")}, tmp_path / "vae.safetensors")
    files = open_checkpoint(folder, {"vae": tmp_path / "vae.safetensors"}).files
    assert {file.path for file in files} == {path for path in tmp_path.rglob("*") if path.is_file()}
    assert {file.path for file in files if file.mapped} == set(tmp_path.rglob("*.safetensors"))


def rewrite(path):
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\0\1")


CHANGES = {
    "rewritten": rewrite,
    "cut": lambda path: os.truncate(path, 1000),
    "replaced": lambda path: os.replace(shutil.copy2(path, path.with_name("new")), path),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_weights_is_seen(folder, change):
    with sdrt.load(folder, "cpu") as pipeline:
        pipeline.generate(steps=1)
        CHANGES[change](weights_of(folder))
        with pytest.raises(sdrt.ModelError, match=r"model\.safetensors has changed since it was loaded"):
            pipeline.generate(steps=1)


def test_a_loaded_model_outlives_its_folder(folder):
    with sdrt.load(folder, "cpu") as pipeline:
        before = pipeline.generate(steps=1)[0]
        (folder / "unet/config.json").write_text("{}")
        shutil.rmtree(folder)
        assert pipeline.generate(steps=1)[0].tobytes() == before.tobytes()


def test_a_fingerprint_follows_the_content_alone(tiny_ddpm, folder):
    def fingerprint(model):
        return fingerprints.checkpoint_fingerprint(open_checkpoint(model))

    os.utime(weights_of(folder), (0, 0))
    assert fingerprint(folder) == fingerprint(tiny_ddpm)
    rewrite(weights_of(folder))
    retrained = fingerprint(folder)
    (folder / "scheduler/scheduler_config.json").write_text('{"beta_end": 0.03}')
    assert len({fingerprint(tiny_ddpm), retrained, fingerprint(folder)}) == 3


def test_a_sampled_fingerprint_sees_a_third_of_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_HASHED_WHOLE", 1000)
    seen = set()
    for changed in (slice(0), slice(0, 100), slice(100, 200), slice(200, 300)):
        tensors = {name: np.zeros((300, 100), "f") for name in "abc"}
        tensors["b"][changed] = 1
        save_file(tensors, tmp_path / "m.safetensors")
        seen.add(fingerprints.file_fingerprint(tmp_path / "m.safetensors"))
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("inside", "name"),
    [("", "Big-Turbo"), ("unet/diffusion_pytorch_model.safetensors", "Big-Turbo"), ("base.safetensors", "base")],
)
def test_a_model_in_the_cache_is_named_for_its_repository(tiny_ddpm, tmp_path, inside, name):
    snapshot = shutil.copytree(tiny_ddpm, tmp_path / "models--some-one--Big-Turbo/snapshots" / ("ab" * 20))
    shutil.copy(weights_of(snapshot), snapshot / "base.safetensors")
    checkpoint = open_checkpoint(snapshot / inside)
    assert (checkpoint.name, checkpoint.repository) == (name, "some-one/Big-Turbo")
