// An interpreter of fused pointwise programs, whose instructions each act on a chunk of one row.
// interpreter.py encodes the program.
#pragma once

#include "simd.h"

// In the order of _OPCODES in interpreter.py. `total` reads the accumulators of a matrix product.
enum class opcode : int64_t {
    load, total, norm, rope,
    add, subtract, multiply, divide, affine, clip, leaky_relu, relu,
    abs, square, sqrt, rsqrt, tanh, sigmoid, silu, gelu, gelu_tanh, quick_gelu,
    exp, log, sin, cos, softplus
};

// Adds (row / divisor % size) * stride to a load's index. A size of 0 means no remainder is taken.
struct index_term {
    int64_t divisor;
    int64_t size;
    int64_t stride;
};

struct instruction {
    opcode  op;
    int64_t operands[3];    // earlier instructions; for a load, its input; for a total, its product
    double  attributes[2];  // of the op

    // The rest is for loads, which read zeros outside their rows and columns.
    index_term terms[3];
    int64_t    offset;
    int64_t    column_stride;  // 1, or 0 where one value is broadcast along the row
    int64_t    row_begin;
    int64_t    row_end;
    int64_t    column_begin;
    int64_t    column_end;

    // Returns where in its input a load reads.
    int64_t index(int64_t row, int64_t column) const {
        int64_t total = offset + column * column_stride;
        for (const auto & [divisor, size, stride] : terms) {
            if (stride) total += (size ? row / divisor % size : row / divisor) * stride;
        }
        return total;
    }
};

constexpr int64_t max_instructions = 96;

// A header, which `length` instructions follow in memory.
struct program {
    int64_t length;
    int64_t result;  // the instruction whose values are returned

    const instruction * instructions() const {
        return reinterpret_cast<const instruction *>(this + 1);
    }
};

// Runs a program on `count` columns of one row. Returns the results, which may lie in an input.
// `scratch` has `stride` floats for each instruction, a multiple of the vector.
const float * run_program(const program & code, void * const * inputs, const float * const * totals,
                          int64_t row, int64_t column, int64_t count, float * scratch,
                          int64_t stride);
