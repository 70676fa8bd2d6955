"""Which backend is built for a machine's cards, and what is said when a GPU is left unused."""

import functools
import logging
import subprocess
import sys
import types

import pytest
from test_build import TOOLKITS, write_files

import sdrt
from builder import cuda, cuda_toolkit, musa, rocm
from builder.choice import Wish, chosen_backend
from builder.target import Target
from builder.tools import BuildError
from sdrt import host
from sdrt.ggml import gpu_backends
from sdrt.ggml.build_facts import BuildFacts
from sdrt.runtime.devices import discovery

NVIDIA = host.GpuMaker("NVIDIA", "cuda")


def write_cuda(root, release, architectures):
    codes = " ".join(f"sm_{number}" for number in architectures)
    nvcc = f"#!/bin/sh\necho 'release {release}, {codes}'; echo '#$ TOP={root}'\n"
    major = release.partition(".")[0]
    files = [f"lib64/libcublas.so.{major}", f"lib64/libcublasLt.so.{major}", "lib64/stubs/libcuda.so"]
    write_files(root, {"bin/nvcc": nvcc, **dict.fromkeys([*files, "include/cublas_v2.h", "include/nvml.h"], "")})


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with no card and no toolkit, whose cache has NVIDIA's wheels."""
    state = types.SimpleNamespace(cuda=[], driver=13, gpus=[])
    monkeypatch.setattr(cuda, "cards", lambda: state.cuda)
    monkeypatch.setattr(cuda, "driver_major", lambda: state.driver)
    monkeypatch.setattr(musa, "cards", lambda: [])
    monkeypatch.setattr(host, "gpu_makers", lambda: state.gpus)
    monkeypatch.setattr(rocm, "NODES", tmp_path / "nodes")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    for name in ("CUDA_HOME", "HSA_OVERRIDE_GFX_VERSION"):
        monkeypatch.delenv(name, raising=False)
    nvcc = tmp_path / "cuda/bin/nvcc"
    monkeypatch.setattr(cuda_toolkit, "find_program", lambda _: str(nvcc) if nvcc.exists() else None)
    write_cuda(tmp_path / "toolkits/cuda-13.0/nvidia/cu13", "13.0", [75, 80, 86, 89, 90, 120])

    def amd_cards(*versions):
        for node, version in enumerate([0, *versions]):  # the first is the processor
            write_files(tmp_path / "nodes", {f"{node}/properties": f"simd_count 1\ngfx_target_version {version}\n"})

    def install_rocm():
        TOOLKITS["rocm"].install(tmp_path / "rocm")

    state.amd_cards, state.install_rocm = amd_cards, install_rocm
    state.choose = lambda *args, **named: chosen_backend(Wish(*args, **named), tmp_path, Target())
    return state


def test_with_no_gpu_it_is_the_cpu_and_nothing_is_said(machine, capsys):
    assert machine.choose() is None and not capsys.readouterr().err
    with pytest.raises(BuildError, match="no cuda card answered.*--arch"):
        machine.choose("cuda")


def test_a_gpu_without_a_driver_is_named(machine, capsys):
    machine.gpus = [NVIDIA]
    assert machine.choose() is None
    assert "GPU by NVIDIA" in capsys.readouterr().err


def test_cuda_needs_only_a_driver_and_is_lean_where_our_kernels_run(machine):
    machine.cuda = ["89"]
    assert machine.choose().facts() == {"architectures": ["89"], "release": "13", "is_lean": True, "extra": "cuda"}
    assert "toolkits" in machine.choose().paths["CMAKE_CUDA_COMPILER"]
    assert machine.choose("cpu") is None
    assert not machine.choose(lean=False).facts()["is_lean"]
    machine.cuda = ["75", "89"]
    assert not machine.choose().facts()["is_lean"]


def test_an_installed_toolkit_is_taken_if_it_suits_the_card(machine, tmp_path, monkeypatch):
    write_cuda(tmp_path / "cuda", "12.4", [61, 86])
    for card, extra in [("61", "cuda12"), ("86", "cuda12"), ("120", "cuda")]:
        machine.cuda = [card]
        assert machine.choose().extra == extra
    assert machine.choose(arch="86", pip_toolkit=True).extra == "cuda"
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    with pytest.raises(BuildError, match="cannot compile for sm_120"):
        machine.choose()


def test_what_cuda_13_cannot_serve_is_refused_with_a_remedy(machine):
    machine.cuda = ["61"]
    with pytest.raises(BuildError, match="dropped sm_61.*Toolkit 12.*--backend cpu"):
        machine.choose()
    machine.cuda, machine.driver = ["86"], 12
    with pytest.raises(BuildError, match="Update it to 580"):
        machine.choose()
    assert machine.choose(arch="90").architectures == ["90"]  # it is for another machine


def test_an_amd_card_gets_rocm_or_an_error(machine):
    machine.amd_cards(110000)
    with pytest.raises(BuildError, match="Install ROCm.*--backend cpu"):
        machine.choose()
    machine.install_rocm()
    assert machine.choose().facts() == {"architectures": ["gfx1100"], "release": "6", "is_lean": False, "extra": "rocm"}


def test_an_integrated_gpu_counts_only_alone_and_is_no_reason_to_fail(machine, capsys):
    machine.amd_cards(100306)
    assert machine.choose() is None and "integrated GPU" in capsys.readouterr().err
    machine.amd_cards(100306, 110000, 90010, 120001, 110000)
    assert rocm.cards() == ["gfx1100", "gfx1201", "gfx90a"]


