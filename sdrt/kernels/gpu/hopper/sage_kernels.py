"""SageAttention's last kernel for sm_90, on the same quantised k and v as the portable one.

Two consumers have 64 queries each, and share the producer's keys and values. They multiply in turn:
one block's weights by its values, and straight away the queries by the next block's keys. Meanwhile
the other one takes its softmax.

FP8 instructions keep only about 14 bits of a sum, which over 30,000 keys would lose a third of the
result. So each block's sums start from zero, and are then added in F32.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from sdrt.kernels.gpu import sage_kernels
from sdrt.kernels.gpu.common import LOG2_E
from sdrt.kernels.gpu.hopper import barriers, row_queue, softmax

CONSUMERS = row_queue.CONSUMERS
QUERIES = gl.constexpr(64)  # of a consumer
QUERIES_PER_TASK = CONSUMERS.value * QUERIES.value
_STAGES = gl.constexpr(4)
_MEMORY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # in which a warp reads and writes whole lines
_FP8_ONE = gl.constexpr(0x38)  # as bits, since the assembler converts a constant 1 wrongly


@gluon.jit
def attend(
    q: gl.tensor,
    q_scales: gl.tensor,
    k_codes: tma.tensor_descriptor,
    k_scales: gl.tensor,
    v_codes: tma.tensor_descriptor,
    v_scales: gl.tensor,
    out: gl.tensor,
    scale: gl.tensor,
    batch: gl.tensor,
    heads: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    q_batch_stride: gl.tensor,
    q_head_stride: gl.tensor,
    q_token_stride: gl.tensor,
    out_batch_stride: gl.tensor,
    out_head_stride: gl.tensor,
    out_token_stride: gl.tensor,
    queue: row_queue.Queue,
    HEADS_PER_KV: gl.constexpr,
) -> None:
    """Compute softmax(scale * q @ k.T) @ v. A task is a band, the queries of all consumers, in one head.

    Either q is quantised here, `q_scales` is False, and v has a scale for each channel. Or the products of q, k and v
    have quantised them, and v has the logarithm of a scale for each tile. The passes of a `queue` may follow.
    """
    row_queue.start(queue)
    BLOCK_N: gl.constexpr = k_codes.block_shape[0]
    D: gl.constexpr = k_codes.block_shape[1]
    k_tiles = gl.allocate_shared_memory(k_codes.dtype, [_STAGES, BLOCK_N, D], k_codes.layout)
    v_tiles = gl.allocate_shared_memory(v_codes.dtype, [_STAGES, D, BLOCK_N], v_codes.layout)
    q_tiles = gl.allocate_shared_memory(k_codes.dtype, [CONSUMERS, QUERIES, D], k_codes.layout)
    Q_LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16) if q.dtype.element_ty != gl.int8 else k_codes.layout
    q_values = gl.allocate_shared_memory(q.dtype.element_ty, [CONSUMERS, QUERIES, D], Q_LAYOUT)
    ones = gl.full((8, BLOCK_N), _FP8_ONE, gl.int8, _MEMORY).to(v_codes.dtype, bitcast=True)
    ones = gl.allocate_shared_memory(v_codes.dtype, [8, BLOCK_N], v_codes.layout, ones)
    ring = barriers.make_ring(_STAGES, CONSUMERS)
    turns = barriers.make(CONSUMERS, 1)
    hopper.fence_async_shared()

    bands = gl.cdiv(queries, CONSUMERS * QUERIES)
    early_bands = queue.early_rows // (CONSUMERS * QUERIES) if isinstance(queue, gl.tuple) else bands
    work = (batch * heads * bands, (batch * heads, bands, early_bands), gl.cdiv(keys, BLOCK_N), HEADS_PER_KV)
    shared = (q_values, q_tiles, k_tiles, v_tiles, ones, ring, turns)
    q_matrix = (q, q_batch_stride, q_head_stride, q_token_stride)
    out_matrix = (out, out_batch_stride, out_head_stride, out_token_stride)
    problem = (q_matrix, out_matrix, q_scales, k_scales, v_scales, scale, heads, queries, keys)
    gl.warp_specialize(
        [
            (_consume, (0, shared, work, problem, queue)),
            (_consume, (1, shared, work, problem, queue)),
            (_produce, (k_codes, v_codes, shared, work)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _place(task: gl.tensor, order: gl.tuple) -> Any:
    """Return a task's head, counted through the batch, and its band. All heads' early bands come before the others."""
    heads, bands, early_bands = order
    is_late = task >= heads * early_bands
    task -= is_late * heads * early_bands
    in_a_head = gl.maximum(gl.where(is_late, bands - early_bands, early_bands), 1)
    return task // in_a_head, is_late * early_bands + task % in_a_head


@gluon.jit
def _produce(k_codes: tma.tensor_descriptor, v_codes: tma.tensor_descriptor, shared: gl.tuple, work: gl.tuple) -> None:
    """Fill the ring with each task's keys and values."""
    _, _, k_tiles, v_tiles, _, ring, _ = shared
    tasks, order, key_blocks, heads_per_kv = work
    BLOCK_N: gl.constexpr = k_tiles.shape[1]
    D: gl.constexpr = k_tiles.shape[2]
    count = 0
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        kv_head = _place(task, order)[0] // heads_per_kv
        for block in range(key_blocks):
            stage, full = barriers.wait_until_empty(ring, count, 2 * BLOCK_N * D)
            first_key = (kv_head * key_blocks + block) * BLOCK_N
            tma.async_copy_global_to_shared(k_codes, [first_key, 0], full, k_tiles.index(stage))
            tma.async_copy_global_to_shared(v_codes, [kv_head * D, block * BLOCK_N], full, v_tiles.index(stage))
            count += 1


