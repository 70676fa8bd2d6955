"""The kernels for sm_90. Gluon has no interpreter, so without a card they are only compiled."""

import re
import subprocess
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import triton
from helpers import error, kernels_of

import sdrt
from sdrt import ops
from sdrt.diagnostics import selftest
from sdrt.diagnostics.selftest import builders, cases
from sdrt.diagnostics.selftest.case import Case
from sdrt.graph.dtypes import I8
from sdrt.graph.scaled import rotated, scaled_weight
from sdrt.graph.weight import lazy_weight
from sdrt.kernels import tuner
from sdrt.kernels.gpu.hopper import folded_rows, jobs
from sdrt.kernels.match import DeviceInfo
from sdrt.nets.blocks import QKV, attend, split_heads

H100 = DeviceInfo("cuda", "sm_90", 132, 232448)
FOLDED = [name for name, case in cases.HOPPER.items() if "linear" in case.kernels]


@pytest.fixture
def explained(standin_device, monkeypatch):
    """Give a function that plans a case for an H100, and returns the report."""
    monkeypatch.setattr(standin_device, "info", H100)
    monkeypatch.setattr("sdrt.kernels.gpu.blaslt.available", lambda _: False)

    def plan(case, stored="bf16"):
        function, inputs = selftest.prepared(case, stored)
        return sdrt.jit(function, standin_device, precision="bf16", attention=case.attention).explain(*inputs)

    return plan


@pytest.fixture
def variants_of(explained):
    """Give a function that returns the variants of a case's kernel, by default its last, on an H100."""

    def plan(case, stored="bf16", kernel=-1):
        with mock.patch.object(
            tuner.Autotuner, "__init__", autospec=True, side_effect=tuner.Autotuner.__init__
        ) as made:
            explained(case, stored)
        return made.call_args_list[kernel].args[0].candidates

    return plan


@pytest.fixture
def machine_code(tmp_path):
    def disassemble(binary):
        (tmp_path / "kernel").write_bytes(binary.image)
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "kernel"], text=True)

    return disassemble


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("large INT8 with two LoRAs", "Hopper 128x128"),
        ("large, deep heads", "Hopper 128x256"),
        ("large sage2", "Hopper"),
        ("projected sage", "Hopper"),
    ],
)
def test_the_compiled_code(name, variant, variants_of, machine_code):
    default = variants_of((cases.LARGE | cases.HOPPER)[name])[0]
    assert default.name == variant
    binaries = [launch.binary for launch in default.make() if launch.binary.has_matrix_instructions]
    assert binaries
    for binary in binaries:
        code = machine_code(binary)

        # Short of registers, the assembler would wait for each wgmma instruction before it issued the next.
        assert 0 < code.count("WARPGROUP.DEPBAR") <= code.count("GMMA.") / 2
        # Barriers lie after all tiles. One among them shares its memory, and spoils results on a busy card.
        barriers = [int(offset, 16) for offset in re.findall(r"SYNCS\.EXCH.*\+(0x\w+)\]", code)]
        assert min(barriers) >= binary.shared_memory // 1024 * 1024


@pytest.mark.parametrize(("name", "squares"), [("large INT8 of a join", 8), ("large INT8 and SiTU", 3)])
def test_a_warp_rotates_each_of_its_squares_in_four_instructions(name, squares, variants_of, machine_code):
    [variant] = variants_of(cases.LARGE[name], kernel=-2)
    [launch] = variant.make()
    assert machine_code(launch.binary).count("HMMA.") == 4 * squares


def test_a_lora_in_f32_passes_through_the_ring(variants_of):
    assert variants_of(builders.int8_lora(2100, 2056, 64, rank=32), stored="f32")[0].name == "Hopper 128x128"


