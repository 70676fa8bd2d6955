// The INT8 GEMM microkernel. It sums in 32 bits from the first multiplication, so nothing saturates.
#pragma once

#include "gemm.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

// A 32-bit word holds the operands of one lane's instruction: four bytes with VNNI or Arm's sdot,
// and otherwise two 16-bit values. VNNI takes one operand unsigned, so activations are raised by 128
// and the excess is taken off afterwards.
#if defined(__AVX512VNNI__)
using word_part                 = int8_t;
constexpr int activation_offset = 128;
#elif defined(__ARM_FEATURE_DOTPROD)
using word_part                 = int8_t;
constexpr int activation_offset = 0;
#else
using word_part                 = int16_t;
constexpr int activation_offset = 0;
#endif
constexpr int64_t codes_per_word = 4 / sizeof(word_part);

// Multiplies 16-bit values, and adds neighbours into 32 bits.
SDRT_INLINE ints dot_shorts(ints x, ints w) {
#if defined(__AVX512BW__)
    return ints(_mm512_madd_epi16(__m512i(x), __m512i(w)));
#elif defined(__AVX2__)
    return ints(_mm256_madd_epi16(__m256i(x), __m256i(w)));
#elif defined(__SSE2__)
    return ints(_mm_madd_epi16(__m128i(x), __m128i(w)));
#elif defined(__aarch64__)
    const int32x4_t low = vmull_s16(vget_low_s16(int16x8_t(x)), vget_low_s16(int16x8_t(w)));
    return ints(vpaddq_s32(low, vmull_high_s16(int16x8_t(x), int16x8_t(w))));
#else
    return (x << 16 >> 16) * (w << 16 >> 16) + (x >> 16) * (w >> 16);
#endif
}

// Adds to each lane of `sum` the dot product of that lane's words. With VNNI, the first is unsigned.
SDRT_INLINE ints dot_accumulate(ints sum, ints x, ints w) {
#if defined(__AVX512VNNI__)
    return ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(x), __m512i(w)));
#elif defined(__ARM_FEATURE_DOTPROD)
    return ints(vdotq_s32(int32x4_t(sum), int8x16_t(x), int8x16_t(w)));
#else
    return sum + dot_shorts(x, w);
#endif
}

// Adds rows[TileRows][words] . panel[words][panel_width] to a register tile, as far as Arm's i8mm can, which multiplies
// two rows by two columns over two words. Returns how many words that took care of.
template <int TileRows>
SDRT_INLINE int64_t add_in_pairs([[maybe_unused]] const int32_t * rows, [[maybe_unused]] int64_t stride,
                                 [[maybe_unused]] const int32_t * panel, [[maybe_unused]] int64_t words,
                                 [[maybe_unused]] ints (&tile)[TileRows][2]) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
    if constexpr (TileRows % 2 == 0) {
        int32x4_t squares[TileRows / 2][4] = {};
        for (int64_t k = 0; k + 2 <= words; k += 2) {
            int8x16_t columns[4];
            for (int half = 0; half < 2; half++) {
                const int32x4_t first  = vld1q_s32(panel + k * panel_width + half * lanes);
                const int32x4_t second = vld1q_s32(panel + (k + 1) * panel_width + half * lanes);
                columns[2 * half]      = int8x16_t(vzip1q_s32(first, second));
                columns[2 * half + 1]  = int8x16_t(vzip2q_s32(first, second));
            }
#pragma GCC unroll 8
            for (int pair = 0; pair < TileRows / 2; pair++) {
                const int32_t * upper = rows + 2 * pair * stride + k;
                const int8x16_t x     = int8x16_t(vcombine_s32(vld1_s32(upper), vld1_s32(upper + stride)));
                for (int i = 0; i < 4; i++) squares[pair][i] = vmmlaq_s32(squares[pair][i], x, columns[i]);
            }
        }
#pragma GCC unroll 8
        for (int pair = 0; pair < TileRows / 2; pair++) {
            for (int half = 0; half < 2; half++) {
                const int64x2_t left  = int64x2_t(squares[pair][2 * half]);
                const int64x2_t right = int64x2_t(squares[pair][2 * half + 1]);
                tile[2 * pair][half] += ints(vzip1q_s64(left, right));
                tile[2 * pair + 1][half] += ints(vzip2q_s64(left, right));
            }
        }
        return words / 2 * 2;
    }
#endif
    return 0;
}

// Packs `count` codes, each plus `offset`, into `words` words. The last is padded with zeros.
SDRT_INLINE void pack_words(const int8_t * codes, int64_t count, int offset, int64_t words,
                            word_part * out) {
    for (int64_t i = 0; i < count; i++) out[i] = word_part(codes[i] + offset);
    std::fill(out + count, out + words * codes_per_word, 0);
}

// Computes sums[count][panel_width] += rows[count][words] . panel[words][panel_width], where rows
// are `Stride` words apart: in whole register tiles, and what is left in ever smaller ones.
template <int64_t Stride, int TileRows = tile_rows>
void gemm_int8(const int32_t * rows, int64_t count, const int32_t * panel, int64_t words,
               int32_t * sums) {
    while (count >= TileRows) {
        ints tile[TileRows][2];
        memcpy(tile, sums, sizeof tile);
        for (int64_t k = add_in_pairs(rows, Stride, panel, words, tile); k < words; k++) {
            const ints * weights = reinterpret_cast<const ints *>(panel + k * panel_width);
#pragma GCC unroll 16
            for (int row = 0; row < TileRows; row++) {
                const ints x = rows[row * Stride + k] - ints{};  // broadcast
                tile[row][0] = dot_accumulate(tile[row][0], x, weights[0]);
                tile[row][1] = dot_accumulate(tile[row][1], x, weights[1]);
            }
        }
        memcpy(sums, tile, sizeof tile);
        count -= TileRows;
        rows += TileRows * Stride;
        sums += TileRows * panel_width;
    }
    if constexpr (TileRows > 1) gemm_int8<Stride, TileRows / 2>(rows, count, panel, words, sums);
}
