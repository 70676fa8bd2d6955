#include "interpreter.h"

#include <cmath>

namespace {

SDRT_INLINE floats sigmoid(floats x) {
    return 1.0f / (1.0f + exp(-x));
}

SDRT_INLINE floats magnitude(floats x) {
    return floats(ints(x) & 0x7fffffff);
}

// The form with the sigmoid loses digits near 0, so the Taylor series is used there.
SDRT_INLINE floats tanh(floats x) {
    return magnitude(x) < 0.04f ? x - x * x * x / 3.0f : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

// Computes exact GELU by Abramowitz and Stegun's formula 7.1.26 for erfc, within 1.5e-7.
SDRT_INLINE floats gelu(floats x) {
    const floats z = magnitude(x) * 0.70710678f;
    const floats t = 1.0f / (1.0f + 0.3275911f * z);

    floats series = splat(1.061405429f);
    for (float coefficient : { -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f }) {
        series = series * t + coefficient;
    }
    const floats tail = 0.5f * series * t * exp(-z * z);
    return x * (x < 0 ? tail : 1.0f - tail);
}

SDRT_INLINE floats gelu_tanh(floats x) {
    return x * sigmoid(x * (1.5957691f + 0.071354816f * x * x));
}

// Runs a load. Returns a pointer into `input` where all the values lie there, and else fills `out`.
const float * run_load(const instruction & load, const float * input, int64_t row, int64_t column,
                       int64_t count, float * out) {
    const int64_t index = load.index(row, column);

    // The part of the chunk that is inside the load's rows and columns.
    const bool    row_inside = row >= load.row_begin && row < load.row_end;
    const int64_t begin      = std::clamp<int64_t>(load.column_begin - column, 0, count);
    const int64_t end =
        row_inside ? std::clamp<int64_t>(load.column_end - column, begin, count) : begin;
    if (load.column_stride && begin == 0 && end == count) return input + index;

    std::fill_n(out, count, load.column_stride ? 0.0f : input[index]);
    if (load.column_stride && end > begin) {
        std::copy(input + (index + begin), input + (index + end), out + begin);
    }
    return out;
}

// Computes the layer norm of a row, or without `centre` its RMS norm, with no weight or bias.
void normalise(const float * x, int64_t count, float eps, bool centre, float * out) {
    floats sums = {};
    if (centre) {
        for (int64_t i = 0; i < count; i += lanes) sums += load(x + i, count - i);
    }
    const float mean = horizontal_sum(sums) / count;
    for (int64_t i = 0; i < count; i += lanes) store(out + i, load(x + i, count - i) - mean);

    floats squares = {};
    for (int64_t i = 0; i < count; i += lanes) {
        squares += load(out + i, count - i) * load(out + i, count - i);
    }
    const float scale = 1 / std::sqrt(horizontal_sum(squares) / count + eps);
    for (int64_t i = 0; i < count; i += lanes) store(out + i, load(out + i) * scale);
}

// Applies RoPE to one head. A pair is two neighbours, or else one value from each half.
template <bool Interleaved>
void rope(const float * x, const float * cos, const float * sin, int64_t pairs, float * out) {
    for (int64_t pair = 0; pair < pairs; pair++) {
        const int64_t first  = Interleaved ? 2 * pair : pair;
        const int64_t second = Interleaved ? first + 1 : first + pairs;

        const float first_rotated  = x[first] * cos[pair] - x[second] * sin[pair];
        const float second_rotated = x[first] * sin[pair] + x[second] * cos[pair];
        out[first]                 = first_rotated;
        out[second]                = second_rotated;
    }
}

// Runs an instruction that is no load or total. `values` has the results of the earlier ones.
void compute(const instruction & current, const float * const * values, int64_t count,
             float * out) {
    const float * a          = values[current.operands[0]];
    const float * b          = values[current.operands[1]];
    const float   attribute0 = current.attributes[0];
    const float   attribute1 = current.attributes[1];

    // Each of these maps a function over the chunk: the first two by vectors, the last by floats.
    const auto binary = [&](auto function) {
        for (int64_t i = 0; i < count; i += lanes) {
            store(out + i, function(load(a + i, count - i), load(b + i, count - i)));
        }
    };
    const auto unary = [&](auto function) {
        for (int64_t i = 0; i < count; i += lanes) store(out + i, function(load(a + i, count - i)));
    };
    const auto scalar = [&](auto function) { std::transform(a, a + count, out, function); };

    switch (current.op) {
        case opcode::norm: {
            const float eps    = attribute0;
            const bool  centre = attribute1;
            return normalise(a, count, eps, centre, out);
        }
        case opcode::rope: {
            const bool interleaved = attribute0;
            const auto rotate      = interleaved ? rope<true> : rope<false>;
            return rotate(a, b, values[current.operands[2]], count / 2, out);
        }
        case opcode::add: return binary([](floats x, floats y) { return x + y; });
        case opcode::subtract: return binary([](floats x, floats y) { return x - y; });
        case opcode::multiply: return binary([](floats x, floats y) { return x * y; });
        case opcode::divide: return binary([](floats x, floats y) { return x / y; });
        case opcode::affine:
            return unary([scale = attribute0, shift = attribute1](floats x) {
                return x * scale + shift;
            });
        case opcode::clip:
            return unary([low = attribute0, high = attribute1](floats x) {
                return x < low ? splat(low) : x > high ? splat(high) : x;
            });
        case opcode::leaky_relu:
            return unary([slope = attribute0](floats x) { return x < 0 ? x * slope : x; });
        case opcode::relu: return unary([](floats x) { return x < 0 ? floats{} : x; });
        case opcode::abs: return unary([](floats x) { return magnitude(x); });
        case opcode::square: return unary([](floats x) { return x * x; });
        case opcode::tanh: return unary([](floats x) { return tanh(x); });
        case opcode::sigmoid: return unary([](floats x) { return sigmoid(x); });
        case opcode::silu: return unary([](floats x) { return silu(x); });
        case opcode::gelu: return unary([](floats x) { return gelu(x); });
        case opcode::gelu_tanh: return unary([](floats x) { return gelu_tanh(x); });
        case opcode::quick_gelu: return unary([](floats x) { return x * sigmoid(1.702f * x); });
        case opcode::sqrt: return scalar([](float x) { return std::sqrt(x); });
        case opcode::rsqrt: return scalar([](float x) { return 1 / std::sqrt(x); });
        case opcode::exp: return scalar([](float x) { return std::exp(x); });
        case opcode::log: return scalar([](float x) { return std::log(x); });
        case opcode::sin: return scalar([](float x) { return std::sin(x); });
        case opcode::cos: return scalar([](float x) { return std::cos(x); });
        default:  // softplus
            return scalar([](float x) { return x > 20 ? x : std::log1p(std::exp(x)); });
    }
}

}  // namespace

const float * run_program(const program & code, void * const * inputs, const float * const * totals,
                          int64_t row, int64_t column, int64_t count, float * scratch,
                          int64_t stride) {
    const float * values[max_instructions];
    for (int64_t i = 0; i < code.length; i++) {
        const instruction & current = code.instructions()[i];
        if (current.op == opcode::load) {
            const auto * input = static_cast<const float *>(inputs[current.operands[0]]);
            values[i]          = run_load(current, input, row, column, count, scratch);
        } else if (current.op == opcode::total) {
            values[i] = totals[current.operands[0]];
        } else {
            compute(current, values, count, scratch);
            values[i] = scratch;
        }
        scratch += stride;
    }
    return values[code.result];
}
