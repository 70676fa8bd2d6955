"""What the random cases of op_cases_of_selection.py leave out: NaN, booleans between calls, layers and errors."""

import numpy as np
import pytest
import torch
from helpers import drawer, error

import sdrt
from sdrt import nn, ops
from sdrt.graph.weight import reshaped
from sdrt.weights.retype import retyped, storage_type

SPECIAL = np.array([np.nan, -np.inf, -2.5, -0.5, -0.0, 1e-30, 0.49999997, 1.5, 2**23 + 1, np.inf], np.float32)


@pytest.mark.parametrize("name", ["less", "less_equal", "equal", "not_equal", "maximum", "minimum"])
def test_nan_and_infinities_compare_as_in_numpy(name, device):
    got = np.asarray(sdrt.jit(getattr(ops, name), device)(SPECIAL[:, None], SPECIAL))
    want = getattr(np, name)(SPECIAL[:, None], SPECIAL)
    assert got.dtype == want.dtype and np.array_equal(got, want, equal_nan=True)


def test_special_values_are_chosen_rounded_and_sorted_as_in_numpy(device):
    def formulas(x, rows, module):
        extremes = (getattr(module, name)(rows, -1) for name in ("max", "min", "argmax", "argmin"))
        return module.where(x > 0, x, x[::-1]), module.round(x), module.argsort(x), *extremes

    rows = np.zeros((4, 5000), np.float32)
    rows[0, [2100, 4000, 4999]], rows[1, [70, 2050]], rows[2] = np.nan, np.inf, -np.inf
    got = sdrt.jit(lambda *arrays: formulas(*arrays, ops), device)(SPECIAL, rows)
    for ours, want in zip(got, formulas(SPECIAL, rows, np), strict=True):
        assert np.array_equal(ours, want, equal_nan=True)


@pytest.mark.parametrize("cut", [False, True])
def test_booleans_pass_between_calls_and_blocks(cut, device):
    def flipped(mask):
        with sdrt.block("first"):
            inverse = ~mask
        with sdrt.block("second"):
            return ops.concat([inverse.T, np.array([[True, False]])]), inverse.astype("i32").astype(bool)

    run, mask = sdrt.jit(flipped, device, cut=cut), np.array([[True, False, False], [True, True, False]])
    joined, inverse = run(sdrt.to_device(mask, device))
    assert np.asarray(joined).tolist() == [*(~mask.T).tolist(), [True, False]]
    assert inverse.dtype == bool and np.array_equal(run(inverse)[1], mask) and np.array_equal(run(mask)[1], ~mask)


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_1", "q4_K"])
def test_experts_in_narrow_types(kind, cpu):
    draw = drawer(kind)
    weights = reshaped(retyped("layers.0.weight", sdrt.Weight(draw(4 * 6, 256)), storage_type(kind)), (4, 6, 256))
    x, ids = draw(5, 1, 256) * 1e5, draw.rng.integers(0, 4, (5, 2))
    got = sdrt.jit(ops.expert_linear, cpu)(x, weights, ids)
    assert error(got, np.einsum("tkoi,tji->tko", weights.numpy().astype(float)[ids], x)) < 2e-2


@pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"),
    [
        ("Conv1d", (4, 6, 3), {"padding": 2, "dilation": 2, "groups": 2}, (2, 4, 9)),
        ("Conv2d", (4, 6, (3, 1)), {"dilation": 2, "groups": 2}, (2, 4, 9, 5)),
        ("Conv3d", (4, 6, 3), {"stride": (1, 2, 2), "padding": 1}, (1, 4, 3, 5, 6)),
        ("ConvTranspose1d", (4, 6, 4), {"stride": 2, "bias": False}, (2, 4, 9)),
        ("ConvTranspose2d", (4, 6, 3), {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}, (2, 4, 5, 3)),
        ("ConvTranspose3d", (2, 3, 2), {"stride": 2}, (1, 2, 2, 3, 4)),
        ("BatchNorm1d", (4,), {"affine": False}, (5, 4)),
        ("BatchNorm2d", (4,), {"eps": 0.1}, (2, 4, 3, 3)),
    ],
)
def test_a_layer_takes_pytorchs_weights(name, arguments, options, shape, cpu):
    theirs, x = getattr(torch.nn, name)(*arguments, **options), torch.from_numpy(drawer(name)(*shape))
    theirs(x)  # which moves a batch norm's statistics
    ours = sdrt.jit(getattr(nn, name)(*arguments, **options).load(theirs.state_dict()), cpu)
    assert error(ours(x), theirs.eval()(x).detach()) < 1e-5
    assert (
        "groups" in options or "Norm" in name or any("conv2d" in (step.kernel or "") for step in ours.explain(x).steps)
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x[: i[0]], "traced bounds.*dynamic_slice"),
        (lambda x, i: x[x > 0], "ops.where"),
        (lambda x, i: x if x > 0 else i, "branch on it"),
        (lambda x, i: ops.where(i, x, x), "needs booleans"),
        (lambda x, i: (x > 0) + (x < 0), r"use & and \|"),
        (lambda x, i: x // 2, r"ops.floor\(a / b\)"),
        (lambda x, i: ops.top_k(x, 4), "fewer than 4"),
        (lambda x, i: ops.einsum("i,i->j", x, x), "no operand has"),
    ],
)
def test_a_mistake_names_its_cause(function, message):
    with pytest.raises(sdrt.GraphError, match=message):
        sdrt.jit(function, "cpu")(np.ones(3), np.arange(3))


def test_a_program_may_define_ops_of_these_names():
    assert not {"argmax", "maximum", "where", "cumsum", "floor", "argsort"} & set(sdrt.graph.op_registry.OPS)
