// Reading the blocks of ggml's quantised types. Each is seen as groups of 32 weights, and a weight is
// scale * code - minimum, with a scale and a minimum for its group.
#pragma once

#include "simd.h"

constexpr int64_t group_size = 32;

struct group_factors {
    float scale;
    float minimum;
};

inline float widen(f16 half) {
#if defined(__F16C__)
    return _cvtsh_ss(half.bits);
#else
    const f16 halves[lanes] = { half };
    return load(halves)[0];
#endif
}

typedef uint8_t group_codes __attribute__((vector_size(group_size)));
typedef uint8_t half_group __attribute__((vector_size(group_size / 2)));

template <typename Codes = group_codes> SDRT_INLINE Codes load_codes(const void * from) {
    Codes codes;
    memcpy(&codes, from, sizeof codes);
    return codes;
}

SDRT_INLINE half_group half_of(group_codes codes, int half) {
    return load_codes<half_group>(reinterpret_cast<const half_group *>(&codes) + half);
}

// Spreads 16 bytes over a group: their low nibbles, and then their high ones.
SDRT_INLINE group_codes both_nibbles(const uint8_t * nibbles) {
#if defined(__AVX2__)
    const __m256i twice = _mm256_broadcastsi128_si256(__m128i(load_codes<half_group>(nibbles)));
    return group_codes(_mm256_srlv_epi64(twice, __m256i{ 0, 0, 4, 4 })) & 15;
#else
    const half_group parts[] = { load_codes<half_group>(nibbles), load_codes<half_group>(nibbles) >> 4 };
    return load_codes(parts) & 15;
#endif
}

// Gives 16 for each of 32 bits that is set, and 0 for the others.
SDRT_INLINE group_codes fifth_bits(const uint8_t * bits) {
    typedef uint64_t words __attribute__((vector_size(group_size)));
    constexpr uint64_t ones = 0x0101010101010101u;
#if defined(__AVX2__)
    const __m256i four     = _mm256_set1_epi32(load_codes<int32_t>(bits));
    const words   repeated = words(_mm256_shuffle_epi8(four, __m256i(words{ 0, 1, 2, 3 } * ones)));
#else
    const words repeated = words{ bits[0], bits[1], bits[2], bits[3] } * ones;
#endif
    return group_codes(group_codes(repeated & 0x8040201008040201u) != 0) & 16;
}

// Each type has `groups` in a block, and gives the `codes` of one, from 0 to
// `largest_code`. What a `multiplier` is not 1 for must be multiplied after `zero` is taken off.
template <int Groups, int LargestCode, int Zero> struct block_type {
    static constexpr int groups       = Groups;
    static constexpr int largest_code = LargestCode;
    static constexpr int zero         = Zero;  // the code that stands for it, if there is one

    int multiplier(int, int) const { return 1; }
};

struct q8_0 : block_type<1, 255, 128> {
    f16     scale;
    uint8_t bytes[32];  // signed

    group_codes   codes(int) const { return load_codes(bytes) ^ 128; }
    group_factors factors(int) const { return { widen(scale), zero * widen(scale) }; }
};

struct q4_0 : block_type<1, 15, 8> {
    f16     scale;
    uint8_t nibbles[16];

    group_codes   codes(int) const { return both_nibbles(nibbles); }
    group_factors factors(int) const { return { widen(scale), zero * widen(scale) }; }
};

struct q4_1 : block_type<1, 15, 0> {
    f16     scale;
    f16     offset;
    uint8_t nibbles[16];

    group_codes   codes(int) const { return both_nibbles(nibbles); }
    group_factors factors(int) const { return { widen(scale), -widen(offset) }; }
};

// The codes of Q5_0 and Q5_1.
struct five_bits {
    uint8_t high[4];
    uint8_t nibbles[16];

    group_codes codes() const { return both_nibbles(nibbles) | fifth_bits(high); }
};

struct q5_0 : block_type<1, 31, 16> {
    f16       scale;
    five_bits bits;

    group_codes   codes(int) const { return bits.codes(); }
    group_factors factors(int) const { return { widen(scale), zero * widen(scale) }; }
};

struct q5_1 : block_type<1, 31, 0> {
    f16       scale;
    f16       offset;
    five_bits bits;

    group_codes   codes(int) const { return bits.codes(); }
    group_factors factors(int) const { return { widen(scale), -widen(offset) }; }
};

// The start of Q4_K and Q5_K: six bits of scale and of minimum for each group, and the units of both.
struct k_factors {
    f16     scale_unit;
    f16     minimum_unit;
    uint8_t packed[12];

    group_factors of(int group) const {
        const uint8_t * at = packed + group % 4;
        const int scale    = group < 4 ? at[0] & 63 : (at[8] & 15) | at[0] >> 6 << 4;
        const int minimum  = group < 4 ? at[4] & 63 : at[8] >> 4 | at[4] >> 6 << 4;
        return { widen(scale_unit) * scale, widen(minimum_unit) * minimum };
    }
};

// Takes `count` bits from place `first` of 32 bytes, and puts them at place `to`. Processors shift no single bytes.
SDRT_INLINE group_codes bits_of(const uint8_t * bytes, int first, int count, int to) {
    typedef uint16_t pairs __attribute__((vector_size(group_size)));
    const pairs all = load_codes<pairs>(bytes);
    return group_codes(first > to ? all >> (first - to) : all << (to - first)) & uint8_t(((1 << count) - 1) << to);
}

// Two groups share 32 bytes, with a nibble each.
SDRT_INLINE group_codes k_nibbles(const uint8_t * nibbles, int group) {
    return bits_of(nibbles + group / 2 * 32, group % 2 * 4, 4, 0);
}

struct q4_K : block_type<8, 15, 0> {
    k_factors header;
    uint8_t   nibbles[128];

    group_codes   codes(int group) const { return k_nibbles(nibbles, group); }
    group_factors factors(int group) const { return header.of(group); }
};

struct q5_K : block_type<8, 31, 0> {
    k_factors header;
    uint8_t   high[32];
    uint8_t   nibbles[128];

    group_codes   codes(int group) const { return k_nibbles(nibbles, group) | bits_of(high, group, 1, 4); }
    group_factors factors(int group) const { return header.of(group); }
};

struct q6_K : block_type<8, 63, 32> {
    uint8_t nibbles[128];
    uint8_t high[64];
    int8_t  multipliers[16];  // one for each half of a group
    f16     scale;

    group_codes codes(int group) const {
        const int quarter = group % 4;
        return bits_of(nibbles + group / 4 * 64 + quarter % 2 * 32, quarter / 2 * 4, 4, 0) |
               bits_of(high + group / 4 * 32, 2 * quarter, 2, 4);
    }
    int           multiplier(int group, int half) const { return multipliers[2 * group + half]; }
    group_factors factors(int) const { return { widen(scale), 0 }; }
};

static_assert(sizeof(q8_0) == 34 && sizeof(q4_0) == 18 && sizeof(q4_1) == 20 && sizeof(q5_0) == 22);
static_assert(sizeof(q5_1) == 24 && sizeof(q4_K) == 144 && sizeof(q5_K) == 176 && sizeof(q6_K) == 210);
