// The dot product of one row of ggml's blocks with one of quantised activations. For a few rows this
// beats unpacking the weights, since the time goes to reading them. It needs AVX2.
#pragma once

#include "gemm_gguf.h"

#if defined(__AVX2__)

constexpr int64_t least_unpacked_rows = 8;  // from here on, gemm_gguf.h is quicker
constexpr int64_t read_ahead_bytes    = 2048;

// Returns eight values whose sum is that of one group's codes times x's.
template <typename Block> SDRT_INLINE __m256 group_products(const Block & block, int group, const int8_t * x_codes) {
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

struct eight_factors {
    __m256 scales;
    __m256 minimums;
};

// Unpacks the scales or the minimums of Q4_K and Q5_K. See k_factors::of.
SDRT_INLINE __m256 six_bit_factors(const uint8_t * first_four, uint32_t low_nibbles) {
    const uint32_t bits      = load_codes<uint32_t>(first_four);
    const uint64_t last_four = (low_nibbles & 0x0f0f0f0f) | (bits >> 2 & 0x30303030);
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((bits & 0x3f3f3f3f) | last_four << 32)));
}

template <typename Block> SDRT_INLINE eight_factors factors_of_eight(const Block * blocks) {
    if constexpr (std::is_same_v<Block, q6_K>) {
        return { _mm256_set1_ps(widen(blocks->scale)), _mm256_setzero_ps() };
    } else if constexpr (Block::groups == 8) {
        const k_factors & header  = blocks->header;
        const uint32_t    nibbles = load_codes<uint32_t>(header.packed + 8);
        return { widen(header.scale_unit) * six_bit_factors(header.packed, nibbles),
                 widen(header.minimum_unit) * six_bit_factors(header.packed + 4, nibbles >> 4) };
    } else {
        const auto gather = [&](auto field) {
            const auto at = [&](int i) { return (blocks[i].*field).bits; };
            return _mm256_cvtph_ps(_mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)));
        };
        const __m256 scales = gather(&Block::scale);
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

    __m256  totals[2] = {};
    int64_t first     = 0;
    for (; first + 8 <= x.groups; first += 8, blocks += 8 / Block::groups) {
        const char * ahead = reinterpret_cast<const char *>(blocks) + read_ahead_bytes;
        for (int i = 0; i < eight_bytes; i += 64) __builtin_prefetch(ahead + i);
        const eight_factors factors = factors_of_eight(blocks);
        if (has_minimum) totals[1] -= factors.minimums * _mm256_loadu_ps(sums + first);

        float both_scales[8];
        _mm256_storeu_ps(both_scales, factors.scales * _mm256_loadu_ps(scales + first));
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
    const __m256 total = totals[0] + totals[1];
    const __m128 four  = _mm256_castps256_ps128(total) + _mm256_extractf128_ps(total, 1);
    return (four[0] + four[2]) + (four[1] + four[3]) + rest;
}

#else

constexpr int64_t least_unpacked_rows = 0;

template <typename Block> float dot_product(const Block *, const quantised_rows &, int64_t);

#endif
