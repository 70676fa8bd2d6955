"""The Gluon functions of a linear layer. Its epilogue is generated, and comes with each `Job`.

With tiles of 128 by 128, two consumers take turns ("ping-pong"): one multiplies while the other
runs its last tile's epilogue. With tiles of 128 by 256, one consumer of eight warps does all.
Two weights lie side by side in the tile, so that each has half of its width.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.hopper import barriers, row_queue

GROUP_M = gl.constexpr(4)  # rows of tiles that go through a panel's columns together


class LowRankTerm(NamedTuple):
    """x @ up.T, the second half of a LoRA. Its factors follow the tile's operands through the ring."""

    weight: Any  # the number of the one whose scaled sums it is added to
    loads: Any  # the stages of the ring that it takes
    x: Any
    up: Any


class Job(NamedTuple):
    """A product of (M, N), and what becomes of it. Matrices are TMA descriptors, and absent scales are False."""

    inputs: Any  # which lie side by side
    x_scales: Any
    weights: Any
    w_scales: Any
    terms: Any
    M: Any
    N: Any
    row_step: Any  # where the inputs hold only every so many rows
    panel: Any  # the columns that all rows go through before the next ones
    operands: Any
    targets: Any
    # These constants come last, or Triton would lose those within the tuples above.
    epilogue: Any  # epilogue(*sums, rows, columns, *operands) returns the result of half a tile
    finish: Any  # finish(job, sums, m, n) runs the epilogue on a tile, and writes to the targets


class _Pipeline(NamedTuple):
    """What the producer and the consumers share."""

    x_tiles: Any
    w_tiles: Any
    ring: Any
    turns: Any


@gluon.jit
def product(jobs: gl.tuple, queue: row_queue.Queue, STAGES: gl.constexpr) -> None:
    """Do a job, or first another that has at most a tile for each program. Their tiles have one size.

    A single job with two consumers may be followed by the passes of a `queue`.
    """
    row_queue.start(queue)
    x = jobs[0].inputs[0]
    w = jobs[0].weights[0]
    WIDTH: gl.constexpr = len(jobs[0].weights) * w.block_shape[0]
    x_tiles = gl.allocate_shared_memory(x.dtype, [STAGES, x.block_shape[0], x.block_shape[1]], x.layout)
    w_tiles = gl.allocate_shared_memory(w.dtype, [STAGES, WIDTH, w.block_shape[1]], w.layout)
    pipeline = _Pipeline(x_tiles, w_tiles, barriers.make_ring(STAGES, 1), barriers.make(1 if WIDTH == 256 else 2, 1))
    hopper.fence_async_shared()

    if WIDTH == 256:
        gl.warp_specialize(
            [(_consume, (0, pipeline, jobs, False)), (_produce, (pipeline, jobs))],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (0, pipeline, jobs, queue)),
                (_consume, (1, pipeline, jobs, queue)),
                (_produce, (pipeline, jobs)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )


@gluon.jit
def _tile_count(job: Job) -> Any:
    return gl.cdiv(job.M, job.inputs[0].block_shape[0]) * gl.cdiv(job.N, job.weights[0].block_shape[0])


@gluon.jit
def _share(job: Job, dealt: gl.tensor) -> Any:
    """Return this program's first tile of a job and its count of them, when so many tiles have been `dealt` before."""
    programs = gl.num_programs(0)
    first = (gl.program_id(0) + programs - dealt) % programs
    return first, gl.cdiv(_tile_count(job) - first, programs)


