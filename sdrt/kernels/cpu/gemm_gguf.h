// The GEMM microkernel for ggml's quantised weights. As in ggml, activations are rounded to 8 bits with
// a scale for each group of 32. A group's products are summed exactly as integers, and then scaled.
//
// Weights stay in their blocks. A piece of them at a time is unpacked into a panel of 32-bit words,
// each of which holds one lane's operands: four bytes where the processor can multiply those without
// saturating, and otherwise two 16-bit values.
#pragma once

#include <numeric>

#include "gemm_int8.h"
#include "gguf_blocks.h"
#include "int8_rows.h"

constexpr int64_t piece_groups = 16;  // a panel of this depth stays in L1

typedef int16_t shorts __attribute__((vector_size(4 * lanes)));
typedef int16_t wide_half_group __attribute__((vector_size(32)));

// Multiplies unsigned bytes by signed ones, and adds neighbours into 16 bits.
SDRT_INLINE shorts dot_bytes(ints codes, ints x) {
#if defined(__AVX512BW__)
    return shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(x)));
#elif defined(__AVX2__)
    return shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
#else
    const shorts low = (shorts(codes) & 255) * (shorts(x) << 8 >> 8);
    return low + (shorts(codes) >> 8 & 255) * (shorts(x) >> 8);
#endif
}

// Asks for memory to be brought into L2.
SDRT_INLINE void prefetch(const void * start, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char *>(start) + i, 0, 2);
}

// How a block type is multiplied on this processor.
template <typename Block> struct packing {
    static constexpr bool has_byte_dot = codes_per_word == 4;
    static constexpr bool in_bytes = !std::is_same_v<Block, q6_K> && (has_byte_dot || Block::largest_code < 32);
    static constexpr int  words    = in_bytes ? 8 : 16;  // of a group

    // Without VNNI or sdot, the products of so many words of bytes are first added in 16 bits.
    static constexpr int run = in_bytes && !has_byte_dot ? 32767 / (2 * 127 * Block::largest_code) : words;

    // Arm's sdot takes signed codes, so this is taken off those that are too large for that.
    static constexpr int lowered_by = in_bytes && activation_offset == 0 && Block::largest_code > 127 ? 128 : 0;

    using part = std::conditional_t<in_bytes, int8_t, int16_t>;
};

