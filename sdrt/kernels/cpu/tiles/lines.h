// Reading values into lines of BF16, and turning 16 lines into half a step of a panel.
#pragma once

#include "tiles.h"

// Marks the first `count` of up to 32 lanes. `count` may exceed them or be negative.
SDRT_INLINE uint32_t first_lanes(int64_t count) {
    return uint32_t((uint64_t(1) << std::clamp<int64_t>(count, 0, 32)) - 1);
}

SDRT_INLINE __m512i line_of(floats low, floats high) {
    return __m512i(_mm512_cvtne2ps_pbh(high, low));
}

// Reads a line from an operand, of which only `count` values are there. The rest are zeros.
SDRT_INLINE __m512i load_line(activations x, int64_t index, int64_t count) {
    const uint32_t present = first_lanes(count);
    if (x.is_bf16) return _mm512_maskz_loadu_epi16(present, static_cast<const bf16 *>(x.start) + index);
    const float * from = static_cast<const float *>(x.start) + index;
    return line_of(_mm512_maskz_loadu_ps(present, from), _mm512_maskz_loadu_ps(present >> 16, from + lanes));
}

// Reads a vector likewise, as F32.
SDRT_INLINE floats load_floats(activations x, int64_t index, int64_t count) {
    if (!x.is_bf16) return _mm512_maskz_loadu_ps(first_lanes(count), x.address(index));
    const __m256i bits = _mm256_maskz_loadu_epi16(first_lanes(count), x.address(index));
    return floats(ints(_mm512_maskz_cvtepu16_epi32(-1, bits)) << 16);
}

// Transposes 16 by 16 words.
SDRT_INLINE void transpose(__m512i (&lines)[16]) {
    __m512i other[16];
#pragma GCC unroll 8
    for (int i = 0; i < 16; i += 2) {
        other[i]     = _mm512_maskz_unpacklo_epi32(-1, lines[i], lines[i + 1]);
        other[i + 1] = _mm512_maskz_unpackhi_epi32(-1, lines[i], lines[i + 1]);
    }
#pragma GCC unroll 8
    for (int pair = 0; pair < 8; pair++) {
        const int from = pair / 2 * 4 + pair % 2;
        lines[2 * pair]     = _mm512_maskz_unpacklo_epi64(-1, other[from], other[from + 2]);
        lines[2 * pair + 1] = _mm512_maskz_unpackhi_epi64(-1, other[from], other[from + 2]);
    }
#pragma GCC unroll 8
    for (int pair = 0; pair < 8; pair++) {
        const int i  = pair / 4 * 8 + pair % 4;
        other[i]     = _mm512_maskz_shuffle_i32x4(-1, lines[i], lines[i + 4], 0x88);
        other[i + 4] = _mm512_maskz_shuffle_i32x4(-1, lines[i], lines[i + 4], 0xdd);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        lines[i]     = _mm512_maskz_shuffle_i32x4(-1, other[i], other[i + 8], 0x88);
        lines[i + 8] = _mm512_maskz_shuffle_i32x4(-1, other[i], other[i + 8], 0xdd);
    }
}

// Writes the transposed words of line_at(0) to line_at(15), as 16 lines that lie `stride` bytes apart.
template <typename LineAt> SDRT_INLINE void store_transposed(char * to, int64_t stride, LineAt line_at) {
    __m512i lines[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) lines[i] = line_at(i);
    transpose(lines);
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) _mm512_storeu_si512(to + i * stride, lines[i]);
}

// Fills one step of a panel, from each column's line.
template <typename LineAt> SDRT_INLINE void store_panel_step(char * step, LineAt line_at) {
    for (int half = 0; half < 2; half++) {
        store_transposed(step + half * line_bytes, panel_row_bytes, [&](int i) { return line_at(lanes * half + i); });
    }
}