@gluon.jit
def _origin(job: Job, tile: gl.tensor) -> Any:
    """Turn a tile's number into its first row and column.

    Sixteen programs in a row mostly run in one group of SMs, which reads from the L2 cache once for all
    that want the same operands. A square of four by four tiles gives them the fewest to read.
    """
    BLOCK_M: gl.constexpr = job.inputs[0].block_shape[0]
    BLOCK_N: gl.constexpr = job.weights[0].block_shape[0]
    tiles_in_panel = gl.cdiv(job.M, BLOCK_M) * (job.panel // BLOCK_N)
    start = tile // tiles_in_panel * job.panel
    width = gl.minimum(job.N - start, job.panel)
    m, n = common.tile_origin(tile % tiles_in_panel, job.M, width, BLOCK_M, BLOCK_N, GROUP_M)
    return m, gl.multiple_of(start + n, BLOCK_N)


@gluon.jit
def _depth_loads(job: Job) -> Any:
    """Count the loads of a tile's own operands."""
    return gl.cdiv(job.weights[0].shape[1], job.weights[0].block_shape[1])


@gluon.jit
def _tile_loads(job: Job) -> Any:
    """Count those, and the loads of its low-rank terms."""
    loads = _depth_loads(job)
    for t in gl.static_range(len(job.terms)):
        loads += job.terms[t].loads
    return loads


@gluon.jit
def _place(
    tiles: gl.shared_memory_descriptor, stage: gl.tensor, matrix: tma.tensor_descriptor, NUMBER: gl.constexpr = 0
) -> Any:
    """View a stage as a run of some matrix's tiles, and return the one of that NUMBER."""
    COUNT: gl.constexpr = (
        tiles.shape[1] * tiles.shape[2] * tiles.dtype.primitive_bitwidth // 8 // matrix.block_type.nbytes
    )
    SHAPE: gl.constexpr = [tiles.shape[0] * COUNT, matrix.block_shape[0], matrix.block_shape[1]]
    return tiles._reinterpret(matrix.dtype, SHAPE, matrix.layout).index(stage * COUNT + NUMBER)


@gluon.jit
def _produce(pipeline: _Pipeline, jobs: gl.tuple) -> None:
    """Fill the ring with the operands of all this program's tiles, in order."""
    count = 0
    dealt = 0
    for j in gl.static_range(len(jobs)):
        count = _produce_job(pipeline, jobs[j], dealt, count)
        dealt += _tile_count(jobs[j])


@gluon.jit
def _produce_job(pipeline: _Pipeline, job: Job, dealt: gl.tensor, count: gl.tensor) -> Any:
    first, tiles = _share(job, dealt)
    for number in range(tiles):
        m, n = _origin(job, first + number * gl.num_programs(0))
        part_start = 0
        for i in gl.static_range(len(job.inputs)):
            count = _load(pipeline, count, job.inputs[i], job.weights, m, n, part_start)
            part_start += job.inputs[i].shape[1]
        for t in gl.static_range(len(job.terms)):
            count = _load(pipeline, count, job.terms[t].x, (job.terms[t].up,), m, n, 0)
    return count


@gluon.jit
def _load(
    pipeline: _Pipeline,
    count: gl.tensor,
    x: tma.tensor_descriptor,
    weights: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    first_column: gl.tensor,
) -> Any:
    """Load all columns of x, and as many of the weights from their `first_column` on. Returns the new count."""
    BYTES: gl.constexpr = x.block_type.nbytes + len(weights) * weights[0].block_type.nbytes
    for k in range(0, x.shape[1], x.block_shape[1]):
        stage, full = barriers.wait_until_empty(pipeline.ring, count, BYTES)
        tma.async_copy_global_to_shared(x, [m, k], full, _place(pipeline.x_tiles, stage, x))
        for i in gl.static_range(len(weights)):
            target = _place(pipeline.w_tiles, stage, weights[i], i)
            tma.async_copy_global_to_shared(weights[i], [n, first_column + k], full, target)
        count += 1
    return count


@gluon.jit
def _consume(CONSUMER: gl.constexpr, pipeline: _Pipeline, jobs: gl.tuple, queue: row_queue.Queue) -> None:
    """Multiply this consumer's share of the program's tiles, and finish each."""
    CONSUMERS: gl.constexpr = pipeline.turns.shape[0]
    dealt = 0
    earlier_tiles = 0  # of this program
    earlier_loads = 0
    for j in gl.static_range(len(jobs)):
        first, tiles = _share(jobs[j], dealt)
        # The second consumer gets no tile of a job before the last, and needs no code for it.
        end = tiles if CONSUMER == 0 or j == len(jobs) - 1 else 0
        for number in range((CONSUMER + earlier_tiles) % CONSUMERS, end, CONSUMERS):
            tile = first + number * gl.num_programs(0)
            m, n = _origin(jobs[j], tile)
            turn = (earlier_tiles + number) // CONSUMERS
            sums = _multiply(CONSUMER, pipeline, jobs[j], m, n, turn, earlier_loads + number * _tile_loads(jobs[j]))
            jobs[j].finish(jobs[j], sums, m, n)
            row_queue.finish_task(queue, tile, tile + CONSUMERS * gl.num_programs(0))
        dealt += _tile_count(jobs[j])
        earlier_tiles += tiles
        earlier_loads += tiles * _tile_loads(jobs[j])
    row_queue.drain(queue)


@gluon.constexpr_function
def _sums_layout(warps: int, width: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    widest = 128 if dtype == gl.int8 else 256  # of Triton's instructions
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, min(width, widest), 256 // dtype.primitive_bitwidth])


@gluon.jit
def _multiply(
    CONSUMER: gl.constexpr,
    pipeline: _Pipeline,
    job: Job,
    m: gl.tensor,
    n: gl.tensor,
    turn: gl.tensor,
    count: gl.tensor,
) -> Any:
    """Wait for a turn, and multiply the tile whose first load has the number `count`. Returns each weight's sums."""
    x_tiles, w_tiles, ring, turns = pipeline
    BLOCK_M: gl.constexpr = x_tiles.shape[1]
    WIDTH: gl.constexpr = w_tiles.shape[1]
    BLOCK_N: gl.constexpr = WIDTH // len(job.weights)
    SUMS: gl.constexpr = _sums_layout(gl.num_warps(), WIDTH, x_tiles.dtype)
    SCALED: gl.constexpr = _sums_layout(gl.num_warps(), BLOCK_N, gl.float16)
    rows = m + gl.arange(0, BLOCK_M, gl.SliceLayout(1, SCALED))
    columns = n + gl.arange(0, BLOCK_N, gl.SliceLayout(0, SCALED))
    row_scales = _load_scales(job.x_scales, rows * job.row_step, rows < job.M)[:, None]
    column_scales = [_load_scales(each, columns, columns < job.N)[None, :] for each in job.w_scales]
    acc = gl.zeros((BLOCK_M, WIDTH), gl.int32 if x_tiles.dtype == gl.int8 else gl.float32, SUMS)

    barriers.wait_for_turn(turns, CONSUMER, turn)
    last_stage = 0
    for k in range(_depth_loads(job)):
        stage = barriers.wait_until_full(ring, count + k)
        w = w_tiles.index(stage).permute((1, 0))
        running = hopper.warpgroup_mma(x_tiles.index(stage), w, acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(1, (running,))  # for the product before this one
        barriers.release(ring, last_stage, k > 0)
        last_stage = stage
    if len(job.terms):  # the other consumer must not get a whole ring ahead of these loads
        for k in range(_depth_loads(job), _tile_loads(job)):
            barriers.wait_until_full(ring, count + k)
    barriers.pass_turn(turns, CONSUMER)
    acc = hopper.warpgroup_mma_wait(0, (acc,))
    barriers.release(ring, last_stage)

    count += _depth_loads(job)
    by_weight = _halves(acc, 1) if len(job.weights) == 2 else (acc,)
    sums = ()
    for i in gl.static_range(len(job.weights)):
        scaled = gl.convert_layout(by_weight[i], SCALED, assert_trivial=True).to(gl.float32)
        scaled = scaled * column_scales[i] * row_scales
        for t in gl.static_range(len(job.terms)):
            if job.terms[t].weight == i:
                scaled = _add_low_rank(scaled, pipeline, count, job.terms[t])
                count += job.terms[t].loads
        sums += (scaled,)  # type: ignore[assignment]
    return sums


@gluon.jit
def _load_scales(scales: gl.tensor, offsets: gl.tensor, mask: gl.tensor) -> Any:
    if isinstance(scales, gl.tensor):
        return gl.load(scales + offsets, mask, 0.0)
    else:
        return gl.full(offsets.shape, 1, gl.float32, offsets.type.layout)


@gluon.jit
def _add_low_rank(sums: gl.tensor, pipeline: _Pipeline, count: gl.tensor, term: LowRankTerm) -> Any:
    for i in gl.static_range(term.loads):
        stage = (count + i) % pipeline.x_tiles.shape[0]
        x = _place(pipeline.x_tiles, stage, term.x)
        sums = hopper.warpgroup_mma(x, _place(pipeline.w_tiles, stage, term.up).permute((1, 0)), sums)
        barriers.release(pipeline.ring, stage)
    return sums


@gluon.constexpr_function
def along_rows(warps: int, run: int) -> gl.BlockedLayout:
    """Give the layout in which neighbouring threads read and write neighbouring runs of columns."""
    return gl.BlockedLayout([1, run], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def split(sums: gl.tuple) -> Any:
    """Halve each weight's sums, since registers would not hold an epilogue's operands for a whole tile."""
    # A warp has 16 rows at a time, so rows can be halved only if it has two such runs.
    AXIS: gl.constexpr = 0 if sums[0].shape[0] > 16 * gl.num_warps() else 1
    return [_halves(each, AXIS)[0] for each in sums], [_halves(each, AXIS)[1] for each in sums]


@gluon.jit
def half_result(job: Job, half: gl.tuple, m: gl.tensor, n: gl.tensor, side: gl.tensor, LAYOUT: gl.constexpr) -> Any:
    """Run the epilogue on one side of a tile, after it has passed through shared memory into LAYOUT.

    Returns the result, its rows and its columns.
    """
    values = [gl.convert_layout(each, LAYOUT) for each in half]
    HEIGHT: gl.constexpr = values[0].shape[0]
    WIDTH: gl.constexpr = values[0].shape[1]
    rows = m + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = n + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    if job.weights[0].block_shape[0] == WIDTH:
        rows += side * HEIGHT
    else:
        columns += side * WIDTH
    return job.epilogue(*values, rows * job.row_step, columns, *job.operands), rows, columns


@gluon.jit
def store(job: Job, sums: gl.tuple, m: gl.tensor, n: gl.tensor) -> None:
    """Finish a tile by writing it to its place in the result."""
    out = job.targets
    LAYOUT: gl.constexpr = along_rows(gl.num_warps(), 128 // out.dtype.element_ty.primitive_bitwidth)
    halves = split(sums)
    for side in gl.static_range(2):
        result, rows, columns = half_result(job, halves[side], m, n, side, LAYOUT)
        gl.store(out + rows * job.N + columns, result.to(out.dtype.element_ty), (rows < job.M) & (columns < job.N))


@gluon.jit
def _halves(x: gl.tensor, AXIS: gl.constexpr) -> Any:
    """Split a tile along an axis. Each thread keeps its own values."""
    if AXIS == 0:
        return gl.split(gl.permute(gl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), (1, 2, 0)))
    else:
        return gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
