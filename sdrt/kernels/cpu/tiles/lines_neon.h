// The functions that lines.h describes, where a line is four vectors of NEON.
#pragma once

#include "tiles.h"

struct line_bits {
    uint32x4_t quarters[4];
};

SDRT_INLINE line_bits load_bytes(const int8_t * from, int64_t count) {
    line_bits line = {};
    memcpy(&line, from, std::min(count, line_bytes));
    return line;
}

SDRT_INLINE floats load_floats(activations x, int64_t index, int64_t count) {
    if (!x.is_bf16) return load(static_cast<const float *>(x.start) + index, count);
    const bf16 * from = static_cast<const bf16 *>(x.start) + index;
    if (count >= lanes) return load(from);
    bf16 part[lanes] = {};
    for (int lane = 0; lane < count; lane++) part[lane] = from[lane];
    return load(part);
}

SDRT_INLINE uint16x8_t rounded_to_bf16(floats low, floats high) {
    return uint16x8_t(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
}

SDRT_INLINE line_bits load_line(activations x, int64_t index, int64_t count) {
    line_bits line = {};
    if (x.is_bf16 && count >= line_values<bf16>) {
        memcpy(&line, x.address(index), sizeof line);
        return line;
    }
    for (int i = 0; i < 4 && count > 0; i++, index += 2 * lanes, count -= 2 * lanes) {
        const floats low = load_floats(x, index, count);
        line.quarters[i] = uint32x4_t(rounded_to_bf16(low, load_floats(x, index + lanes, count - lanes)));
    }
    return line;
}

SDRT_INLINE void transpose(line_bits (&lines)[16]) {
    line_bits other[16];
    for (int square = 0; square < 16; square++) {  // of four by four words
        const line_bits * from    = lines + square / 4 * 4;
        const int         quarter = square % 4;
        const uint32x4x2_t even   = vzipq_u32(from[0].quarters[quarter], from[2].quarters[quarter]);
        const uint32x4x2_t odd    = vzipq_u32(from[1].quarters[quarter], from[3].quarters[quarter]);
        for (int i = 0; i < 4; i++) {
            other[4 * quarter + i].quarters[square / 4] = vzipq_u32(even.val[i / 2], odd.val[i / 2]).val[i % 2];
        }
    }
    std::copy_n(other, 16, lines);
}

SDRT_INLINE line_bits interleave_first_halves(line_bits even, line_bits odd) {
    line_bits line;
    for (int i = 0; i < 4; i++) {
        const uint16x8x2_t both = vzipq_u16(uint16x8_t(even.quarters[i / 2]), uint16x8_t(odd.quarters[i / 2]));
        line.quarters[i]        = uint32x4_t(both.val[i % 2]);
    }
    return line;
}

SDRT_INLINE ints pairs_of(floats even, floats odd) {
    return ints(rounded_to_bf16(vzip1q_f32(even, odd), vzip2q_f32(even, odd)));
}

template <typename FloatsAt> SDRT_INLINE line_bits line_of_bytes(FloatsAt floats_at) {
    const auto eight_at = [&](int first) {
        const int16x4_t low = vqmovn_s32(vcvtnq_s32_f32(floats_at(first)));
        return vqmovun_s16(vqmovn_high_s32(low, vcvtnq_s32_f32(floats_at(first + lanes))));
    };
    line_bits line;
    for (int i = 0; i < 4; i++) line.quarters[i] = uint32x4_t(vcombine_u8(eight_at(16 * i), eight_at(16 * i + 8)));
    return line;
}
