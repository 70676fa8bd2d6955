"""A queue of rows, which a kernel's consumers rotate and quantise once they have run out of tasks.

A row's scale needs the whole row, which many programs write. So the rows go through memory, in two lots: those that
the early tasks complete, and the rest. Consumers take the first lot while others still work on their last tasks.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdrt.kernels.gpu.hopper import row_kernels

# Places among the counts, each in a cache line of its own.
_STARTED = gl.constexpr(0)  # programs
_DONE = gl.constexpr(32)  # consumers that have finished all their tasks
_DONE_EARLY = gl.constexpr(64)  # and those that have finished their early ones
_TAKEN = gl.constexpr(96)  # rows, for each pass
COUNTS = gl.constexpr(128)
MAX_PASSES = 2
CONSUMERS = gl.constexpr(2)  # of a program that has a queue
_ROWS_TAKEN = gl.constexpr(2)  # at a time


class Queue(NamedTuple):
    """The passes over a kernel's result. Where there are none, a kernel gets False in place of this."""

    counts: Any  # which `clear` must have set to zero
    early_tasks: Any  # of which every consumer has one, unless there are no early rows
    early_rows: Any
    first_rows: Any  # of the result, that each pass reads
    passes: Any


@gluon.jit
def clear(counts: gl.tensor) -> None:
    gl.store(counts + gl.arange(0, COUNTS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def start(queue: Queue) -> None:
    """Count this program as running."""
    if isinstance(queue, gl.tuple):
        gl.atomic_add(queue.counts + _STARTED, 1, sem="relaxed")


@gluon.jit
def finish_task(queue: Queue, task: gl.tensor, next_task: gl.tensor) -> None:
    """Tell the others if this was the consumer's last early task."""
    if isinstance(queue, gl.tuple):  # noqa: SIM102  (this is decided as it compiles)
        if (task < queue.early_tasks) & (next_task >= queue.early_tasks):
            _arrive(queue.counts + _DONE_EARLY)


@gluon.jit
def drain(queue: Queue) -> None:
    """Tell the others that this consumer has no task left, and take rows until there are none.

    A program that has not started may need this one's SM, and so is never waited for. The last to start takes rows.
    """
    if isinstance(queue, gl.tuple):
        _arrive(queue.counts + _DONE)
        if gl.atomic_add(queue.counts + _STARTED, 0, sem="relaxed") == gl.num_programs(0):
            for i in gl.static_range(len(queue.passes)):
                early_rows = queue.early_rows - queue.first_rows[i]
                _drain_pass(queue.counts, queue.counts + _TAKEN + i, early_rows, queue.passes[i])


@gluon.jit
def _drain_pass(counts: gl.tensor, taken: gl.tensor, early_rows: gl.tensor, rows: row_kernels.Pass) -> None:
    """Each row is loaded while the one before it is quantised."""
    row, complete = _take(counts, taken, early_rows, rows.M, 0)
    x = row_kernels.load(rows, row)
    while row < rows.M:
        following = row + 1
        if following % _ROWS_TAKEN == 0:
            following, complete = _take(counts, taken, early_rows, rows.M, complete)
        rotated = row_kernels.rotate(x)
        x = row_kernels.load(rows, following)
        row_kernels.store(rows, row, rotated)
        row = following


@gluon.jit
def _take(counts: gl.tensor, taken: gl.tensor, early_rows: gl.tensor, M: gl.tensor, complete: gl.tensor) -> Any:
    """Take the next rows, and wait for them. Returns the first, and how many are now known to be `complete`."""
    first = gl.atomic_add(taken, _ROWS_TAKEN, sem="relaxed")
    end = gl.minimum(first + _ROWS_TAKEN, M)
    complete += 0 * first  # which makes it a tensor
    if (first < M) & (end > complete):
        is_early = end <= early_rows
        done = counts + gl.where(is_early, _DONE_EARLY, _DONE)
        while gl.atomic_add(done, 0, sem="acquire") < CONSUMERS * gl.num_programs(0):
            pass
        complete = gl.where(is_early, early_rows, M)
    return first, complete


@gluon.jit
def _arrive(count: gl.tensor) -> None:
    """Count this consumer, after all that its threads have written."""
    gl.thread_barrier()
    gl.atomic_add(count, 1, sem="release")
