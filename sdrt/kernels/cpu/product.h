// The register tile at the heart of every product: a few rows of activations times one panel of weights.
#pragma once

#include "simd.h"

// A panel holds `panel_width` output channels side by side, for each input channel in turn.
constexpr int panel_width = 2 * lanes;
constexpr int tile_rows   = lanes == 16 ? 12 : 6;  // as many accumulators as the registers hold

// sums[r][0..panel_width) (+)= rows[r][0..depth) . panel, for r below Rows.
template <int Rows>
void multiply_tile(const float * const * rows, const float * panel, int64_t depth, float * sums, bool add) {
    floats        left[Rows], right[Rows];
    const float * row[Rows];
#pragma GCC unroll 16
    for (int r = 0; r < Rows; r++) {
        row[r]   = rows[r];
        left[r]  = add ? load(sums + r * panel_width) : floats{};
        right[r] = add ? load(sums + r * panel_width + lanes) : floats{};
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; k++) {
        const floats a = load(panel + k * panel_width), b = load(panel + k * panel_width + lanes);
#pragma GCC unroll 16
        for (int r = 0; r < Rows; r++) {
            const floats x = splat(row[r][k]);
            left[r] += x * a;
            right[r] += x * b;
        }
    }
#pragma GCC unroll 16
    for (int r = 0; r < Rows; r++) {
        store(sums + r * panel_width, left[r]);
        store(sums + r * panel_width + lanes, right[r]);
    }
}

// The same for any number of rows. A row's result does not depend on the rows beside it.
template <int Rows = tile_rows>
void multiply(const float * const * rows, int64_t count, const float * panel, int64_t depth, float * sums, bool add) {
    for (; count >= Rows; count -= Rows, rows += Rows, sums += Rows * panel_width) {
        multiply_tile<Rows>(rows, panel, depth, sums, add);
    }
    if constexpr (Rows > 1) multiply<(Rows > 4 ? Rows * 2 / 3 : Rows / 2)>(rows, count, panel, depth, sums, add);
}
