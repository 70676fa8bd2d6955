"""Choosing among a kernel's ways of running, by racing them on its first run.

Winners are kept on disk for each card and class of shapes. The first one stored binds every process, so that a seed
keeps its picture. SDRT_TUNE=0 turns racing off: the first way that can run is used.
"""

import contextlib
import functools
import hashlib
import logging
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import sdrt
from sdrt.errors import KernelError
from sdrt.graph.scaled import E4M3
from sdrt.kernels.call import Call, Execute
from sdrt.kernels.match import Match

MARGIN = 0.95  # another way must take this share of the default's time, or less
MAX_STORED = 4096
_COMPARED_BYTES = 1 << 19  # at each end of a result
_log = logging.getLogger("sdrt")
_winners: dict[str, str] = {}
_forced: list[tuple[int, list[tuple[str, int]]]] = []


@dataclass(frozen=True)
class Candidate:
    """`make` compiles. A KernelError from it, or from a step, means that this way cannot run here."""

    name: str
    make: Callable[[], Sequence[Execute]]


def size_class(count: int) -> int:
    """Rounded up: small counts to a power of two, and large ones finely, as a tile more can cost a wave more."""
    bits = (count - 1).bit_length()
    step = min(1 << bits, max(128, 1 << max(bits - 6, 0)))
    return -(-count // step) * step


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sdrt" / "tuning"


@contextlib.contextmanager
def forcing(way: int) -> Iterator[list[tuple[str, int]]]:
    """Races take this candidate, or their last, and note its name and how many they have."""
    taken: list[tuple[str, int]] = []
    _forced.append((way, taken))
    try:
        yield taken
    finally:
        _forced.pop()


class Race:
    def __init__(
        self, match: Match, shape_class: tuple[Any, ...], candidates: Sequence[Candidate], tolerance: float = 1e-2
    ) -> None:
        """The first candidate is the default. All must have claimed their scratch memory by now.

        Their results may differ by `tolerance` in the 2-norm, and by five times that in the largest value.
        """
        self._tolerance = tolerance
        self._match, self._shape_class, self.candidates = match, shape_class, candidates
        self._steps: Sequence[Execute] = ()

    def __call__(self, call: Call) -> None:
        self._steps = self._steps or self._choose(call)
        _run(self._steps, call)

    @functools.cached_property
    def _description(self) -> str:
        ops = sorted(node.op.name for node in self._match.binding.nodes.values())
        return f"{self._shape_class} {' '.join(ops)} {list(self._match.formats.values())}"

    @functools.cached_property
    def _key(self) -> str:
        facts = (sdrt.__version__, self._match.device, self._description, [item.name for item in self.candidates])
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def _contenders(self) -> Sequence[Candidate]:
        """The winner, where it is known."""
        if _is_off() or len(self.candidates) == 1:
            return self.candidates[:1]
        name = _winners.get(self._key) or _read(self._key)
        if known := [item for item in self.candidates if item.name == name]:
            _winners[self._key] = known[0].name
        return known or self.candidates

    def _choose(self, call: Call) -> Sequence[Execute]:
        """A plan's first run is never captured. One that inherits a capture finds its winners known."""
        for way, taken in _forced[-1:]:
            candidate = self.candidates[min(way, len(self.candidates) - 1)]
            taken.append((candidate.name, len(self.candidates)))
            return candidate.make()
        if _is_off():
            return self._first_that_compiles()
        if len(self._contenders()) > 1:
            _winners[self._key] = _store(self._key, self._race(call), [item.name for item in self.candidates])
        return self._contenders()[0].make()

    def _first_that_compiles(self) -> Sequence[Execute]:
        for candidate in self.candidates[:-1]:
            with contextlib.suppress(KernelError):
                return candidate.make()
        return self.candidates[-1].make()

    def _race(self, call: Call) -> str:
        """On the operands at hand. A way whose result differs from the first one's is dropped."""
        description = self._description
        seconds: dict[str, float] = {}
        wanted, failure = None, KernelError("no way to run")
        for name, make in ((item.name, item.make) for item in self.candidates):
            try:
                got = _result(steps := make(), call)
            except KernelError as error:
                _log.debug("%s: %s cannot run: %s", description, name, failure := error)
                continue
            wanted = got if wanted is None else wanted
            if _agree(got, wanted, self._tolerance):
                seconds[name] = _seconds(steps, call)
            else:
                _log.warning("%s gives other results for %s, and is not used", name, description)
        if not seconds:
            raise failure
        _log.debug("%s: %s", description, ", ".join(f"{name} {x * 1e6:.1f} us" for name, x in seconds.items()))
        default, fastest = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
        return fastest if seconds[fastest] <= MARGIN * seconds[default] else default


@contextlib.contextmanager
def compiling_ahead(prepared: Iterable[object]) -> Iterator[None]:
    """Compile on all cores what these kernels will need, while the caller loads weights. Errors recur in the run."""
    races = {} if _forced else {item._key: item for item in prepared if isinstance(item, Race)}
    wanted = [candidate for race in races.values() for candidate in race._contenders()]
    # The assembler inherits the blocked signal. If Ctrl-C killed it, Triton would print all of its input.
    deafen = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGINT])
    pool = futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)), "sdrt-compiler", deafen)
    try:
        jobs = [pool.submit(candidate.make) for candidate in wanted]
        yield
        futures.wait(jobs)  # not a join: Python forgets a thread whose join was interrupted, and crashes at exit
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _is_off() -> bool:
    return os.environ.get("SDRT_TUNE") == "0"


