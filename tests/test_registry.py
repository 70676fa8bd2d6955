"""Registering kernels from a script: who is chosen, and what they are given."""

import ctypes

import numpy as np
import pytest
import triton
import triton.language as tl
from helpers import drawer, error, kernels_of
from standin import compile_library

import sdrt
from sdrt import Format, Pattern, ops

draw = drawer("registry")
X = draw(4, 6)


def constant_kernel(name, value, op="relu", **options):
    return sdrt.numpy_kernel(name, op, **options)(lambda x, *_: np.full(x.shape, value))


def reasons(report):
    return {refusal.kernel: refusal.reason for refusal in report.refusals if refusal.kernel != "cpu.rows.v1"}


def test_a_function_of_no_module_can_be_a_kernel():
    sdrt.numpy_kernel("made.by.eval", "relu")(eval("lambda x: x + 1", {}))
    assert np.array_equal(sdrt.jit(ops.relu, "cpu")(X), X + 1)


def test_priority_supports_preferred_and_switches():
    jitted = sdrt.jit(ops.relu, "cpu")
    assert np.array_equal(jitted(X), np.maximum(X, 0))
    constant_kernel("low", 1, priority=1)
    assert np.all(np.asarray(jitted(X)) == 1)  # registering reaches a function that was traced before
    middle = constant_kernel("middle", 2, priority=2)
    constant_kernel("slow", 3, priority=3, preferred=lambda match: match["x"].size > 100)
    constant_kernel("wrong", 4, priority=4, supports=lambda match: match["x"].ndim == 3)
    assert np.all(np.asarray(jitted(X)) == 2)
    assert reasons(jitted.explain(X)) == {
        "wrong.v1": "not supported",
        "slow.v1": "not preferred",
        "low.v1": "outranked by middle.v1",
    }
    assert np.all(np.asarray(jitted(draw(20, 6))) == 3)
    assert kernels_of(sdrt.jit(ops.relu, "cpu", disable=["middle"]).explain(X)) == ["low.v1"]
    assert np.array_equal(sdrt.jit(ops.relu, "cpu", stock=True)(X), np.maximum(X, 0))
    middle.unregister()
    assert np.all(np.asarray(jitted(X)) == 1)


def test_registration_errors():
    constant_kernel("once", 1)
    constant_kernel("once", 1, version=2)
    for words, register in [
        ("once.v1 exists already", lambda: constant_kernel("once", 1)),
        ("cpu.conv2d.v1 exists already", lambda: constant_kernel("cpu.conv2d", 1)),
        ("no op named 'rellu'", lambda: constant_kernel("typo", 1, op="rellu")),
        ("device must be a kind", lambda: sdrt.kernel("where", "relu", device="cuda:0")),
        ("not capture-safe", lambda: constant_kernel("host", 1, capture_safe=True)),
    ]:
        with pytest.raises(sdrt.KernelError, match=words):
            register()
    with pytest.raises(sdrt.SettingError, match="cannot disable nonesuch"):
        sdrt.jit(ops.relu, disable="nonesuch")(X)


def test_a_pattern_fuses_in_either_order_unless_an_inner_value_is_used_outside():
    @sdrt.numpy_kernel("gated", Pattern("multiply", Pattern("tanh", "gate"), "value"))
    def gated(gate, value):
        return np.tanh(gate) * value

    for function in (lambda a, b: ops.tanh(a) * b, lambda a, b: b * ops.tanh(a)):
        jitted = sdrt.jit(function, "cpu")
        assert [step.ops for step in jitted.explain(X, X[0]).steps] == [("tanh", "multiply")]
        assert error(jitted(X, X[0]), np.tanh(X) * X[0]) == 0

    def returns_the_gate(a, b):
        gate = ops.tanh(a)
        return gate * b, gate

    def adds_the_gate(a, b):
        gate = ops.tanh(a)
        return gate * b + gate

    for function in (returns_the_gate, adds_the_gate):
        assert reasons(sdrt.jit(function, "cpu").explain(X, X)) == {
            "gated.v1": "a value inside the pattern is used outside it"
        }


