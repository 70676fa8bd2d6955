"""ROCm and MUSA, as far as they can be tested without a card."""

import ctypes
import logging
import pkgutil
import re
from unittest import mock

import numpy as np
import pytest
import standin as standin_card
from helpers import drawer, error, kernels_of
from test_kernels import passed, record_candidates

import sdrt
from sdrt import ops
from sdrt.diagnostics import selftest
from sdrt.diagnostics.selftest import builders, cases, vetting
from sdrt.ggml import vendors
from sdrt.ggml.driver import Driver
from sdrt.kernels import compiling, triton_launch, tuner
from sdrt.kernels.gpu import blaslt, int8_rows
from sdrt.kernels.match import DeviceInfo

X = drawer(0)(5, 64)
HEAD_SIZES = (40, 52, 64, 72, 80, 96, 112, 120, 128, 160, 192, 256, 320, 384, 512)


@pytest.fixture(scope="session")
def hip_device(tmp_path_factory):
    return standin_card.open_device(tmp_path_factory.mktemp("hip"), "rocm")


@pytest.fixture
def hip(hip_device, standin):
    return hip_device


def test_the_table_has_the_signatures_of_hips_header():
    header = re.sub(r"/\*.*?\*/", "", (standin_card.hip_headers() / "hip/hip_runtime_api.h").read_text(), flags=re.S)
    kinds = {
        r".*\*.*|hip(Stream|Graph|GraphExec|Module|Function|Deviceptr)_t .*|uintptr_t": "address",
        "(size_t|unsigned long long).*": "64 bits",
        "unsigned char.*": "8 bits",
        ".*": "32 bits",
    }

    def kind_of(parameter):
        return next(kind for form, kind in kinds.items() if re.fullmatch(form, parameter, re.S))

    def passed_as(parameters):
        return [kind_of(parameter.strip()) for parameter in parameters.split(",")]

    for role, name in vendors.HIP.functions.items():
        declared = re.search(rf"hipError_t {name.removesuffix('R0600')}\((.*?)\);", header, re.S)[1]
        assert passed_as(declared) == passed_as(vendors.SIGNATURES[role]), name


def test_musas_names_are_those_of_ggmls_header():
    """The header has three of the driver's names. Of the others, it has the runtime's twins of most."""
    header = (standin_card.ROOT / "vendor/ggml/src/ggml-cuda/vendors/musa.h").read_text()
    renamed = dict(re.findall(r"#define (cu\w+) (mu\w+)", header))
    in_the_header = set()
    for role, ours in vendors.MUSA.functions.items():
        name = vendors.CUDA.functions[role]
        twin = "cuda" + re.sub("^cu|_v2|WithFlags|DtoD|DtoH|D8", "", name)
        if name in renamed:
            assert ours == renamed[name]
        elif twin in renamed:
            assert re.sub("^mu|_v2|WithFlags|DtoD|DtoH|D8", "", ours) == renamed[twin].removeprefix("musa")
        else:
            continue
        in_the_header.add(role)
    unchecked = {"initialise", "retain_context", "set_context", "load_module", "get_function", "launch"}
    assert set(vendors.MUSA.functions) - in_the_header == unchecked


def test_without_virtual_memory_cudas_pool_may_free(standin, monkeypatch):
    assert standin.driver.capture_calls.pool_stays
    names = standin.driver._names
    monkeypatch.setitem(names.attributes, "virtual_memory", 0)  # an attribute that the stand-in answers with 0
    assert not Driver(names, 0).capture_calls.pool_stays


