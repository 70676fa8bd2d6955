"""sdrt's own kernels, through the harness of `sdrt selftest`."""

import ctypes
import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import drawer, error, kernels_of, run_cli
from joblib.externals import loky

import sdrt
from sdrt import host, ops
from sdrt.diagnostics import selftest
from sdrt.diagnostics.selftest import builders, cases, reference, suite, tile_cases
from sdrt.graph.dtypes import I8
from sdrt.graph.scaled import scaled_weight
from sdrt.graph.weight import lazy_weight
from sdrt.kernels import tuner
from sdrt.kernels.match import DeviceInfo
from sdrt.weights.retype import retyped, storage_type

# The interpreter is slow, so only these go through all their variants there.
ALL_VARIANTS = (
    "conv wide",
    "conv deep",
    "linear and GELU",
    "group norm",
    "attention, few queries",
    "q8_0 split",
)


def passed(outcomes):
    """Assert that each variant is right, and return the first one's result. Only cuDNN may refuse."""
    outcomes = list(outcomes)
    for outcome in outcomes:
        assert not outcome.failed
        assert outcome.result is not None or outcome.variant.endswith("cuDNN")
    return outcomes[0].result


def record_candidates(monkeypatch):
    """Return a list that gets the candidates of each autotuner that is made."""
    recorded = []

    def record(self, match, shape_class, candidates, **_):
        recorded.append(candidates)

    monkeypatch.setattr(tuner.Autotuner, "__init__", record)
    return recorded


@pytest.mark.parametrize("name", cases.CPU | cases.GPU)
def test_numpy_agrees_with_the_stock_lowering(name):
    case = (cases.CPU | cases.GPU)[name]
    function, inputs = selftest.prepared(case, "f32")
    if case.stored:
        limit = 3e-2
    elif "cast" in name:
        limit = 1e-3
    else:
        limit = 2e-5
    got = sdrt.jit(function, "cpu", stock=True)(*inputs)
    assert error(got, reference.evaluate(function, inputs)) < limit


@pytest.mark.parametrize("stored", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("name", cases.CPU)
def test_cpu_kernel(name, stored, cpu):
    results = []
    for threads in (1, 2, 3):
        cpu.set_threads(threads)
        results.append(passed(selftest.check(cases.CPU[name], cpu, "f32", stored)))
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.GPU)
def test_gpu_kernel(name, gpu):
    limit = 1 if gpu.name == "standin" and name not in ALL_VARIANTS else None
    passed(itertools.islice(selftest.check(cases.GPU[name], gpu, "bf16"), limit))


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["f16", "f32"])
@pytest.mark.parametrize("name", ["conv up", "linear and heads", "formulas", "attention capped", "INT8, few rows"])
def test_gpu_kernel_in_other_types(name, precision, gpu):
    passed(itertools.islice(selftest.check(cases.GPU[name], gpu, precision), 1))


@pytest.mark.parametrize("name", cases.LARGE)
def test_large_tiles(name, cuda):
    passed(selftest.check(cases.LARGE[name], cuda, "bf16"))


@pytest.mark.parametrize("reach", [2**62, 0])
@pytest.mark.parametrize("stored", ["bf16", "int8"])
def test_two_weights_in_either_order_and_too_far_apart(stored, reach, standin, monkeypatch):
    """The copy engine takes them as one tensor where it can."""
    monkeypatch.setattr("sdrt.kernels.gpu.product_loops.MAX_STRIDE", reach)
    random = np.random.default_rng(0)

    def random_weight():
        values = sdrt.Weight(random.normal(0, 0.1, (200, 64)))
        return retyped("layers.0.weight", values, storage_type(stored))

    a = random_weight()
    b = random_weight()
    x = random.standard_normal((250, 64)).astype(ml_dtypes.bfloat16)
    for gate, up in ((a, b), (b, a)):
        function = lambda x: ops.silu(ops.linear(x, gate)) * ops.linear(x, up)  # noqa: B023
        with tuner.forcing(0) as choices:
            got = sdrt.jit(function, standin, precision="bf16")(x)
        assert choices[-1].name.endswith("+")
        assert error(got, sdrt.jit(function, "cpu")(x.astype(np.float32))) < 2e-2


