// Extremes, sorting and running sums of rows. NaN is the largest value, and of equal ones the first comes first.
#include <numeric>

#include "simd.h"

namespace {

// The fields match the state in ordering.py.
struct ordering_params {
    int64_t rows;
    int64_t width;
    int64_t out_width;
    int64_t is_float;
    int64_t largest_first;
    int64_t gives_position;
};

// Calls body(params, a row of x, its number).
template <typename Body> int for_each_row(const sdrt_call * call, Body body) {
    const auto params = *static_cast<const ordering_params *>(call->state);
    parallel_for_small(call, params.rows, [&](int64_t row) {
        if (params.is_float) return body(params, static_cast<const float *>(call->inputs[0]) + row * params.width, row);
        body(params, static_cast<const int32_t *>(call->inputs[0]) + row * params.width, row);
    });
    return 0;
}

template <typename T> bool is_below(T a, T b) {
    return a < b || (b != b && a == a);
}

}  // namespace

SDRT_EXPORT int sdrt_extreme(const sdrt_call * call) {
    return for_each_row(call, [&](const ordering_params & params, const auto * x, int64_t row) {
        int32_t best = 0;
        for (int32_t i = 1; i < params.width && x[best] == x[best]; i++) {
            if (x[i] != x[i] || (params.largest_first ? x[i] > x[best] : x[i] < x[best])) best = i;
        }
        const void * result = params.gives_position ? static_cast<const void *>(&best) : x + best;
        memcpy(static_cast<int32_t *>(call->outputs[0]) + row, result, 4);
    });
}

// The workspace holds a row's positions for each thread.
SDRT_EXPORT int sdrt_argsort(const sdrt_call * call) {
    return for_each_row(call, [&](const ordering_params & params, const auto * x, int64_t row) {
        const auto comes_first = [&](int32_t i, int32_t j) {
            if (is_below(x[i], x[j])) return !params.largest_first;
            return is_below(x[j], x[i]) ? !!params.largest_first : i < j;
        };
        int32_t * order = static_cast<int32_t *>(call->workspace) + call->thread * params.width;
        std::iota(order, order + params.width, 0);
        std::nth_element(order, order + params.out_width - 1, order + params.width, comes_first);
        std::sort(order, order + params.out_width, comes_first);
        std::copy_n(order, params.out_width, static_cast<int32_t *>(call->outputs[0]) + row * params.out_width);
    });
}

SDRT_EXPORT int sdrt_integer_cumsum(const sdrt_call * call) {
    return for_each_row(call, [&](const ordering_params & params, const void * x, int64_t row) {
        const auto * values = static_cast<const uint32_t *>(x);  // which wrap around
        std::partial_sum(values, values + params.width, static_cast<uint32_t *>(call->outputs[0]) + row * params.width);
    });
}
