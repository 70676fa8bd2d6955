// Pointwise ops around at most one norm, which may end in ConvRot's rotation and in INT8 with a scale for each row.
#include <cmath>

#include "int8_rows.h"
#include "steps.h"

namespace {

// The fields match the state in rows.py.
struct rows {
    int64_t count, width, run, stride, group, scales_offset;
    program code;
};

// Each pass mixes four values that lie `Stride` apart.
template <int64_t Stride> void mix(float * x, int64_t count) {
    for (float * end = x + count; x < end; x += 4 * Stride) {
        for (int64_t i = 0; i < Stride; i++) {
            const float a = x[i], b = x[Stride + i], c = x[2 * Stride + i], d = x[3 * Stride + i];
            const float half = (a + b + c + d) * 0.5f;
            x[i] = half - d, x[Stride + i] = half - c, x[2 * Stride + i] = half - b, x[3 * Stride + i] = half - a;
        }
    }
}

void rotate(float * x, int64_t count, int64_t group) {
    mix<1>(x, count);
    mix<4>(x, count);
    if (group >= 64) mix<16>(x, count);
    if (group >= 256) mix<64>(x, count);
}

}  // namespace

// The workspace has, for each thread, a stride for each step and one more.
SDRT_EXPORT int sdrt_rows(const sdrt_call * call) {
    const auto &  s    = *static_cast<const rows *>(call->state);
    float *       room = static_cast<float *>(call->workspace) + call->thread * (s.code.count + 1) * s.stride;
    const int64_t runs = ceil_div(s.width, s.run);
    const share   mine(call, s.count * runs);
    for (int64_t i = mine.begin; i < mine.end; i++) {
        const int64_t row = i / runs, column = i % runs * s.run, count = std::min(s.run, s.width - column);
        const float * values = run_steps(s.code, call->inputs, nullptr, row, column, count, room + s.stride, s.stride);
        if (s.group) {
            std::copy_n(values, count, room);
            rotate(room, count, s.group);
            values = room;
        }
        if (auto * codes = static_cast<int8_t *>(call->outputs[0]); s.scales_offset) {
            reinterpret_cast<float *>(codes + s.scales_offset)[row] = quantise(values, count, codes + row * s.width);
        } else {
            std::copy_n(values, count, static_cast<float *>(call->outputs[0]) + row * s.width + column);
        }
    }
    return 0;
}
