"""Autotuning among a kernel's variants, which copy a row slowly, quickly or wrongly."""

import functools
import logging
from unittest import mock

import numpy as np
import pytest
from helpers import drawer, error

import sdrt
from sdrt.kernels import tuner, winners

SECONDS = {"default": 1.0, "a little faster": 0.97, "fast": 0.5, "wrong": 0.1, "broken": 0}
copied = sdrt.define_op("copied", lambda x: (x.shape, x.dtype))


@pytest.fixture
def winner(standin, tmp_path, monkeypatch):
    """winner(*variants) runs a new plan, as if in a new process, and returns the variant it used."""
    monkeypatch.delenv("SDRT_TUNE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    ran = []
    offered = []
    monkeypatch.setattr(tuner, "_seconds", lambda launches, call: SECONDS[ran[-1]])

    def make(name):
        if name == "broken":
            raise sdrt.KernelError("too large")
        size = 8 if name == "wrong" else 32

        def launch(call):
            if SECONDS[name] is None:
                raise sdrt.KernelError("its library has changed")
            ran.append(name)
            call.driver.copy(call.outputs[0], call.inputs["0"], size, call.stream)

        return [launch]

    @sdrt.kernel("copy", copied, device="cuda")
    def prepare(match):
        candidates = [tuner.Candidate(name, functools.partial(make, name)) for name in offered]
        return tuner.Autotuner(match, ("copy",), candidates)

    def run(*variants):
        offered[:] = variants
        x = np.arange(8, dtype=np.float32)
        monkeypatch.setattr(tuner, "_winners", {})
        assert np.array_equal(sdrt.jit(lambda x: copied(x), standin)(x), x)
        return ran[-1]

    return run


def test_only_a_clear_win_changes_the_default(winner):
    assert winner("default", "a little faster") == "default"
    assert winner("default", "a little faster", "fast") == "fast"
    assert winner("broken", "default") == "default"


def test_a_variant_with_other_results_is_dropped(winner, caplog):
    with caplog.at_level(logging.WARNING, "sdrt"):
        assert winner("default", "wrong") == "default"
    assert "wrong gives other results" in caplog.text


def test_the_stored_winner_binds_later_processes(winner, monkeypatch):
    assert winner("default", "fast") == "fast"
    monkeypatch.setitem(SECONDS, "fast", 2)
    assert winner("default", "fast") == "fast"
    [stored] = winners.folder().iterdir()
    stored.write_text("damaged")
    assert winner("default", "fast") == stored.read_text() == "default"


def test_a_stored_winner_that_no_longer_runs_gives_way_for_so_long(winner, monkeypatch):
    variants = "default", "a little faster", "fast"
    assert winner(*variants) == "fast"
    with monkeypatch.context() as patch:
        patch.setitem(SECONDS, "fast", None)
        assert winner(*variants) == winner(*variants) == "default"
    assert winner(*variants) == "fast"


def test_the_cache_is_bounded_and_optional(winner, monkeypatch, tmp_path):
    monkeypatch.setattr(winners, "MAX_STORED", 2)
    for other in ("fast", "a little faster", "broken"):
        winner("default", other)
    assert len(list(winners.folder().iterdir())) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert winner("default", "fast") == "fast"


def test_it_can_be_turned_off(winner, monkeypatch):
    monkeypatch.setenv("SDRT_TUNE", "0")
    assert winner("broken", "default", "fast") == "default"
    assert not winners.folder().exists()


def test_variants_are_timed_by_replay(standin, monkeypatch, tmp_path):
    monkeypatch.delenv("SDRT_TUNE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    x = np.arange(24, dtype=np.float32).reshape(1, 2, 12)
    run = sdrt.jit(lambda x: sdrt.ops.group_norm(x, 2), standin)
    expected = (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True)
    for _ in range(3):
        assert np.allclose(run(x), expected, atol=1e-4)
    stored = [path.read_text() for path in winners.folder().iterdir()]
    assert stored in (["one launch"], ["three launches"])


def test_equal_steps_share_their_launches_and_others_do_not(gpu):
    def function(x, y):
        first, second, third = (sdrt.ops.group_norm(each, 2) for each in (x, y, x[..., :6] + 1))
        return first, second, third, x * y, x * x

    draw = drawer(0)
    inputs = draw(1, 2, 12), draw(1, 2, 12)
    with mock.patch.object(tuner.Autotuner, "__init__", autospec=True, side_effect=tuner.Autotuner.__init__) as made:
        got = sdrt.jit(function, gpu)(*inputs)
    assert sum("group" in str(call.args[2]) for call in made.call_args_list) == 2
    for ours, want in zip(got, sdrt.jit(function, "cpu")(*inputs), strict=True):
        assert error(ours, want) < 1e-4