def _run(steps: Sequence[Execute], call: Call) -> None:
    for step in steps:
        step(call)


def _result(steps: Sequence[Execute], call: Call) -> Any:
    """Both ends of the first output, which is filled with NaN beforehand."""
    assert call.driver
    form, start = call.match.format(0), call.outputs[0]
    nbytes, dtype = (
        form.dtype.nbytes(call.match.outputs[0].shape),
        E4M3.numpy if form.dtype.quantised else form.dtype.numpy,
    )
    call.driver.fill(start, 0xFF, nbytes, call.stream)
    _run(steps, call)
    size = min(nbytes, _COMPARED_BYTES)
    ends = [call.driver.download(address, size, call.stream) for address in (start, start + nbytes - size)]
    return np.frombuffer(b"".join(ends), dtype).astype(np.float64)


def _agree(got: Any, wanted: Any, tolerance: float) -> bool:
    finite = np.isfinite(wanted)  # where the inputs are at fault, any answer will do
    difference, size = np.abs(got[finite] - wanted[finite]), np.abs(wanted[finite])
    overall = np.square(difference).sum() <= tolerance**2 * np.square(size).sum()
    return bool(overall and difference.max(initial=0) <= 5 * tolerance * size.max(initial=0))


def _seconds(steps: Sequence[Execute], call: Call) -> float:
    """Of a replay, so that Python's share is left out."""
    assert call.driver
    repeats, times = 8, []
    with call.driver.recorded(call.stream, lambda: _run([*steps] * repeats, call)) as replay:
        for _ in range(4):
            start = time.perf_counter()
            replay()
            times.append(time.perf_counter() - start)
    return min(times) / repeats


def _read(key: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return (cache_folder() / key).read_text()
    return None


def _store(key: str, name: str, known: Sequence[str]) -> str:
    """The name that is on disk afterwards: a link is made whole or not at all, and fails if another came first."""
    folder = cache_folder()
    partial = folder / f"{key}.{os.getpid()}"
    with contextlib.suppress(OSError):  # without a cache, each process races for itself
        folder.mkdir(parents=True, exist_ok=True)
        if len(stored := list(folder.iterdir())) >= MAX_STORED:
            min(stored, key=os.path.getmtime).unlink()
        partial.write_text(name)
        try:
            (os.link if _read(key) in (None, *known) else os.replace)(partial, folder / key)
        finally:
            partial.unlink(missing_ok=True)
    return next((other for other in known if other == _read(key)), name)
