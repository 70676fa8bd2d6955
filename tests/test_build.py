"""build_ggml.py: its cache, its checks and its messages. Nothing here compiles ggml."""

import dataclasses
import hashlib
import io
import os
import subprocess
import sys
import tarfile
import types
from pathlib import Path

import pytest

import build_ggml
from builder import cuda, ggml, rocm, source
from builder.backend import Backend
from builder.tools import ROOT, BuildError
from sdrt.ggml import gpu_backends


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


def toolkit(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)


HIP = "#define HIP_VERSION_MAJOR {}\n#define HIP_VERSION_MINOR {}\n"
VULKAN = "#define VK_HEADER_VERSION {}\n#define VK_HEADER_VERSION_COMPLETE VK_MAKE_API_VERSION(0, 1, 3, V)"
TOOLKITS = {
    "rocm": (
        "ROCM_PATH",
        {"include/hipblas/h": "", "include/rocblas/h": "", "llvm/bin/clang++": ""},
        ("include/hip/hip_version.h", HIP.format(5, 2), HIP.format(6, 4)),
        "gfx1100,gfx942",
        "GGML_HIP=ON GGML_HIP_GRAPHS=OFF CMAKE_HIP_ARCHITECTURES=gfx1100;gfx942 CMAKE_HIP_COMPILER={}/llvm/bin/clang++",
    ),
    "musa": (
        "MUSA_PATH",
        {"bin/clang++": ""},
        ("include/musa.h", "#define MUSA_VERSION 30100", "#define MUSA_VERSION 40200"),
        "22,31",
        "GGML_MUSA=ON GGML_MUSA_GRAPHS=OFF MUSA_ARCHITECTURES=22;31 CMAKE_CXX_COMPILER={}/bin/clang++",
    ),
    "vulkan": (
        "VULKAN_SDK",
        {"bin/glslc": ""},
        ("include/vulkan/vulkan_core.h", VULKAN.format(239), VULKAN.format(290)),
        "",
        "GGML_VULKAN=ON Vulkan_INCLUDE_DIR={0}/include Vulkan_GLSLC_EXECUTABLE={0}/bin/glslc",
    ),
}


def cmake_commands(tmp_path, monkeypatch, *flags):
    """Those that configure, as sets of words."""
    commands = []

    def run(command, **_):
        commands.append(command := list(map(str, command)))
        for target in command[command.index("--target") + 1 :] if "--target" in command else ():
            toolkit(Path(command[2]), {f"lib{target}.so": "", f"lib/lib{target}.so": ""})

    monkeypatch.setattr("builder.tools.run", run)
    folders = [f"--{name}={tmp_path / name}" for name in ("cache", "build-dir", "output")]
    monkeypatch.setattr(sys, "argv", ["build_ggml.py", "--backend-only", *folders, *flags])
    build_ggml.build(build_ggml.parse_arguments())
    return [set(command) for command in commands if "-S" in command]


@pytest.mark.parametrize("name", TOOLKITS)
def test_each_backends_cmake_command(name, tmp_path, monkeypatch):
    variable, files, (header, old, new), architectures, wanted = TOOLKITS[name]
    monkeypatch.setenv(variable, str(root := tmp_path / "toolkit"))
    build = lambda: cmake_commands(tmp_path, monkeypatch, "--backend", name, f"--arch={architectures}")
    if architectures:
        with pytest.raises(BuildError, match=f"not found.* set {variable}"):
            build()
    toolkit(root, {**files, header: old})
    with pytest.raises(BuildError, match=f"too old.* set {variable}"):
        build()
    toolkit(root, {header: new})
    of_ggml, *of_bridge = build()
    assert {f"-D{option}" for option in f"GGML_BACKEND_DL=ON {wanted.format(root)}".split()} <= of_ggml
    assert [f"-DSDRT_GPU={name}" in command for command in of_bridge] == [True] * bool(architectures)
    assert gpu_backends.BACKENDS[name].library in os.listdir(tmp_path / "output")


def test_metal_and_names_of_architectures(tmp_path, monkeypatch):
    with pytest.raises(BuildError, match="needs macOS"):
        cmake_commands(tmp_path, monkeypatch, "--backend=metal")
    with pytest.raises(BuildError, match="gfx1100"):
        cmake_commands(tmp_path, monkeypatch, "--backend=rocm", "--arch=90")
    monkeypatch.setattr("builder.portable.sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("builder.portable.find_program", lambda name: name)
    assert {"-DGGML_METAL=ON", "-DGGML_METAL_EMBED_LIBRARY=ON"} <= cmake_commands(
        tmp_path, monkeypatch, "--backend=metal"
    )[0]
    versions = enumerate([0, 110000, 90010, 120001, 110000])
    toolkit(tmp_path / "nodes", {f"{i}/properties": f"simd_count 1\ngfx_target_version {n}\n" for i, n in versions})
    assert rocm.cards(tmp_path / "nodes") == ["gfx1100", "gfx1201", "gfx90a"]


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
