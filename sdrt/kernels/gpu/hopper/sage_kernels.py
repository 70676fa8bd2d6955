"""SageAttention's last kernel for sm_90, on the same quantised k and v as the portable one.

Three consumers have 64 queries each, and share the producer's keys and values. They multiply in
turn: one block's weights by its values, and straight away the queries by the next block's keys.
Meanwhile the other two take their softmax.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from sdrt.kernels.gpu import sage_kernels
from sdrt.kernels.gpu.common import LOG2_E
from sdrt.kernels.gpu.hopper import barriers

CONSUMERS = gl.constexpr(3)
QUERIES = gl.constexpr(64)  # of a consumer
QUERIES_PER_TASK = CONSUMERS.value * QUERIES.value
_STAGES = gl.constexpr(4)
_MEMORY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # in which a warp reads and writes whole lines


@gluon.jit(do_not_specialize=["batch", "heads", "queries", "keys"])
def attend(
    q: gl.tensor,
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
    HEADS_PER_KV: gl.constexpr,
) -> None:
    """Compute softmax(scale * q @ k.T) @ v. A task is the queries of all consumers, in one head."""
    BLOCK_N: gl.constexpr = k_codes.block_shape[0]
    D: gl.constexpr = k_codes.block_shape[1]
    k_tiles = gl.allocate_shared_memory(k_codes.dtype, [_STAGES, BLOCK_N, D], k_codes.layout)
    v_tiles = gl.allocate_shared_memory(v_codes.dtype, [_STAGES, D, BLOCK_N], v_codes.layout)
    q_tiles = gl.allocate_shared_memory(k_codes.dtype, [CONSUMERS, QUERIES, D], k_codes.layout)
    Q_LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    q_values = gl.allocate_shared_memory(q.dtype.element_ty, [CONSUMERS, QUERIES, D], Q_LAYOUT)
    ring = barriers.make_ring(_STAGES, CONSUMERS)
    turns = barriers.make(CONSUMERS, 1)
    hopper.fence_async_shared()

    tasks_per_head = gl.cdiv(queries, CONSUMERS * QUERIES)
    work = (batch * heads * tasks_per_head, tasks_per_head, gl.cdiv(keys, BLOCK_N), HEADS_PER_KV)
    shared = (q_values, q_tiles, k_tiles, v_tiles, ring, turns)
    q_matrix = (q, q_batch_stride, q_head_stride, q_token_stride)
    out_matrix = (out, out_batch_stride, out_head_stride, out_token_stride)
    problem = (q_matrix, out_matrix, k_scales, v_scales, scale, heads, queries, keys)
    gl.warp_specialize(
        [
            (_consume, (0, shared, work, problem)),
            (_consume, (1, shared, work, problem)),
            (_consume, (2, shared, work, problem)),
            (_produce, (k_codes, v_codes, shared, work)),
        ],
        worker_num_warps=[4, 4, 1],
        worker_num_regs=[160, 160, 32],
    )


@gluon.jit
def _produce(k_codes: tma.tensor_descriptor, v_codes: tma.tensor_descriptor, shared: gl.tuple, work: gl.tuple) -> None:
    """Fill the ring with each task's keys and values."""
    _, _, k_tiles, v_tiles, ring, _ = shared
    tasks, tasks_per_head, key_blocks, heads_per_kv = work
    BLOCK_N: gl.constexpr = k_tiles.shape[1]
    D: gl.constexpr = k_tiles.shape[2]
    count = 0
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        kv_head = task // tasks_per_head // heads_per_kv
        for block in range(key_blocks):
            stage, full = barriers.wait_until_empty(ring, count, 2 * BLOCK_N * D)
            first_key = (kv_head * key_blocks + block) * BLOCK_N
            tma.async_copy_global_to_shared(k_codes, [first_key, 0], full, k_tiles.index(stage))
            tma.async_copy_global_to_shared(v_codes, [kv_head * D, block * BLOCK_N], full, v_tiles.index(stage))
            count += 1


