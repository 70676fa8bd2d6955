"""Autotuning: choosing among a GPU kernel's variants by timing them on its first run.

Winners are kept on disk for each card and class of shapes. SDRT_TUNE=0 turns autotuning off, and
the default variant is used.
"""

import contextlib
import functools
import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

import sdrt
from sdrt.cancelling import raise_if_cancelled, wait_for
from sdrt.errors import KernelError
from sdrt.ggml.driver import Driver
from sdrt.graph.scaled import E4M3
from sdrt.kernels import compile_workers, winners
from sdrt.kernels.call import Call, Execute
from sdrt.kernels.match import DeviceInfo, Match
from sdrt.kernels.triton_launch import TritonLaunch

MARGIN = 0.95  # another variant must take this share of the default's time, or less
_COMPARED_BYTES = 1 << 19  # at each end of a result
_RUNS_PER_REPLAY = 8  # or as many as take
_REPLAY_SECONDS = 0.002
_REPLAYS = 4
_LONG_SECONDS = 0.05  # one run of a kernel that takes this long times it well enough


@dataclass(frozen=True)
class Candidate:
    """One variant of a kernel: a tile config, or a vendor's library.

    `make` compiles it and returns its launches. A KernelError from that, or from a launch, means
    that the variant cannot run here. The name is what is stored on disk.
    """

    name: str
    make: Callable[[], Sequence[Execute]]
    parts: Sequence[Callable[[], Execute]] = ()  # what makes each launch, where they are slow to compile in turn

    @classmethod
    def of_parts(cls, name: str, parts: Sequence[Callable[[], Execute]]) -> "Candidate":
        return cls(name, lambda: [make() for make in parts], parts)


@runtime_checkable
class Loadable(Protocol):
    """A launch that has to be loaded or planned first, which takes milliseconds or more."""

    def load(self, device: DeviceInfo, driver: Driver, stream: int) -> Any: ...


class ForcedChoice(NamedTuple):
    """The variant that a kernel took under `forcing`."""

    name: str
    variants: int  # how many the kernel has


class _Forcing(NamedTuple):
    number: int
    choices: list[ForcedChoice]


_log = logging.getLogger("sdrt")
_winners: dict[str, str] = {}
_forcings: list[_Forcing] = []  # the innermost is last


