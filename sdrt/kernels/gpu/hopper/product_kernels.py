"""The Gluon functions of a linear layer. Its epilogue is generated, and given to `product`.

With tiles of 128 by 128, two consumers take turns ("ping-pong"): one multiplies while the other
runs its last tile's epilogue. With tiles of 128 by 256, one consumer of eight warps does all.
Two weights lie side by side in the tile, so that each has half of its width.

A low-rank term is (the number of its weight, its loads, x, up). Its factors follow the tile's
operands through the ring, and are multiplied once the sums have been scaled.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.hopper import barriers


@gluon.jit
def product(
    inputs: gl.tuple,
    x_scales: gl.tensor,
    weights: gl.tuple,
    w_scales: gl.tuple,
    terms: gl.tuple,
    M: gl.tensor,
    N: gl.tensor,
    EPILOGUE: gl.constexpr,
    operands: gl.tuple,
    STAGES: gl.constexpr,
) -> None:
    """Multiply the inputs, which lie side by side, by each weight.

    These are TMA descriptors, and absent scales are False. EPILOGUE(*sums, rows, columns, *operands)
    is called on each half of a tile.
    """
    x = inputs[0]
    w = weights[0]
    WIDTH: gl.constexpr = len(weights) * w.block_shape[0]
    x_tiles = gl.allocate_shared_memory(x.dtype, [STAGES, x.block_shape[0], x.block_shape[1]], x.layout)
    w_tiles = gl.allocate_shared_memory(w.dtype, [STAGES, WIDTH, w.block_shape[1]], w.layout)
    ring = barriers.make_ring(STAGES, 1)
    turns = barriers.make(1 if WIDTH == 256 else 2, 1)
    hopper.fence_async_shared()

    shared = (x_tiles, w_tiles, ring, turns)
    sizes = (M, N, gl.cdiv(w.shape[1], w.block_shape[1]))
    if WIDTH == 256:
        gl.warp_specialize(
            [
                (_consume, (0, shared, sizes, x_scales, w_scales, terms, EPILOGUE, operands)),
                (_produce, (x_tiles, w_tiles, ring, inputs, weights, terms, M, N)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (0, shared, sizes, x_scales, w_scales, terms, EPILOGUE, operands)),
                (_consume, (1, shared, sizes, x_scales, w_scales, terms, EPILOGUE, operands)),
                (_produce, (x_tiles, w_tiles, ring, inputs, weights, terms, M, N)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )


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
def _produce(
    x_tiles: gl.shared_memory_descriptor,
    w_tiles: gl.shared_memory_descriptor,
    ring: gl.tuple,
    inputs: gl.tuple,
    weights: gl.tuple,
    terms: gl.tuple,
    M: gl.tensor,
    N: gl.tensor,
) -> None:
    """Fill the ring with the operands of all this program's tiles, in order."""
    BLOCK_M: gl.constexpr = x_tiles.shape[1]
    BLOCK_N: gl.constexpr = weights[0].block_shape[0]
    count = 0
    for tile in range(gl.program_id(0), gl.cdiv(M, BLOCK_M) * gl.cdiv(N, BLOCK_N), gl.num_programs(0)):
        m, n = common.tile_origin(tile, M, N, BLOCK_M, BLOCK_N)
        part_start = 0
        for j in gl.static_range(len(inputs)):
            count = _load(x_tiles, w_tiles, ring, count, inputs[j], weights, m, n, part_start)
            part_start += inputs[j].shape[1]
        for t in gl.static_range(len(terms)):
            count = _load(x_tiles, w_tiles, ring, count, terms[t][2], (terms[t][3],), m, n, 0)


