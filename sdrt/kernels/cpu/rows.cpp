// Fused pointwise ops around at most one norm, which may end in ConvRot's rotation and in INT8 with
// a scale for each row. Rows are cut into chunks.
#include <cmath>

#include "int8_rows.h"
#include "interpreter.h"

namespace {

// The fields match the state in rows.py.
struct rows_params {
    int64_t rows;
    int64_t width;
    int64_t chunk_width;
    int64_t scratch_stride;  // floats for each instruction
    int64_t rotation_group;  // 0 for no rotation
    int64_t scales_offset;   // of an INT8 output's scales, in bytes; 0 for another
    int64_t out_is_bf16;
    program code;
};

// Applies one radix-4 stage of the Hadamard transform, to each four values that lie `Stride` apart.
template <int64_t Stride> void hadamard_stage(float * x, int64_t count) {
    for (float * end = x + count; x < end; x += 4 * Stride) {
        for (int64_t i = 0; i < Stride; i++) {
            const float a = x[i];
            const float b = x[Stride + i];
            const float c = x[2 * Stride + i];
            const float d = x[3 * Stride + i];

            const float half_sum = (a + b + c + d) * 0.5f;
            x[i]                 = half_sum - d;
            x[Stride + i]        = half_sum - c;
            x[2 * Stride + i]    = half_sum - b;
            x[3 * Stride + i]    = half_sum - a;
        }
    }
}

// Applies ConvRot's rotation in place, to each group of 16, 64 or 256 values.
void rotate(float * x, int64_t count, int64_t group) {
    hadamard_stage<1>(x, count);
    hadamard_stage<4>(x, count);
    if (group >= 64) hadamard_stage<16>(x, count);
    if (group >= 256) hadamard_stage<64>(x, count);
}

}  // namespace

// The workspace has, for each thread, a stride for the rotation and then one for each instruction.
SDRT_EXPORT int sdrt_rows(const sdrt_call * call) {
    const auto & params    = *static_cast<const rows_params *>(call->state);
    auto *       workspace = static_cast<float *>(call->workspace);
    float * rotated = workspace + call->thread * (params.code.length + 1) * params.scratch_stride;

    const int64_t      chunks_per_row = ceil_div(params.width, params.chunk_width);
    parallel_for_small(call, params.rows * chunks_per_row, [&](int64_t chunk) {
        const int64_t row    = chunk / chunks_per_row;
        const int64_t column = chunk % chunks_per_row * params.chunk_width;
        const int64_t count  = std::min(params.chunk_width, params.width - column);

        float *       scratch = rotated + params.scratch_stride;
        const float * values  = run_program(params.code, call->inputs, nullptr, row, column, count,
                                            scratch, params.scratch_stride);
        if (params.rotation_group) {
            std::copy_n(values, count, rotated);
            rotate(rotated, count, params.rotation_group);
            values = rotated;
        }

        if (params.scales_offset) {
            auto * codes  = static_cast<int8_t *>(call->outputs[0]);
            auto * scales = reinterpret_cast<float *>(codes + params.scales_offset);
            scales[row]   = quantise_row(values, count, codes + row * params.width);
        } else {
            const activations out{ call->outputs[0], !!params.out_is_bf16 };
            out.write(row * params.width + column, values, count);
        }
    });
    return 0;
}
