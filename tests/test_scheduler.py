"""Measurements, the shared arena, fallback, capture and replay."""

import ctypes
import dataclasses
import gc
import itertools
import sys
import weakref

import numpy as np
import pytest
from helpers import drawer, error
from standin.interpreter import module_image

import sdrt
from sdrt import ops
from sdrt.ggml import ffi, lib
from sdrt.runtime.devices import untried
from sdrt.runtime.devices.lock import gc_paused

draw = drawer("scheduler")
_sizes = itertools.count(1001)


def fresh(scale=1):
    """Draw an array of a shape that no other test has had measured."""
    return draw(scale, next(_sizes))


class Counts:
    """How a device's counters have moved since this was made."""

    def __init__(self, device):
        gc.collect()
        device.release()
        self.device = device
        self.before = device.stats()

    def __getattr__(self, name):
        return getattr(self.device.stats(), name) - getattr(self.before, name)


def test_alternating_two_graphs_measures_and_allocates_each_once(device):
    counts = Counts(device)
    jitted = sdrt.jit(lambda x: ops.tanh(x) + x, device)
    inputs = [fresh(), fresh(50)]
    for x in inputs * 6:
        assert error(jitted(x), np.tanh(x) + x) < 1e-5
    assert (counts.measurements, counts.workspace_allocations) == (2, 2)


@pytest.mark.parametrize("stock", [False, True])
def test_graphs_that_differ_only_in_their_edges_are_measured_apart(stock, device):
    @sdrt.jit(device=device, stock=stock)
    def first(x):
        doubled = x + x
        return doubled * doubled + doubled

    @sdrt.jit(device=device, stock=stock)
    def second(x):
        doubled = x + x
        return doubled * x + doubled

    counts = Counts(device)
    x = fresh()
    assert error(first(x), 4 * x * x + 2 * x) < 1e-6
    assert error(second(x), 2 * x * x + 2 * x) < 1e-6
    assert counts.measurements == 2


def test_an_evicted_plan_is_rebuilt_without_measuring(device):
    counts = Counts(device)
    traces = []
    inputs = [fresh(), fresh(), fresh()]

    @sdrt.jit(device=device, max_plans=2)
    def jitted(x):
        traces.append(x.shape)
        return x * 2

    for x in inputs * 2:
        assert np.array_equal(jitted(x), x * 2)
    assert (len(traces), counts.measurements) == (6, 3)


def test_the_least_recently_used_trace_is_evicted_and_freed_at_once(cpu):
    jitted = sdrt.jit(lambda x: x * 2, cpu, max_plans=2)
    first, second, third = (draw(size) for size in (1, 2, 3))
    kept = weakref.ref(jitted.traced_for((first,)))
    evicted = weakref.ref(jitted.traced_for((second,)))
    with gc_paused():
        jitted(first)
        jitted(third)
        assert kept() is not None and evicted() is None


def test_only_an_untried_card_has_its_kernels_checked(standin, monkeypatch):
    monkeypatch.setattr("sdrt.diagnostics.selftest.vetting.is_sound", lambda device, kernel: (device, kernel))
    monkeypatch.setattr(standin, "is_kernel_sound", None)
    monkeypatch.setattr(standin, "info", dataclasses.replace(standin.info, architecture="sm_90"))
    untried.check_kernels_if_untried(standin)
    assert standin.is_kernel_sound is None

    monkeypatch.setattr(standin, "info", dataclasses.replace(standin.info, architecture="sm_86"))
    untried.check_kernels_if_untried(standin)
    assert standin.is_kernel_sound("a kernel") == (standin, "a kernel")


def test_three_plans_hold_the_largest_workspace_and_not_the_sum(device):
    counts = Counts(device)
    inputs = [fresh(40), fresh(90), fresh(60)]
    plans = [sdrt.jit(lambda x: ops.softmax(x.T).T * x, device) for _ in inputs]
    sizes = [plan.explain(x).workspace_bytes for plan, x in zip(plans, inputs, strict=True)]
    assert device.stats().workspace_bytes == 0  # measuring allocates nothing
    for plan, x in list(zip(plans, inputs, strict=True)) * 3:
        assert error(plan(x), np.exp(x) / np.exp(x).sum(0) * x) < 1e-5
    assert device.stats().workspace_bytes == max(sizes) > min(sizes) > 0
    assert counts.workspace_allocations == 2


