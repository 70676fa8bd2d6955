// Reading values into lines, and turning 16 lines into half a step of a panel.
//
// Each instruction set gives the type `line_bits` and these:
//   load_line(x, index, count)          a line of BF16 from an operand, with zeros after its first `count` values
//   load_floats(x, index, count)        a vector of F32, likewise
//   load_bytes(from, count)             a line of codes, likewise
//   line_of_bytes(floats_at)            64 values rounded to unsigned bytes; floats_at(i) is a vector of them from i on
//   transpose(lines)                    16 by 16 words, in place
//   interleave_first_halves(even, odd)  a line whose words have a BF16 value of each of two lines
//   pairs_of(even, odd)                 a vector of such words, from two of F32
#pragma once

#if defined(__aarch64__)
#include "lines_neon.h"
#else
#include "lines_avx512.h"
#endif

SDRT_INLINE line_bits read_line(const void * from) {
    line_bits line;
    memcpy(&line, from, sizeof line);
    return line;
}

SDRT_INLINE void store_line(void * to, line_bits line) {
    memcpy(to, &line, sizeof line);
}

// Writes the transposed words of get_line(0) to get_line(15), as 16 lines that lie `stride` bytes apart.
template <typename GetLine> SDRT_INLINE void store_transposed(char * to, int64_t stride, GetLine get_line) {
    line_bits lines[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) lines[i] = get_line(i);
    transpose(lines);
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) store_line(to + i * stride, lines[i]);
}

// Fills one step of a panel, from each column's line.
template <typename GetLine> SDRT_INLINE void store_panel_step(char * step, GetLine get_line) {
    for (int half = 0; half < 2; half++) {
        store_transposed(step + half * line_bytes, panel_row_bytes, [&](int i) { return get_line(16 * half + i); });
    }
}
