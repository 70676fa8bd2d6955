"""Kernels of one capture that run side by side. The stand-in replays in the latest order that a capture allows."""

import itertools
import random

import numpy as np
import pytest
from helpers import error

import sdrt
from sdrt import ops
from sdrt.runtime.devices.overlap import Accesses, CaptureOrder


class Recorder:
    """A driver that only keeps a capture's edges."""

    def __init__(self):
        self.ancestors, self.last = [], []

    def capture_state(self, stream):
        return 1, list(self.last)

    def capture_after(self, stream, nodes):
        assert len(set(nodes)) == len(nodes)
        self.last = nodes

    def launch(self):
        self.ancestors.append({each for node in self.last for each in (node, *self.ancestors[node])})
        self.last = [len(self.ancestors) - 1]


@pytest.mark.parametrize("seed", range(12))
def test_kernels_wait_for_all_whose_memory_they_share(seed):
    draw, driver = random.Random(seed), Recorder()
    order, accesses = CaptureOrder(driver), []

    def ranges():
        return [range(start := draw.randrange(20 * 2**seed), start + 10) for _ in range(2)]

    for _ in range(120):
        if draw.random() < 0.02:  # work of which nothing is known
            accesses.append(Accesses([], [range(2**30)]))
            driver.launch()
        else:
            accesses.append(Accesses(ranges(), ranges()))
            with order.placing(accesses[-1], 0):
                driver.launch()
    driver.launch()

    for first, second in itertools.combinations(range(120), 2):
        a, b = accesses[first], accesses[second]
        pairs = [*itertools.product(a.writes, b.reads + b.writes), *itertools.product(a.reads, b.writes)]
        if second - first > 12 or any(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in pairs):
            assert first in driver.ancestors[second]
    assert len(driver.ancestors[-1]) == 120
    assert seed < 3 or any(len(each) < number for number, each in enumerate(driver.ancestors))


def test_a_replay_gives_the_bytes_of_an_eager_run(gpu):
    draw = np.random.default_rng(0)
    q, k, v, up = (sdrt.Weight(draw.standard_normal((64, 64), np.float32) / 8) for _ in range(4))

    def blocks(x):
        for _ in range(3):
            h = ops.layer_norm(x)
            attended = ops.attention(*(ops.linear(h, w).reshape(1, 1, 32, 64) for w in (q, k, v)))
            x = x + ops.softmax(attended.reshape(32, 64)) + ops.gelu(ops.linear(h, up))
        return x

    jitted = sdrt.jit(blocks, gpu, precision="f16")
    overtakings = gpu.library.standin_overtakings if gpu.name == "standin" else itertools.count().__next__
    before = overtakings()
    x, other = draw.standard_normal((2, 32, 64), np.float32)
    eager = np.asarray(jitted(x))
    jitted(other)
    assert np.array_equal(jitted(x), eager)
    assert overtakings() > before
    assert error(eager, sdrt.jit(blocks, "cpu")(x)) < 1e-2
