"""build_ggml.py: its cache, its checks and its messages. Nothing here compiles ggml."""

import dataclasses
import hashlib
import io
import json
import subprocess
import sys
import tarfile
import types
from pathlib import Path
from typing import NamedTuple

import pytest

import build_ggml
from builder import ggml, progress, source, vulkan
from builder.backend import Backend
from builder.choice import Wish, chosen_backend
from builder.target import CROSS_TARGETS, Target
from builder.tools import ROOT, BuildError
from sdrt.ggml import gpu_backends
from sdrt.ggml.build_facts import BuildFacts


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


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)


HIP = "#define HIP_VERSION_MAJOR {}\n#define HIP_VERSION_MINOR {}\n"
VULKAN = "#define VK_HEADER_VERSION {}\n#define VK_HEADER_VERSION_COMPLETE VK_MAKE_API_VERSION(0, 1, 3, V)"


class Toolkit(NamedTuple):
    """A fake toolkit, and what the builder should make of it."""

    variable: str  # of the environment, which names its folder
    files: list[str]
    header: str  # which tells its release
    too_old: str
    new_enough: str
    architectures: str
    definitions: list[str]  # that CMake must get

    def install(self, root):
        script = f"#!/bin/sh\necho {root}/llvm/bin"  # as hipconfig answers
        write_files(root, {**dict.fromkeys(self.files, script), self.header: self.new_enough})


TOOLKITS = {
    "rocm": Toolkit(
        variable="ROCM_PATH",
        files=[
            *("include/hipblas/h", "include/rocblas/h", "llvm/bin/clang++", "bin/hipconfig", "lib/cmake/hip-lang/c"),
            *(f"lib/rocblas/library/TensileLibrary_lazy_{name}.dat" for name in ("gfx1030", "gfx1100")),
        ],
        header="include/hip/hip_version.h",
        too_old=HIP.format(5, 2),
        new_enough=HIP.format(6, 4),
        architectures="gfx1100,gfx942",
        definitions=[
            "GGML_HIP=ON",
            "GGML_HIP_GRAPHS=OFF",
            "CMAKE_HIP_ARCHITECTURES=gfx1100;gfx942",
            "CMAKE_HIP_COMPILER={root}/llvm/bin/clang++",
        ],
    ),
    "musa": Toolkit(
        variable="MUSA_PATH",
        files=["bin/clang++"],
        header="include/musa.h",
        too_old="#define MUSA_VERSION 30100",
        new_enough="#define MUSA_VERSION 40200",
        architectures="22,31",
        definitions=[
            "GGML_MUSA=ON",
            "GGML_MUSA_GRAPHS=OFF",
            "MUSA_ARCHITECTURES=22;31",
            "CMAKE_CXX_COMPILER={root}/bin/clang++",
        ],
    ),
    "vulkan": Toolkit(
        variable="VULKAN_SDK",
        files=["bin/glslc"],
        header="include/vulkan/vulkan_core.h",
        too_old=VULKAN.format(239),
        new_enough=VULKAN.format(290),
        architectures="",
        definitions=[
            "GGML_VULKAN=ON",
            "Vulkan_INCLUDE_DIR={root}/include",
            "Vulkan_GLSLC_EXECUTABLE={root}/bin/glslc",
        ],
    ),
}


def cmake_commands(tmp_path, monkeypatch, *flags):
    """Build with a fake CMake, and return the commands that configure, as sets of words."""
    commands = []

    def run(command, **_):
        words = list(map(str, command))
        commands.append(words)
        if "-B" in words:
            write_files(Path(words[words.index("-B") + 1]), {"compile_commands.json": "[]"})
        if "--target" in words:
            for target in words[words.index("--target") + 1 :]:
                write_files(Path(words[2]), {f"lib{target}.so": "", f"lib/lib{target}.so": ""})

    monkeypatch.setattr("builder.tools.run", run)
    folders = [f"--{name}={tmp_path / name}" for name in ("cache", "build-dir", "output")]
    monkeypatch.setattr(sys, "argv", ["build_ggml.py", "--backend-only", *folders, *flags])
    build_ggml.build(build_ggml.parse_arguments())
    return [set(command) for command in commands if "-S" in command]


