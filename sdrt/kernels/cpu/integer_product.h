// The register tile of the INT8 product. It sums in 32 bits from the first multiplication, so nothing saturates.
#pragma once

#include "product.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

// A word holds the operands of one lane's instruction: four bytes with VNNI, and otherwise two 16-bit values.
// VNNI takes one operand unsigned, so activations are raised by 128 and the excess is taken off afterwards.
#if defined(__AVX512VNNI__)
using word_part                  = int8_t;
constexpr int activation_offset = 128;
#else
using word_part                  = int16_t;
constexpr int activation_offset = 0;
#endif
constexpr int64_t per_word = 4 / sizeof(word_part);

SDRT_INLINE ints multiply_add(ints sum, ints x, ints w) {
#if defined(__AVX512VNNI__)
    return ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(x), __m512i(w)));
#elif defined(__AVX512BW__)
    return sum + ints(_mm512_madd_epi16(__m512i(x), __m512i(w)));
#elif defined(__AVX2__)
    return sum + ints(_mm256_madd_epi16(__m256i(x), __m256i(w)));
#elif defined(__SSE2__)
    return sum + ints(_mm_madd_epi16(__m128i(x), __m128i(w)));
#else
    return sum + (x << 16 >> 16) * (w << 16 >> 16) + (x >> 16) * (w >> 16);
#endif
}

// `count` codes as words, with zeros up to `words`.
SDRT_INLINE void to_words(const int8_t * codes, int64_t count, int offset, int64_t words, word_part * out) {
    for (int64_t i = 0; i < count; i++) out[i] = word_part(codes[i] + offset);
    std::fill(out + count, out + words * per_word, 0);
}

// sums[r][0..panel_width) += rows[r][0..words) . panel, where rows are `Stride` words apart.
template <int64_t Stride, int Count = tile_rows>
void multiply_words(const int32_t * rows, int64_t count, const int32_t * panel, int64_t words, int32_t * sums) {
    for (; count >= Count; count -= Count, rows += Count * Stride, sums += Count * panel_width) {
        ints tile[Count][2];
        memcpy(tile, sums, sizeof tile);
        for (int64_t k = 0; k < words; k++) {
            const ints * weights = reinterpret_cast<const ints *>(panel + k * panel_width);
#pragma GCC unroll 16
            for (int r = 0; r < Count; r++) {
                const ints x = rows[r * Stride + k] - ints{};
                tile[r][0]   = multiply_add(tile[r][0], x, weights[0]);
                tile[r][1]   = multiply_add(tile[r][1], x, weights[1]);
            }
        }
        memcpy(sums, tile, sizeof tile);
    }
    if constexpr (Count > 1) multiply_words<Stride, Count / 2>(rows, count, panel, words, sums);
}
