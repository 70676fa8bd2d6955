// Conversions between F32 and INT8 with one scale a row.
#include "int8_rows.h"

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
        const float * x = static_cast<const float *>(call->inputs[0]) + row * s.width;
        scales[row]     = quantise(x, s.width, codes + row * s.width);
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