@pytest.mark.parametrize(("rows", "has_buffer_loads"), [(64, True), (2**19, False)])
def test_hip_gets_buffer_loads_under_2_gib(rows, has_buffer_loads, hip, monkeypatch):
    requests = []
    compile_for = compiling.compile_for
    monkeypatch.setattr(compiling, "compile_for", lambda *args: requests.append(args) or compile_for(*args))
    candidates = record_candidates(monkeypatch)
    sdrt.jit(ops.rms_norm, hip).explain(np.broadcast_to(np.float32(1), (rows, 1024)))
    candidates[-1][0].make()
    pointers = [parameter for parameter in requests[-1][1] if parameter.type.startswith("*")]
    assert {pointer.under_2_gib for pointer in pointers} == {has_buffer_loads}


def test_hip_limits_a_grids_threads(hip, standin):
    assert triton_launch._grid_limits(hip.info, warps=8) == (2**24 - 1, 65535, 65535)
    assert triton_launch._grid_limits(standin.info, warps=8)[0] == 2**31 - 1


def test_hip_runs_captures_and_replays_our_kernels(hip):
    assert hip.info == DeviceInfo("rocm", "gfx1100", 4, 65536)
    assert hip.library.standin_properties_bytes() == vendors.HIP_PROPERTIES_BYTES
    run = sdrt.jit(ops.rms_norm, hip)
    before = hip.stats()
    assert kernels_of(run.explain(X)) == ["rocm.rows.v1"]
    for x in (X, X + 1, X + 2):
        assert error(run(x), sdrt.jit(ops.rms_norm, "cpu")(x)) < 1e-5
    assert hip.stats().replays - before.replays == 2


def test_what_may_point_into_hips_pool_is_never_captured(hip):
    for function, replays in ((lambda x: ops.linear(x, x), 0), (lambda x: x + x, 2)):
        run = sdrt.jit(function, hip, stock=True)
        before = hip.stats()
        for _ in range(3):
            run(X)
        assert hip.stats().replays - before.replays == replays


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["attention grouped", "attention, wide head", "INT8 and SiTU", "q8_0 pair", "conv 3x3"]
)
def test_amds_tiles_give_the_right_results(name, hip):
    passed([next(selftest.check(cases.GPU[name], hip, "bf16"))])


@pytest.mark.parametrize("name", ["linear and GELU", "linear of a join"])
def test_hipblaslt_is_a_variant(name, hip, monkeypatch):
    library = blaslt._Library(blaslt.VENDORS["rocm"], hip.library)
    monkeypatch.setattr(blaslt, "_library", lambda kind: library)
    monkeypatch.setattr(blaslt, "available", lambda device: True)
    function, inputs = selftest.prepared(cases.GPU[name], "f16")
    with tuner.forcing(99) as choices:
        got = sdrt.jit(function, hip, precision="f16")(*inputs)
    assert choices[-1].name == "hipBLASLt"
    assert error(got, sdrt.jit(function, "cpu")(*inputs)) < 3e-3


def default_kernel(architecture, case, hip, monkeypatch):
    """Compile the default variant, and return its last kernel."""
    monkeypatch.setattr(hip, "info", DeviceInfo("rocm", architecture, 4, 65536))
    function, inputs = selftest.prepared(case, "bf16")
    with mock.patch.object(tuner.Autotuner, "__init__", autospec=True, side_effect=tuner.Autotuner.__init__) as made:
        report = sdrt.jit(function, hip, precision="bf16").explain(*inputs)
    assert kernels_of(report)[-1] == f"rocm.{case.subject}.v1"
    return made.call_args.args[0].default_launches()[-1].binary


PRODUCTS = ["large GELU", "large SwiGLU", "large heads", "large INT8 and SiTU", "large INT8 and heads", "large conv"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ["gfx1100", "gfx1201", "gfx942"])
@pytest.mark.parametrize(
    "name", [*HEAD_SIZES, "large causal attention", *PRODUCTS, "q8_0", "q8_0 gate and up, raw", "modulation"]
)
def test_kernels_compile_for_amd(name, architecture, hip, monkeypatch):
    if name in HEAD_SIZES:
        case = builders.attention((1, 300, 4, name), 300, kv_heads=2)
    else:
        case = (cases.GPU | cases.LARGE)[name]
    binary = default_kernel(architecture, case, hip, monkeypatch)
    assert binary.has_matrix_instructions == (name != "modulation")
    assert binary.spilled_registers == 0