def test_release_frees_the_workspace_and_keeps_the_measurement(device):
    counts = Counts(device)
    jitted = sdrt.jit(lambda x: x * 3, device)
    x = fresh()
    for _ in range(2):
        for _ in range(3):
            assert np.array_equal(jitted(x), x * 3)
        device.release()
        assert device.stats().workspace_bytes == 0
    assert counts.measurements == 1


def test_an_op_that_the_device_lacks_falls_to_the_cpu_and_is_reported(standin):
    standin.library.standin_refuse(lib.GGML_OP_SIN)
    counts = Counts(standin)
    weight = draw(1)

    @sdrt.jit(device=standin, stock=True)
    def jitted(x):
        y = ops.sin(x * 2)
        return y * weight + x, y

    x = fresh()
    report = jitted.explain(x)
    assert ([step.ops for step in report.fallbacks], report.splits) == ([("sin",)], 3)
    for _ in range(4):
        x = draw(*x.shape)
        result, fallen = jitted(x)
        assert error(result, np.sin(x * 2) * weight + x) < 1e-5
        assert error(fallen, np.sin(x * 2)) < 1e-5
    assert counts.captures == 2  # one for each of the device's splits


def register_triple(device, **flags):
    """Register a kernel for `abs` that triples, or on a real card copies. Return that factor and a list of its runs."""
    runs = []

    @sdrt.kernel("triple", "abs", device="cuda", **flags)
    def prepare(match):
        def execute(call):
            runs.append(1)
            if device.name != "standin":
                return call.driver.copy(call.outputs[0], call.inputs["x"], 4 * match["x"].size, call.stream)
            image = module_image(ctypes.cast(device.library.standin_triple, ctypes.c_void_p).value, [8, 8, 8])
            values = [ffi.new("uint64_t *", value) for value in (call.inputs["x"], call.outputs[0], match["x"].size)]
            call.driver.launch(call.driver.load(image, "triple"), [1], 1, 0, call.stream, values)

        return execute

    return (3 if device.name == "standin" else 1), runs


def around_kernel(x):
    return abs(x + 1) * x