def test_a_pattern_branches():
    shared = Pattern("exp", "x")

    @sdrt.numpy_kernel("branch", Pattern("add", Pattern("sin", shared), Pattern("cos", shared)))
    def branch(x):
        return np.sin(np.exp(x)) + np.cos(np.exp(x))

    def branching(x):
        power = ops.exp(x)
        return ops.cos(power) + ops.sin(power)

    assert kernels_of(sdrt.jit(branching, "cpu").explain(X)) == ["branch.v1"]
    assert kernels_of(sdrt.jit(lambda x: ops.cos(ops.exp(-x)) + ops.sin(ops.exp(x)), "cpu").explain(X)) == []


def test_a_two_output_pattern_fuses():
    total = Pattern("add", "x", "y")
    calls = []

    @sdrt.numpy_kernel("add_norm", [Pattern("rms_norm", total), total])
    def add_norm(x, y, eps):
        calls.append(eps)
        return (x + y) / np.sqrt(np.mean((x + y) ** 2, -1, keepdims=True) + eps), x + y

    def function(x, y):
        residual = x + y
        early = ops.exp(residual)  # traced between the pattern's two nodes
        return ops.rms_norm(residual, eps=0.5) * early, residual

    jitted = sdrt.jit(function, "cpu")
    assert [step.ops for step in jitted.explain(X, X).steps] == [("add", "rms_norm"), ("exp",), ("multiply",)]
    for got, want in zip(jitted(X, X * 0.5), sdrt.jit(function, "cpu", stock=True)(X, X * 0.5), strict=True):
        assert error(got, want) < 1e-6
    assert calls == [0.5]


def test_a_pattern_that_would_feed_itself_is_refused():
    sdrt.numpy_kernel("pair", [Pattern("sin", "a"), Pattern("cos", "b")])(lambda a, b: (np.sin(a), np.cos(b)))
    assert kernels_of(sdrt.jit(lambda x: ops.cos(x * 2) + ops.sin(x), "cpu").explain(X)) == ["pair.v1"]
    chained = sdrt.jit(lambda x: ops.cos(ops.sin(x) * 2), "cpu")
    assert reasons(chained.explain(X)) == {"pair.v1": "one of its inputs depends on one of its outputs"}
    assert error(chained(X), np.cos(np.sin(X) * 2)) < 1e-6


def test_a_linear_kernel_is_not_handed_a_low_rank_term_that_it_did_not_ask_for():
    sdrt.numpy_kernel("mine", "linear")(lambda x, weight, bias: x @ weight.T)
    weight = draw(5, 6)
    down = draw(2, 6)
    up = draw(5, 2)
    jitted = sdrt.jit(lambda x: ops.linear(x, weight, low_rank=(down, up)), "cpu")
    assert kernels_of(jitted.explain(X)) == ["mine.v1"] * 3
    assert error(jitted(X), X @ (weight + up @ down).T) < 1e-6


def test_a_defined_op_with_attributes_and_two_results(device):
    top = sdrt.define_op(f"top_{device.name}", lambda x, k: [((len(x), k), x.dtype), ((len(x), k), "i32")])

    def function(x):
        values, indices = top(x * 2, k=2)
        return [values + 1, indices]

    jitted = sdrt.jit(function, device)
    with pytest.raises(sdrt.KernelError, match=r"nothing can run top_.*\(f32\[4, 6\]\)"):
        jitted(X)

    @sdrt.numpy_kernel("top", top, preferred=lambda match: False)  # stock ggml cannot, so it runs all the same
    def kernel(x, k):
        return -np.sort(-x)[:, :k], np.argsort(-x)[:, :k]

    for _ in range(3):
        x = draw(4, 6)
        values, indices = jitted(x)
        assert np.array_equal(values, -np.sort(-2 * x)[:, :2] + 1)
        assert np.array_equal(indices, np.argsort(-x)[:, :2])
    fallbacks = [step.kernel for step in jitted.explain(X).fallbacks]
    assert fallbacks == ([] if device.kind == "cpu" else ["top.v1"])


