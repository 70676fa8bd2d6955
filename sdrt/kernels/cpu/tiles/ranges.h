// Rounding a convolution's input to unsigned bytes. They cover the range of one patch, which after a SiLU
// is nearly all on one side of zero.
#pragma once

#include <cmath>

#include "lines.h"

// A value is (code - zero) * scale.
struct byte_range {
    float scale;
    float zero;

    // Reads a line of codes, of which only `count` are there. The rest stand for zeros.
    SDRT_INLINE line_bits load_line(activations x, int64_t index, int64_t count) const {
        return line_of_bytes([&](int i) { return load_floats(x, index + i, count - i) * (1 / scale) + zero; });
    }
};

// Finds the range of all that it is shown, and of zero.
struct range_finder {
    floats least  = {};
    floats most   = {};
    floats faults = {};  // NaN where a value was not finite

    SDRT_INLINE void include(activations x, int64_t index, int64_t count) {
        for (int64_t i = 0; i < count; i += lanes) {
            const floats values = load_floats(x, index + i, count - i);
            least               = values < least ? values : least;
            most                = values > most ? values : most;
            faults += values * 0.0f;
        }
    }

    byte_range range() const {
        float low   = 0;
        float high  = 0;
        float fault = 0;
        for (int lane = 0; lane < lanes; lane++) {
            low  = std::min(low, least[lane]);
            high = std::max(high, most[lane]);
            fault += faults[lane];
        }
        const float scale = std::max((high - low) / 255, 1e-30f);
        return { scale + fault, std::nearbyint(-low / scale) };
    }
};
