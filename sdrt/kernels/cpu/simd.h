// The widest float vector of the instruction set that this file is compiled for, through the
// compiler's vector types.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "threads.h"

#if defined(__F16C__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(_WIN32)
#define SDRT_EXPORT extern "C" __declspec(dllexport)
#else
#define SDRT_EXPORT extern "C" __attribute__((visibility("default")))
#endif
#define SDRT_INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
constexpr int lanes = 16;
#elif defined(__AVX2__)
constexpr int lanes = 8;
#else
constexpr int lanes = 4;
#endif

// Vectors of `lanes` values.
typedef float    floats __attribute__((vector_size(4 * lanes)));
typedef int32_t  ints __attribute__((vector_size(4 * lanes)));
typedef uint16_t halves __attribute__((vector_size(2 * lanes)));

// Storage types of weights.
struct f16 {
    uint16_t bits;
};

struct bf16 {
    uint16_t bits;
};

// Adding this to a small float leaves it in the sum's low bits, rounded half to even.
constexpr float round_to_integer = 0x1.8p23f;

// Broadcasts x to every lane.
SDRT_INLINE floats splat(float x) {
    return x - floats{};
}

SDRT_INLINE floats load(const float * from) {
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

// Loads 16 bits into the low half of each lane.
SDRT_INLINE ints load_bits(const void * from) {
    halves x;
    memcpy(&x, from, sizeof x);
    return __builtin_convertvector(x, ints);
}

SDRT_INLINE floats load(const bf16 * from) {
    return floats(load_bits(from) << 16);
}

SDRT_INLINE floats load(const f16 * from) {
#if defined(__AVX512F__)
    const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i *>(from));
    return _mm512_maskz_cvtph_ps(0xffff, bits);
#elif defined(__F16C__)
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i *>(from));
    return _mm256_cvtph_ps(bits);
#elif defined(__aarch64__)
    return floats(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))));
#else
    const ints bits      = load_bits(from);
    const ints magnitude = (bits & 0x7fff) << 13;
    // Multiplying moves the exponent's bias and normalises subnormals in one go.
    const ints finite     = ints(floats(magnitude) * 0x1p112f);
    const ints inf_or_nan = magnitude | 0x7f800000;
    const ints widened    = magnitude >= 0x0f800000 ? inf_or_nan : finite;
    const ints sign       = (bits & 0x8000) << 16;
    return floats(widened | sign);
#endif
}

SDRT_INLINE void store(float * to, floats x) {
    memcpy(to, &x, sizeof x);
}

// Loads the first `count` lanes and zeroes the rest. `count` may exceed the vector or be negative.
SDRT_INLINE floats load(const float * from, int64_t count) {
    if (count >= lanes) return load(from);
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps((1 << std::max<int64_t>(count, 0)) - 1, from);
#else
    float part[lanes] = {};
    for (int lane = 0; lane < count; lane++) part[lane] = from[lane];
    return load(part);
#endif
}

// Stores the first `count` lanes, likewise.
SDRT_INLINE void store(float * to, floats x, int64_t count) {
    if (count >= lanes) return store(to, x);
    float part[lanes];
    store(part, x);
    for (int lane = 0; lane < count; lane++) to[lane] = part[lane];
}

// Rounds to the nearest BF16, and stores the first `count` lanes.
SDRT_INLINE void store(bf16 * to, floats x, int64_t count) {
#if defined(__AVX512BF16__)
    const halves bits = halves(_mm512_cvtneps_pbh(x));
#else
    const ints   rounded = x == x ? (ints(x) + 0x7fff + (ints(x) >> 16 & 1)) >> 16 : ints{} + 0x7fc0;
    const halves bits    = __builtin_convertvector(rounded, halves);
#endif
    if (count >= lanes) memcpy(to, &bits, sizeof bits);
    for (int lane = 0; lane < count && count < lanes; lane++) to[lane].bits = bits[lane];
}

// An operand whose values are F32 or BF16.
struct activations {
    void * start;
    bool   is_bf16;

    int64_t      value_bytes() const { return is_bf16 ? 2 : 4; }
    const char * address(int64_t index) const { return static_cast<const char *>(start) + index * value_bytes(); }

    // Writes the first `count` lanes.
    SDRT_INLINE void write(int64_t index, floats x, int64_t count) const {
        if (is_bf16) return store(static_cast<bf16 *>(start) + index, x, count);
        store(static_cast<float *>(start) + index, x, count);
    }

    void write(int64_t index, const float * values, int64_t count) const {
        const activations to    = *this;  // which the stores then cannot be thought to change
        const int64_t     whole = count / lanes * lanes;
        for (int64_t i = 0; i < whole; i += lanes) to.write(index + i, load(values + i), lanes);
        if (whole < count) write(index + whole, load(values + whole, count - whole), count - whole);
    }
};

// Computes e^x within 2 ulp for x in [-87, 88], and the nearer end's value outside. NaN stays NaN.
// With x = n ln 2 + r, it is 2^n times the Taylor series of e^r.
SDRT_INLINE floats exp(floats x) {
    constexpr float log2_e   = 1.44269504f;
    constexpr float ln2_high = 0.693359375f;  // ln 2 = ln2_high - ln2_low
    constexpr float ln2_low  = 2.12194440e-4f;

    x = x < -87.0f ? splat(-87.0f) : x;
    x = x > 88.0f ? splat(88.0f) : x;
    const floats n_in_low_bits = x * log2_e + round_to_integer;
    const floats n             = n_in_low_bits - round_to_integer;
    const floats r             = x - n * ln2_high + n * ln2_low;

    floats series = splat(1.0f / 5040);
    for (float coefficient : { 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f }) {
        series = series * r + coefficient;
    }
    const floats two_to_n = floats(((ints(n_in_low_bits) & 0x1ff) + 127) << 23);
    return series * two_to_n;
}

SDRT_INLINE floats silu(floats x) {
    return x / (1.0f + exp(-x));
}

SDRT_INLINE float horizontal_sum(floats x) {
    float sum = 0;
    for (int lane = 0; lane < lanes; lane++) sum += x[lane];
    return sum;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}
