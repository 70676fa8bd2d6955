"""The Triton kernels of channels-last group norm.

A tile is BLOCK_P pixels by BLOCK_C channels, and sums are in F32.
"""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def _activate_and_store(x: tl.tensor, out: tl.tensor, mask: tl.tensor, SILU: tl.constexpr) -> None:
    if SILU:
        x = x * tl.sigmoid(x)
    tl.store(out, x.to(out.dtype.element_ty), mask)


@triton.jit
def _channel_sums(
    tile_ptrs: tl.tensor,
    origin: tl.tensor,
    channel_mask: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    channels: tl.tensor,
) -> Any:
    """Sum each channel's values and their squares, over the pixels from `begin` to `end`.

    Values are taken about an origin, so that a large mean does not swamp the variance.
    """
    BLOCK_P: tl.constexpr = tile_ptrs.shape[0]
    sums = tl.zeros(tile_ptrs.shape, tl.float32)
    squares = tl.zeros(tile_ptrs.shape, tl.float32)
    rows = tl.arange(0, BLOCK_P)
    for start in range(begin, end, BLOCK_P):
        mask = (rows < end - start)[:, None] & channel_mask
        values = tl.load(tile_ptrs + start * channels, mask).to(tl.float32)
        values = tl.where(mask, values - origin, 0.0)
        sums += values
        squares += values * values
    return tl.sum(sums, 0), tl.sum(squares, 0)


@triton.jit
def _scale_and_shift(
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    eps: tl.tensor,
) -> Any:
    """Return weight / sqrt(variance + eps) and the bias, for these channels."""
    scale = tl.full(columns.shape, 1.0, tl.float32) * tl.rsqrt(tl.maximum(variance, 0.0) + eps)
    if weight is not None:
        scale *= tl.load(weight + columns, mask, 0.0)
    shift = tl.zeros(columns.shape, tl.float32) if bias is None else tl.load(bias + columns, mask, 0.0)
    return scale, shift


@triton.jit(do_not_specialize=["pixels"])
def whole_group(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Normalise a group of GROUP_SIZE channels in one program, which reads it twice.

    The grid is (samples, groups).
    """
    rows = tl.arange(0, BLOCK_P)
    in_group = tl.arange(0, BLOCK_C)
    columns = tl.program_id(1) * GROUP_SIZE + in_group
    channel_mask = (in_group < GROUP_SIZE)[None, :]
    offsets = (tl.program_id(0) * pixels + rows[:, None]) * channels + columns[None, :]

    first_tile = tl.load(x + offsets, (rows < pixels)[:, None] & channel_mask, 0.0).to(tl.float32)
    origin = tl.sum(first_tile) / (tl.minimum(pixels, BLOCK_P) * GROUP_SIZE)
    sums, squares = _channel_sums(x + offsets, origin, channel_mask, 0, pixels, channels)
    mean = tl.sum(sums) / (pixels * GROUP_SIZE)
    variance = tl.sum(squares) / (pixels * GROUP_SIZE) - mean * mean
    scale, shift = _scale_and_shift(variance, weight, bias, columns, in_group < GROUP_SIZE, eps)

    for start in range(0, pixels, BLOCK_P):
        mask = (rows < pixels - start)[:, None] & channel_mask
        centred = tl.load(x + offsets + start * channels, mask).to(tl.float32) - origin - mean
        result = centred * scale[None, :] + shift[None, :]
        _activate_and_store(result, out + offsets + start * channels, mask, SILU)


@triton.jit(do_not_specialize=["pixels", "chunk_size"])
def chunk_statistics(
    x: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    chunk_size: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Write each channel's mean and sum of squared deviations, over one chunk of pixels.

    The grid is (samples, chunks, blocks of channels), and `partials` is (samples, chunks, 2,
    channels).
    """
    sample = tl.program_id(0)
    begin = tl.program_id(1) * chunk_size
    columns = tl.program_id(2) * BLOCK_C + tl.arange(0, BLOCK_C)
    end = tl.minimum(begin + chunk_size, pixels)
    mask = columns < channels

    x += sample * pixels * channels + columns
    origin = tl.load(x + begin * channels, mask, 0.0).to(tl.float32)
    tile_ptrs = x[None, :] + tl.arange(0, BLOCK_P)[:, None] * channels
    sums, squares = _channel_sums(tile_ptrs, origin[None, :], mask[None, :], begin, end, channels)

    partials += (sample * tl.num_programs(1) + tl.program_id(1)) * 2 * channels + columns
    count = end - begin
    tl.store(partials, origin + sums / count, mask)
    tl.store(partials + channels, squares - sums * sums / count, mask)


@triton.jit(do_not_specialize=["pixels", "chunk_size"])
def merge_statistics(
    partials: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    eps: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    chunk_size: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Merge the statistics of a group's chunks and channels, and write each channel's mean, scale and shift.

    The grid is (samples, groups), and `factors` is (samples, 3, channels).
    """
    chunks = tl.arange(0, BLOCK_CHUNKS)[:, None]
    in_group = tl.arange(0, BLOCK_C)
    columns = tl.program_id(1) * GROUP_SIZE + in_group
    mask = (chunks * chunk_size < pixels) & (in_group < GROUP_SIZE)[None, :]
    partials += (tl.program_id(0) * tl.cdiv(pixels, chunk_size) + chunks) * 2 * channels + columns[None, :]

    means = tl.load(partials, mask, 0.0)
    counts = tl.minimum(pixels - chunks * chunk_size, chunk_size)
    shares = tl.where(mask, counts / pixels / GROUP_SIZE, 0.0)
    mean = tl.sum(means * shares)
    within_chunks = tl.load(partials + channels, mask, 0.0) / pixels / GROUP_SIZE
    between_chunks = shares * (means - mean) * (means - mean)
    variance = tl.sum(within_chunks + between_chunks)

    channel_mask = in_group < GROUP_SIZE
    scale, shift = _scale_and_shift(variance, weight, bias, columns, channel_mask, eps)
    factors += tl.program_id(0) * 3 * channels + columns
    tl.store(factors, mean, channel_mask)
    tl.store(factors + channels, scale, channel_mask)
    tl.store(factors + 2 * channels, shift, channel_mask)


@triton.jit(do_not_specialize=["pixels"])
def normalise(
    x: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    SILU: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Compute (x - mean) * scale + shift from the merged `factors`.

    The grid is (tiles, samples).
    """
    channel_blocks = tl.cdiv(channels, BLOCK_C)
    rows = tl.program_id(0) // channel_blocks * BLOCK_P + tl.arange(0, BLOCK_P)
    columns = (tl.program_id(0) % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    sample = tl.program_id(1)
    offsets = (sample * pixels + rows[:, None]) * channels + columns
    channel_mask = columns < channels
    mask = (rows < pixels)[:, None] & channel_mask

    factors = factors + sample * 3 * channels + columns
    centred = tl.load(x + offsets, mask).to(tl.float32) - tl.load(factors, channel_mask)
    scaled = centred * tl.load(factors + channels, channel_mask)
    result = scaled + tl.load(factors + 2 * channels, channel_mask)
    _activate_and_store(result, out + offsets, mask, SILU)
