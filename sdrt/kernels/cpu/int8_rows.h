// Quantising one row to INT8.
#pragma once

#include "simd.h"

// Returns the scale. Among the bits of magnitudes a NaN is the largest, so it is not lost.
inline float quantise(const float * x, int64_t count, int8_t * codes) {
    int32_t top = 0, bits;
    for (int64_t i = 0; i < count; i++) memcpy(&bits, x + i, 4), top = std::max(top, bits & 0x7fffffff);
    float scale;
    memcpy(&scale, &top, 4);
    scale = std::max(scale / 127, 1e-30f);
    for (int64_t i = 0; i < count; i++) {
        const float shifted = x[i] / scale + 0x1.8p23f;  // the low bits then hold the value, rounded half to even
        memcpy(&bits, &shifted, 4);
        codes[i] = int8_t(bits);
    }
    return scale;
}