@pytest.mark.slow
def test_spills_are_seen(hip, monkeypatch):
    monkeypatch.setattr("sdrt.kernels.gpu.attention._RDNA_WIDE_BLOCK_D", 512)
    monkeypatch.setattr("sdrt.kernels.gpu.attention._RDNA_WIDE_BLOCK_E", 256)
    case = builders.attention((1, 16, 1, 512), 16)
    assert default_kernel("gfx1100", case, hip, monkeypatch).spilled_registers > 100


def test_musa_runs_stock_ggml_and_c_functions_on_its_stream(tmp_path):
    musa = standin_card.open_device(tmp_path, "musa")
    seen = []
    assert (musa.info.architecture, sdrt.registered_kernels("musa")) == ("mp_90", [])

    def address_of(pointer):
        return int(sdrt.ggml.ffi.cast("uintptr_t", pointer))

    @sdrt.ggml.ffi.callback("sdrt_kernel_fn")
    def copy(call):
        seen.append(address_of(call.stream))
        target = ctypes.c_void_p(address_of(call.outputs[0]))
        source = ctypes.c_void_p(address_of(call.inputs[0]))
        return musa.library.muMemcpyDtoDAsync_v2(target, source, ctypes.c_size_t(X.nbytes), None)

    sdrt.kernel("mine", "abs", device="musa", capture_safe=True)(lambda match: sdrt.CFunction(copy))
    run = sdrt.jit(lambda x: abs(x) + x, musa)
    for x in (X, X + 1, X + 2):
        assert np.array_equal(run(x), 2 * x)
    assert seen == [musa.library.standin_stream()] * 2  # the third run is a replay


@pytest.mark.parametrize("wrong", ["quantise_row", "dequantise_row"])
def test_on_an_untried_card_a_wrong_conversion_is_left_to_the_cpu(wrong, hip, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(hip, "is_kernel_sound", lambda kernel: vetting.is_sound(hip, kernel))
    monkeypatch.setattr(vetting, "_verdicts", {})
    launch = int8_rows._launch

    def broken(match, function, *operands, **named):
        return (lambda call: None) if function.__name__ == wrong else launch(match, function, *operands, **named)

    monkeypatch.setattr(int8_rows, "_launch", broken)
    run = sdrt.jit(builders.through_int8_rows, hip)
    assert np.array_equal(run(X), sdrt.jit(builders.through_int8_rows, "cpu")(X))
    assert f"cpu.{wrong}s.v1" in kernels_of(run.explain(X))


def test_on_an_untried_card_a_wrong_kernel_is_dropped(hip, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cases, "GPU", {name: cases.GPU[name] for name in ("glu", "matmul")})
    monkeypatch.setattr(hip, "is_kernel_sound", lambda kernel: vetting.is_sound(hip, kernel))
    monkeypatch.setattr(vetting, "_verdicts", {})
    monkeypatch.setitem(pkgutil.resolve_name("sdrt.kernels.gpu.expressions._FORMULAS"), "silu", "{0}")
    caplog.set_level(logging.INFO, "sdrt")
    function = lambda x: ops.silu(x) @ x.T
    run = sdrt.jit(function, hip)
    assert error(run(X), sdrt.jit(function, "cpu")(X)) < 1e-5
    assert kernels_of(run.explain(X)) == ["rocm.matmul.v1"]
    assert "wrong results on this device" in str(run.explain(X)) and "rocm.rows is not used" in caplog.text

    caplog.clear()
    vetting._verdicts.clear()
    sdrt.jit(function, hip).explain(X)
    assert "checking rocm.rows" in caplog.text and "checking rocm.matmul" not in caplog.text
