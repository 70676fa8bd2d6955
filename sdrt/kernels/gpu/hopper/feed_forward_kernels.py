"""The two products of an INT8 feed-forward layer, with no pass between them.

`up` rotates and quantises the hidden layer as it makes it. A program never sees a whole row, so
each GROUP of a row's columns has a scale of its own. `down` applies those as it sums.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sdrt.kernels.gpu import sage_kernels, tile_ops
from sdrt.kernels.gpu.hopper import barriers, product_kernels
from sdrt.kernels.gpu.hopper.product_kernels import Job, Pipeline

GROUP = gl.constexpr(256)
_ROWS = gl.constexpr(64)  # half of a tile's
# Two threads have a group, so that the rotation seldom passes between threads.
_ROTATING = gl.constexpr(gl.BlockedLayout([1, 16], [16, 2], [4, 1], [1, 0]))


class Hidden(NamedTuple):
    """Codes of (M, width), and scales of (width / GROUP, M)."""

    codes: Any
    scales: Any
    M: Any
    width: Any


@gluon.jit
def up(job: Job, STAGES: gl.constexpr) -> None:
    """Make a group of 128 rows at a time, in tiles that the consumers take in turn and leave in shared memory."""
    stash = gl.allocate_shared_memory(gl.bfloat16, [2, _ROWS, GROUP], gl.NVMMASharedLayout(128, 16))
    pipeline = product_kernels.make_pipeline(job, STAGES, 2, 1)
    product_kernels.run_two_consumers(_make_groups, pipeline, (job,), (job, (stash, barriers.make(2, 1))))


@gluon.jit
def _make_groups(CONSUMER: gl.constexpr, pipeline: Pipeline, job: Job, shared: gl.tuple) -> None:
    """The second consumer has a group's last tile, and quantises the group."""
    BLOCK_N: gl.constexpr = job.weights[0].block_shape[0]
    TILES: gl.constexpr = GROUP // BLOCK_N
    SCALED: gl.constexpr = product_kernels.sums_layout(4, BLOCK_N, gl.float16)
    stash, handover = shared
    stashed_halves = stash._reinterpret(stash.dtype, [2 * TILES, _ROWS, BLOCK_N], stash.layout)
    is_full, is_empty = handover.index(0), handover.index(1)
    first, tiles = product_kernels.share(job, 0)
    for number in range(CONSUMER, tiles, 2):
        m, n = product_kernels.origin(job, first, number)
        count = number * product_kernels.tile_loads(job)
        sums = product_kernels.multiply(CONSUMER, pipeline, job, m, n, number // 2, count)

        groups_done = number // TILES
        if CONSUMER == 0:
            mbarrier.wait(is_empty, groups_done & 1 ^ 1)
        half, other_half = product_kernels.split(sums)
        for side in range(2):
            result, _, _ = product_kernels.half_result(job, half, m, n, side, SCALED)
            stashed_halves.index(side * TILES + number % TILES).store(result.to(stash.dtype))
            half = other_half

        if number % TILES >= TILES - 2:
            gl.thread_barrier()
            if CONSUMER == 0:
                mbarrier.arrive(is_full)
            else:
                mbarrier.wait(is_full, groups_done & 1)
                group = (job.targets.width - job.N + n) // GROUP
                for side in range(2):
                    values = stash.index(side).load(_ROTATING)
                    gl.thread_barrier()
                    mbarrier.arrive(is_empty, pred=side == 1)
                    _quantise(job.targets, values, m + side * _ROWS, group)


@gluon.jit
def quantise_joined(x: gl.tensor, groups: gl.tensor, hidden: Hidden) -> None:
    """Quantise a matrix of so many groups, which come before those of `up`. A program has one group of some rows."""
    m = gl.program_id(0) // groups * _ROWS
    group = gl.program_id(0) % groups
    rows, columns = _offsets(m)
    _quantise(hidden, gl.load(x + (rows * groups + group) * GROUP + columns, rows < hidden.M), m, group)


@gluon.jit
def _offsets(m: gl.tensor) -> Any:
    """Return the rows from m on, and the columns within a group."""
    rows = m + gl.arange(0, _ROWS, gl.SliceLayout(1, _ROTATING))
    return rows[:, None], gl.arange(0, GROUP, gl.SliceLayout(0, _ROTATING))[None, :]


@gluon.jit
def _quantise(hidden: Hidden, values: gl.tensor, m: gl.tensor, group: gl.tensor) -> None:
    """Rotate one group of the rows from m on, and write its codes and scales."""
    rotated = gl.convert_layout(tile_ops.hadamard_rotate(values.to(gl.float32), GROUP), _ROTATING, assert_trivial=True)
    scales = gl.max(gl.abs(rotated), 1) / 127 + 1e-30  # the rotation spreads a NaN to all, so it is not lost
    rows, columns = _offsets(m)
    codes = hidden.codes + rows * hidden.width + group * GROUP + tile_ops.rotated_columns(columns, GROUP)
    gl.store(codes, sage_kernels.int8_codes(rotated, scales), rows < hidden.M)
    gl.store(hidden.scales + group * hidden.M + rows, scales[:, None], rows < hidden.M)


@gluon.jit
def down(job: Job, STAGES: gl.constexpr) -> None:
    """Multiply an input that has a scale for each group.

    A group's integer sums need registers beside the total, so each consumer has half of a tile's rows.
    One multiplies while the other scales and adds.
    """
    pipeline = product_kernels.make_pipeline(job, STAGES, 2, 2)
    product_kernels.run_two_consumers(_sum_groups, pipeline, (job,), (job,))


@gluon.jit
def _sum_groups(CONSUMER: gl.constexpr, pipeline: Pipeline, job: Job) -> None:
    BLOCK_N: gl.constexpr = pipeline.w_tiles.shape[1]
    LOADS: gl.constexpr = GROUP // pipeline.x_tiles.shape[2]  # of a group
    SCALED: gl.constexpr = product_kernels.sums_layout(4, BLOCK_N, gl.float16)
    groups = product_kernels.depth_loads(job) // LOADS
    first, tiles = product_kernels.share(job, 0)
    for number in range(tiles):
        m, n = product_kernels.origin(job, first, number)
        m += CONSUMER * _ROWS
        rows = m + gl.arange(0, _ROWS, gl.SliceLayout(1, SCALED))
        columns = n + gl.arange(0, BLOCK_N, gl.SliceLayout(0, SCALED))
        column_scales = gl.load(job.w_scales[0] + columns, columns < job.N)
        count = number * product_kernels.tile_loads(job)

        total = gl.zeros((_ROWS, BLOCK_N), gl.float32, SCALED)
        next_scales = gl.load(job.x_scales + rows, rows < job.M)
        for group in range(groups):
            scales = next_scales
            next_scales = gl.load(job.x_scales + (group + 1) * job.M + rows, (rows < job.M) & (group + 1 < groups))
            sums = _multiply_group(CONSUMER, pipeline, number * groups + group, count, LOADS)
            total += gl.convert_layout(sums, SCALED, assert_trivial=True).to(gl.float32) * scales[:, None]
            count += LOADS

        total *= column_scales[None, :]
        if len(job.terms):
            for i in gl.static_range(job.terms[0].loads):
                barriers.wait_until_full(pipeline.ring, count + i)
            total = product_kernels.add_low_rank(total, pipeline, count, job.terms[0], CONSUMER * _ROWS)
        product_kernels.store(job, (total,), m, n)


@gluon.jit
def _multiply_group(
    CONSUMER: gl.constexpr, pipeline: Pipeline, turn: gl.tensor, count: gl.tensor, LOADS: gl.constexpr
) -> Any:
    """Return the integer sums of this consumer's rows over the LOADS from number `count` on."""
    x_tiles, w_tiles, ring, turns = pipeline
    BLOCK_N: gl.constexpr = w_tiles.shape[1]
    sums = gl.zeros((_ROWS, BLOCK_N), gl.int32, product_kernels.sums_layout(4, BLOCK_N, gl.int8))
    stages = ()
    for i in gl.static_range(LOADS):
        stages += (barriers.wait_until_full(ring, count + i),)  # type: ignore[assignment]
    barriers.wait_for_turn(turns, CONSUMER, turn)
    for i in gl.static_range(LOADS):
        x = x_tiles.index(stages[i]).slice(CONSUMER * _ROWS, _ROWS)
        sums = hopper.warpgroup_mma(x, w_tiles.index(stages[i]).permute((1, 0)), sums, use_acc=i > 0, is_async=True)
    barriers.pass_turn(turns, CONSUMER)
    sums = hopper.warpgroup_mma_wait(0, (sums,))
    for i in gl.static_range(LOADS):
        barriers.release(ring, stages[i])
    return sums