def test_rocblas_must_have_kernels_for_the_card_that_hip_sees(machine, monkeypatch, capsys):
    machine.install_rocm()
    machine.amd_cards(100301)
    with pytest.raises(BuildError, match="no kernels for gfx1031, only for gfx1030, gfx1100"):
        machine.choose()
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    assert machine.choose().architectures == ["gfx1030"]
    assert machine.choose(arch="gfx942") and "no kernels for gfx942" in capsys.readouterr().err


def test_without_the_kernels_driver_rocminfo_is_asked(machine, tmp_path):
    write_files(tmp_path / "rocm", {"bin/rocminfo": "#!/bin/sh\necho '  Name:   AMD Ryzen'; echo '  Name:   gfx1101'"})
    assert rocm.cards() == ["gfx1101"]


def test_amds_architectures_imply_rocm(machine):
    machine.install_rocm()
    assert machine.choose(arch="gfx11-generic,gfx90a:xnack-").architectures == ["gfx11-generic", "gfx90a:xnack-"]
    with pytest.raises(BuildError, match="gfx1100"):
        machine.choose("rocm", "90")


def test_rocms_compiler_and_cmake_are_checked(machine, tmp_path, monkeypatch):
    machine.install_rocm()
    write_files(tmp_path, {"cmake": "#!/bin/sh\necho cmake version 3.20.5"})
    monkeypatch.setattr(rocm, "cmake", lambda: str(tmp_path / "cmake"))
    with pytest.raises(BuildError, match="needs CMake 3.21"):
        machine.choose(arch="gfx1100")
    (tmp_path / "rocm/llvm/bin/clang++").unlink()
    with pytest.raises(BuildError, match="lacks HIP's compiler"):
        machine.choose(arch="gfx1100")


def test_gpus_are_found_without_their_drivers(tmp_path):
    devices = [("0x030000", "0x8086"), ("0x030200", "0x10de"), ("0x040300", "0x1002"), ("0x030000", "0x1a03")]
    for slot, (kind, vendor) in enumerate(devices):  # the last two are a sound card and a server's console
        write_files(tmp_path, {f"{slot}/class": f"{kind}\n", f"{slot}/vendor": f"{vendor}\n"})
    assert [maker.name for maker in host.gpu_makers(tmp_path)] == ["NVIDIA", "Intel"]


@pytest.mark.parametrize(
    ("built", "runs", "does_not"),
    [
        ("86", "sm_86 sm_89", "sm_80 sm_90"),
        ("90a", "sm_90", "sm_100"),
        ("120", "sm_120", "sm_121"),
        ("22", "mp_22", "mp_23"),
        ("gfx90a:xnack-", "gfx90a", "gfx908"),
        ("gfx11-generic", "gfx1100 gfx1103", "gfx1151 gfx1201"),
    ],
)
def test_which_cards_a_build_runs_on(built, runs, does_not):
    assert list(filter(BuildFacts([built]).runs_on, f"{runs} {does_not}".split())) == runs.split()


@pytest.fixture
def cards(monkeypatch):
    """The architectures of the cards beside a ROCm build for gfx1100."""
    present = []
    driver = lambda _, index: types.SimpleNamespace(architecture=lambda: present[index])
    monkeypatch.setattr(discovery, "Driver", driver)
    monkeypatch.setattr(discovery, "_gpu_registry", lambda kind: None)
    monkeypatch.setattr(discovery, "lib", types.SimpleNamespace(ggml_backend_reg_dev_count=lambda _: len(present)))
    monkeypatch.setattr(gpu_backends, "is_built", lambda kind: kind == "rocm")
    monkeypatch.setattr(gpu_backends, "facts", lambda kind: BuildFacts(["gfx1100"]))
    for name in ("gpu_names", "_default_name"):
        monkeypatch.setattr(discovery, name, functools.cache(getattr(discovery, name).__wrapped__))
    return present


def test_a_card_without_code_is_passed_over(cards, caplog):
    cards += ["gfx1036", "gfx1100"]
    with caplog.at_level(logging.WARNING, "sdrt"):
        assert discovery._default_name() == "rocm:1" and not caplog.text
    with pytest.raises(sdrt.DeviceError, match="add-backend rocm --arch gfx1036"):
        sdrt.device("rocm:0")


def test_falling_back_to_the_cpu_is_said(cards, machine, caplog):
    cards += ["gfx1201"]
    machine.gpus = [NVIDIA]
    assert discovery._default_name() == "cpu"
    assert "--arch gfx1201" in caplog.text and "sdrt add-backend cuda" in caplog.text


def test_only_the_builds_release_is_loaded_from_pips_packages(tmp_path):
    def library(path, *flags):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-o", path, f"-Wl,-soname,{path.name},--no-as-needed", *flags, "-xc", "/dev/null"]
        subprocess.run(command, check=True)
        return path

    wanted = library(tmp_path / "nvidia/cu13/lib/libcudart.so.13")
    library(tmp_path / "nvidia/cuda_runtime/lib/libcudart.so.12")
    library(tmp_path / "libggml-cuda.so", wanted)
    write_files(tmp_path, {"libggml-cuda.json": '{"release": "13"}'})
    script = f"""
import pathlib, sys, types
from sdrt.ggml import gpu_backends as backends
sys.path.append({str(tmp_path)!r})
backends.FOLDER = pathlib.Path(sys.path[-1])
backends.vendors.open_library = lambda _: None
backends.lib = types.SimpleNamespace(ggml_backend_load=bool)
backends.registry("cuda")
print(open("/proc/self/maps").read())
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "libcudart.so.13" in loaded and "libcudart.so.12" not in loaded
