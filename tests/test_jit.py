"""Calling traced functions: arguments, results, modules and blocks."""

import collections
import threading

import numpy as np
import pytest
from helpers import drawer, error

import sdrt
from sdrt import nn, ops
from sdrt.graph.tensor import producer
from sdrt.weights.retype import retyped, storage_type

draw = drawer("jit")


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def test_the_example_of_the_readme():
    @sdrt.jit
    def mlp(x, w1, w2):
        return ops.linear(ops.silu(ops.linear(x, w1)), w2) + x

    x = draw(5, 7)
    w1 = draw(11, 7)
    w2 = draw(7, 11)
    assert error(mlp(x, w1, w2), silu(x @ w1.T) @ w2.T + x) < 1e-5


def test_results_stay_on_the_device_and_outlive_later_calls(device):
    double = sdrt.jit(lambda x: x * 2)
    x = draw(3, 4)
    results = [sdrt.to_device(x, device)]
    for _ in range(5):
        results.append(double(results[-1]))
    for power, result in enumerate(results):
        assert (result.device, result.shape, result.dtype) == (device, (3, 4), np.float32)
        assert np.array_equal(result, x * 2**power)


def test_arrays_move_between_devices(gpu, cpu):
    x = draw(4)
    assert np.array_equal(sdrt.jit(lambda x: -x, cpu)(sdrt.jit(lambda x: x * 2, gpu)(sdrt.to_device(x, cpu))), -2 * x)


def test_any_intermediate_can_be_returned(device):
    def function(x, unused):
        a = x + 1
        b = a.reshape(-1) * 2
        return {"input": x, "both": (a, a), "view": a.T, "last": [b - 3, b], "constant": np.arange(3), "plain": "text"}

    x = draw(2, 3)
    for _ in range(3):
        got = sdrt.jit(function, device)(x, draw(1))
        assert np.array_equal(got["input"], x)
        assert np.array_equal(got["both"][0], x + 1)
        assert np.array_equal(got["view"], (x + 1).T)
        assert np.array_equal(got["last"][1], (x + 1).ravel() * 2)
        assert np.array_equal(got["constant"], [0, 1, 2])
        assert got["plain"] == "text"


def test_arguments_nest_and_other_values_trace_again():
    Pair = collections.namedtuple("Pair", "a b")
    traces = []

    @sdrt.jit
    def function(pair, *, weights, factor):
        traces.append(factor)
        return Pair(pair.a * factor, pair.b * weights["w"][0])

    for factor in (2, 2, 3.0, 2):
        a = draw(3)
        b = draw(3)
        got = function(Pair(a, b), weights={"w": [np.float32(factor)]}, factor=factor)
        assert error(got.a, a * factor) == error(got.b, b * factor) == 0
    assert traces == [2, 3.0]


@pytest.mark.parametrize(
    "make",
    [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.astype(np.float64), lambda x: x[::-1].copy()[::-1]],
)
def test_arrays_are_taken_however_they_are_stored(make):
    x = draw(3, 4)
    assert np.array_equal(sdrt.jit(lambda x: x * 2)(make(x)), x * 2)


def test_jitted_functions_nest():
    inner = sdrt.jit(lambda x: x + 1)
    assert np.array_equal(sdrt.jit(lambda x: inner(inner(x)))(np.zeros(2)), [2, 2])


@pytest.mark.slow
def test_ten_thousand_nodes(device):
    def chain(x, y):
        for _ in range(10_000):
            x = x + y
        return x

    assert np.array_equal(sdrt.jit(chain, device)(np.zeros(3), np.arange(3.0)), [0, 10_000, 20_000])