@pytest.mark.parametrize("name", TOOLKITS)
def test_each_backends_cmake_command(name, tmp_path, monkeypatch):
    toolkit = TOOLKITS[name]
    root = tmp_path / "toolkit"
    monkeypatch.setenv(toolkit.variable, str(root))
    flags = ["--backend", name, f"--arch={toolkit.architectures}"]
    build = lambda: cmake_commands(tmp_path, monkeypatch, *flags)
    if toolkit.architectures:
        with pytest.raises(BuildError, match=f"not found.* set {toolkit.variable}"):
            build()

    toolkit.install(root)
    write_files(root, {toolkit.header: toolkit.too_old})
    with pytest.raises(BuildError, match=f"too old.* set {toolkit.variable}"):
        build()

    write_files(root, {toolkit.header: toolkit.new_enough})
    ggml_command, *bridge_commands = build()
    for definition in ["GGML_BACKEND_DL=ON", *toolkit.definitions]:
        assert "-D" + definition.format(root=root) in ggml_command
    assert len(bridge_commands) == (1 if toolkit.architectures else 0)
    assert all(f"-DSDRT_GPU={name}" in command for command in bridge_commands)
    library = tmp_path / "output" / gpu_backends.BACKENDS[name].library
    assert library.exists()
    assert ",".join(BuildFacts.of(library).architectures) == toolkit.architectures


def test_vulkans_sdk_is_fetched_unless_the_systems_will_do(tmp_path, monkeypatch):
    system, fetched = tmp_path / "usr", tmp_path / "fetched"
    TOOLKITS["vulkan"].install(system)
    TOOLKITS["vulkan"].install(fetched)
    monkeypatch.delenv("VULKAN_SDK", raising=False)
    monkeypatch.setattr(vulkan, "_SYSTEM_ROOTS", [system])
    monkeypatch.setattr("builder.conda_forge.install", lambda *_: fetched)
    monkeypatch.setattr(vulkan, "run", lambda command: None)

    def chosen(target):
        return chosen_backend(Wish("auto" if target.prefix else "vulkan"), tmp_path, target)

    assert chosen(Target()).paths["Vulkan_INCLUDE_DIR"] == f"{fetched}/include"
    write_files(system, {"include/spirv/unified1/spirv.hpp": ""})
    assert chosen(Target()).paths["Vulkan_INCLUDE_DIR"] == f"{system}/include"
    assert chosen(CROSS_TARGETS["windows"]).paths["Vulkan_INCLUDE_DIR"] == f"{fetched}/include"
    assert chosen(CROSS_TARGETS["arm"]) is None
    with pytest.raises(BuildError, match="vulkan cannot be cross-compiled"):
        chosen_backend(Wish("vulkan"), tmp_path, CROSS_TARGETS["arm"])


def test_metal_needs_macos(tmp_path, monkeypatch):
    with pytest.raises(BuildError, match="needs macOS"):
        cmake_commands(tmp_path, monkeypatch, "--backend=metal")
    monkeypatch.setattr("builder.portable.sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("builder.portable.find_program", lambda name: name)
    [command] = cmake_commands(tmp_path, monkeypatch, "--backend=metal")
    assert {"-DGGML_METAL=ON", "-DGGML_METAL_EMBED_LIBRARY=ON"} <= command


def test_progress_counts_what_is_left_to_compile_by_its_cost(tmp_path, monkeypatch, capsys):
    names = ["a.dir/fattn-mma-1.cu.o", "a.dir/add.cu.o", "a.dir/earlier.cu.o", "other.dir/add.cu.o"]
    commands = [{"directory": str(tmp_path), "command": f"cc -c x -o {name}", "file": "/x"} for name in names]
    write_files(tmp_path, {"compile_commands.json": json.dumps(commands), names[2]: ""})
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=iter([0, 60, 70, 90]).__next__))
    monkeypatch.setattr(progress, "_COSTS", {"fattn": 9, "": 1})
    following = progress.Progress(tmp_path, ["a"])
    for name in (names[1], names[1], names[0]):
        write_files(tmp_path, {name: ""})
        following.report()
    assert capsys.readouterr().out == "  compiled 1 of 2 files, about 9 min left\n"


def test_the_archive_is_verified_before_anything_is_unpacked(tmp_path):
    pin = source.read_pin("ggml")
    archive = tmp_path / "a.tar.gz"
    tree = tmp_path / "ggml"
    folder, licence = pin.files
    with tarfile.open(archive, "w:gz") as tar:
        for name in (f"{folder}/include/ggml.h", licence, "other"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(BuildError, match="SHA-256"):
        source.unpack(archive, pin, tree)
    assert not tree.exists()
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    source.unpack(archive, dataclasses.replace(pin, sha256=digest), tree)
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
