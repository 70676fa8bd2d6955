// The dot product of one row of ggml's blocks with one of quantised activations. For a few rows this
// beats unpacking the weights, since the time goes to reading them. It needs AVX2, or Arm's sdot.
#pragma once

#include "gemm_gguf.h"

#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)

constexpr int64_t least_unpacked_rows = 8;  // from here on, gemm_gguf.h is quicker
constexpr int64_t read_ahead_bytes    = 2048;

typedef float   eight_floats __attribute__((vector_size(32)));
typedef float   eight_in_memory __attribute__((vector_size(32), aligned(4), may_alias));
typedef int16_t eight_halves __attribute__((vector_size(16)));

SDRT_INLINE eight_floats load_eight(const float * from) {
    return *reinterpret_cast<const eight_in_memory *>(from);
}

#if defined(__AVX2__)

using partial_sums = eight_floats;

// Returns values whose sum is that of one group's codes times x's.
template <typename Block>
SDRT_INLINE partial_sums group_products(const Block & block, int group, const int8_t * x_codes) {
    const __m256i x           = _mm256_loadu_si256(reinterpret_cast<const __m256i *>(x_codes));
    __m256i       multipliers = _mm256_set1_epi16(1);
    __m256i       pairs;
    if constexpr (std::is_same_v<Block, q8_0>) {  // its unsigned codes would overflow 16 bits, so x takes the signs
        const __m256i weights = __m256i(load_codes<group_codes>(block.bytes));
        pairs                 = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights));
    } else {
        pairs = _mm256_maddubs_epi16(__m256i(block.codes(group)), x);
    }
    if constexpr (std::is_same_v<Block, q6_K>) {
        const half_group of_pair = half_group(__m128i{ 0, 0x0101010101010101 }) + uint8_t(2 * group);
        const __m128i    all     = __m128i(load_codes<half_group>(block.multipliers));
        multipliers              = _mm256_cvtepi8_epi16(_mm_shuffle_epi8(all, __m128i(of_pair)));
        pairs = _mm256_sub_epi16(pairs, _mm256_maddubs_epi16(_mm256_set1_epi8(Block::zero), x));
    }
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, multipliers));
}

SDRT_INLINE eight_floats widen_bytes(uint64_t bytes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes)));
}

SDRT_INLINE eight_floats widen(eight_halves bits) {
    return _mm256_cvtph_ps(__m128i(bits));
}

SDRT_INLINE partial_sums partly_summed(eight_floats x) {
    return x;
}

