"""Graph scripts that could give a wrong result in silence."""

import collections
import gc

import numpy as np
import pytest
import torch
from helpers import drawer, error, kernels_of, run_cli

import sdrt
from sdrt import nn, ops

draw = drawer("surprises")
LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(("queries", "keys", "causal"), [(5, 7, False), (5, 7, True), (4, 600, False)])
def test_a_query_that_sees_no_key_gives_zeros(queries, keys, causal, stock, device):
    q = draw(2, queries, 16)
    k = draw(2, keys, 16)
    v = draw(2, keys, 16) + 3
    mask = draw(queries, keys)
    mask[0, 0] = -np.inf  # with `causal`, the first query's only key
    mask[1] = -np.inf
    mask[2, : keys - 3] = -np.inf
    mask[3] = LOWEST
    mask[3, 1] = -np.inf
    run = sdrt.jit(lambda *operands: ops.attention(*operands, causal=causal), device, stock=stock)
    got = np.asarray(run(q, k, v, mask))
    joint = mask + np.triu(np.full(mask.shape, -np.inf, np.float32), 1) if causal else mask
    operands = map(torch.from_numpy, (q, k, v, joint))
    want = torch.nn.functional.scaled_dot_product_attention(*operands).numpy()
    assert not got[:, 1].any()
    assert error(got, want) < 2e-3


