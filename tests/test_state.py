"""Arrays that stay on a device and are updated in place."""

import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import drawer, error

import sdrt
from sdrt import ops

draw = drawer("state")


@pytest.mark.parametrize("options", [{}, {"stock": True}, {"cut": True}])
@pytest.mark.parametrize("dtype", ["f32", "f16", "i32"])
def test_a_call_writes_once_and_profiling_never(dtype, options, device):
    total = sdrt.State((2, 3), dtype, device)

    def add(x):
        with sdrt.block("first"):
            before = total.read()
            total.write(before + x)
        with sdrt.block("second"):
            return before * 1, total.read() * 1

    run, x = sdrt.jit(add, device, **options), np.arange(3)
    for calls in range(4):
        run.explain(x), run.profile(x)
        before, after = run(x)
        assert np.all(before == calls * x) and np.all(after == (calls + 1) * x)
    assert np.all(total.numpy() == 4 * x)
    total.set(7)
    assert np.all(run(x)[0] == 7)


def test_rows_are_written_at_a_traced_place_and_the_rest_is_not_copied(device):
    state, want, traces = sdrt.State((1000, 64), device=device), np.zeros((1000, 64), np.float32), []

    @sdrt.jit(device=device)
    def put(rows, at):
        traces.append(None)
        state.write(rows, at)

    look_up = sdrt.jit(lambda ids: ops.embedding(ids, state.read()), device)
    for at in (0, 998, 5, 6):
        want[at : at + 2] = rows = draw(2, 64)
        put(rows, np.int32(at))
        assert np.array_equal(look_up(np.array([at + 1, 0])), want[[at + 1, 0]])
    assert np.array_equal(state.numpy(), want) and len(traces) == 1
    assert look_up.explain(np.array([0, 1])).workspace_bytes < want.nbytes / 10


def test_clearing_gives_memory_back_and_starts_from_zeros(device):
    state = sdrt.State((2, 64), device=device)
    add = sdrt.jit(lambda x: state.write(state.read() + x), device)
    for _ in range(2):
        for _ in range(3):
            add(np.ones((2, 64), np.float32))
        assert (state.numpy() == 3).all()
        memory = weakref.ref(state.array.span)
        state.clear()
        assert memory() is None
        other = sdrt.to_device(np.full((2, 64), 7, np.float32), device)  # which takes its place
    assert (np.asarray(other) == 7).all()


def test_many_states_are_written_at_once(device):
    states = [sdrt.State((3, 2001 + i), ["f16", "f32"][i % 2], device) for i in range(9)]
    row = np.arange(2010) % 1000
    write = sdrt.jit(lambda x, at: [s.write(x[None, : s.shape[1]] + i, at) for i, s in enumerate(states)], device)
    write(row, np.int32(1))
    for i, state in enumerate(states):
        assert np.array_equal(state.numpy(), np.outer([0, 1, 0], row[: 2001 + i] + i))


def test_a_write_that_does_not_fit_changes_no_state(cpu):
    large, small = sdrt.State((9, 2), device=cpu), sdrt.State((3, 2), device=cpu)

    def write_both(rows, at):
        large.write(rows, at)
        small.write(rows, at)
        return small.read()

    run = sdrt.jit(write_both, cpu)
    for at in (2, -1):
        with pytest.raises(sdrt.ShapeError, match="no state was changed"):
            run(np.ones((2, 2)), np.int32(at))
    assert not large.numpy().any() and not small.numpy().any()
    assert np.asarray(run(np.ones((2, 2)), np.int32(1)))[:, 0].tolist() == [0, 1, 1]


def test_states_as_arguments_are_told_apart_and_inner_functions_write_in_each_call(cpu):
    a, b = sdrt.State((), device=cpu), sdrt.State((), device=cpu)
    count = sdrt.jit(lambda state: state.write(state.read() + 1), cpu)
    outer = sdrt.jit(lambda x: (count(a), count(a), x + a.read())[-1], cpu)
    count(b)
    assert [float(outer(np.float32(10))) for _ in range(3)] == [12, 14, 16]
    assert (a.numpy(), b.numpy()) == (6, 1)


def test_states_are_swapped_and_one_gives_the_row_to_write(device):
    a, b, row = (sdrt.State(shape, kind, device) for shape, kind in [((2,), "f32"), ((2,), "f32"), ((), "i32")])
    log = sdrt.State((3, 2), device=device)
    a.set([1, 2])

    def swap():
        first, second, at = a.read(), b.read(), row.read()
        a.write(second), b.write(first), row.write(at + 1), log.write(first[None] + 1, at)

    run = sdrt.jit(swap, device)
    run(), run(), run()
    assert log.numpy().tolist() == [[2, 3], [1, 1], [2, 3]]
    assert (a.numpy().tolist(), b.numpy().tolist(), row.numpy()) == ([0, 0], [1, 2], 3)


def test_an_array_in_a_garbage_cycle_goes_back_to_the_pool_unfreed(cpu):
    cycle = [sdrt.to_device(np.ones(777), cpu)]
    cycle.append(cycle)
    gc.collect()
    held, address = cpu.allocator.allocated, cycle[0].span.address
    del cycle
    gc.collect()
    assert sdrt.to_device(np.ones(777), cpu).span.address == address and cpu.allocator.allocated == held


def test_misuse_is_refused(cpu):
    state, kept = sdrt.State((3, 2), device=cpu), []
    for function, message in [
        (lambda x: x + state.numpy(), "Use its read"),
        (lambda x: state.set(1), "Use its write"),
        (lambda x: x + state, "State"),
        (lambda x: state.write(x.T), "do not fit"),
        (lambda x: state.write(x, x), "one integer"),
        (lambda x: kept.append(state.read()) or x, "keeps the traced value"),
    ]:
        with pytest.raises(sdrt.GraphError, match=message):
            sdrt.jit(function, cpu)(np.ones((3, 2)))
    with pytest.raises(sdrt.GraphError, match=r"under sdrt\.jit"):
        state.read()
    with pytest.raises(sdrt.ShapeError, match="do not fit"):
        state.set(np.ones((4, 3, 2)))


@pytest.mark.parametrize("stock", [False, True])
def test_decoding_with_a_cache_equals_causal_attention(stock, device):
    q, k, v = draw(50, 4, 16), draw(50, 2, 16), draw(50, 2, 16)
    run = sdrt.jit(sdrt.KVCache(50, 2, 16, device).attend, device, stock=stock)
    spans = [(0, 20), (20, 45), *((at, at + 1) for at in range(45, 50))]
    got = np.concatenate([run(q[a:b], k[a:b], v[a:b], np.int32(a)) for a, b in spans])
    heads_first = (torch.tensor(x).swapaxes(0, 1) for x in (q, k, v))
    want = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    assert error(got, want.swapaxes(0, 1)) < (3e-3 if stock and device.kind != "cpu" else 1e-5)