def test_threads_share_a_function():
    function = sdrt.jit(lambda x: ops.square(x) + 1, max_plans=2)
    failures = []

    def work(size):
        for i in range(50):
            x = np.full(size * 100, i, np.float32)
            if not np.array_equal(function(x), x * x + 1):
                failures.append(size)

    threads = [threading.Thread(target=work, args=[size]) for size in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


class Stack(nn.Module):
    def __init__(self, depth):
        self.layers = [nn.Linear(6, 6) for _ in range(depth)]
        self.gain = nn.placeholder(6)

    def __call__(self, x):
        first = x * 2
        for layer in self.layers:
            with sdrt.block("layer"):
                x = ops.silu(layer(x)) + x
        return x * self.gain + first


def weights_for(module):
    return {name: draw(*weight.shape) for name, weight in module.named_weights().items()}


def stack_oracle(weights, x):
    first = x * 2
    for i in range(len(weights) // 2):
        x = silu(x @ weights[f"layers.{i}.weight"].T + weights[f"layers.{i}.bias"]) + x
    return x * weights["gain"] + first


def test_modules_name_their_weights():
    assert list(Stack(1).named_weights()) == ["layers.0.weight", "layers.0.bias", "gain"]


def test_loading_other_weights_reaches_a_traced_function():
    stack = Stack(2)
    x = draw(4, 6)
    jitted = sdrt.jit(stack)
    for weights in (weights_for(stack), weights_for(stack)):
        stack.load(weights)
        assert error(jitted(x), stack_oracle(weights, x)) < 1e-5


def test_a_failed_load_names_every_problem_and_changes_nothing():
    stack = Stack(1)
    before = stack.load(weights_for(stack)).named_weights()
    with pytest.raises(sdrt.ModelError, match=r"layers.0.bias has shape \(5,\) instead of \(6,\); gain is missing"):
        stack.load({"layers.0.weight": draw(6, 6), "layers.0.bias": draw(5)})
    assert all(weight is before[name] for name, weight in stack.named_weights().items())


def test_running_an_unloaded_module_says_so():
    with pytest.raises(sdrt.GraphError, match="call load"):
        sdrt.jit(Stack(1))(draw(1, 6))


@pytest.mark.parametrize(
    ("stock", "runs", "measurements"),
    [(True, 7, 3), (False, 5, 2)],  # before, five blocks, after; with kernels, the two ends fuse into the last block
)
def test_a_plan_is_cut_at_blocks_and_equal_blocks_are_measured_once(stock, runs, measurements, cpu):
    stack = Stack(5)
    x = draw(13, 6)
    weights = weights_for(stack)
    stack.load(weights)
    before = cpu.stats()
    assert error(sdrt.jit(stack, cpu, cut=True, stock=stock)(x), stack_oracle(weights, x)) < 1e-5
    assert cpu.stats().eager_runs - before.eager_runs == runs
    assert cpu.stats().measurements - before.measurements == measurements


def test_cutting_changes_no_kernel_format_or_byte(gpu):
    """Between these blocks, values are in 16 bits and channels-last, or INT8 rows."""
    first, second = (sdrt.Weight(draw(16, 16, 3, 3) / 12) for _ in range(2))
    matrix = retyped("layers.0.weight", sdrt.Weight(draw(32, 256) / 16), storage_type("int8"))
    gain = sdrt.Weight(draw(16))

    def pictures(x):
        for weight in (first, second):
            with sdrt.block():
                x = ops.conv2d(ops.silu(ops.group_norm(x, 4, gain, gain)), weight, padding=1)
        return x

    def rows(x):
        with sdrt.block():
            product = ops.linear(x, matrix)
        producer(product).block = None  # which leaves the quantising in a block of its own
        return product

    for function, x in ((pictures, draw(1, 16, 5, 6)), (rows, draw(20, 256))):
        whole = sdrt.jit(function, gpu, precision="f16")
        cut = sdrt.jit(function, gpu, precision="f16", cut=True)
        assert np.array_equal(whole(x), cut(x))
        assert [step.ops for step in whole.explain(x).steps] == [step.ops for step in cut.explain(x).steps]
        assert cut.explain(x).splits == 2


def test_a_cut_plan_returns_inputs_and_values_from_inside_blocks(device):
    def function(x):
        with sdrt.block():
            a = x + 1
        return x, a, a * x

    x = draw(3)
    for got, want in zip(sdrt.jit(function, device, cut=True)(x), (x, x + 1, (x + 1) * x), strict=True):
        assert np.array_equal(got, want)
