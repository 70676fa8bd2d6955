// Conversions between F32 and INT8 with one scale a row.
#include <cmath>

#include "simd.h"

namespace {

// The fields match the state in int8_rows.py.
struct int8_rows {
    int64_t rows, width, scales_offset;
};

}  // namespace

SDRT_EXPORT int sdrt_quantise_rows(const sdrt_call * call) {
    const auto & s      = *static_cast<const int8_rows *>(call->state);
    auto *       codes  = static_cast<int8_t *>(call->outputs[0]);
    auto *       scales = reinterpret_cast<float *>(codes + s.scales_offset);
    const share  mine(call, s.rows);
    for (int64_t row = mine.begin; row < mine.end; row++) {
        const float * x       = static_cast<const float *>(call->inputs[0]) + row * s.width;
        float         largest = 0;
        for (int64_t i = 0; i < s.width; i++) {
            if (std::isnan(x[i]) || std::fabs(x[i]) > largest) largest = std::fabs(x[i]);
        }
        scales[row] = std::max(largest / 127, 1e-30f);
        for (int64_t i = 0; i < s.width; i++) codes[row * s.width + i] = int8_t(std::lrint(x[i] / scales[row]));
    }
    return 0;
}

SDRT_EXPORT int sdrt_dequantise_rows(const sdrt_call * call) {
    const auto & s      = *static_cast<const int8_rows *>(call->state);
    const auto * codes  = static_cast<const int8_t *>(call->inputs[0]);
    const auto * scales = reinterpret_cast<const float *>(codes + s.scales_offset);
    auto *       out    = static_cast<float *>(call->outputs[0]);
    const share  mine(call, s.rows);
    for (int64_t row = mine.begin; row < mine.end; row++) {
        for (int64_t i = row * s.width; i < (row + 1) * s.width; i++) out[i] = codes[i] * scales[row];
    }
    return 0;
}
