"""build_ggml.py: its cache, its checks and its messages. Nothing here compiles ggml."""

import dataclasses
import hashlib
import io
import subprocess
import sys
import tarfile

import pytest

import build_ggml
from builder import cuda, ggml, source
from builder.backend import Backend
from builder.tools import ROOT, BuildError


def run_build(*flags, **environment):
    result = subprocess.run(
        [sys.executable, ROOT / "build_ggml.py", *flags], capture_output=True, text=True, env=environment
    )
    assert "Traceback" not in result.stderr
    return result.returncode, result.stderr


def test_a_missing_compiler_or_toolkit_says_what_to_install(tmp_path):
    status, message = run_build(PATH=str(tmp_path))
    assert status == 1
    assert "apt install build-essential" in message
    status, message = run_build(
        "--backend", "cuda", "--arch", "90", PATH="/usr/bin:/usr/local/bin", CUDA_HOME=str(tmp_path)
    )
    assert status == 1
    assert "Install the CUDA Toolkit" in message


def test_cuda_is_built_by_default_only_where_a_card_answers(monkeypatch):
    monkeypatch.setattr(cuda, "cards", lambda: [])
    monkeypatch.setattr(cuda, "backend", lambda architectures, _: architectures)
    choose = lambda name: build_ggml.chosen_backend(name, None, None)
    assert choose("auto") is None
    with pytest.raises(BuildError, match="--arch"):
        choose("cuda")
    monkeypatch.setattr(cuda, "cards", lambda: ["89"])
    assert (choose("auto"), choose("cpu")) == (["89"], None)


def test_the_archive_is_verified_before_anything_is_unpacked(tmp_path):
    pin, archive, tree = source.read_pin("ggml"), tmp_path / "a.tar.gz", tmp_path / "ggml"
    folder, licence = pin.files
    with tarfile.open(archive, "w:gz") as tar:
        for name in (f"{folder}/include/ggml.h", licence, "other"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(BuildError, match="SHA-256"):
        source.unpack(archive, pin, tree)
    assert not tree.exists()
    source.unpack(archive, dataclasses.replace(pin, sha256=hashlib.sha256(archive.read_bytes()).hexdigest()), tree)
    assert sorted(path.name for path in tree.rglob("*")) == ["LICENSE", "PIN", "ggml.h", "include"]


def test_ggml_is_built_once_for_its_source_and_options_wherever_they_lie(tmp_path, monkeypatch):
    built = []

    def fake_build(_, folder, options, targets, jobs):
        built.append((targets, options))
        (folder / "lib").mkdir(parents=True)
        for target in targets:
            (folder / f"lib/lib{target}.so").touch()

    monkeypatch.setattr(ggml, "cmake_build", fake_build)
    for checkout, digest, architecture in [
        ("a", "pin", "90"),
        ("b", "pin", "90"),
        ("a", "pin", "86"),
        ("a", "new", "90"),
    ]:
        builder = ggml.GgmlBuilder(source.Source(tmp_path / checkout, digest), tmp_path, 1)
        builder.backend(Backend("cuda", "ggml-cuda", {"ARCHITECTURE": architecture}, {"COMPILER": checkout}))
    assert [options["ARCHITECTURE"] for _, options in built] == ["90", "86", "90"]
    builder.cpu(["haswell"])
    builder.cpu(["x64", "haswell"])
    assert [targets for targets, _ in built[3:]] == [["ggml-base", "ggml", "ggml-cpu-haswell"], ["ggml-cpu-x64"]]
    assert all(options["GGML_BACKEND_DL"] == "ON" for _, options in built)
    builder.cpu(["x64"])[0].write_bytes(b"damaged")
    builder.cpu(["x64"])
    assert [targets for targets, _ in built[5:]] == [["ggml-base"]]