def test_a_defined_op_falls_back_to_its_reference():
    cube = sdrt.define_op("cube", lambda x, plus: (x.shape, x.dtype), lambda x, plus: x * x * x + plus)
    jitted = sdrt.jit(lambda x: cube(x, plus=1), "cpu")
    assert error(jitted(X), X**3 + 1) < 1e-6
    sdrt.numpy_kernel("cube", cube)(lambda x, plus: x**3 + plus)
    assert kernels_of(jitted.explain(X)) == ["cube.v1"]
    assert kernels_of(sdrt.jit(lambda x: cube(x, plus=1), "cpu", stock=True).explain(X)) == []


@pytest.mark.parametrize("held", [True, False])
def test_any_number_of_weights(held, device):
    many = sdrt.define_op(f"many_{held}_{device.name}", lambda x, *rest: (x.shape, x.dtype))
    if device.kind != "cpu" and not held:
        pytest.skip("arguments travel beside a node only on their own device")
    sdrt.numpy_kernel("many", many)(lambda x, *rest: x + sum(i * item for i, item in enumerate(rest)))
    weights = [draw(4, 6) for _ in range(20)]
    jitted = sdrt.jit(lambda x, rest: many(ops.exp(x) + rest[0], *rest), device)
    got = jitted(X, [sdrt.Weight(item) for item in weights] if held else weights)
    assert error(got, np.exp(X) + weights[0] + sum(i * item for i, item in enumerate(weights))) < 1e-6


C_SOURCE = """
#include "sdrt_kernel.h"
struct state { long count; long status; };
// Reverses its input by way of the workspace, which is right only if the barrier holds.
extern "C" int reverse(const sdrt_call * call) {
    const auto [count, status] = *(const state *) call->state;
    const float * x       = (const float *) call->inputs[0];
    float *       out     = (float *) call->outputs[0];
    float *       scratch = (float *) call->workspace;
    for (long i = call->thread; i < count; i += call->threads) scratch[i] = x[i];
    call->barrier(call);
    for (long i = call->thread; i < count; i += call->threads) out[i] = scratch[count - 1 - i];
    return status;
}
"""


@pytest.fixture(scope="module")
def c_library(tmp_path_factory):
    source = tmp_path_factory.mktemp("c") / "reverse.cpp"
    source.write_text(C_SOURCE)
    return ctypes.CDLL(str(compile_library(source, source.parent)))


def register_reverse(library, status=0):
    @sdrt.kernel("reverse", "abs", workspace=lambda match: 4 * match["x"].size)
    def reverse(match):
        return sdrt.CFunction(library.reverse, np.array([match["x"].size, status]))


def test_a_c_kernel_runs_on_the_pool_and_its_workspace_is_reused(c_library, cpu):
    register_reverse(c_library)
    cpu.set_threads(3)
    x = draw(1 << 18)

    def nine_times(x):
        for _ in range(9):
            x = abs(x)
        return x

    jitted = sdrt.jit(nine_times, cpu)
    assert np.array_equal(jitted(x), x[::-1])
    assert jitted.explain(x).workspace_bytes == 3 * x.nbytes  # an input, an output and one workspace