@gluon.constexpr_function
def _sums_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.jit
def _consume(
    CONSUMER: gl.constexpr, shared: gl.tuple, work: gl.tuple, problem: gl.tuple, queue: row_queue.Queue
) -> None:
    """Attend for this consumer's queries of each task."""
    q_values, q_tiles, _, _, _, _, _ = shared
    tasks, order, key_blocks, heads_per_kv = work
    q_matrix, out_matrix, given_q_scales, k_scales, v_scales, scale, heads, queries, keys = problem
    IS_PROJECTED: gl.constexpr = q_values.dtype == gl.int8
    D: gl.constexpr = q_values.shape[2]
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, _sums_layout(D), 4)

    q_buffer = q_values.index(CONSUMER)
    query = q_tiles.index(CONSUMER)
    rows = (CONSUMER, tasks, order, heads, queries)
    _prefetch(q_buffer, q_matrix, gl.program_id(0), rows)
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        head, band = _place(task, order)
        if IS_PROJECTED:  # the queries of each head are padded to whole bands
            first = ((head * order[1] + band) * CONSUMERS + CONSUMER) * QUERIES
            q_scales = gl.load(given_q_scales + first + gl.arange(0, QUERIES, gl.SliceLayout(1, WEIGHTS)))
            _copy_queries(q_buffer, query)
        else:
            q_scales = _quantise_queries(q_buffer, query, WEIGHTS)
        _prefetch(q_buffer, q_matrix, task + gl.num_programs(0), rows)

        kv_head = head // heads_per_kv
        scales = (q_scales, scale * LOG2_E, k_scales, v_scales)
        first_load = task // gl.num_programs(0) * key_blocks
        result = _attend(CONSUMER, shared, scales, kv_head * key_blocks, first_load, keys, IS_PROJECTED)
        if not IS_PROJECTED:
            result *= gl.load(v_scales + kv_head * D + gl.arange(0, D, gl.SliceLayout(0, _sums_layout(D))))[None, :]
        out_ptrs, mask = _pointers(out_matrix, task, rows, D)
        gl.store(out_ptrs, gl.convert_layout(result.to(out_ptrs.dtype.element_ty), _MEMORY), mask)
        row_queue.finish_task(queue, task, task + gl.num_programs(0))
    row_queue.drain(queue)


