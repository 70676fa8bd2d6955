"""An installed ROCm build against the real HIP and hipBLASLt, as far as they go with no card. Run `make check-rocm`."""

import ctypes
import logging
import subprocess
import sys

import numpy as np
import pytest

import sdrt
from sdrt import host
from sdrt.ggml import gpu_backends, vendors
from sdrt.ggml.driver import Driver
from sdrt.ggml.library import FOLDER, ffi, lib, text
from sdrt.graph.dtypes import F16
from sdrt.kernels.gpu import blaslt
from sdrt.kernels.match import DeviceInfo

CARD = DeviceInfo("rocm", "gfx1100", 48, 65536)


@pytest.fixture(autouse=True)
def registry():
    return gpu_backends.registry("rocm")


def test_the_backend_and_the_bridge_link_whole(registry):
    assert text(lib.ggml_backend_reg_name(registry)) == "ROCm"
    assert lib.ggml_backend_reg_dev_count(registry) == 0
    for name in ("libggml-hip.so", "libsdrt-rocm.so"):
        report = subprocess.run(["ldd", "-r", FOLDER / name], capture_output=True, text=True, check=True)
        assert "undefined symbol" not in report.stdout + report.stderr and "not found" not in report.stdout
    assert ffi.dlopen(str(FOLDER / "libsdrt-rocm.so")).sdrt_backend_stream


def test_the_backend_holds_the_code_that_its_facts_state():
    facts = gpu_backends.facts("rocm")
    assert facts.runs_on("gfx1100") and not facts.runs_on("gfx1101") and not facts.is_lean
    image = (FOLDER / "libggml-hip.so").read_bytes()
    assert b"amdgcn-amd-amdhsa--gfx1100" in image and b"amdgcn-amd-amdhsa--gfx1101" not in image


def test_the_driver_finds_each_function_and_reports_hips_own_error():
    with pytest.raises(sdrt.DeviceError, match=r"hipInit: no ROCm-capable device is detected \(100\)"):
        Driver(vendors.HIP, 0)


def test_with_no_card_the_cpu_runs():
    with pytest.raises(sdrt.DeviceError, match="no device rocm:0; the driver reports 0 cards"):
        sdrt.device("rocm")
    assert sdrt.device().name == "cpu"
    assert np.array_equal(sdrt.jit(lambda x: x + x)(np.arange(4, dtype=np.float32)), [0, 2, 4, 6])


def test_hipblaslt_is_the_one_beside_the_runtime():
    runtime = host.file_of_function(vendors.open_library(vendors.HIP).hipInit)
    library = blaslt._library("rocm")._library
    assert host.file_of_function(library.hipblasLtCreate).parent == runtime.parent
    assert library.hipblasLtMatmul and library.hipblasLtMatmulAlgoGetHeuristic


@pytest.mark.parametrize("epilogue", [1, 4, 32, 36], ids=["plain", "bias", "GELU", "both"])
def test_hipblaslt_accepts_every_descriptor(epilogue, monkeypatch):
    monkeypatch.setattr(blaslt, "_handle", lambda *_: ctypes.c_void_p())  # a real one needs a card
    with pytest.raises(sdrt.KernelError, match="hipblasLtMatmulAlgoGetHeuristic failed"):
        blaslt._plan(blaslt._library("rocm"), None, blaslt._DATA_TYPES[F16], blaslt.Sizes(8, 8, 8, 8, False), epilogue)


def test_hipblaslt_ends_only_the_process_that_tries_it(caplog):
    script = "from sdrt.kernels.gpu import blaslt; blaslt._library('rocm').create('')"
    direct = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert direct.returncode and "Traceback" not in direct.stderr

    caplog.set_level(logging.DEBUG, "sdrt")
    assert not blaslt.available(CARD)
    assert "hipBLASLt is not used" in caplog.text and "no ROCm-capable device" in caplog.text
