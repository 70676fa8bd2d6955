// The widest float vector of the instruction set that this file is compiled for, through the compiler's vector types.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "sdrt_kernel.h"

#if defined(__F16C__)
#include <immintrin.h>
#endif

#define SDRT_EXPORT extern "C" __attribute__((visibility("default")))
#define SDRT_INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
constexpr int lanes = 16;
#elif defined(__AVX2__)
constexpr int lanes = 8;
#else
constexpr int lanes = 4;
#endif

typedef float    floats __attribute__((vector_size(4 * lanes)));
typedef int32_t  ints __attribute__((vector_size(4 * lanes)));
typedef uint16_t halves __attribute__((vector_size(2 * lanes)));

// Storage types of weights.
struct f16 { uint16_t bits; };
struct bf16 { uint16_t bits; };

SDRT_INLINE floats splat(float x) {
    return x - floats{};
}

SDRT_INLINE floats load(const float * from) {
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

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
    return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i *>(from)));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(from)));
#else
    // Multiplying moves the exponent's bias and normalises subnormals in one go.
    const ints bits = load_bits(from), size = (bits & 0x7fff) << 13;
    const ints wide = size >= 0x0f800000 ? size | 0x7f800000 : ints(floats(size) * 0x1p112f);
    return floats(wide | (bits & 0x8000) << 16);
#endif
}

SDRT_INLINE void store(float * to, floats x) {
    memcpy(to, &x, sizeof x);
}

// The first `count` lanes only, where `count` may exceed the vector or be negative.
SDRT_INLINE floats load(const float * from, int64_t count) {
    if (count >= lanes) return load(from);
    float part[lanes] = {};
    for (int i = 0; i < count; i++) part[i] = from[i];
    return load(part);
}

SDRT_INLINE void store(float * to, floats x, int64_t count) {
    if (count >= lanes) return store(to, x);
    float part[lanes];
    store(part, x);
    for (int i = 0; i < count; i++) to[i] = part[i];
}

// e^x within 2 ulp for x in [-87, 88], and the nearer end's value outside. NaN stays NaN.
SDRT_INLINE floats exp(floats x) {
    x = x < -87.0f ? splat(-87.0f) : x;
    x = x > 88.0f ? splat(88.0f) : x;
    const floats shifted = x * 1.44269504f + 0x1.8p23f;  // the sum's low bits hold the rounded power of two
    const floats power   = shifted - 0x1.8p23f;
    const floats r       = x - power * 0.693359375f + power * 2.12194440e-4f;
    floats       series  = splat(1.0f / 5040);
    for (float term : { 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f }) series = series * r + term;
    return series * floats(((ints(shifted) & 0x1ff) + 127) << 23);
}

SDRT_INLINE floats silu(floats x) {
    return x / (1.0f + exp(-x));
}

constexpr int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

// This thread's even share of `count` items.
struct share {
    int64_t begin, end;

    share(const sdrt_call * call, int64_t count) :
        begin(count * call->thread / call->threads), end(count * (call->thread + 1) / call->threads) {}
};

// Runs body(i) for each i below `count`, each thread taking the next as it comes free, and waits for all of them.
// `counter` is workspace that nothing else uses meanwhile.
template <typename Body> void parallel_for(const sdrt_call * call, int64_t * counter, int64_t count, Body body) {
    if (call->thread == 0) *counter = call->threads;
    call->barrier(call);
    for (int64_t i = call->thread; i < count; i = __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)) body(i);
    call->barrier(call);
}
