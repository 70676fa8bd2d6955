// Running an expression's steps over a run of one row's columns. steps.py writes the program.
#pragma once

#include "simd.h"

// In the order of _OPS in steps.py.
enum class op : int64_t {
    load, total, norm, rope, add, subtract, multiply, divide, affine, clip, leaky_relu, relu, abs, square, sqrt, rsqrt,
    tanh, sigmoid, silu, gelu, gelu_tanh, quick_gelu, exp, log, sin, cos, softplus
};

struct step {
    op      kind;
    int64_t operands[3];  // earlier steps; for a load, its input; for a total, its number
    double  numbers[2];   // the op's attributes
    // A load's. It reads zeros outside its rows and columns.
    int64_t terms[3][3];  // below, size, stride
    int64_t offset, column_stride, first_row, last_row, first_column, last_column;
};

constexpr int64_t max_steps = 96;

struct program {
    int64_t count, result;

    const step * steps() const { return reinterpret_cast<const step *>(this + 1); }
};

// `room` has `stride` floats for each step, a multiple of the vector. Returns the results, which may lie in an input.
const float * run_steps(const program & code, void * const * inputs, const float * const * totals, int64_t row,
                        int64_t column, int64_t count, float * room, int64_t stride);
