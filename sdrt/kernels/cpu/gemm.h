// The F32 GEMM microkernel under linear layers, convolutions and attention: a register tile of a few
// rows of activations times one panel of weights. The dimension that is summed over is the `depth`.
#pragma once

#include <type_traits>

#include "simd.h"

// A panel holds `panel_width` output channels side by side, for each input channel in turn.
#if defined(SDRT_TILES)
constexpr int panel_width = 32;  // whatever the vectors' size; see tiles/tiles.h
#else
constexpr int panel_width = 2 * lanes;
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int tile_rows = 12;  // as many accumulators as 32 registers hold
#else
constexpr int tile_rows = 6;
#endif

// The microkernel reads its rows through one of the next three types.

// Rows that lie anywhere.
struct scattered_rows {
    const float * const * pointers;

    const float *  operator[](int row) const { return pointers[row]; }
    scattered_rows skip(int count) const { return { pointers + count }; }
    void           prefetch(int, int64_t) const {}
};

// Rows that lie `stride` floats apart.
struct strided_rows {
    const float * first;
    int64_t       stride;

    const float * operator[](int row) const { return first + row * stride; }
    strided_rows  skip(int count) const { return { first + count * stride, stride }; }
    void          prefetch(int, int64_t) const {}
};

// Rows that follow one another in a distant cache. The next tile's are prefetched during this one's.
template <int64_t Stride> struct packed_rows {
    const float * first;

    const float * operator[](int row) const { return first + row * Stride; }
    packed_rows   skip(int count) const { return { first + count * Stride }; }
    void prefetch(int rows, int64_t k) const { __builtin_prefetch(first + rows * (Stride + k)); }
};

// Returns `depth` rows of a panel as F32. 16-bit weights are widened into `buffer`.
template <typename Weight>
const float * panel_as_f32(const Weight * panel, int64_t depth, float * buffer) {
    if constexpr (std::is_same_v<Weight, float>) return panel;
    for (int64_t i = 0; i < depth * panel_width; i += lanes) store(buffer + i, load(panel + i));
    return buffer;
}

// Computes sums[TileRows][panel_width] = rows[TileRows][depth] . panel[depth][panel_width], or with
// `accumulate` adds that to `sums`. Each row has two accumulators, for the two halves of the panel.
template <int TileRows, typename Rows>
void gemm_tile(Rows rows, const float * panel, int64_t depth, float * sums, bool accumulate) {
    floats        left_sums[TileRows];
    floats        right_sums[TileRows];
    const float * row_starts[TileRows];
#pragma GCC unroll 16
    for (int row = 0; row < TileRows; row++) {
        row_starts[row] = rows[row];
        left_sums[row]  = accumulate ? load(sums + row * panel_width) : floats{};
        right_sums[row] = accumulate ? load(sums + row * panel_width + lanes) : floats{};
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; k++) {
        const floats left_weights  = load(panel + k * panel_width);
        const floats right_weights = load(panel + k * panel_width + lanes);
        rows.prefetch(TileRows, k);
#pragma GCC unroll 16
        for (int row = 0; row < TileRows; row++) {
            const floats x = splat(row_starts[row][k]);
            left_sums[row] += x * left_weights;
            right_sums[row] += x * right_weights;
        }
    }
#pragma GCC unroll 16
    for (int row = 0; row < TileRows; row++) {
        store(sums + row * panel_width, left_sums[row]);
        store(sums + row * panel_width + lanes, right_sums[row]);
    }
}

// Does the same for `count` rows: in whole tiles, and what is left in ever smaller ones.
// A row's result does not depend on the rows beside it.
template <int TileRows = tile_rows, typename Rows>
void gemm(Rows rows, int64_t count, const float * panel, int64_t depth, float * sums,
          bool accumulate) {
    while (count >= TileRows) {
        gemm_tile<TileRows>(rows, panel, depth, sums, accumulate);
        count -= TileRows;
        rows = rows.skip(TileRows);
        sums += TileRows * panel_width;
    }
    if constexpr (TileRows > 1) {
        constexpr int smaller = TileRows > 4 ? TileRows * 2 / 3 : TileRows / 2;
        gemm<smaller>(rows, count, panel, depth, sums, accumulate);
    }
}