def test_a_c_kernel_can_fail(c_library):
    register_reverse(c_library, status=7)
    with pytest.raises(sdrt.KernelError, match="reverse.v1 failed with status 7"):
        sdrt.jit(abs, "cpu")(X)
    assert np.array_equal(sdrt.jit(lambda x: -x, "cpu")(X), -X)


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_errors_in_prepare_and_execute_reach_the_caller_and_nothing_is_retried(kind):
    calls = []
    constant_kernel("spare", 0, priority=1)

    def fail(*_):
        calls.append(1)
        raise kind

    for number, register in enumerate((sdrt.kernel, sdrt.numpy_kernel), start=1):
        kernel = register("fails", "relu")(fail)
        with pytest.raises(kind):
            sdrt.jit(lambda x: ops.relu(ops.relu(x)), "cpu")(X)
        assert len(calls) == number
        kernel.unregister()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x[0], "instead of shapes"),
        (lambda x: None, "returned None"),
        (sdrt.jit(ops.tanh), "cannot call a jitted"),
    ],
)
def test_a_misbehaving_numpy_kernel(function, words):
    sdrt.numpy_kernel("odd", "relu")(lambda x: function(x))
    with pytest.raises(sdrt.SdrtError, match=words):
        sdrt.jit(ops.relu, "cpu")(X)


@triton.jit
def scaled_square(x, out, factor, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + offsets, offsets < count)
    tl.store(out + offsets, value * value * factor, offsets < count)


def test_a_triton_kernel(gpu):
    @sdrt.kernel("scaled_square", Pattern("affine", Pattern("square", "x")), device="cuda", capture_safe=True)
    def prepare(match):
        count = match["x"].size
        factor = match.attrs()["scale"]
        return sdrt.TritonLaunch(
            match, scaled_square, [-(-count // 64)], match.pointer("x"), match.pointer(0), factor, count, BLOCK=64
        )

    jitted = sdrt.jit(lambda x: ops.tanh(ops.square(x + x) * 0.25), gpu, disable="cuda.rows")
    assert kernels_of(jitted.explain(draw(7, 31))) == ["scaled_square.v1"]
    for _ in range(3):
        x = draw(7, 31)
        assert error(jitted(x), np.tanh(x * x)) < 1e-5


def test_values_stay_narrow_between_kernels_and_are_converted_for_stock_nodes():
    narrow = Format("f16", sdrt.CHANNELS_LAST)
    seen = []

    @sdrt.numpy_kernel("narrow", "relu", formats={"x": narrow, 0: [Format("f32"), narrow]})
    def relu(x):
        seen.append((x.dtype, x.strides))
        return np.maximum(x, 0)

    x = draw(2, 3, 4, 5)
    jitted = sdrt.jit(lambda x: ops.softmax(ops.relu(ops.relu(ops.relu(x)))), "cpu")
    assert [step.ops[0] for step in jitted.explain(x).steps] == [
        "convert",
        "convert",
        "relu",
        "relu",
        "relu",
        "softmax",
    ]
    want = np.exp(np.maximum(x.astype(np.float16), 0).astype(np.float32))
    assert error(jitted(x), want / want.sum(-1, keepdims=True)) < 1e-6
    assert seen == [(np.float16, (120, 2, 30, 6))] * 3


def test_a_weight_layout_is_made_once_shared_counted_and_freed(cpu):
    made = []

    def double(values):
        made.append(1)
        return np.tile(values, 2)

    doubled = sdrt.Layout("doubled", "f32", double)

    @sdrt.kernel("uses_layout", "multiply", supports=lambda match: match.is_weight("b"), formats={"b": doubled})
    def prepare(match):
        def execute(call):
            second_copy = np.ctypeslib.as_array((ctypes.c_float * 12).from_address(call.inputs["b"]))[6:]
            call.array(0)[...] = call.array("a") * second_copy

        return execute

    before = cpu.stats().weight_bytes
    weight = sdrt.Weight(X[0])
    for rows in (2, 3):
        assert np.array_equal(sdrt.jit(lambda x, w: w * x, cpu)(X[:rows], weight), X[:rows] * X[0])
    assert (made, cpu.stats().weight_bytes - before) == ([1], 48)
    del weight
    assert cpu.stats().weight_bytes == before
