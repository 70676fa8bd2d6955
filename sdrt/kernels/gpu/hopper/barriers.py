"""How a program's warps wait for one another: on a ring of buffers, and for their turns.

A barrier knows only whether it has completed an odd or an even number of times, so each user
counts for itself.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def make(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    """Make COUNT barriers, each of which completes after so many arrivals.

    They must stay in use to the kernel's end, or the compiler gives their memory to something else.
    The card would write their state over that whenever it switched to another process.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def make_ring(STAGES: gl.constexpr, READERS: gl.constexpr) -> Any:
    """Make the barriers that say of each stage that it is full, and that its readers have done."""
    return make(STAGES, 1), make(STAGES, READERS)


@gluon.jit
def wait_until_empty(ring: gl.tuple, count: gl.tensor, BYTES: gl.constexpr) -> Any:
    """Claim the ring for its load number `count`. Returns the stage, and the barrier for the copies to signal."""
    full, empty = ring
    stage = count % full.shape[0]
    mbarrier.wait(empty.index(stage), count // full.shape[0] & 1 ^ 1)
    mbarrier.expect(full.index(stage), BYTES)
    return stage, full.index(stage)


@gluon.jit
def wait_until_full(ring: gl.tuple, count: gl.tensor) -> Any:
    """Wait for the load number `count`, and return its stage."""
    full, _ = ring
    stage = count % full.shape[0]
    mbarrier.wait(full.index(stage), count // full.shape[0] & 1)
    return stage


@gluon.jit
def release(ring: gl.tuple, stage: gl.tensor, condition: gl.tensor = True) -> None:
    """Tell the producer that this consumer has read a stage."""
    _, empty = ring
    mbarrier.arrive(empty.index(stage), pred=condition)


@gluon.jit
def wait_for_turn(turns: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, turns_taken: gl.tensor) -> None:
    """Wait until the consumer before this one has passed the turn on. The first has it to begin with."""
    mbarrier.wait(turns.index(CONSUMER), (turns_taken + (CONSUMER == 0)) & 1)


@gluon.jit
def pass_turn(turns: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, condition: gl.tensor = True) -> None:
    mbarrier.arrive(turns.index((CONSUMER + 1) % turns.shape[0]), pred=condition)