SDRT_INLINE float total_of(partial_sums x) {
    const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

#else

using partial_sums = floats;

template <typename Block>
SDRT_INLINE partial_sums group_products(const Block & block, int group, const int8_t * x_codes) {
    int32x4_t sums = {};
    for (int half = 0; half < 2; half++) {
        const int8x16_t x     = vld1q_s8(x_codes + 16 * half);
        const int8x16_t codes = int8x16_t(half_of(block.codes(group), half));
        if constexpr (std::is_same_v<Block, q8_0>) {
            sums = vdotq_s32(sums, load_codes<int8x16_t>(block.bytes + 16 * half), x);
        } else if constexpr (std::is_same_v<Block, q6_K>) {
            sums += vdotq_s32(int32x4_t{}, codes - int8_t(Block::zero), x) * block.multiplier(group, half);
        } else {
            sums = vdotq_s32(sums, codes, x);
        }
    }
    return vcvtq_f32_s32(sums);
}

SDRT_INLINE eight_floats joined(floats low, floats high) {
    const floats both[] = { low, high };
    return load_codes<eight_floats>(both);
}

SDRT_INLINE eight_floats widen_bytes(uint64_t bytes) {
    const uint16x8_t wide = vmovl_u8(vcreate_u8(bytes));
    return joined(vcvtq_f32_u32(vmovl_u16(vget_low_u16(wide))), vcvtq_f32_u32(vmovl_high_u16(wide)));
}

SDRT_INLINE eight_floats widen(eight_halves bits) {
    return joined(vcvt_f32_f16(vget_low_f16(float16x8_t(bits))), vcvt_high_f32_f16(float16x8_t(bits)));
}

SDRT_INLINE partial_sums partly_summed(eight_floats x) {
    return load_codes<floats>(&x) + load_codes<floats>(reinterpret_cast<const floats *>(&x) + 1);
}

SDRT_INLINE float total_of(partial_sums x) {
    return vaddvq_f32(x);
}

#endif

struct eight_factors {
    eight_floats scales;
    eight_floats minimums;
};

// Unpacks the scales or the minimums of Q4_K and Q5_K. See k_factors::of.
SDRT_INLINE eight_floats six_bit_factors(const uint8_t * first_four, uint32_t low_nibbles) {
    const uint32_t bits      = load_codes<uint32_t>(first_four);
    const uint64_t last_four = (low_nibbles & 0x0f0f0f0f) | (bits >> 2 & 0x30303030);
    return widen_bytes((bits & 0x3f3f3f3f) | last_four << 32);
}

template <typename Block> SDRT_INLINE eight_factors factors_of_eight(const Block * blocks) {
    if constexpr (std::is_same_v<Block, q6_K>) {
        return { widen(blocks->scale) - eight_floats{}, eight_floats{} };
    } else if constexpr (Block::groups == 8) {
        const k_factors & header  = blocks->header;
        const uint32_t    nibbles = load_codes<uint32_t>(header.packed + 8);
        return { widen(header.scale_unit) * six_bit_factors(header.packed, nibbles),
                 widen(header.minimum_unit) * six_bit_factors(header.packed + 4, nibbles >> 4) };
    } else {
        const auto gather = [&](auto field) {
            const auto at = [&](int i) { return int16_t((blocks[i].*field).bits); };
            return widen(eight_halves{ at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7) });
        };
        const eight_floats scales = gather(&Block::scale);
        if constexpr (Block::zero == 0) return { scales, -gather(&Block::offset) };
        else return { scales, scales * float(Block::zero) };
    }
}

// `row` is that of x.
template <typename Block> float dot_product(const Block * blocks, const quantised_rows & x, int64_t row) {
    constexpr bool has_minimum = !std::is_same_v<Block, q8_0> && !std::is_same_v<Block, q6_K>;
    constexpr int  eight_bytes = 8 / Block::groups * sizeof(Block);

    const auto *  codes  = reinterpret_cast<const int8_t(*)[group_size]>(x.codes) + row * x.groups;
    const float * scales = x.scales + row * x.groups;
    const float * sums   = x.sums + row * x.groups;

    partial_sums totals[2] = {};
    int64_t      first     = 0;
    for (; first + 8 <= x.groups; first += 8, blocks += 8 / Block::groups) {
        const char * ahead = reinterpret_cast<const char *>(blocks) + read_ahead_bytes;
        for (int i = 0; i < eight_bytes; i += 64) __builtin_prefetch(ahead + i);
        const eight_factors factors = factors_of_eight(blocks);
        if (has_minimum) totals[1] -= partly_summed(factors.minimums * load_eight(sums + first));

        float both_scales[8];
        *reinterpret_cast<eight_in_memory *>(both_scales) = factors.scales * load_eight(scales + first);
        asm("" : "+m"(both_scales));  // a load broadcasts for nothing, and a shuffle does not
#pragma GCC unroll 8
        for (int group = 0; group < 8; group++) {
            totals[group % 2] += both_scales[group] * group_products(blocks[group / Block::groups],
                                                                     group % Block::groups, codes[first + group]);
        }
    }

    float rest = 0;
    for (; Block::groups == 1 && first < x.groups; first++, blocks++) {
        const group_factors factors = blocks->factors(0);
        totals[0] += factors.scale * scales[first] * group_products(*blocks, 0, codes[first]);
        if (has_minimum) rest -= factors.minimum * sums[first];
    }
    return total_of(totals[0] + totals[1]) + rest;
}

#else

constexpr int64_t least_unpacked_rows = 0;

template <typename Block> float dot_product(const Block *, const quantised_rows &, int64_t);

#endif