def size_class(count: int) -> int:
    """Round a size up to the class that it is tuned with.

    Small sizes go to a power of two. Large ones are rounded finely, as a tile more can cost a wave
    more.
    """
    bits = (count - 1).bit_length()
    power_of_two = 1 << bits
    step = min(power_of_two, max(128, power_of_two // 64))
    return -(-count // step) * step


@contextlib.contextmanager
def forcing(number: int) -> Iterator[list[ForcedChoice]]:
    """Make kernels take the variant of this number, or their last. Yields the list of their choices."""
    choices: list[ForcedChoice] = []
    _forcings.append(_Forcing(number, choices))
    try:
        yield choices
    finally:
        _forcings.pop()


class Autotuner:
    """Runs the fastest of a kernel's variants, which it finds on its first call.

    The default is the first candidate that spills no registers. All must have claimed their scratch memory
    by now. Their results may differ by `tolerance` in the 2-norm, and by five times that in the largest value.
    """

    def __init__(
        self,
        match: Match,
        shape_class: tuple[Any, ...],
        candidates: Sequence[Candidate],
        tolerance: float = 1e-2,
    ) -> None:
        self.candidates = candidates
        self._match = match
        self._shape_class = shape_class
        self._tolerance = tolerance
        self._launches: Sequence[Execute] = ()
        self._is_compiled = False  # by `compiling_ahead`

    def __call__(self, call: Call) -> None:
        if self._launches:
            _run(self._launches, call)
            return
        is_winner_stored = len(self._contenders()) < len(self.candidates) and not _forcings and not _is_off()
        try:
            launches = self._choose(call)
            _run(launches, call)
        except KernelError as error:
            if not is_winner_stored:
                raise
            self._drop_winner(error)
            self(call)
        else:
            self._launches = launches

    def _drop_winner(self, error: KernelError) -> None:
        """Go on without a stored winner that no longer runs, as when a vendor's library has changed.

        The others have a key of their own, so the winner stays stored for the processes that can run it.
        """
        [winner] = self._contenders()
        _log.debug("%s: %s cannot run: %s", self.description, winner.name, error)
        self.candidates = [candidate for candidate in self.candidates if candidate is not winner]
        del self._key

    @functools.cached_property
    def description(self) -> str:
        """The class of shapes, the ops and the formats."""
        ops = sorted(node.op.name for node in self._match.binding.nodes.values())
        return f"{self._shape_class} {' '.join(ops)} {list(self._match.formats.values())}"

    @functools.cached_property
    def _key(self) -> str:
        """The name of the winner's file."""
        names = [candidate.name for candidate in self.candidates]
        facts = (sdrt.__version__, self._match.device, self.description, names)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def default_launches(self) -> Sequence[Execute]:
        """Return the launches of the first variant that compiles and spills least, or raise the last one's error."""
        compiled = []
        for candidate in self.candidates:
            try:
                compiled.append(candidate.make())
            except KernelError:
                if candidate is self.candidates[-1] and not compiled:
                    raise
            if compiled and not spilled_registers(compiled[-1]):
                break
        return min(compiled, key=spilled_registers)

    def load_ahead(self, driver: Driver, stream: int) -> None:
        """Do what the first launches would have to wait for, if the variant is known. Errors recur in the run."""
        if len(contenders := self._contenders()) > 1 or self._launches:
            return
        with contextlib.suppress(Exception):
            for launch in contenders[0].make():
                if isinstance(launch, Loadable):
                    launch.load(self._match.device, driver, stream)

    def _contenders(self) -> Sequence[Candidate]:
        """Return the winner alone where it is known, and otherwise every candidate."""
        if _is_off() or len(self.candidates) == 1:
            return self.candidates[:1]
        winner = _winners.get(self._key) or winners.read(self._key)
        known = [candidate for candidate in self.candidates if candidate.name == winner]
        if not known:
            return self.candidates
        _winners[self._key] = known[0].name
        return known

    def _choose(self, call: Call) -> Sequence[Execute]:
        """Return the launches of the variant to use, autotuning if need be.

        That is safe, as a plan's first run is never captured, and a plan that inherits a capture
        finds its winners known.
        """
        if _forcings:
            forced = _forcings[-1]
            candidate = self.candidates[min(forced.number, len(self.candidates) - 1)]
            forced.choices.append(ForcedChoice(candidate.name, len(self.candidates)))
            return candidate.make()
        if _is_off():
            return self.default_launches()
        if len(self._contenders()) > 1:
            winner = self._autotune(call)
            names = [candidate.name for candidate in self.candidates]
            _winners[self._key] = winners.store(self._key, winner, names)
        return self._contenders()[0].make()

    def _autotune(self, call: Call) -> str:
        """Time each variant on the operands at hand, and return the winner's name.

        A variant whose result differs from the first one's is dropped.
        """
        seconds: dict[str, float] = {}
        spilled: dict[str, int] = {}
        expected = None
        failure = KernelError("no variant can run")
        for candidate in self.candidates:
            raise_if_cancelled()
            try:
                launches = candidate.make()
                result = _sample_result(launches, call)
            except KernelError as error:
                _log.debug("%s: %s cannot run: %s", self.description, candidate.name, error)
                failure = error
                continue
            if expected is None:
                expected = result
            if _agree(result, expected, self._tolerance):
                seconds[candidate.name] = _seconds(launches, call)
                spilled[candidate.name] = spilled_registers(launches)
            else:
                _log.warning("%s gives other results for %s, and is not used", candidate.name, self.description)
        if not seconds:
            raise failure

        timings = ", ".join(f"{name} {taken * 1e6:.1f} us" for name, taken in seconds.items())
        _log.debug("%s: %s", self.description, timings)
        default = min(spilled, key=spilled.__getitem__)
        fastest = min(seconds, key=seconds.__getitem__)
        return fastest if seconds[fastest] <= MARGIN * seconds[default] else default


@contextlib.contextmanager
def compiling_ahead(
    prepared: Iterable[object],
    every_variant: bool = False,
    spare_ram: int | None = None,
    then: Callable[[], None] | None = None,
) -> Iterator[None]:
    """Compile on all cores what these kernels will need, while the caller does something else.

    One of those threads `then` calls that function. Errors recur in the run.
    """
    tuners = [] if _forcings else [kernel for kernel in prepared if isinstance(kernel, Autotuner)]
    waiting = [kernel for kernel in dict.fromkeys(tuners) if not kernel._launches and not kernel._is_compiled]
    if not waiting:  # so that a plan on the CPU does not pay for counting the cores
        yield
        return

    # A key is too coarse to tell all code apart, so kernels with nothing to tune are each made too.
    # They go last, as most only wait for an equal one.
    distinct = {kernel._key: kernel for kernel in waiting}
    others = [kernel for kernel in waiting if len(kernel.candidates) == 1 and kernel is not distinct[kernel._key]]
    makers: list[Callable[[], object]] = []
    for kernel in (*distinct.values(), *others):
        for candidate in kernel.candidates if every_variant else kernel._contenders():
            makers += candidate.parts or [candidate.make]
    makers += [then] if then else []
    with compile_workers.pool(spare_ram) as pool:
        jobs = [pool.submit(make) for make in makers]
        yield
        # Not a join: Python forgets a thread whose join was interrupted, and crashes at exit.
        wait_for(jobs)
    for kernel in waiting:
        kernel._is_compiled = True


def spilled_registers(launches: Sequence[Execute]) -> int:
    """Count the registers that these spill to memory. Only AMD's compiler says."""
    return sum(launch.binary.spilled_registers for launch in launches if isinstance(launch, TritonLaunch))


def _is_off() -> bool:
    return os.environ.get("SDRT_TUNE") == "0"


def _run(launches: Sequence[Execute], call: Call) -> None:
    for launch in launches:
        launch(call)


def _sample_result(launches: Sequence[Execute], call: Call) -> NDArray[np.float64]:
    """Run a variant, and return both ends of its first output, which holds NaN beforehand."""
    assert call.driver
    dtype = call.match.format(0).dtype
    start = call.outputs[0]
    nbytes = dtype.nbytes(call.match.outputs[0].shape)
    call.driver.fill(start, 0xFF, nbytes, call.stream)
    _run(launches, call)

    size = min(nbytes, _COMPARED_BYTES)
    head = call.driver.download(start, size, call.stream)
    tail = call.driver.download(start + nbytes - size, size, call.stream)
    element = E4M3.numpy if dtype.quantised else dtype.numpy
    return np.frombuffer(b"".join([head, tail]), element).astype(np.float64)


def _agree(result: NDArray[np.float64], expected: NDArray[np.float64], tolerance: float) -> bool:
    finite = np.isfinite(expected)  # where the inputs are at fault, any answer will do
    difference = np.abs(result[finite] - expected[finite])
    size = np.abs(expected[finite])
    close_overall = np.square(difference).sum() <= tolerance**2 * np.square(size).sum()
    return bool(close_overall and difference.max(initial=0) <= 5 * tolerance * size.max(initial=0))


def _seconds(launches: Sequence[Execute], call: Call) -> float:
    """Time a variant by replaying a capture of it, so that Python's share is left out."""

    def replayed(runs: int, replays: int) -> float:
        assert call.driver
        times = []
        with call.driver.recorded(call.stream, lambda: _run(list(launches) * runs, call)) as replay:
            for _ in range(replays):
                start = time.perf_counter()
                replay()
                times.append(time.perf_counter() - start)
        return min(times) / runs

    once = replayed(1, 1)
    if once > _LONG_SECONDS:
        return once
    return replayed(min(math.ceil(_REPLAY_SECONDS / once), _RUNS_PER_REPLAY), _REPLAYS)
