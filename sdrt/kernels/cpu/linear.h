// What the kernels for linear layers share. A call's inputs are x, each layer's weight, and then the epilogue's.
#pragma once

#include "gguf_blocks.h"
#include "interpreter.h"

enum weight_type : int64_t {
    panels_f32, panels_f16, panels_bf16, int8_rows,
    gguf_q8_0, gguf_q4_0, gguf_q4_1, gguf_q5_0, gguf_q5_1, gguf_q4_K, gguf_q5_K, gguf_q6_K,
};

struct weight_params {
    weight_type type;
    int64_t     first_row;      // the one that the output's first column comes from
    int64_t     scales_offset;  // of INT8's scales, in bytes
};

// The fields match the state in linear.py.
struct linear_params {
    int64_t       rows;
    int64_t       width;
    int64_t       depth;
    int64_t       x_scales_offset;  // likewise
    int64_t       layers;           // 1 or 2
    weight_params weights[2];
    program       epilogue;
};

// Returns the scales of an INT8 input.
inline const float * scales_of(const sdrt_call * call, int input, int64_t offset) {
    return reinterpret_cast<const float *>(static_cast<const char *>(call->inputs[input]) + offset);
}

// Calls body(block) with a value of the type's own blocks, if it is one of ggml's.
template <typename Body> void with_block_type(weight_type type, Body body) {
    switch (type) {
        case gguf_q8_0: return body(q8_0{});
        case gguf_q4_0: return body(q4_0{});
        case gguf_q4_1: return body(q4_1{});
        case gguf_q5_0: return body(q5_0{});
        case gguf_q5_1: return body(q5_1{});
        case gguf_q4_K: return body(q4_K{});
        case gguf_q5_K: return body(q5_K{});
        case gguf_q6_K: return body(q6_K{});
        default: return;
    }
}