@pytest.mark.parametrize(("gate", "up"), [("q4_K", "q6_K"), ("q8_0", "q5_1"), ("q5_K", "q4_0"), ("q4_1", "q5_0")])
def test_gguf_weights_of_two_types_on_the_cpu(gate, up):
    """These activations are whole numbers up to 127 in every group, so rounding them to 8 bits changes nothing."""
    random = np.random.default_rng(0)
    x = random.integers(-127, 128, (200, 768)).astype(np.float32)
    x[:, ::32] = x[0] = 127
    values = random.normal(0, 1e-3, (2, 350, 768))
    values[:, 0] = np.where(np.arange(768) % 32, 1e-3, -1e-3)  # with x[0], the largest sums
    a, b = (
        retyped("layers.0.weight", sdrt.Weight(w), storage_type(k)) for w, k in zip(values, (gate, up), strict=True)
    )
    run = sdrt.jit(lambda x: ops.linear(x, a) * ops.linear(x, b), "cpu")
    assert [step.kernel for step in run.explain(x).steps] == ["cpu.linear.v1"]
    assert error(run(x), (x @ a.numpy().astype(float).T) * (x @ b.numpy().astype(float).T)) < 1e-5
    assert np.array_equal(run(x[165:]), np.asarray(run(x))[165:])
    assert error(run(x[:7]), np.asarray(run(x))[:7]) < 1e-5  # few rows have a kernel of their own
    x[5, 700] = np.nan
    for rows in (7, 200):
        assert np.isnan(np.asarray(run(x[:rows]))).all(1).tolist() == [row == 5 for row in range(rows)]


def test_a_crowded_tile_ends_in_halves(standin):
    case = builders.in_8_bits(builders.linear_residual(250, 250, 256))
    outcome = next(selftest.check(case, standin, "bf16"))
    assert outcome.variant.endswith("128x128x128/4w3s++")
    assert not outcome.failed and outcome.result is not None


def test_int8_sums_are_exact(device):
    """With every scale 1, F32 holds these sums exactly."""
    random = np.random.default_rng(0)
    x = random.integers(-127, 128, (40, 1008)).astype(np.float32)
    codes = random.integers(-128, 128, (24, 1008), np.int8)
    x[:, 0] = 127  # which makes each row's scale 1
    x[0] = 127  # with the next line, the largest sum
    codes[0] = -128
    stored = lazy_weight("w", codes.shape, I8, lambda: codes.ravel().view(np.uint8))
    weight = scaled_weight(stored, sdrt.Weight(np.ones(24)), I8, 0)
    got = sdrt.jit(lambda x: ops.linear(x, weight), device, precision="bf16")(x)
    assert np.array_equal(got, x.astype(np.int64) @ codes.T.astype(np.int64))


def test_a_nan_survives_quantising(device):
    case = replace(cases.GPU["INT8 of a join"], inputs=[(20, 128), (20, 384)])
    function, (x, *others) = selftest.prepared(case, "bf16")
    x[3, 5] = np.nan
    finite = np.isfinite(sdrt.jit(function, device, precision="bf16")(x, *others)).any(1)
    assert finite.tolist() == [row != 3 for row in range(20)]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("architecture", "shared_memory"), [("sm_80", 166912), ("sm_86", 101376), ("sm_89", 101376), ("sm_120", 101376)]
)
def test_the_default_tiles_fit_other_cards(architecture, shared_memory, standin, monkeypatch):
    """By compiling for them, which fails if a kernel takes more shared memory than they have."""
    monkeypatch.setattr(standin, "info", DeviceInfo("cuda", architecture, 4, shared_memory))
    candidates = record_candidates(monkeypatch)
    names = {
        "sm_80": ["large GELU", "large sage1"],
        "sm_86": ["large conv", "attention by 512", "large INT8 from q6_K"],
        "sm_89": ["large FP8", "large sage2++"],
        "sm_120": ["attention by 120"],
    }
    for name in names[architecture]:
        case = cases.LARGE[name]
        function, inputs = selftest.prepared(case, "bf16")
        report = sdrt.jit(function, standin, precision="bf16", attention=case.attention).explain(*inputs)
        assert kernels_of(report)[-1] == f"cuda.{case.subject}.v1"
        assert candidates[-1][0].make()


