"""Matrices with faint columns, whose inputs are huge."""

import numpy as np
import pytest
from helpers import drawer, error

import sdrt
from sdrt import ops
from sdrt.graph.weight import Derivation, Weight, gathered, lazy_weight
from sdrt.weights.balancing import balance_of
from sdrt.weights.retype import retyped, storage_type

FAINT = [0, 6, 500]


def layer(height=300, width=768):
    """Return an input and a weight. The faint columns make most of their product."""
    draw = drawer(0)
    x, w = draw(40, width), draw(height, width)
    x[:, FAINT] *= 1e5
    w[:, FAINT] /= 1e4
    return x, w


@pytest.mark.parametrize("stock", [False, True])
def test_int8_keeps_faint_columns_and_the_others(stock, cpu, gpu):
    x, w = layer(height=400)
    weight = sdrt.quantise(w, "int8")
    for device in (cpu, gpu):
        product = sdrt.jit(lambda x: ops.linear(x, weight), device, precision="bf16", stock=stock)
        assert error(product(x), x @ w.T) < 0.03


def test_every_way_of_reading_undoes_the_balance(cpu):
    _, w = layer()
    weight = sdrt.quantise(w, "int8")
    ids = np.arange(300, dtype=np.int32)
    looked_up = sdrt.jit(lambda ids: ops.embedding(ids, weight), cpu)(ids)
    for values in (weight.numpy(), weight.new_handle().numpy(), gathered(weight, ids), np.asarray(looked_up)):
        assert error(values[:, FAINT], w[:, FAINT]) < 0.03


def test_only_faint_columns_get_a_factor():
    _, w = layer()
    w[:, 9] = 0
    w[:, 10] /= 40
    w[:, 11] *= 1e3
    w[2] *= 1e4
    w[2, 20] = 0
    factors = balance_of(Weight(w))
    assert np.flatnonzero(factors != 1).tolist() == sorted([*FAINT, 9])
    assert factors[FAINT].tolist() == [2**-13] * 3 and factors[9] > 0


def test_one_large_value_in_a_late_row_keeps_a_column_as_it_is():
    _, w = layer()
    w[-1, FAINT] = 10
    assert balance_of(Weight(w)) is None


def test_a_lora_that_fills_a_column_in_keeps_it_as_it_is():
    _, w = layer()
    down, up = np.zeros((2, 768), np.float32), drawer(1)(300, 2)
    down[:, FAINT[0]] = 1
    merged = Weight(w + up @ down)
    merged.derivation = Derivation(Weight(w), lambda: (down, up), 2)
    assert np.flatnonzero(balance_of(merged) != 1).tolist() == FAINT[1:]


def test_only_the_first_rows_of_an_ordinary_matrix_are_read():
    plain, ranges = Weight(drawer(0)(300, 768)), []

    def pick_rows(start, stop):
        def narrowed(first, end):
            return pick_rows(start + first, start + end)

        def read():
            ranges.append((start, stop))
            return plain.numpy()[start:stop].view(np.uint8).ravel()

        return lazy_weight("w", (stop - start, 768), plain.dtype, read, None, narrowed)

    assert balance_of(pick_rows(0, 300)) is None
    assert ranges == [(0, 4)]


@pytest.mark.parametrize(
    ("wanted", "in_memory", "in_a_file"),
    [("q4_K", "f16", "f16"), ("q8_0", "f16", "f16"), ("int8", "int8", "f16"), ("fp8", "fp8", "fp8")],
)
def test_a_type_that_would_lose_them_gives_way_to_16_bits(wanted, in_memory, in_a_file):
    weight, dtype = Weight(layer()[1]), storage_type(wanted)
    assert retyped("layers.0.weight", weight, dtype).dtype.name == in_memory
    assert retyped("layers.0.weight", weight, dtype, for_a_file=True).dtype.name == in_a_file
