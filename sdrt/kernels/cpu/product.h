// The register tile at the heart of every product: a few rows of activations times one panel of weights.
#pragma once

#include <type_traits>

#include "simd.h"

// A panel holds `panel_width` output channels side by side, for each input channel in turn.
constexpr int panel_width = 2 * lanes;
constexpr int tile_rows   = lanes == 16 ? 12 : 6;  // as many accumulators as the registers hold

// Rows that lie anywhere.
struct scattered_rows {
    const float * const * pointers;

    const float *  operator[](int r) const { return pointers[r]; }
    scattered_rows after(int count) const { return { pointers + count }; }
    void           prefetch(int, int64_t) const {}
};

struct strided_rows {
    const float * first;
    int64_t       stride;

    const float * operator[](int r) const { return first + r * stride; }
    strided_rows  after(int count) const { return { first + count * stride, stride }; }
    void          prefetch(int, int64_t) const {}
};

// Rows that follow one another and come from far away. The next tile's are fetched during this one's.
template <int64_t Stride> struct packed_rows {
    const float * first;

    const float * operator[](int r) const { return first + r * Stride; }
    packed_rows   after(int count) const { return { first + count * Stride }; }
    void          prefetch(int rows, int64_t k) const { __builtin_prefetch(first + rows * (Stride + k)); }
};

// 16-bit weights are widened a block at a time.
template <typename Weight> const float * widened(const Weight * panel, int64_t depth, float * room) {
    if constexpr (std::is_same_v<Weight, float>) return panel;
    for (int64_t i = 0; i < depth * panel_width; i += lanes) store(room + i, load(panel + i));
    return room;
}

// sums[r][0..panel_width) (+)= rows[r][0..depth) . panel, for r below Count.
template <int Count, typename Rows> void multiply_tile(Rows rows, const float * panel, int64_t depth, float * sums, bool add) {
    floats        left[Count], right[Count];
    const float * row[Count];
#pragma GCC unroll 16
    for (int r = 0; r < Count; r++) {
        row[r]   = rows[r];
        left[r]  = add ? load(sums + r * panel_width) : floats{};
        right[r] = add ? load(sums + r * panel_width + lanes) : floats{};
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; k++) {
        const floats a = load(panel + k * panel_width), b = load(panel + k * panel_width + lanes);
        rows.prefetch(Count, k);
#pragma GCC unroll 16
        for (int r = 0; r < Count; r++) {
            const floats x = splat(row[r][k]);
            left[r] += x * a;
            right[r] += x * b;
        }
    }
#pragma GCC unroll 16
    for (int r = 0; r < Count; r++) {
        store(sums + r * panel_width, left[r]);
        store(sums + r * panel_width + lanes, right[r]);
    }
}

// The same for any number of rows. A row's result does not depend on the rows beside it.
template <int Count = tile_rows, typename Rows>
void multiply(Rows rows, int64_t count, const float * panel, int64_t depth, float * sums, bool add) {
    for (; count >= Count; count -= Count, rows = rows.after(Count), sums += Count * panel_width) {
        multiply_tile<Count>(rows, panel, depth, sums, add);
    }
    if constexpr (Count > 1) multiply<(Count > 4 ? Count * 2 / 3 : Count / 2)>(rows, count, panel, depth, sums, add);
}
