// The functions that lines.h describes, where a line is one vector of AVX-512.
#pragma once

#include "tiles.h"

using line_bits = __m512i;

// Marks the first `count` of up to 32 lanes. `count` may exceed them or be negative.
SDRT_INLINE uint32_t first_lanes(int64_t count) {
    return uint32_t((uint64_t(1) << std::clamp<int64_t>(count, 0, 32)) - 1);
}

SDRT_INLINE line_bits load_bytes(const int8_t * from, int64_t count) {
    return _mm512_maskz_loadu_epi8(count < line_bytes ? (uint64_t(1) << count) - 1 : -1, from);
}

SDRT_INLINE line_bits line_of(floats low, floats high) {
    return __m512i(_mm512_cvtne2ps_pbh(high, low));
}

SDRT_INLINE line_bits load_line(activations x, int64_t index, int64_t count) {
    const uint32_t present = first_lanes(count);
    if (x.is_bf16) return _mm512_maskz_loadu_epi16(present, static_cast<const bf16 *>(x.start) + index);
    const float * from = static_cast<const float *>(x.start) + index;
    return line_of(_mm512_maskz_loadu_ps(present, from), _mm512_maskz_loadu_ps(present >> 16, from + lanes));
}

SDRT_INLINE floats load_floats(activations x, int64_t index, int64_t count) {
    if (!x.is_bf16) return _mm512_maskz_loadu_ps(first_lanes(count), x.address(index));
    const __m256i bits = _mm256_maskz_loadu_epi16(first_lanes(count), x.address(index));
    return floats(ints(_mm512_maskz_cvtepu16_epi32(-1, bits)) << 16);
}

SDRT_INLINE void transpose(line_bits (&lines)[16]) {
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

// Makes each word hold a value of the line's first half, and then that of its second.
SDRT_INLINE line_bits interleaved(line_bits halves) {
    const __m512i order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,
                                           23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    return _mm512_permutexvar_epi16(order, halves);
}

SDRT_INLINE line_bits interleave_first_halves(line_bits even, line_bits odd) {
    return interleaved(_mm512_maskz_shuffle_i32x4(-1, even, odd, 0x44));
}

SDRT_INLINE ints pairs_of(floats even, floats odd) {
    return ints(interleaved(line_of(even, odd)));
}

template <typename FloatsAt> SDRT_INLINE line_bits line_of_bytes(FloatsAt floats_at) {
    __m512i codes[4];
    for (int i = 0; i < 4; i++) codes[i] = _mm512_maskz_cvtps_epi32(-1, floats_at(i * lanes));
    const __m512i mixed =
        _mm512_packus_epi16(_mm512_packs_epi32(codes[0], codes[1]), _mm512_packs_epi32(codes[2], codes[3]));
    return _mm512_maskz_permutexvar_epi32(
        -1, _mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0), mixed);
}