def test_sage_is_asked_for_and_says_where_it_is_not_used(standin):
    x = np.zeros((2, 40, 64), np.float32)
    explain = lambda function, **options: sdrt.jit(function, standin, precision="f16", **options).explain(x, x, x)
    assert kernels_of(explain(ops.attention)) == ["cuda.attention.v1"]
    assert kernels_of(explain(ops.attention, attention="sage")) == ["cuda.sage_attention.v1"]
    report = explain(lambda *qkv: ops.attention(*qkv, causal=True), attention="sage")
    assert kernels_of(report) == ["cuda.attention.v1"] and report.refusals[0].kernel == "cuda.sage_attention.v1"
    with pytest.raises(sdrt.SettingError, match="sage1"):
        explain(ops.attention, attention="flash")


def test_every_built_in_kernel_is_in_the_harness():
    covered = set()
    tables = {"cpu": cases.CPU | tile_cases.BY_UNIT["amx"], "cuda": cases.GPU | cases.HOPPER, "rocm": cases.GPU}
    for kind, table in tables.items():
        for case in table.values():
            covered.update(f"{kind}.{name}" for name in case.kernels.split())
    assert {kernel.name for kernel in sdrt.registered_kernels()} == covered - {"rocm.sage_attention"}


@pytest.mark.slow
def test_other_processes_compile_for_the_selftest(standin, tmp_path, monkeypatch):
    monkeypatch.setenv("SDRT_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setattr(host, "cpu_count", lambda physical=False: 2)
    for outcomes in suite.check_all([cases.GPU["glu"], cases.GPU["join of channels"]], standin, "bf16"):
        passed(outcomes)
    loky.get_reusable_executor(reuse=True).shutdown()
    assert list(tmp_path.glob("binaries/*"))


def test_selftest_reports_a_wrong_kernel():
    status, out, _ = run_cli("selftest", "--device", "cpu", "group norm")
    assert status == 0 and len(out.splitlines()) == 3

    @sdrt.numpy_kernel("wrong.group_norm", "group_norm")
    def wrong(x, weight, bias, **_):
        return x

    status, out, err = run_cli("selftest", "--device", "cpu", "group norm odd")
    assert status == 1 and "FAILED" in out and "--disable-kernel" in err


def test_int8_rows_are_converted_by_kernels(device):
    through = sdrt.define_op(f"through_{device.name}", lambda x: (x.shape, x.dtype))

    @sdrt.kernel("copy", through, device=device.kind, formats={"0": sdrt.INT8_ROWS, 0: sdrt.INT8_ROWS})
    def copy(match):
        nbytes = sdrt.INT8_ROWS.nbytes(match["0"].shape)
        if device.kind == "cpu":
            return lambda call: ctypes.memmove(call.outputs[0], call.inputs["0"], nbytes)
        return lambda call: call.driver.copy(call.outputs[0], call.inputs["0"], nbytes, call.stream)

    x = drawer(0)(2, 3, 1500)
    x[0, 1] = 0
    jitted = sdrt.jit(lambda x: through(through(x).reshape(6, -1)), device)
    names = [f"{device.kind}.quantise_rows.v1", "copy.v1", "copy.v1", f"{device.kind}.dequantise_rows.v1"]
    assert kernels_of(jitted.explain(x)) == names
    scale = np.maximum(np.abs(x).max(-1, keepdims=True) / 127, np.float32(1e-30))
    assert np.array_equal(jitted(x), (np.round(x / scale) * scale).reshape(6, -1))


@pytest.mark.parametrize("addend", [(2, 1, 5, 5), (4, 1, 1), (3, 4, 5, 5)])
def test_an_addend_that_does_not_fit_is_added_afterwards(addend, cpu):
    draw = drawer(addend)
    x = draw(1 if addend[0] == 3 else 2, 3, 5, 5)
    weight = draw(4, 3, 3, 3)
    extra = draw(*addend)
    jitted = sdrt.jit(lambda x, extra: ops.conv2d(x, weight, padding=1) + extra, cpu)
    assert [step.ops for step in jitted.explain(x, extra).steps if step.kernel] == [("conv2d",)]
    convolved = F.conv2d(torch.from_numpy(x), torch.from_numpy(weight), padding=1).numpy()
    assert error(jitted(x, extra), convolved + extra) < 1e-5