// Rounds a scale as ggml does, so that both give one picture, but keeps F32's range.
inline float to_f16_precision(float scale) {
    uint32_t bits;
    memcpy(&bits, &scale, 4);
    if (bits < 0x7f800000) bits = (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;  // unless it is not finite
    memcpy(&scale, &bits, 4);
    return scale;
}

// Activations, each group of which is scale * codes.
struct quantised_rows {
    int8_t * codes;   // [rows][depth]
    float *  scales;  // [rows][groups]
    float *  sums;    // likewise, of the values; a weight's minimum is multiplied by these
    int64_t  groups;

    static int64_t bytes(int64_t rows, int64_t depth) { return rows * (depth + depth / group_size * 8); }

    quantised_rows(void * memory, int64_t rows, int64_t depth) : groups(depth / group_size) {
        codes  = static_cast<int8_t *>(memory);
        scales = reinterpret_cast<float *>(codes + rows * depth);
        sums   = scales + rows * groups;
    }

    void quantise(const float * x, int64_t row) const {
        for (int64_t group = row * groups; group < (row + 1) * groups; group++) {
            int8_t * own  = codes + group * group_size;
            scales[group] = to_f16_precision(quantise_row(x + group * group_size, group_size, own));
            sums[group]   = scales[group] * std::accumulate(own, own + group_size, 0);
        }
    }
};

// Some groups of `panel_width` weights' rows, side by side.
struct alignas(64) weight_piece {
    int32_t words[piece_groups * 16][panel_width];
    float   scales[piece_groups][panel_width];
    float   offsets[piece_groups][panel_width];  // minus the minimum

    // Fills one lane from a row's `blocks`.
    template <typename Block> void unpack(const Block * blocks, int64_t groups, int lane) {
        using packed = packing<Block>;
        for (int64_t first = 0; first < groups; first += Block::groups, blocks++) {
#pragma GCC unroll 8
            for (int group = 0; group < Block::groups; group++) {
                const group_factors factors  = blocks->factors(group);
                scales[first + group][lane]  = factors.scale;
                offsets[first + group][lane] =
                    packed::lowered_by ? packed::lowered_by * factors.scale - factors.minimum : -factors.minimum;

                int32_t line[2][packed::words / 2];
                for (int half = 0; half < 2; half++) {
                    const half_group codes = half_of(blocks->codes(group), half) - uint8_t(packed::lowered_by);
                    if constexpr (packed::in_bytes) {
                        memcpy(line[half], &codes, sizeof codes);
                    } else {
                        wide_half_group wide = __builtin_convertvector(codes, wide_half_group);
                        wide = (wide - int16_t(Block::zero)) * int16_t(blocks->multiplier(group, half));
                        memcpy(line[half], &wide, sizeof wide);
                    }
                }
                for (int word = 0; word < packed::words; word++) {
                    const int half = word / (packed::words / 2);
                    words[(first + group) * packed::words + word][lane] = line[half][word % (packed::words / 2)];
                }
            }
        }
    }
};

// The same groups of one row of activations.
struct alignas(64) activation_row {
    int32_t words[piece_groups * 16];
    float   scales[piece_groups];
    float   sums[piece_groups];

    // `first` counts the groups of all rows.
    template <typename Part> void pack(const quantised_rows & x, int64_t first, int64_t groups) {
        for (int64_t group = 0; group < groups; group++) {
            Part parts[group_size];
            std::copy_n(x.codes + (first + group) * group_size, group_size, parts);
            memcpy(words + group * sizeof parts / 4, parts, sizeof parts);
        }
        std::copy_n(x.scales + first, groups, scales);
        std::copy_n(x.sums + first, groups, sums);
    }
};

// Adds one word's products to a sum, which for bytes without VNNI or sdot is of 16-bit values.
template <typename Packed> SDRT_INLINE ints add_products(ints sum, ints weights, ints x) {
    if constexpr (!Packed::in_bytes) {
        sum += dot_shorts(x, weights);
    } else if constexpr (Packed::has_byte_dot) {
        sum = dot_accumulate(sum, weights, x);
    } else {
        sum = ints(shorts(sum) + dot_bytes(weights, x));
    }
#if defined(__SSE2__)
    asm("" : "+v"(sum));  // or the compiler would reorder the additions, and spill registers
#endif
    return sum;
}

// Adds a group's integer sums for half a panel, scaled, to `total`.
template <typename Packed> SDRT_INLINE void add_scaled(float * total, ints sum, floats scale) {
    if constexpr (Packed::in_bytes && !Packed::has_byte_dot) sum = dot_shorts(sum, ints{} + 0x10001);
    store(total, load(total) + __builtin_convertvector(sum, floats) * scale);
}

// Computes sums[TileRows][panel_width] += x . weights for one register tile, whose first row is `x`.
template <typename Packed, int TileRows>
__attribute__((noinline)) void gemm_groups_tile(const activation_row * x, const weight_piece & weights,
                                                int64_t groups, float * __restrict sums) {
    for (int64_t start = 0; start < groups * Packed::words; start += Packed::run) {
        ints tile[TileRows][2] = {};
        int  done              = 0;
        if constexpr (Packed::in_bytes) {
            done = add_in_pairs(x->words + start, sizeof *x / 4, weights.words[start], Packed::run, tile);
        }
#pragma GCC unroll 16
        for (int k = done; k < Packed::run; k++) {
            const ints * pair  = reinterpret_cast<const ints *>(weights.words[start + k]);
            const ints   left  = pair[0];
            const ints   right = pair[1];
#pragma GCC unroll 16
            for (int row = 0; row < TileRows; row++) {
                const ints word = x[row].words[start + k] - ints{};  // broadcast
                tile[row][0]    = add_products<Packed>(tile[row][0], left, word);
                tile[row][1]    = add_products<Packed>(tile[row][1], right, word);
            }
        }

        const int64_t group        = start / Packed::words;
        const floats  left_scales  = load(weights.scales[group]);
        const floats  right_scales = load(weights.scales[group] + lanes);
#pragma GCC unroll 16
        for (int row = 0; row < TileRows; row++) {
            const float scale = x[row].scales[group];
            add_scaled<Packed>(sums + row * panel_width, tile[row][0], left_scales * scale);
            add_scaled<Packed>(sums + row * panel_width + lanes, tile[row][1], right_scales * scale);
        }
    }
}

// Does the same for `count` rows: in whole tiles, and what is left in ever smaller ones.
template <typename Packed, int TileRows = tile_rows * 2 / 3>
void gemm_groups(const activation_row * x, int64_t count, const weight_piece & weights, int64_t groups,
                 float * sums) {
    while (count >= TileRows) {
        gemm_groups_tile<Packed, TileRows>(x, weights, groups, sums);
        count -= TileRows;
        x += TileRows;
        sums += TileRows * panel_width;
    }
    if constexpr (TileRows > 1) gemm_groups<Packed, TileRows / 2>(x, count, weights, groups, sums);
}
