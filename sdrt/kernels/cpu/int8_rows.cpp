// Conversions between F32 and INT8 with one scale a row.
#include "int8_rows.h"

namespace {

// The fields match the state in int8_rows.py.
struct int8_rows_params {
    int64_t rows;
    int64_t width;
    int64_t scales_offset;  // in bytes, from the codes
};

}  // namespace

SDRT_EXPORT int sdrt_quantise_rows(const sdrt_call * call) {
    const auto & params = *static_cast<const int8_rows_params *>(call->state);
    auto *       codes  = static_cast<int8_t *>(call->outputs[0]);
    auto *       scales = reinterpret_cast<float *>(codes + params.scales_offset);

    parallel_for_small(call, params.rows, [&](int64_t row) {
        const float * x = static_cast<const float *>(call->inputs[0]) + row * params.width;
        scales[row]     = quantise_row(x, params.width, codes + row * params.width);
    });
    return 0;
}

SDRT_EXPORT int sdrt_dequantise_rows(const sdrt_call * call) {
    const auto & params = *static_cast<const int8_rows_params *>(call->state);
    const auto * codes  = static_cast<const int8_t *>(call->inputs[0]);
    const auto * scales = reinterpret_cast<const float *>(codes + params.scales_offset);
    auto *       out    = static_cast<float *>(call->outputs[0]);

    parallel_for_small(call, params.rows, [&](int64_t row) {
        for (int64_t i = row * params.width; i < (row + 1) * params.width; i++) {
            out[i] = codes[i] * scales[row];
        }
    });
    return 0;
}