@pytest.mark.parametrize(
    "case",
    [
        builders.linear_gelu(300, 256, 64),  # few tiles
        builders.linear_gelu(2100, 2056, 72),  # rows that TMA cannot read
        builders.int8_lora(2100, 2056, 64, rank=20),
        builders.gated_int8_loras(2100, 1032, 64, ranks=(192, 192)),  # which would fill the ring
    ],
)
def test_other_products_are_left_to_the_portable_kernel(case, variants_of):
    assert not any("Hopper" in variant.name for variant in variants_of(case))


def test_the_products_of_q_k_and_v_quantise_for_sage(explained):
    report = explained(builders.projected_sage((128, 200), 2, 1, 64))
    assert kernels_of(report) == ["cuda.rows.v1", "cuda.rows.v1", "cuda.projected_sage.v1"]


@pytest.mark.parametrize(
    ("case", "last_kernel", "reason"),
    [
        (builders.projected_sage((100, 200), 2, 1, 64), "sage_attention", "joined at multiples of 128"),
        (builders.projected_sage((100,), 2, 1, 64), "sage_attention", "a tile of keys or more"),
        (builders.projected_sage((128,), 133, 133, 16), "sage_attention", "at most one for each SM"),
        (replace(builders.projected_sage((128,), 2, 1, 64), stored="fp8"), "sage_attention", "INT8 products"),
        (replace(builders.projected_sage((128,), 2, 1, 64), attention="sage1"), "sage_attention", "sage2 on sm_90"),
        (replace(builders.projected_sage((128,), 2, 1, 64), attention="exact"), "attention", 'attention="sage"'),
    ],
)
def test_other_attention_leaves_its_products_alone(case, last_kernel, reason, explained):
    report = explained(case)
    assert kernels_of(report)[-1] == f"cuda.{last_kernel}.v1"
    assert reason in str(report)


@pytest.mark.parametrize("kept", ["k", "v"])
def test_keys_and_values_that_are_needed_again_are_written_whole(kept, explained):
    def function(x, *weights):
        qkv = QKV(*(split_heads(ops.linear(x, weight), 128) for weight in weights))
        return attend(qkv), getattr(qkv, kept)

    case = Case("", function, [(128, 64)], [(128, 64)] * 3, stored="int8", attention="sage")
    assert "cuda.sage_attention.v1" in kernels_of(explained(case))


@pytest.mark.parametrize("name", FOLDED)
def test_a_pass_is_folded_into_the_kernel_before_it(name, explained):
    case = cases.HOPPER[name]
    wanted = [f"cuda.{kernel}.v1" for kernel in case.kernels.split()]
    assert kernels_of(explained(case))[-len(wanted) :] == wanted


@pytest.mark.parametrize(
    "parts",
    [
        lambda y, _: [y, 2 * y],  # something else reads it
        lambda y, _: [ops.concat([y, y])],  # its rows move
        lambda y, _: [ops.rms_norm(y)],
    ],
)
def test_other_passes_run_alone(parts, explained):
    for first in (
        builders.projected_sage((256,), 8, 8, 256),
        builders.in_8_bits(builders.linear_gelu(2100, 1024, 256)),
    ):
        report = explained(builders.then_int8(first, 1024, "", parts))
        rotating = {step.kernel for step in report.steps if "rotate" in step.ops}
        assert rotating == {"cuda.rows.v1"}


@pytest.mark.parametrize(
    "case",
    [
        builders.then_int8(builders.projected_sage((256,), 4, 4, 256), 512, ""),
        builders.then_int8(builders.in_8_bits(builders.linear_gelu(9000, 256, 256)), 256, ""),
        builders.then_int8(builders.projected_sage((256,), 8, 8, 256), 1024, "", lambda y, _: [y[:1]]),
    ],
)
def test_a_pass_over_short_or_few_rows_runs_alone(case, explained):
    assert {step.kernel for step in explained(case).steps if "rotate" in step.ops} == {"cuda.rows.v1"}


