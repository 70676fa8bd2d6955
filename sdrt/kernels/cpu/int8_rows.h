// Quantising one row to INT8.
#pragma once

#include "simd.h"

// Writes round(x / scale) to `codes` and returns the scale, which is the largest magnitude / 127.
inline float quantise_row(const float * x, int64_t count, int8_t * codes) {
    // Magnitudes are compared as bits, among which a NaN is the largest, so it is not lost.
    int32_t largest_bits = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, x + i, 4);
        largest_bits = std::max(largest_bits, bits & 0x7fffffff);
    }
    float largest;
    memcpy(&largest, &largest_bits, 4);
    const float scale = std::max(largest / 127, 1e-30f);

    for (int64_t i = 0; i < count; i++) {
        const float code_in_low_bits = x[i] / scale + round_to_integer;
        int32_t     bits;
        memcpy(&bits, &code_in_low_bits, 4);
        codes[i] = int8_t(bits);
    }
    return scale;
}