@gluon.jit
def _consume(CONSUMER: gl.constexpr, shared: gl.tuple, work: gl.tuple, problem: gl.tuple) -> None:
    """Attend for this consumer's queries of each task."""
    q_values, q_tiles, k_tiles, v_tiles, ring, turns = shared
    tasks, tasks_per_head, key_blocks, heads_per_kv = work
    q_matrix, out_matrix, k_scales, v_scales, scale, heads, queries, keys = problem
    BLOCK_N: gl.constexpr = k_tiles.shape[1]
    D: gl.constexpr = k_tiles.shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 32])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, 32])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 4)

    q_buffer = q_values.index(CONSUMER)
    query = q_tiles.index(CONSUMER)
    rows = (CONSUMER, tasks, tasks_per_head, heads, queries)
    _prefetch(q_buffer, q_matrix, gl.program_id(0), rows)
    count = 0  # of the ring's loads so far, and of this consumer's turns
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        q_scales = _quantise_queries(q_buffer, query, WEIGHTS) * (scale * LOG2_E)
        _prefetch(q_buffer, q_matrix, task + gl.num_programs(0), rows)

        kv_head = task // tasks_per_head // heads_per_kv
        no_scores = gl.zeros((QUERIES, BLOCK_N), gl.int32, SCORES)
        acc = gl.zeros((QUERIES, D), gl.float32, SUMS)
        row_max = gl.full((QUERIES,), -3e38, gl.float32, gl.SliceLayout(1, WEIGHTS))
        thread_sums = _thread_sums(gl.zeros((QUERIES, BLOCK_N), gl.float32, WEIGHTS))
        for block in range(key_blocks):
            k_scale = gl.load(k_scales + (kv_head * key_blocks + block) * BLOCK_N)
            stage = barriers.wait_until_full(ring, count)
            key = k_tiles.index(stage).permute((1, 0))
            running = hopper.warpgroup_mma(query, key, no_scores, use_acc=False, is_async=True)
            barriers.pass_turn(turns, CONSUMER, block > 0)
            barriers.release(ring, (count - 1) % _STAGES, block > 0)
            scores = hopper.warpgroup_mma_wait(0, (running,))

            scores = gl.convert_layout(sage_kernels.to_operand_order(scores), WEIGHTS, assert_trivial=True)
            visible = keys - block * BLOCK_N
            if visible < BLOCK_N:
                columns = gl.arange(0, BLOCK_N, gl.SliceLayout(0, WEIGHTS))[None, :]
                scores = gl.where(columns < visible, scores, sage_kernels.HIDDEN)
            thread_max = gl.max(gl.max(_by_thread(scores), 3), 2)
            highest = gl.convert_layout(gl.max(thread_max, 1), row_max.type.layout, assert_trivial=True)
            p, row_max, rescale = sage_kernels.softmax_step(scores, highest, q_scales * k_scale, row_max)
            thread_sums = _rescaled(thread_sums, rescale) + _thread_sums(p)
            weights = _to_fp8(p)
            acc = _rescaled(acc, rescale)

            barriers.wait_for_turn(turns, CONSUMER, count)
            acc = hopper.warpgroup_mma(weights, v_tiles.index(stage).permute((1, 0)), acc)
            count += 1
        barriers.pass_turn(turns, CONSUMER)
        barriers.release(ring, (count - 1) % _STAGES)

        acc = _rescaled(acc, 1 / gl.sum(thread_sums, 1))
        acc *= gl.load(v_scales + kv_head * D + gl.arange(0, D, gl.SliceLayout(0, SUMS)))[None, :]
        out_ptrs, mask = _pointers(out_matrix, task, rows, D)
        gl.store(out_ptrs, gl.convert_layout(acc.to(out_ptrs.dtype.element_ty), _MEMORY), mask)


@gluon.jit
def _pointers(matrix: gl.tuple, task: gl.tensor, rows: gl.tuple, D: gl.constexpr) -> Any:
    """Point at a consumer's rows of q or of the result. Returns their mask too."""
    start, batch_stride, head_stride, token_stride = matrix
    consumer, tasks, tasks_per_head, heads, queries = rows
    batch_head = task // tasks_per_head
    first_row = (task % tasks_per_head * CONSUMERS + consumer) * QUERIES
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
def _quantise_queries(
    buffer: gl.shared_memory_descriptor, codes: gl.shared_memory_descriptor, LAYOUT: gl.constexpr
) -> Any:
    """Wait for the prefetched queries, and write their INT8 codes for wgmma to read. Returns their scales."""
    async_copy.wait_group(0)
    gl.thread_barrier()
    values = buffer.load(LAYOUT).to(gl.float32)
    scales = gl.max(gl.abs(values), 1) / 127 + 1e-30
    codes.store(sage_kernels.int8_codes(values, scales))
    hopper.fence_async_shared()
    gl.thread_barrier()
    return scales


@gluon.jit
def _by_thread(x: gl.tensor) -> Any:
    """View a tile as (rows, the four threads of a row, two axes of a thread's values).

    Reducing those two in turn takes short chains of instructions, which wait less than one long one.
    """
    return gl.permute(gl.reshape(x, (x.shape[0], x.shape[1] // 16, 4, 4)), (0, 2, 3, 1))


@gluon.jit
def _thread_sums(x: gl.tensor) -> Any:
    """Add up what each thread holds of a row. The threads need not meet until the end."""
    return gl.sum(gl.sum(_by_thread(x), 3), 2)


@gluon.jit
def _rescaled(x: gl.tensor, factors: gl.tensor) -> Any:
    """Multiply each row by its factor."""
    return x * gl.convert_layout(factors, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _to_fp8(p: gl.tensor) -> Any:
    """Convert four values at a time, into the one register that wgmma reads them from."""
    CODE: gl.constexpr = """{
        .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
        mov.b32 $0, {low, high};
    }"""
    return gl.inline_asm_elementwise(CODE, "=r,f,f,f,f", [p], gl.float8e4nv, is_pure=True, pack=4)