@pytest.mark.parametrize(("m", "n", "panel"), [(4096, 12288, 4096), (4100, 10240, 3584), (2101, 4352, 4352)])
@pytest.mark.parametrize("columns", [64, 128])
def test_a_products_early_tiles_complete_its_early_rows(m, n, panel, columns):
    job = mock.Mock(M=m, N=n, panel=panel, weights=[mock.Mock(tile=(columns, 128))])
    early_tiles, early_rows = jobs.early_part(mock.Mock(device=H100), job)
    first_rows = [  # of the tiles, in the order of `_origin`
        row
        for start in range(0, n, panel)
        for group in range(0, m, 512)
        for _ in range(start, min(start + panel, n), columns)
        for row in range(group, min(group + 512, m), 128)
    ]
    assert early_tiles >= 2 * H100.processors
    assert 0 < early_rows == min(first_rows[early_tiles:])


@pytest.fixture
def hopper(cuda):
    if cuda.info.architecture != "sm_90":
        pytest.skip("needs an sm_90")
    return cuda


@pytest.mark.parametrize("name", cases.HOPPER)
def test_the_kernels_that_only_sm_90_has(name, hopper):
    outcome = next(selftest.check(cases.HOPPER[name], hopper, "bf16"))
    assert outcome.error <= outcome.limit


@pytest.mark.parametrize("name", FOLDED)
@pytest.mark.parametrize("missing_sms", [0, 8])  # for which programs must wait, as when another process has them
def test_a_folded_pass_gives_the_bits_of_one_that_runs_alone(name, missing_sms, hopper, monkeypatch):
    monkeypatch.setattr(hopper, "info", replace(hopper.info, processors=hopper.info.processors + missing_sms))
    case = cases.HOPPER[name]
    function, inputs = selftest.prepared(case, "bf16")
    folded, alone = (sdrt.jit(function, hopper, precision="bf16", attention=case.attention) for _ in range(2))
    with tuner.forcing(0):
        with mock.patch.object(folded_rows, "passes_over", return_value={}):
            want = np.asarray(alone(*inputs))
        assert len(folded.explain(*inputs).steps) < len(alone.explain(*inputs).steps)
        for _ in range(5):
            selftest.poison(hopper)  # so that a row that is read too soon shows
            assert np.array_equal(folded(*inputs), want)


def int8_weight(codes, group):
    stored = lazy_weight("w", codes.shape, I8, lambda: codes.ravel().view(np.uint8))
    return scaled_weight(stored, sdrt.Weight(np.ones(len(codes))), I8, group)


@pytest.mark.parametrize("width", [256, 768, 3840, 8448])
def test_each_rotated_value_gets_its_nearest_code(width, cuda):
    x = np.random.default_rng(0).integers(-15, 16, (37, width)).astype(np.float32)  # whose sums BF16 holds exactly
    identity = int8_weight(np.eye(width, dtype=np.int8), 256)
    got = sdrt.jit(lambda x: ops.linear(x, identity), cuda, precision="bf16")(x)
    want = rotated(x, 256)
    steps = np.abs(want).max(1, keepdims=True) / 127
    assert 0.49 < (np.abs(got - want) / steps).max() < 0.501


def test_int8_sums_are_exact_over_many_tiles(cuda):
    random = np.random.default_rng(0)
    x = random.integers(-127, 128, (4100, 1008)).astype(np.float32)
    x[:, 0] = 127  # which makes each row's scale 1
    codes = random.integers(-128, 128, (2072, 1008), np.int8)
    weight = int8_weight(codes, 0)
    got = sdrt.jit(lambda x: ops.linear(x, weight), cuda, precision="bf16")(x)
    assert np.array_equal(got, x @ codes.T.astype(np.float32))


def test_sage_gives_padding_no_weight_where_all_scores_are_zero(gpu):
    v = np.random.default_rng(0).normal(1, 0.1, (1, 130, 64)).astype(np.float32)
    with tuner.forcing(0):
        got = sdrt.jit(ops.attention, gpu, precision="bf16", attention="sage2")(np.zeros((1, 8, 64), np.float32), v, v)
    assert error(got, v.mean(1, keepdims=True).repeat(8, 1)) < 2e-2
