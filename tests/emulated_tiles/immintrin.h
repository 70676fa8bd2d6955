// The AVX-512 and AMX intrinsics that sdrt uses, in plain C++, so that any processor can test the kernels for BF16.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

asm(".macro ldtilecfg configuration\n.endm");  // the tiles here are always whole
#define asm(...)  // no register could hold a vector; `asm volatile` stays

template <typename T, int Bytes = 64> struct vector_of {
    typedef T type __attribute__((vector_size(Bytes)));
};
template <typename T, int Bytes = 64> using vec = typename vector_of<T, Bytes>::type;

typedef vec<long long, 16> __m128i;
typedef vec<long long, 32> __m256i;
typedef vec<long long>     __m512i;
typedef vec<float>         __m512;
typedef vec<uint16_t>      __m512bh;

// Makes a vector of body(lane), with zeros where the mask has them.
template <typename T, int Bytes = 64, typename Body> vec<T, Bytes> each(uint64_t mask, Body body) {
    vec<T, Bytes> result;
    for (unsigned i = 0; i < Bytes / sizeof(T); i++) result[i] = mask >> i & 1 ? T(body(i)) : T(0);
    return result;
}

template <typename T, int Bytes = 64> vec<T, Bytes> masked_load(uint64_t mask, const void * from) {
    return each<T, Bytes>(mask, [&](int i) {
        T value;
        memcpy(&value, static_cast<const char *>(from) + i * sizeof value, sizeof value);
        return value;
    });
}

inline void * aligned(const void * address) {
    if (reinterpret_cast<uintptr_t>(address) % 64) __builtin_trap();
    return const_cast<void *>(address);
}

#define _mm256_loadu_si256(from)             __m256i(masked_load<int64_t, 32>(-1, from))
#define _mm512_loadu_si512(from)             __m512i(masked_load<int64_t>(-1, from))
#define _mm512_load_si512(from)              _mm512_loadu_si512(aligned(from))
#define _mm256_maskz_loadu_epi16(mask, from) __m256i(masked_load<int16_t, 32>(mask, from))
#define _mm512_maskz_loadu_epi16(mask, from) __m512i(masked_load<int16_t>(mask, from))
#define _mm512_maskz_loadu_epi8(mask, from)  __m512i(masked_load<int8_t>(mask, from))
#define _mm512_maskz_loadu_ps(mask, from)    masked_load<float>(mask, from)

inline void _mm512_storeu_si512(void * to, __m512i x) {
    memcpy(to, &x, sizeof x);
}

inline void _mm512_store_si512(void * to, __m512i x) {
    _mm512_storeu_si512(aligned(to), x);
}

// Moving lanes.

template <typename T> __m512i from_the_top(const vec<T> & values) {
    return __m512i(each<T>(-1, [&](int i) { return values[64 / sizeof(T) - 1 - i]; }));
}

template <typename T> __m512i permuted(uint64_t mask, __m512i order, __m512i x) {
    return __m512i(each<T>(mask, [&](int i) { return vec<T>(x)[vec<T>(order)[i] % (64 / sizeof(T))]; }));
}

template <typename T, int Half> __m512i unpacked(uint64_t mask, __m512i a, __m512i b) {
    constexpr int count = 16 / sizeof(T);  // in 128 bits
    return __m512i(each<T>(mask, [&](int i) {
        return vec<T>(i % 2 ? b : a)[i / count * count + Half * count / 2 + i % count / 2];
    }));
}

template <typename From, typename To> __m512i saturated(__m512i a, __m512i b) {
    constexpr int count = 16 / sizeof(From);
    return __m512i(each<To>(-1, [&](int i) {
        const From value = vec<From>(i / count % 2 ? b : a)[i / count / 2 * count + i % count];
        return std::clamp<From>(value, std::numeric_limits<To>::min(), std::numeric_limits<To>::max());
    }));
}

#define _mm512_set1_epi32(value)       __m512i(vec<int32_t>{} + (value))
#define _mm512_set_epi16(...)          from_the_top<int16_t>(vec<int16_t>{ __VA_ARGS__ })
#define _mm512_set_epi32(...)          from_the_top<int32_t>(vec<int32_t>{ __VA_ARGS__ })
#define _mm512_permutexvar_epi16(...)  permuted<uint16_t>(-1, __VA_ARGS__)
#define _mm512_maskz_permutexvar_epi32 permuted<uint32_t>
#define _mm512_maskz_unpacklo_epi32    unpacked<int32_t, 0>
#define _mm512_maskz_unpackhi_epi32    unpacked<int32_t, 1>
#define _mm512_maskz_unpacklo_epi64    unpacked<int64_t, 0>
#define _mm512_maskz_unpackhi_epi64    unpacked<int64_t, 1>
#define _mm512_packs_epi32             saturated<int32_t, int16_t>
#define _mm512_packus_epi16            saturated<int16_t, uint8_t>

inline __m512i _mm512_maskz_shuffle_i32x4(uint16_t mask, __m512i a, __m512i b, int choices) {
    return __m512i(each<int32_t>(mask, [&](int i) {
        return vec<int32_t>(i < 8 ? a : b)[4 * (choices >> i / 4 * 2 & 3) + i % 4];
    }));
}

// Conversions.

inline uint16_t to_bf16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40;
}

inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
    return each<uint16_t>(-1, [&](int i) { return to_bf16(i < 16 ? low[i] : high[i - 16]); });
}

inline vec<uint16_t, 32> _mm512_cvtneps_pbh(__m512 x) {
    return each<uint16_t, 32>(-1, [&](int i) { return to_bf16(x[i]); });
}

inline __m512 _mm512_maskz_cvtph_ps(uint16_t mask, __m256i x) {
    return each<float>(mask, [&](int i) { return vec<_Float16, 32>(x)[i]; });
}

inline float _cvtsh_ss(uint16_t bits) {
    return __builtin_bit_cast(_Float16, bits);
}

inline __m512i _mm512_maskz_cvtps_epi32(uint16_t mask, __m512 x) {
    return __m512i(each<int32_t>(mask, [&](int i) { return std::abs(x[i]) < 0x1p31f ? std::lrint(x[i]) : INT32_MIN; }));
}

inline __m512i _mm512_maskz_cvtepu8_epi32(uint16_t mask, __m128i x) {
    return __m512i(each<int32_t>(mask, [&](int i) { return vec<uint8_t, 16>(x)[i]; }));
}

inline __m512i _mm512_maskz_cvtepu16_epi32(uint16_t mask, __m256i x) {
    return __m512i(each<int32_t>(mask, [&](int i) { return vec<uint16_t, 32>(x)[i]; }));
}

// Arithmetic.

enum { _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8 };

inline __m512 _mm512_reduce_ps(__m512 x, int rounding) {
    if (rounding != (_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)) __builtin_trap();
    return each<float>(-1, [&](int i) { return std::isinf(x[i]) ? 0 : x[i] - std::floor(x[i]); });
}

inline __m512 _mm512_maskz_scalef_ps(uint16_t mask, __m512 x, __m512 power) {
    return each<float>(mask, [&](int i) { return x[i] * std::exp2(std::floor(power[i])); });
}

inline __m512 _mm512_maskz_max_ps(uint16_t mask, __m512 a, __m512 b) {
    return each<float>(mask, [&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}

inline uint16_t _mm512_cmpneq_ps_mask(__m512 a, __m512 b) {
    uint16_t mask = 0;
    for (int i = 0; i < 16; i++) mask |= (a[i] != b[i]) << i;
    return mask;
}

// Each lane of the result is the sum of the products of the lanes that it covers.
template <typename A, typename B, typename Sum> vec<Sum> dots(__m512i a, __m512i b) {
    constexpr int count = sizeof(Sum) / sizeof(A);
    return each<Sum>(-1, [&](int i) {
        int64_t sum = 0;
        for (int j = i * count; j < (i + 1) * count; j++) sum += vec<A>(a)[j] * vec<B>(b)[j];
        return std::clamp<int64_t>(sum, std::numeric_limits<Sum>::min(), std::numeric_limits<Sum>::max());
    });
}

#define _mm512_maddubs_epi16 dots<uint8_t, int8_t, int16_t>
#define _mm512_madd_epi16    dots<int16_t, int16_t, int32_t>

template <typename A> __m512i add_byte_dots(__m512i sums, __m512i a, __m512i b) {
    vec<int32_t> total = vec<int32_t>(sums);
    for (int shift = 0; shift < 32; shift += 8) {
        const vec<int32_t> left = vec<int32_t>(a) << shift >> 24;
        total += (std::is_signed_v<A> ? left : left & 255) * (vec<int32_t>(b) << shift >> 24);
    }
    return __m512i(total);
}

#define _mm512_dpbusd_epi32 add_byte_dots<uint8_t>

inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    const auto left = vec<uint32_t>(a), right = vec<uint32_t>(b);
    return sums + __m512(left >> 16 << 16) * __m512(right >> 16 << 16) + __m512(left << 16) * __m512(right << 16);
}

// AMX.

inline thread_local __m512i tile_file[8][16];

inline void _tile_loadd(int tile, const void * from, int64_t stride) {
    for (int row = 0; row < 16; row++)
        memcpy(&tile_file[tile][row], static_cast<const char *>(from) + row * stride, 64);
}

inline void _tile_stored(int tile, void * to, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy(static_cast<char *>(to) + row * stride, &tile_file[tile][row], 64);
}

inline __m512i add_bf16_dots(__m512i sums, __m512i a, __m512i b) {
    return __m512i(_mm512_dpbf16_ps(__m512(sums), __m512bh(a), __m512bh(b)));
}

template <auto AddDots> void tile_product(int sums, int rows, int columns) {
    __m512i (&tiles)[8][16] = tile_file;
    for (int row = 0; row < 16; row++) {
        for (int word = 0; word < 16; word++) {
            const __m512i left = _mm512_set1_epi32(vec<int32_t>(tiles[rows][row])[word]);
            tiles[sums][row]   = AddDots(tiles[sums][row], left, tiles[columns][word]);
        }
    }
}

#define _tile_stream_loadd _tile_loadd
#define _tile_zero(tile)   memset(tile_file[tile], 0, sizeof tile_file[tile])
#define _tile_release()    memset(tile_file, 0xff, sizeof tile_file)
#define _tile_dpbf16ps     tile_product<add_bf16_dots>
#define _tile_dpbssd       tile_product<add_byte_dots<int8_t>>
#define _tile_dpbusd       tile_product<add_byte_dots<uint8_t>>
