"""The Triton kernels of channels-last convolution.

A tap is one position of the filter, and pairs are (y, x).
"""

import triton
import triton.language as tl

from sdrt.kernels.gpu import f16_range
from sdrt.kernels.gpu.common import multiply_add, tile_offsets, tile_origin


@triton.jit(do_not_specialize=["batch", "height", "width", "out_height", "out_width", "splits", "programs"])
def implicit_gemm(
    x: tl.tensor,
    earliest: tl.tensor,
    earlier: tl.tensor,
    maxima: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    C: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    addend_sample_stride: tl.tensor,
    addend_pixel_stride: tl.tensor,
    splits: tl.tensor,
    programs: tl.tensor,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    PAD: tl.constexpr,
    UPSAMPLE: tl.constexpr,
    PARITIES: tl.constexpr,
    COMPUTE: tl.constexpr,
    TMA: tl.constexpr,
    PATCH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Convolve C channels into N, as a product of (pixels, taps * C) and (taps * C, N), and add the bias and addend.

    A tile's BLOCK_M rows are a PATCH of (samples, y, x), and each step of its sum takes BLOCK_K
    channels of one tap. A task is one tile, parity and split, and the programs take tasks in turn.

    With several `splits` (split-K), each does a share of the sum and writes a picture of its own.
    With 4 PARITIES, w is as `fold_taps` leaves it, and each parity writes every other pixel of
    every other row.
    With `earliest` and `earlier`, those frames and x stand for one picture of 3 * C channels.
    With UPSAMPLE, x is read as if its size were doubled.
    With `maxima`, x is scaled into F16's range: here if it is F32, and otherwise beforehand.
    """
    x_scale = 1.0 if maxima is None else f16_range.scale_factor(maxima)
    FRAMES: tl.constexpr = 1 if earlier is None else 3
    frames = (x,) if earlier is None else (earliest, earlier, x)
    OUT_STEP: tl.constexpr = 2 if PARITIES == 4 else 1
    TAP_COUNT: tl.constexpr = TAPS[0] * TAPS[1]
    PATCH_SAMPLES: tl.constexpr = PATCH[0]
    PATCH_HEIGHT: tl.constexpr = PATCH[1]
    PATCH_WIDTH: tl.constexpr = PATCH[2]
    patches_down = tl.cdiv(out_height // OUT_STEP, PATCH_HEIGHT)
    patches_across = tl.cdiv(out_width // OUT_STEP, PATCH_WIDTH)
    patches = tl.cdiv(batch, PATCH_SAMPLES) * patches_down * patches_across
    k_steps = tl.cdiv(C, BLOCK_K) * TAP_COUNT
    if TMA:
        x_descriptors = [
            tl.make_tensor_descriptor(
                pointer,
                shape=[batch, height, width, C],
                strides=[height * width * C, width * C, C, 1],
                block_shape=[PATCH_SAMPLES, PATCH_HEIGHT, PATCH_WIDTH, BLOCK_K],
            )
            for pointer in frames
        ]
        w_descriptor = tl.make_tensor_descriptor(
            w,
            shape=[PARITIES * N, TAP_COUNT * FRAMES * C],
            strides=[TAP_COUNT * FRAMES * C, 1],
            block_shape=[BLOCK_N, BLOCK_K],
        )

    for task in range(tl.program_id(0), patches * tl.cdiv(N, BLOCK_N) * PARITIES * splits, programs):
        parity = task % PARITIES
        split = task // PARITIES % splits
        tile = task // PARITIES // splits
        first_row, first_column = tile_origin(tile, patches * BLOCK_M, N, BLOCK_M, BLOCK_N)
        patch = first_row // BLOCK_M
        in_patch = tl.arange(0, BLOCK_M)
        columns = first_column + tl.arange(0, BLOCK_N)
        first_sample = patch // (patches_down * patches_across) * PATCH_SAMPLES
        first_y = patch // patches_across % patches_down * PATCH_HEIGHT
        first_x = patch % patches_across * PATCH_WIDTH
        samples = first_sample + in_patch // (PATCH_HEIGHT * PATCH_WIDTH)
        ys = first_y + in_patch // PATCH_WIDTH % PATCH_HEIGHT
        xs = first_x + in_patch % PATCH_WIDTH

        acc = tl.zeros((BLOCK_N, BLOCK_M) if TMA else (BLOCK_M, BLOCK_N), tl.float32)
        for frame in tl.static_range(FRAMES):
            for step in range(split * k_steps // splits, (split + 1) * k_steps // splits):
                tap = step % TAP_COUNT
                first_channel = step // TAP_COUNT * BLOCK_K
                dy = tap // TAPS[1] * DILATION[0] - PAD[0] + parity // 2
                dx = tap % TAPS[1] * DILATION[1] - PAD[1] + parity % 2
                if TMA:
                    # The transposed product. Triton 3.6 passes a reshaped left operand through
                    # registers, which is slower, and gave wrong sums with the largest tiles.
                    w_tile = w_descriptor.load([parity * N + first_column, (tap * FRAMES + frame) * C + first_channel])
                    x_patch = x_descriptors[frame].load([first_sample, first_y + dy, first_x + dx, first_channel])
                    acc = multiply_add(w_tile, tl.reshape(x_patch, (BLOCK_M, BLOCK_K)).T, acc, COMPUTE)
                else:
                    channels = first_channel + tl.arange(0, BLOCK_K)
                    in_y = (ys * STRIDE[0] + dy) >> UPSAMPLE
                    in_x = (xs * STRIDE[1] + dx) >> UPSAMPLE
                    in_picture = (samples < batch) & (in_y >= 0) & (in_y < height) & (in_x >= 0) & (in_x < width)
                    pixel_starts = ((samples * height + in_y) * width + in_x) * C
                    x_ptrs = frames[frame] + pixel_starts[:, None] + channels[None, :]
                    x_tile = tl.load(x_ptrs, in_picture[:, None] & (channels < C)[None, :], 0.0)
                    if maxima is not None and x_tile.dtype == tl.float32:
                        x_tile *= x_scale
                    tap_starts = (((parity * N + columns) * TAP_COUNT + tap) * FRAMES + frame) * C
                    w_ptrs = w + tap_starts[None, :] + channels[:, None]
                    w_tile = tl.load(w_ptrs, (columns < N)[None, :] & (channels < C)[:, None], 0.0)
                    acc = multiply_add(x_tile, w_tile, acc, COMPUTE)
        if TMA:
            acc = acc.T
        if maxima is not None:
            acc *= 1 / x_scale

        out_y = ys * OUT_STEP + parity // 2
        out_x = xs * OUT_STEP + parity % 2
        out_pixels = out_y * out_width + out_x
        row_mask = (samples < batch) & (out_y < out_height) & (out_x < out_width)
        mask = row_mask[:, None] & (columns < N)[None, :]
        if bias is not None:
            acc += tl.load(bias + columns, columns < N)[None, :]
        if addend is not None:
            addend_starts = samples * addend_sample_stride + out_pixels * addend_pixel_stride
            acc += tl.load(addend + addend_starts[:, None] + columns[None, :], mask).to(tl.float32)
        out_starts = ((split * batch + samples) * out_height * out_width + out_pixels) * N
        tl.store(out + out_starts[:, None] + columns[None, :], acc.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["pixels", "pixels_per_sample"])
def epilogue(
    partials: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    pixels: tl.tensor,
    pixels_per_sample: tl.tensor,
    addend_sample_stride: tl.tensor,
    addend_pixel_stride: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    """Sum the partial results of the splits, the bias and the addend.

    A program has 16 pixels and 64 channels.
    """
    rows, columns = tile_offsets(pixels, N, 16, 64)
    mask = (rows < pixels)[:, None] & (columns < N)[None, :]
    offsets = rows[:, None] * N + columns[None, :]
    acc = tl.zeros((16, 64), tl.float32)
    for split in tl.static_range(SPLITS):
        acc += tl.load(partials + split * pixels * N + offsets, mask).to(tl.float32)
    if bias is not None:
        acc += tl.load(bias + columns, columns < N)[None, :]
    if addend is not None:
        sample_starts = rows // pixels_per_sample * addend_sample_stride
        addend_starts = sample_starts + rows % pixels_per_sample * addend_pixel_stride
        acc += tl.load(addend + addend_starts[:, None] + columns[None, :], mask).to(tl.float32)
    tl.store(out + offsets, acc.to(out.dtype.element_ty), mask)


@triton.jit
def fold_taps(
    w: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    C: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Turn a filter of (N, 3, 3, C) for a doubled picture into four, (parity, N, 2, 2, C), for the picture itself.

    After doubling, two of each three taps fall on one pixel, and so can be summed. The grid is
    (blocks of N * C, 4 parities * 4 taps).
    """
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    parity = tl.program_id(1) // 4
    tap = tl.program_id(1) % 4
    acc = tl.zeros((BLOCK,), tl.float32)
    for old_tap in tl.static_range(9):
        same_y = (old_tap // 3 + 1 - parity // 2) // 2 == tap // 2
        same_x = (old_tap % 3 + 1 - parity % 2) // 2 == tap % 2
        falls_here = same_y & same_x
        w_ptrs = w + (offsets // C * 9 + old_tap) * C + offsets % C
        acc += tl.load(w_ptrs, (offsets < N * C) & falls_here, 0.0).to(tl.float32)
    out_ptrs = out + ((parity * N + offsets // C) * 4 + tap) * C + offsets % C
    tl.store(out_ptrs, acc.to(out.dtype.element_ty), offsets < N * C)