@gluon.jit
def _attend(
    CONSUMER: gl.constexpr,
    shared: gl.tuple,
    all_scales: gl.tuple,
    first_block: gl.tensor,
    first_load: gl.tensor,
    keys: gl.tensor,
    V_HAS_TILE_SCALES: gl.constexpr,
) -> Any:
    """Go through one task's keys. `first_block` counts those of all heads, and `first_load` this program's.

    Each block's weights have a unit of their own, and what was summed before is brought into it.
    """
    _, q_tiles, k_tiles, v_tiles, ones, ring, turns = shared
    q_scales, scale, k_scales, v_scales = all_scales
    BLOCK_N: gl.constexpr = k_tiles.shape[1]
    D: gl.constexpr = k_tiles.shape[2]
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, _sums_layout(D), 4)
    ROWS: gl.constexpr = gl.SliceLayout(1, WEIGHTS)
    query = q_tiles.index(CONSUMER)

    first_keys = k_tiles.index(barriers.wait_until_full(ring, first_load))
    products = hopper.warpgroup_mma_wait(0, (_start_product(query, first_keys, gl.int32),))
    q_scales *= scale
    acc = gl.zeros((QUERIES, D), gl.float32, _sums_layout(D))
    totals = gl.zeros((QUERIES,), gl.float32, ROWS)
    row_max = gl.full((QUERIES,), -3e38, gl.float32, ROWS)
    last_unit = gl.full((QUERIES,), -3e38, gl.float32, ROWS)
    blocks = gl.cdiv(keys, BLOCK_N)
    for block in range(blocks):
        scale_offset = (first_block + block) * (BLOCK_N // sage_kernels.SCALE_STEP)
        scales = q_scales * gl.load(k_scales + scale_offset)
        v_exponent = gl.load(v_scales + scale_offset) if V_HAS_TILE_SCALES else 0.0
        scores = gl.convert_layout(sage_kernels.to_operand_order(products), WEIGHTS, assert_trivial=True)
        weights, unit, row_max = softmax.block_weights(scores, scales, keys - block * BLOCK_N, row_max)
        unit += v_exponent
        rescale = gl.exp2(last_unit - unit)
        last_unit = unit

        load = first_load + block
        next_stage = barriers.wait_until_full(ring, load + (block + 1 < blocks))  # the last scores are not used
        barriers.wait_for_turn(turns, CONSUMER, load)
        adding = _start_product(weights, v_tiles.index(load % _STAGES), gl.float32)
        same_weights = gl.convert_layout(weights, gl.DotOperandLayout(0, _sums_layout(8), 4), assert_trivial=True)
        counting = _start_product(same_weights, ones, gl.float32)
        scoring = _start_product(query, k_tiles.index(next_stage), gl.int32)
        barriers.pass_turn(turns, CONSUMER)

        added, counted = hopper.warpgroup_mma_wait(1, (adding, counting))
        barriers.release(ring, load % _STAGES)
        block_totals = gl.convert_layout(gl.reduce(counted, 1, _either), ROWS, assert_trivial=True)
        totals = totals * rescale + block_totals * gl.exp2(-v_exponent)
        acc = _rescaled(acc, rescale) + added
        products = hopper.warpgroup_mma_wait(0, (scoring,))
    return _rescaled(acc, 1 / totals)


@gluon.jit
def _start_product(a: gl.base_value, b: gl.shared_memory_descriptor, DTYPE: gl.constexpr) -> Any:
    """Start to compute a @ b.T."""
    WIDTH: gl.constexpr = b.shape[0]
    zeros = gl.zeros((QUERIES, WIDTH), DTYPE, _sums_layout(WIDTH))
    return hopper.warpgroup_mma(a, b.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> Any:
    return a


@gluon.jit
def _pointers(matrix: gl.tuple, task: gl.tensor, rows: gl.tuple, D: gl.constexpr) -> Any:
    """Point at a consumer's rows of q or of the result. Returns their mask too."""
    start, batch_stride, head_stride, token_stride = matrix
    consumer, tasks, order, heads, queries = rows
    batch_head, band = _place(task, order)
    first_row = (band * CONSUMERS + consumer) * QUERIES
    tokens = first_row + gl.arange(0, QUERIES, gl.SliceLayout(1, _MEMORY))[:, None]
    columns = gl.arange(0, D, gl.SliceLayout(0, _MEMORY))[None, :]
    start += batch_head // heads * batch_stride + batch_head % heads * head_stride
    return start + tokens * token_stride + columns, (tokens < queries) & (task < tasks)


@gluon.jit
def _prefetch(buffer: gl.shared_memory_descriptor, q_matrix: gl.tuple, task: gl.tensor, rows: gl.tuple) -> None:
    """Start to copy a task's queries into shared memory."""
    ptrs, mask = _pointers(q_matrix, task, rows, buffer.shape[1])
    async_copy.async_copy_global_to_shared(buffer, ptrs, mask)
    async_copy.commit_group()


@gluon.jit
def _copy_queries(buffer: gl.shared_memory_descriptor, codes: gl.shared_memory_descriptor) -> None:
    """Wait for the prefetched codes, and put them where wgmma reads them."""
    async_copy.wait_group(0)
    gl.thread_barrier()
    codes.store(buffer.load(_MEMORY))
    hopper.fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def _quantise_queries(
    buffer: gl.shared_memory_descriptor, codes: gl.shared_memory_descriptor, LAYOUT: gl.constexpr
) -> Any:
    """Wait for the prefetched queries, and write their INT8 codes for wgmma to read. Returns their scales."""
    async_copy.wait_group(0)
    gl.thread_barrier()
    quantised, scales = sage_kernels.quantised_rows(buffer.load(LAYOUT).to(gl.float32))
    codes.store(quantised)
    hopper.fence_async_shared()
    gl.thread_barrier()
    return scales


@gluon.jit
def _rescaled(x: gl.tensor, factors: gl.tensor) -> Any:
    """Multiply each row by its factor."""
    return x * gl.convert_layout(factors, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]