def python_calls_inside_ggml(function):
    """Call a function, and also list the Python functions entered while ggml's scheduler computes."""
    entered = []

    def watch(frame, event, _):
        caller = frame.f_back
        if (
            event == "call"
            and caller
            and caller.f_code.co_name == "call"
            and "compute" in caller.f_locals.get("name", "")
        ):
            entered.append(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        return function(), entered
    finally:
        sys.setprofile(None)


def test_a_replay_sees_new_inputs_and_calls_no_python(gpu):
    factor, runs = register_triple(gpu, capture_safe=True)
    counts = Counts(gpu)
    jitted = sdrt.jit(around_kernel, gpu, disable="cuda.rows")
    for run in range(5):
        x = draw(3, 7)
        got, entered = python_calls_inside_ggml(lambda x=x: jitted(x))
        assert error(got, factor * (x + 1) * x) < 1e-6
        assert bool(entered) == (run < 2)  # once eagerly, and once to be recorded
    assert (len(runs), counts.eager_runs, counts.captures, counts.replays) == (2, 1, 1, 4)


@pytest.mark.parametrize(("flags", "options"), [({}, {}), ({"capture_safe": True}, {"capture": False})])
def test_without_the_flag_or_with_capture_off_nothing_is_captured(flags, options, gpu):
    factor, runs = register_triple(gpu, **flags)
    counts = Counts(gpu)
    jitted = sdrt.jit(around_kernel, gpu, **options)
    for _ in range(5):
        x = draw(3, 7)
        assert error(jitted(x), factor * (x + 1) * x) < 1e-6
    assert (len(runs), counts.captures, counts.replays) == (5, 0, 0)


@pytest.mark.parametrize(("flag", "captures"), [("replay_reusable", 1), ("capture_safe", 2)])
def test_only_a_replay_reusable_capture_survives_its_plan(flag, captures, gpu):
    factor, runs = register_triple(gpu, **{flag: True})
    counts = Counts(gpu)
    for _ in range(2):
        jitted = sdrt.jit(around_kernel, gpu)
        for _ in range(3):
            x = draw(3, 7)
            assert error(jitted(x), factor * (x + 1) * x) < 1e-6
        del jitted
    assert (counts.captures, len(runs)) == (captures, 2 * captures)


def test_a_changed_address_drops_a_capture(gpu):
    counts = Counts(gpu)
    weights = [sdrt.Weight(draw(7)) for _ in range(2)]
    for weight in weights:
        jitted = sdrt.jit(lambda x, w: x * w, gpu)
        for _ in range(3):
            x = draw(3, 7)
            assert np.array_equal(jitted(x, weight), x * weight.numpy())
        del jitted
    assert (counts.measurements <= 1, counts.captures) == (True, 2)


def test_a_capture_is_right_after_the_arena_has_grown(gpu):
    Counts(gpu)
    jitted = sdrt.jit(lambda x: x * x + x, gpu)
    for rows in (1, 1, 1, 3000, 1, 1, 1):
        x = draw(rows, 999)
        assert error(jitted(x), x * x + x) < 1e-6


def test_an_error_during_a_capture_ends_it(gpu):
    runs = []

    @sdrt.kernel("flaky", "abs", device="cuda", capture_safe=True)
    def prepare(match):
        def execute(call):
            runs.append(1)
            if len(runs) == 2:
                raise OSError("during the capture")
            call.driver.copy(call.outputs[0], call.inputs["x"], 4 * match["x"].size, call.stream)

        return execute

    jitted = sdrt.jit(around_kernel, gpu)
    x = draw(5)
    jitted(x)
    with pytest.raises(OSError, match="during the capture"):
        jitted(x)
    for _ in range(2):
        x = draw(5)
        assert error(jitted(x), (x + 1) * x) < 1e-6


def test_a_profile_has_a_time_for_each_step_and_leaves_the_plan_working(device):
    jitted = sdrt.jit(lambda x: ops.tanh(x * 2) + x, device, stock=True)
    x = draw(8, 8)
    timings = jitted.profile(x)
    assert [step.label for step, _ in timings] == ["ggml affine", "ggml tanh", "ggml add"]
    assert all(seconds > 0 for _, seconds in timings)
    assert error(jitted(x), np.tanh(x * 2) + x) < 1e-5


@pytest.mark.parametrize(("rows", "axis", "in_place"), [((4, 12), 0, True), ((3, 12), 0, False), ((12, 12), 1, False)])
def test_kernels_write_a_join_of_rows_in_place(rows, axis, in_place, gpu):
    """Three rows of 16 leave the second part unaligned."""
    weight = drawer(0)(16, 16) / 4

    def function(a, b, weight, repeats):
        for _ in range(repeats):
            first = ops.linear(a, weight)
            joined = ops.concat([first, ops.linear(b, weight)], axis)
            a = ops.softmax(joined)[: len(a), :16] + first
        return joined, a

    a = drawer(1)(rows[0], 16)
    b = drawer(2)(rows[1], 16)
    weight = sdrt.Weight(weight)
    jitted = sdrt.jit(function, gpu)
    wanted = sdrt.jit(function, "cpu", stock=True)(a, b, weight, 3)
    for _ in range(3):
        assert all(error(*pair) < 1e-5 for pair in zip(jitted(a, b, weight, 3), wanted, strict=True))
    few, many = (jitted.explain(a, b, weight, repeats) for repeats in (3, 30))
    assert any("concat" in step.ops for step in few.steps) != in_place
    assert many.workspace_bytes < 2 * few.workspace_bytes