POINTWISE = {
    "relu": (ops.relu, lambda x: np.maximum(x, 0)),
    "leaky_relu": (lambda x: ops.leaky_relu(x, 0.5), lambda x: np.where(x < 0, x / 2, x)),
    "clip": (lambda x: ops.clip(x, -1, 2), lambda x: np.clip(x, -1, 2)),
    "clip from below": (lambda x: ops.clip(x, -1), lambda x: np.clip(x, -1, None)),
    "abs": (ops.abs, np.abs),
    "tanh": (ops.tanh, np.tanh),
    "sigmoid": (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": (ops.softplus, lambda x: np.logaddexp(0, x)),
    "exp": (ops.exp, np.exp),
}


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("shape", [(96,), (24, 4), (1, 6, 4, 4)])
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_nan_and_infinities_pass_as_in_numpy(shape, stock, where, request):
    x = np.resize(np.array([np.nan, np.inf, -np.inf, -3, 0.5, 3], np.float32), shape)
    gated = [ops.silu, ops.gelu, ops.quick_gelu, lambda x: ops.gelu(x, "tanh")]
    run = lambda x: ([ours(x) for ours, _ in POINTWISE.values()], [function(x) for function in gated])
    results, others = sdrt.jit(run, request.getfixturevalue(where), stock=stock)(x)
    for got, (name, (_, theirs)) in zip(results, POINTWISE.items(), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(got, theirs(x), 1e-3, 1e-6, err_msg=name)
    assert all(np.isnan(np.asarray(got)[np.isnan(x)]).all() for got in others)


def test_a_device_array_compares_and_converts_as_numpy(device):
    token = sdrt.to_device(np.array(2), device)
    row = sdrt.to_device(np.array([0.0, 2, 5]), device)
    assert (token == 2, token <= 2, 3 > token) == (True, True, True)
    assert (token != 2, token < 2, token >= 3) == (False, False, False)
    assert not sdrt.to_device(np.array([0.0]), device)
    assert int(token) == 2
    assert "abc"[token] == "c"
    assert len(row) == 3
    assert row[-1] == 5
    assert list(row) == [0, 2, 5]
    assert 5 in row
    assert (row == token).tolist() == (np.array([1, 2, 3]) == row).tolist() == [False, True, False]
    with pytest.raises(ValueError, match="ambiguous"):
        bool(row)
    with pytest.raises(TypeError):
        len(token)


class Counter(nn.Module):
    def __init__(self, start):
        self.k = start

    def __call__(self, x):
        self.k = self.k + x
        return self.k * 2


def keeping(store, pick):
    """Return a function that hands pick(x) to `store` while it is traced."""

    def function(x):
        store(pick(x))
        return x * 2

    return function


@pytest.mark.parametrize(
    "make",
    [
        lambda: Counter(np.zeros(3, np.float32)),
        lambda: Counter(sdrt.Weight(np.zeros(3))),
        lambda: Counter(0),
        lambda: keeping([].append, lambda x: x),
        lambda: keeping(collections.deque().append, lambda x: {"unused": x + 1}),
        lambda: keeping([].append, lambda x: ops.split(x, 3)[1]),
    ],
)
def test_keeping_a_traced_value_is_an_error(make):
    with pytest.raises(sdrt.GraphError, match=r"To keep state.*state = step\(x, state\)"):
        sdrt.jit(make(), "cpu")(draw(3))


def test_values_in_cycles_and_values_made_beforehand_are_not_state():
    weight = sdrt.Weight(draw(3, 3))
    transposed = weight.T

    def function(x):
        cycle = [x + 1]
        cycle.append(cycle)
        return cycle[0] @ transposed

    for rows in (1, 2):
        x = draw(rows, 3)
        assert error(sdrt.jit(function, "cpu")(x), (x + 1) @ weight.numpy().T) < 1e-6


class Model(nn.Module):
    def __init__(self):
        self.layers = (nn.Linear(4, 4), nn.Linear(4, 4, bias=False))
        self.head = nn.Linear(4, 4, bias=False)
        self.head.weight = self.layers[1].weight
        self.gains = (nn.placeholder(4),)
        self.offset = np.zeros(4, np.float32)
        self.table = np.ones(4, np.float32)

    def __call__(self, x):
        return self.head(self.layers[1](self.layers[0](x))) * self.gains[0] + self.offset + self.table


def state_dict(extra_name=None):
    """Draw PyTorch BF16 weights for Model, and perhaps one tensor more."""
    shapes = {
        "layers.0.weight": (4, 4),
        "layers.0.bias": (4,),
        "head.weight": (4, 4),
        "gains.0": (4,),
        "offset": (4,),
    }
    if extra_name:
        shapes[extra_name] = (4,)
    return {name: torch.from_numpy(draw(*shape)).bfloat16() for name, shape in shapes.items()}


def test_load_takes_tuples_arrays_tied_weights_and_pytorch_bf16():
    model = Model()
    run = sdrt.jit(model, "cpu")
    x = draw(2, 4)
    for _ in range(2):
        weights = state_dict()
        model.load(weights, strict=True)
        w = {name: value.float().numpy() for name, value in weights.items()}
        hidden = (x @ w["layers.0.weight"].T + w["layers.0.bias"]) @ w["head.weight"].T
        assert error(run(x), hidden @ w["head.weight"].T * w["gains.0"] + w["offset"] + 1) < 1e-5
    assert model.head.weight is model.layers[1].weight


def test_load_refuses_what_it_would_drop():
    for name in ("layers.1.bias", "head.weight_scale"):
        with pytest.raises(sdrt.ModelError, match=f"{name} has no place"):
            Model().load(state_dict(name))
    Model().load(state_dict("other.bias"))
    with pytest.raises(sdrt.ModelError, match=r"other\.bias has no place"):
        Model().load(state_dict("other.bias"), strict=True)
    with pytest.raises(sdrt.SdrtError, match="detach"):
        nn.Linear(4, 4).load(dict(torch.nn.Linear(4, 4).named_parameters()))


def test_an_input_that_a_kernel_kept_outlives_the_workspace_and_the_weights(cpu):
    kept = []

    @sdrt.numpy_kernel("keeper", "add")
    def add_and_keep(a, b):
        kept.extend([a, b])
        return a + b

    weight = sdrt.Weight(np.full(1 << 24, 2, np.float16))  # large enough for freeing it to unmap it
    sdrt.jit(lambda x: x + weight, cpu)(np.ones(1 << 24, np.float32))  # noqa: F821
    del weight
    gc.collect()
    cpu.release()
    assert sorted(view.mean() for view in kept) == [1, 2]


def attend(q, k, v, mask, scale, causal, cap=None):
    scores = q @ k.swapaxes(2, 3) * scale
    weights = np.exp(scores if cap is None else cap * np.tanh(scores / cap))
    return weights / weights.sum(-1, keepdims=True) @ v


def prepare_attention(match):
    def run(call):
        q, k, v = map(call.array, "qkv")
        np.copyto(call.array(0), attend(q, k, v, None, **match.attrs()))

    return run


@pytest.mark.parametrize(
    ("register", "untaken"),
    [
        (lambda: sdrt.kernel("mine", "attention")(prepare_attention), "cap"),
        (lambda: sdrt.kernel("mine", sdrt.Pattern("attention", takes=["cap"]))(prepare_attention), None),
        (lambda: sdrt.numpy_kernel("mine", "attention")(lambda *x, scale, **_: attend(*x, scale, False)), "cap"),
        (lambda: sdrt.numpy_kernel("mine", "attention")(lambda *x, scale, cap: attend(*x, scale, False)), "causal"),
        (lambda: sdrt.numpy_kernel("mine", "attention")(attend), None),
    ],
)
def test_a_kernel_is_refused_for_an_attribute_that_it_does_not_take(register, untaken):
    register()
    q, k, v = (3 * draw(1, 2, 5, 8) for _ in range(3))
    run = sdrt.jit(lambda *operands: ops.attention(*operands, cap=2), "cpu")
    report = run.explain(q, k, v)
    assert ("mine.v1" in kernels_of(report)) == (untaken is None)
    assert untaken is None or f"does not take the attribute {untaken}" in report.listing()
    assert error(run(q, k, v), attend(q, k, v, None, 8**-0.5, False, 2)) < 1e-5


def reasons_for(kernel, function, *arguments):
    refusals = sdrt.jit(function, "cpu").explain(*arguments).refusals
    return [refusal.reason for refusal in refusals if refusal.kernel == kernel.full_name]


def test_one_op_twice_in_a_pattern_gives_its_attributes_by_label():
    pattern = sdrt.Pattern("affine", sdrt.Pattern("affine", "x", label="inner"), label="outer")
    function, x = lambda x: (x + 1) * 3, np.ones(4)
    unlabelled = sdrt.numpy_kernel("my.flat", pattern, priority=200)(lambda x, **attrs: x)

    @sdrt.numpy_kernel("my.twice", pattern)
    def twice(x, inner, outer):
        return (x * inner["scale"] + inner["shift"]) * outer["scale"] + outer["shift"]

    assert "it does not take the attribute scale, shift" in reasons_for(unlabelled, function, x)
    assert sdrt.check_kernel(twice, function, x, repeats=1).error == 0


def test_check_kernel_sees_one_wrong_value_and_takes_infinities():
    x = np.ones((1000, 1000), np.float32)
    x[:, -1], x[0, 0] = 2, 0

    def one_wrong(x):
        result = np.exp(x)
        result[5, 5] *= 1.01
        return result

    for op, function, wrong in [
        ("sdrt.extreme", lambda x: x.argmax(), lambda x, **_: x.argmax() + 1),
        ("exp", ops.exp, one_wrong),
    ]:
        with pytest.raises(sdrt.KernelError, match="differs from its reference"):
            sdrt.check_kernel(
                sdrt.numpy_kernel(f"my.{op}", op)(wrong), function, x, tolerance=1e-2 * (op != "exp") or None
            )
    with np.errstate(divide="ignore"):
        assert (
            sdrt.check_kernel(sdrt.numpy_kernel("my.log", "log")(lambda x: np.log(x)), ops.log, x, repeats=1).error
            < 1e-6
        )


def test_selftest_checks_an_installed_kernel():
    sdrt.numpy_kernel("my.mixer", "attention")(lambda q, k, v, mask, **_: q)
    status, out, _ = run_cli("selftest", "--device", "cpu", "attention masked")
    assert status == 1 and "my.mixer.v1" in out and "FAILED" in out


def test_the_newest_version_runs_and_a_layout_needs_a_weight():
    x = np.ones((2, 4), np.float32)
    old, _ = (sdrt.numpy_kernel("my.exp", "exp", version=n)(lambda x, n=n: x * n) for n in (1, 2))
    assert np.array_equal(sdrt.jit(ops.exp, "cpu")(x), 2 * x)
    assert reasons_for(old, ops.exp, x) == ["outranked by my.exp.v2"]

    packed = sdrt.kernel("my.packed", "linear", formats={"weight": sdrt.Layout("mine", "f32", np.copy)})(print)
    assert "only a weight" in reasons_for(packed, ops.linear, x, x)[0]
    assert np.array_equal(sdrt.jit(ops.linear, "cpu")(x, x), x @ x.T)


def test_explain_says_why_a_kernel_was_not_used():
    x = np.ones((2, 4), np.float32)
    near = sdrt.numpy_kernel("my.near", sdrt.Pattern("square", sdrt.Pattern("relu", "x")))(lambda x: x)
    picky = sdrt.numpy_kernel("my.picky", "exp", supports=lambda match: match.refuse("it is too small"))(lambda x: x)
    function = lambda x: ops.square(ops.exp(x))
    assert reasons_for(near, function, x) == ["its pattern has relu before square, and the graph exp"]
    assert reasons_for(picky, function, x) == ["not supported: it is too small"]


def test_numpys_sum_is_traced_and_pad_asks_for_pairs():
    x = np.ones((1, 2, 3, 4), np.float32)
    assert float(sdrt.jit(np.sum, "cpu")(x)) == 24
    with pytest.raises(sdrt.ShapeError, match=r"4 \(before, after\) pairs"):
        sdrt.jit(lambda x: ops.pad(x, (1, 1, 1, 1)), "cpu")(x)
