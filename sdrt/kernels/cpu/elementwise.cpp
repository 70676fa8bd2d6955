// Comparisons, selection, rounding and integer arithmetic, with NumPy's results.
#include <cmath>
#include <type_traits>

#include "simd.h"

namespace {

// As OPERATIONS in graph/ops/elementwise.py.
enum class operation : int64_t {
    where, less, less_equal, equal, not_equal, maximum, minimum,
    add, subtract, multiply, floor_divide, remainder,
    round_to_even, error_function,
};

// The fields match the state in elementwise.py.
struct elementwise_params {
    operation which;
    int64_t   count;
    int64_t   is_float;
    int64_t   strides[3];  // of a, b and the condition: 0 for one value, and otherwise 1
};

// Writes formula(a, b, condition) for each element. An absent operand reads as a.
template <typename T, typename Formula> void map(const sdrt_call * call, Formula formula) {
    constexpr int64_t run = 4096;

    const auto   params    = *static_cast<const elementwise_params *>(call->state);
    const auto * a         = static_cast<const T *>(call->inputs[0]);
    const auto * b         = call->inputs[1] ? static_cast<const T *>(call->inputs[1]) : a;
    const auto * condition = static_cast<const int32_t *>(call->inputs[2]);
    using Result           = std::conditional_t<std::is_same_v<decltype(formula(T(), T(), 0)), float>, float, int32_t>;
    auto * out             = static_cast<Result *>(call->outputs[0]);
    parallel_for(call, ceil_div(params.count, run), [&](int64_t task) {
        for (int64_t i = task * run; i < std::min((task + 1) * run, params.count); i++) {
            const bool holds = condition && condition[i * params.strides[2]];
            out[i]           = Result(formula(a[i * params.strides[0]], b[i * params.strides[1]], holds));
        }
    });
}

// These work in 64 bits, where nothing overflows. Storing the result wraps it around.
int64_t floored_remainder(int64_t a, int64_t b) {
    return b ? (a % b + b) % b : 0;
}

int64_t floored_quotient(int64_t a, int64_t b) {
    return b ? (a - floored_remainder(a, b)) / b : 0;
}

template <typename T> void run(const sdrt_call * call, operation which) {
    switch (which) {
        case operation::where:
            return map<T>(call, [](T a, T b, bool holds) { return holds ? a : b; });
        case operation::less:
            return map<T>(call, [](T a, T b, bool) { return a < b; });
        case operation::less_equal:
            return map<T>(call, [](T a, T b, bool) { return a <= b; });
        case operation::equal:
            return map<T>(call, [](T a, T b, bool) { return a == b; });
        case operation::not_equal:
            return map<T>(call, [](T a, T b, bool) { return a != b; });
        case operation::maximum:
            return map<T>(call, [](T a, T b, bool) { return a > b || a != a ? a : b; });
        case operation::minimum:
            return map<T>(call, [](T a, T b, bool) { return a < b || a != a ? a : b; });
        case operation::add:
            return map<int32_t>(call, [](int64_t a, int64_t b, bool) { return a + b; });
        case operation::subtract:
            return map<int32_t>(call, [](int64_t a, int64_t b, bool) { return a - b; });
        case operation::multiply:
            return map<int32_t>(call, [](int64_t a, int64_t b, bool) { return a * b; });
        case operation::floor_divide:
            return map<int32_t>(call, [](int64_t a, int64_t b, bool) { return floored_quotient(a, b); });
        case operation::remainder:
            return map<int32_t>(call, [](int64_t a, int64_t b, bool) { return floored_remainder(a, b); });
        case operation::round_to_even:
            return map<float>(call, [](float a, float, bool) { return std::nearbyint(a); });
        case operation::error_function:
            return map<float>(call, [](float a, float, bool) { return std::erf(a); });
    }
}

}  // namespace

SDRT_EXPORT int sdrt_elementwise(const sdrt_call * call) {
    const auto & params = *static_cast<const elementwise_params *>(call->state);
    params.is_float ? run<float>(call, params.which) : run<int32_t>(call, params.which);
    return 0;
}
