// What the kernels for attention share: their shapes, and their masks.
#pragma once

#include <cmath>

#include "gemm.h"

// In elements.
struct strides {
    int64_t sample;
    int64_t head;
    int64_t token;

    int64_t index(int64_t of_sample, int64_t of_head, int64_t of_token) const {
        return of_sample * sample + of_head * head + of_token * token;
    }
};

// The fields match the state in attention.py.
struct attention_params {
    int64_t batch;
    int64_t heads;
    int64_t kv_heads;
    int64_t queries;
    int64_t keys;
    int64_t head_size;
    int64_t value_size;
    int64_t causal;
    strides q;
    strides k;
    strides v;
    strides out;
    strides mask;  // whose tokens are the queries
    int64_t mask_key_stride;
    double  scale;
};

enum input_number { q_input, k_input, v_input, mask_input };

// Applies the additive mask, if there is one, and the causal mask to scores[keys][panel_width].
inline void apply_masks(const attention_params & params, const float * mask, int64_t first_query,
                        int64_t first_key, int64_t keys, float * scores) {
    for (int64_t i = 0; i < keys * panel_width; i++) {
        const int64_t key   = first_key + i / panel_width;
        const int64_t query = std::min(first_query + i % panel_width, params.queries - 1);
        const float   bias =
            mask ? mask[query * params.mask.token + key * params.mask_key_stride] : 0.0f;
        scores[i] += std::max(bias, -1e38f);
        if (bias == -INFINITY || (params.causal && key > query)) scores[i] = -INFINITY;
    }
}
