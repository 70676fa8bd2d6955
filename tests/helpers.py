import contextlib
import io
import zlib

import numpy as np

from sdrt.cli import main
from sdrt.sampling.denoiser import GuidedDenoiser
from sdrt.sampling.solvers import SOLVERS
from sdrt.sampling.stepping import SolverState


def solve(solver, denoiser, x, steps, noise, eta=None):
    """The sample after all the steps."""
    state = SolverState(noise, SOLVERS[solver].eta_for(eta))
    for step in steps:
        x = SOLVERS[solver].step(GuidedDenoiser(denoiser), x, step, state)
    return x


def drawer(seed):
    """Returns draw(*shape), which gives seeded normal values."""
    rng = np.random.default_rng(zlib.crc32(repr(seed).encode()))

    def draw(*shape):
        return np.asarray(rng.standard_normal(shape, np.float32))

    draw.size = lambda low=1, high=9: int(rng.integers(low, high + 1))
    draw.sizes = lambda count, low=1, high=9: tuple(draw.size(low, high) for _ in range(count))
    draw.rng = rng
    return draw


def error(got, want):
    """The largest difference, relative to the largest value."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape
    return np.abs(got - want).max() / max(np.abs(want).max(), 1e-30)


def psnr(first, second):
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    assert first.shape == second.shape
    return 10 * np.log10(255**2 / max(np.mean((first - second) ** 2), 1e-10))


def kernels_of(report):
    return [step.kernel for step in report.steps if step.kernel]


def run_cli(*arguments):
    """The exit status, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(item) for item in arguments])
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()
