"""Letting independent kernels of a capture run side by side.

A capture records a chain, in which each kernel waits for the one before. Here a kernel waits only
for those whose memory it shares, so that it can take the SMs that another leaves idle. Any other
work on the stream waits for all that came before it, and is waited for by all that follows.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sdrt.ggml.driver import Driver

_WINDOW = 12  # how many kernels one may overtake


class Accesses(NamedTuple):
    """The addresses that a kernel reads and writes."""

    reads: Sequence[range]
    writes: Sequence[range]

    def conflicts_with(self, other: "Accesses") -> bool:
        return _overlap(self.writes, [*other.reads, *other.writes]) or _overlap(self.reads, other.writes)


class _Recorded(NamedTuple):
    """A kernel in the capture. Sets of kernels are integers, with a bit for each."""

    accesses: Accesses
    ancestors: int  # all that finish before it starts
    last_nodes: list[int]  # of the driver's graph


class CaptureOrder:
    """One device's. It knows the kernels that were captured since the stream's last other work."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._capture = 0
        self._start: list[int] = []  # the nodes of that other work
        self._ends: list[int] = []  # those that nothing waits for yet
        self._kernels: list[_Recorded] = []

    @contextlib.contextmanager
    def placing(self, accesses: Accesses, stream: int) -> Iterator[None]:
        """Record what is launched meanwhile as one kernel. The stream must be capturing."""
        capture, ends = self._driver.capture_state(stream)
        if capture != self._capture or set(ends) != set(self._ends):
            self._capture = capture
            self._start = ends
            self._kernels = []

        parents, ancestors = self._parents(accesses)
        awaited = [node for parent in parents for node in parent.last_nodes] if parents else self._start
        self._driver.capture_after(stream, awaited)
        yield
        _, last_nodes = self._driver.capture_state(stream)
        self._kernels.append(_Recorded(accesses, ancestors, last_nodes))
        self._ends = [node for node in ends if node not in awaited] + last_nodes
        self._driver.capture_after(stream, self._ends)

    def _parents(self, accesses: Accesses) -> tuple[list[_Recorded], int]:
        """Find the fewest kernels to wait for. Returns them, and the set of all that this waits for in the end."""
        parents = []
        ancestors = 0
        count = len(self._kernels)
        for number in reversed(range(count)[-2 * _WINDOW - 1 :]):  # older ones are ancestors of these
            earlier = self._kernels[number]
            if ancestors >> number & 1:
                continue
            if number < count - _WINDOW or accesses.conflicts_with(earlier.accesses):
                parents.append(earlier)
                ancestors |= earlier.ancestors | 1 << number
        return parents, ancestors


def _overlap(some: Iterable[range], others: Sequence[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)
