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

// Sixteen codes, of which a group has two.
typedef uint8_t half_group __attribute__((vector_size(16)));

SDRT_INLINE half_group load_codes(const uint8_t * from) {
    half_group codes;
    memcpy(&codes, from, sizeof codes);
    return codes;
}

// Gives 16 for each bit of `bits` that is set, and 0 for the others.
SDRT_INLINE half_group fifth_bits(const uint8_t * bits) {
    const uint64_t   repeated[] = { bits[0] * 0x0101010101010101u, bits[1] * 0x0101010101010101u };
    const half_group masks      = { 1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128 };
    return half_group((load_codes(reinterpret_cast<const uint8_t *>(repeated)) & masks) != 0) & 16;
}

// Each type has `groups` in a block, and gives the `codes` of either half of one, from 0 to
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

    half_group    codes(int, int half) const { return load_codes(bytes + 16 * half) ^ 128; }
    group_factors factors(int) const { return { widen(scale), zero * widen(scale) }; }
};

struct q4_0 : block_type<1, 15, 8> {
    f16     scale;
    uint8_t nibbles[16];

    half_group    codes(int, int half) const { return load_codes(nibbles) >> 4 * half & 15; }
    group_factors factors(int) const { return { widen(scale), zero * widen(scale) }; }
};

struct q4_1 : block_type<1, 15, 0> {
    f16     scale;
    f16     offset;
    uint8_t nibbles[16];

    half_group    codes(int, int half) const { return load_codes(nibbles) >> 4 * half & 15; }
    group_factors factors(int) const { return { widen(scale), -widen(offset) }; }
};

// The codes of Q5_0 and Q5_1.
struct five_bits {
    uint8_t high[4];
    uint8_t nibbles[16];

    half_group codes(int half) const {
        return (load_codes(nibbles) >> 4 * half & 15) | fifth_bits(high + 2 * half);
    }
};

struct q5_0 : block_type<1, 31, 16> {
    f16       scale;
    five_bits bits;

    half_group    codes(int, int half) const { return bits.codes(half); }
    group_factors factors(int) const { return { widen(scale), zero * widen(scale) }; }
};

struct q5_1 : block_type<1, 31, 0> {
    f16       scale;
    f16       offset;
    five_bits bits;

    half_group    codes(int, int half) const { return bits.codes(half); }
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

// Two groups share 32 bytes, with a nibble each.
SDRT_INLINE half_group k_nibbles(const uint8_t * nibbles, int group, int half) {
    return load_codes(nibbles + group / 2 * 32 + 16 * half) >> group % 2 * 4 & 15;
}

struct q4_K : block_type<8, 15, 0> {
    k_factors header;
    uint8_t   nibbles[128];

    half_group    codes(int group, int half) const { return k_nibbles(nibbles, group, half); }
    group_factors factors(int group) const { return header.of(group); }
};

struct q5_K : block_type<8, 31, 0> {
    k_factors header;
    uint8_t   high[32];
    uint8_t   nibbles[128];

    half_group codes(int group, int half) const {
        return k_nibbles(nibbles, group, half) | (load_codes(high + 16 * half) >> group & 1) << 4;
    }
    group_factors factors(int group) const { return header.of(group); }
};

struct q6_K : block_type<8, 63, 32> {
    uint8_t nibbles[128];
    uint8_t high[64];
    int8_t  multipliers[16];  // one for each half of a group
    f16     scale;

    half_group codes(int group, int half) const {
        const int        quarter = group % 4;
        const half_group low  = load_codes(nibbles + group / 4 * 64 + quarter % 2 * 32 + 16 * half);
        const half_group pair = load_codes(high + group / 4 * 32 + 16 * half);
        return (low >> quarter / 2 * 4 & 15) | (pair >> 2 * quarter & 3) << 4;
    }
    int           multiplier(int group, int half) const { return multipliers[2 * group + half]; }
    group_factors factors(int) const { return { widen(scale), 0 }; }
};

static_assert(sizeof(q8_0) == 34 && sizeof(q4_0) == 18 && sizeof(q4_1) == 20 && sizeof(q5_0) == 22);
static_assert(sizeof(q5_1) == 24 && sizeof(q4_K) == 144 && sizeof(q5_K) == 176 && sizeof(q6_K) == 210);