@gluon.jit
def _load(
    x_tiles: gl.shared_memory_descriptor,
    w_tiles: gl.shared_memory_descriptor,
    ring: gl.tuple,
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
        stage, full = barriers.wait_until_empty(ring, count, BYTES)
        tma.async_copy_global_to_shared(x, [m, k], full, _place(x_tiles, stage, x))
        for i in gl.static_range(len(weights)):
            target = _place(w_tiles, stage, weights[i], i)
            tma.async_copy_global_to_shared(weights[i], [n, first_column + k], full, target)
        count += 1
    return count


@gluon.constexpr_function
def _sums_layout(warps: int, width: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    widest = 128 if dtype == gl.int8 else 256  # of Triton's instructions
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, min(width, widest), 256 // dtype.primitive_bitwidth])


@gluon.jit
def _consume(
    CONSUMER: gl.constexpr,
    shared: gl.tuple,
    sizes: gl.tuple,
    x_scales: gl.tensor,
    w_scales: gl.tuple,
    terms: gl.tuple,
    EPILOGUE: gl.constexpr,
    operands: gl.tuple,
) -> None:
    """Multiply this consumer's share of the program's tiles, and run the epilogue on each."""
    x_tiles, w_tiles, ring, turns = shared
    M, N, k_blocks = sizes
    CONSUMERS: gl.constexpr = turns.shape[0]
    BLOCK_M: gl.constexpr = x_tiles.shape[1]
    WIDTH: gl.constexpr = w_tiles.shape[1]
    BLOCK_N: gl.constexpr = WIDTH // len(w_scales)
    SUMS: gl.constexpr = _sums_layout(gl.num_warps(), WIDTH, x_tiles.dtype)
    SCALED: gl.constexpr = _sums_layout(gl.num_warps(), BLOCK_N, gl.float16)
    loads = k_blocks  # of each tile
    for t in gl.static_range(len(terms)):
        loads += terms[t][1]

    programs = gl.num_programs(0)
    tiles = gl.cdiv(M, BLOCK_M) * gl.cdiv(N, BLOCK_N)
    for tile in range(gl.program_id(0) + CONSUMER * programs, tiles, CONSUMERS * programs):
        m, n = common.tile_origin(tile, M, N, BLOCK_M, BLOCK_N)
        row_scales = _scales(x_scales, m, M, BLOCK_M, gl.SliceLayout(1, SCALED))[:, None]
        column_scales = [_scales(each, n, N, BLOCK_N, gl.SliceLayout(0, SCALED))[None, :] for each in w_scales]
        acc = gl.zeros((BLOCK_M, WIDTH), gl.int32 if x_tiles.dtype == gl.int8 else gl.float32, SUMS)

        turn = tile // (CONSUMERS * programs)
        count = (turn * CONSUMERS + CONSUMER) * loads
        barriers.wait_for_turn(turns, CONSUMER, turn)
        last_stage = 0
        for k in range(k_blocks):
            stage = barriers.wait_until_full(ring, count + k)
            w = w_tiles.index(stage).permute((1, 0))
            running = hopper.warpgroup_mma(x_tiles.index(stage), w, acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(1, (running,))  # for the product before this one
            barriers.release(ring, last_stage, k > 0)
            last_stage = stage
        if len(terms):  # the other consumer must not get a whole ring ahead of these loads
            for k in range(k_blocks, loads):
                barriers.wait_until_full(ring, count + k)
        barriers.pass_turn(turns, CONSUMER)
        acc = hopper.warpgroup_mma_wait(0, (acc,))
        barriers.release(ring, last_stage)

        count += k_blocks
        by_weight = _halves(acc, 1) if len(w_scales) == 2 else (acc,)
        sums = ()
        for i in gl.static_range(len(w_scales)):
            scaled = gl.convert_layout(by_weight[i], SCALED, assert_trivial=True).to(gl.float32)
            scaled = scaled * column_scales[i] * row_scales
            for t in gl.static_range(len(terms)):
                if terms[t][0] == i:
                    scaled = _add_low_rank(scaled, x_tiles, w_tiles, ring, count, *terms[t][1:])
                    count += terms[t][1]
            sums += (scaled,)  # type: ignore[assignment]
        _finish(sums, m, n, EPILOGUE, operands)


@gluon.jit
def _scales(scales: gl.tensor, start: gl.tensor, end: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> Any:
    if isinstance(scales, gl.tensor):
        offsets = start + gl.arange(0, COUNT, LAYOUT)
        return gl.load(scales + offsets, offsets < end)
    else:
        return gl.full((COUNT,), 1, gl.float32, LAYOUT)


@gluon.jit
def _add_low_rank(
    sums: gl.tensor,
    x_tiles: gl.shared_memory_descriptor,
    w_tiles: gl.shared_memory_descriptor,
    ring: gl.tuple,
    count: gl.tensor,
    LOADS: gl.constexpr,
    x: tma.tensor_descriptor,
    up: tma.tensor_descriptor,
) -> Any:
    for i in gl.static_range(LOADS):
        stage = (count + i) % x_tiles.shape[0]
        sums = hopper.warpgroup_mma(_place(x_tiles, stage, x), _place(w_tiles, stage, up).permute((1, 0)), sums)
        barriers.release(ring, stage)
    return sums


@gluon.jit
def _finish(sums: gl.tuple, m: gl.tensor, n: gl.tensor, EPILOGUE: gl.constexpr, operands: gl.tuple) -> None:
    """Run the epilogue on each half of a tile, since registers would not hold all of its operands at once.

    A half first passes through shared memory, into a layout in which neighbouring threads read and
    write neighbouring addresses.
    """
    # A warp has 16 rows at a time, so rows can be halved only if it has two such runs.
    AXIS: gl.constexpr = 0 if sums[0].shape[0] > 16 * gl.num_warps() else 1
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0])
    for side in gl.static_range(2):
        halves = [gl.convert_layout(_halves(each, AXIS)[side], LAYOUT) for each in sums]
        rows = m + gl.arange(0, halves[0].shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
        columns = n + gl.arange(0, halves[0].shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
        if AXIS == 0:
            rows += side * rows.shape[0]
        else:
            columns += side * columns.shape[1]
        EPILOGUE(*halves, rows, columns, *operands)


@gluon.jit
def _halves(x: gl.tensor, AXIS: gl.constexpr) -> Any:
    """Split a tile along an axis. Each thread keeps its own values."""
    if AXIS == 0:
        return gl.split(gl.permute(gl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), (1, 2, 0)))
    else:
        return gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
