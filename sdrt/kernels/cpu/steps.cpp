#include "steps.h"

#include <cmath>

namespace {

SDRT_INLINE floats sigmoid(floats x) {
    return 1.0f / (1.0f + exp(-x));
}

SDRT_INLINE floats magnitude(floats x) {
    return floats(ints(x) & 0x7fffffff);
}

SDRT_INLINE floats tanh(floats x) {
    return magnitude(x) < 0.04f ? x - x * x * x / 3.0f : 2.0f * sigmoid(2.0f * x) - 1.0f;  // which loses digits near 0
}

// By Abramowitz and Stegun's formula 7.1.26 for erfc, within 1.5e-7.
SDRT_INLINE floats gelu(floats x) {
    const floats z = magnitude(x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
    floats       series = splat(1.061405429f);
    for (float term : { -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f }) series = series * t + term;
    const floats tail = 0.5f * series * t * exp(-z * z);
    return x * (x < 0 ? tail : 1.0f - tail);
}

const float * read(const step & s, const float * input, int64_t row, int64_t column, int64_t count, float * out) {
    int64_t at = s.offset + column * s.column_stride;
    for (const auto & [below, size, stride] : s.terms) {
        if (stride) at += (size ? row / below % size : row / below) * stride;
    }
    const bool    row_inside = row >= s.first_row && row < s.last_row;
    const int64_t first      = std::clamp<int64_t>(s.first_column - column, 0, count);
    const int64_t last       = row_inside ? std::clamp<int64_t>(s.last_column - column, first, count) : first;
    if (s.column_stride && first == 0 && last == count) return input + at;
    std::fill_n(out, count, s.column_stride ? 0.0f : input[at]);
    if (s.column_stride && last > first) std::copy(input + (at + first), input + (at + last), out + first);
    return out;
}

float sum_of(floats x) {
    float total = 0;
    for (int i = 0; i < lanes; i++) total += x[i];
    return total;
}

void normalise(const float * x, int64_t count, float eps, bool centre, float * out) {
    floats sums = {}, squares = {};
    for (int64_t i = 0; centre && i < count; i += lanes) sums += load(x + i, count - i);
    const float mean = sum_of(sums) / count;
    for (int64_t i = 0; i < count; i += lanes) store(out + i, load(x + i, count - i) - mean);
    for (int64_t i = 0; i < count; i += lanes) squares += load(out + i, count - i) * load(out + i, count - i);
    const float scale = 1 / std::sqrt(sum_of(squares) / count + eps);
    for (int64_t i = 0; i < count; i += lanes) store(out + i, load(out + i) * scale);
}

template <bool Interleaved> void turn(const float * x, const float * cos, const float * sin, int64_t pairs, float * out) {
    for (int64_t i = 0; i < pairs; i++) {
        const int64_t a = Interleaved ? 2 * i : i, b = Interleaved ? a + 1 : a + pairs;
        const float   first = x[a] * cos[i] - x[b] * sin[i], second = x[a] * sin[i] + x[b] * cos[i];
        out[a] = first, out[b] = second;
    }
}

void compute(const step & s, const float * const * values, int64_t count, float * out) {
    const float *a = values[s.operands[0]], *b = values[s.operands[1]];
    const float  p = s.numbers[0], q = s.numbers[1];

    const auto binary = [&](auto f) {
        for (int64_t i = 0; i < count; i += lanes) store(out + i, f(load(a + i, count - i), load(b + i, count - i)));
    };
    const auto unary = [&](auto f) {
        for (int64_t i = 0; i < count; i += lanes) store(out + i, f(load(a + i, count - i)));
    };
    const auto scalar = [&](auto f) { std::transform(a, a + count, out, f); };
    switch (s.kind) {
        case op::norm: return normalise(a, count, p, q, out);
        case op::rope: return (p ? turn<true> : turn<false>)(a, b, values[s.operands[2]], count / 2, out);
        case op::add: return binary([](floats x, floats y) { return x + y; });
        case op::subtract: return binary([](floats x, floats y) { return x - y; });
        case op::multiply: return binary([](floats x, floats y) { return x * y; });
        case op::divide: return binary([](floats x, floats y) { return x / y; });
        case op::affine: return unary([=](floats x) { return x * p + q; });
        case op::clip: return unary([=](floats x) { return x < p ? splat(p) : x > q ? splat(q) : x; });
        case op::leaky_relu: return unary([=](floats x) { return x < 0 ? x * p : x; });
        case op::relu: return unary([](floats x) { return x < 0 ? floats{} : x; });
        case op::abs: return unary([](floats x) { return magnitude(x); });
        case op::square: return unary([](floats x) { return x * x; });
        case op::tanh: return unary([](floats x) { return tanh(x); });
        case op::sigmoid: return unary([](floats x) { return sigmoid(x); });
        case op::silu: return unary([](floats x) { return silu(x); });
        case op::gelu: return unary([](floats x) { return gelu(x); });
        case op::gelu_tanh: return unary([](floats x) { return x * sigmoid(x * (1.5957691f + 0.071354816f * x * x)); });
        case op::quick_gelu: return unary([](floats x) { return x * sigmoid(1.702f * x); });
        case op::sqrt: return scalar([](float x) { return std::sqrt(x); });
        case op::rsqrt: return scalar([](float x) { return 1 / std::sqrt(x); });
        case op::exp: return scalar([](float x) { return std::exp(x); });
        case op::log: return scalar([](float x) { return std::log(x); });
        case op::sin: return scalar([](float x) { return std::sin(x); });
        case op::cos: return scalar([](float x) { return std::cos(x); });
        default: return scalar([](float x) { return x > 20 ? x : std::log1p(std::exp(x)); });
    }
}

}  // namespace

const float * run_steps(const program & code, void * const * inputs, const float * const * totals, int64_t row,
                        int64_t column, int64_t count, float * room, int64_t stride) {
    const float * values[max_steps];
    for (int64_t i = 0; i < code.count; i++, room += stride) {
        const step & s = code.steps()[i];
        if (s.kind == op::load) {
            values[i] = read(s, static_cast<const float *>(inputs[s.operands[0]]), row, column, count, room);
        } else if (s.kind == op::total) {
            values[i] = totals[s.operands[0]];
        } else {
            compute(s, values, count, room);
            values[i] = room;
        }
    }
    return values[code.result];
}
