// The microkernel that multiplies in BF16 or INT8, by AMX, or else by the dot products of AVX-512 or NEON.
//
// A line is 64 bytes along the depth: 32 BF16 values or 64 codes. A tile is a line of each of 16 rows.
// One step multiplies two tiles by 16 rows of a panel, each of which has a 32-bit word of the depth
// for each of panel_width columns. Sums are F32 or int32. `Value` is the type of the rows:
// bf16, or beside signed weights int8_t or uint8_t.
#pragma once

#include "../gemm.h"

static_assert(panel_width == 32);

constexpr int64_t line_bytes       = 64;
constexpr int64_t tile_height      = 16;
constexpr int64_t panel_row_bytes  = 4 * panel_width;
constexpr int64_t panel_step_bytes = 16 * panel_row_bytes;
constexpr int64_t max_steps        = 20;  // of one product, whose panel then stays in L1
constexpr int64_t max_tiles        = 48;

template <typename Value> constexpr int64_t line_values = line_bytes / sizeof(Value);

// Has AMX's registers set up as eight whole tiles, for as long as it lives.
struct tile_registers {
#if defined(__AMX_TILE__)
    tile_registers() {
        alignas(64) static const uint8_t configuration[64] = {
            1,  0,  0,  0,  0,  0,  0,  0,  0,  0, 0,  0, 0,  0, 0,  0,  // the palette
            64, 0,  64, 0,  64, 0,  64, 0,  64, 0, 64, 0, 64, 0, 64, 0,  // each one's bytes in a row
            0,  0,  0,  0,  0,  0,  0,  0,  0,  0, 0,  0, 0,  0, 0,  0,
            16, 16, 16, 16, 16, 16, 16, 16,                              // and its rows
        };
        asm volatile("ldtilecfg %0" ::"m"(configuration));
    }
    ~tile_registers() { _tile_release(); }
#endif
};

struct byte_run {
    const char * start;
    int64_t      bytes;
};

// Brings runs of bytes into L2, a few lines in each step of a product.
struct prefetcher {
    const byte_run * run = nullptr;
    const byte_run * end = nullptr;
    int64_t          per_step = 0;
    int64_t          offset   = 0;

    prefetcher() = default;

    prefetcher(const byte_run * runs, int64_t count, int64_t steps) : run(runs), end(runs + count) {
        for (int64_t i = 0; i < count; i++) per_step += ceil_div(runs[i].bytes, line_bytes);
        per_step = ceil_div(per_step, steps);
    }

    SDRT_INLINE void step() {
        for (int64_t line = 0; line < per_step && run != end; line++) {
            __builtin_prefetch(run->start + offset, 0, 2);
            offset += line_bytes;
            if (offset < run->bytes) continue;
            offset = 0;
            run++;
        }
    }
};

// What is fetched during a task's products.
struct prefetchers {
    prefetcher next_panel;
    prefetcher epilogue;  // its output and its addend

    SDRT_INLINE void step() {
        next_panel.step();
        epilogue.step();
    }
};

// The left side of a product. In a step, a tile starts at `start + tile_offsets[tile] + step_offsets[step]`.
struct tile_rows_of {
    const char *    start;
    int64_t         stride;  // in bytes, from one row of a tile to the next
    const int32_t * tile_offsets;
    int64_t         tiles;
    const int32_t * step_offsets;
    int64_t         steps;

    int64_t pairs() const { return ceil_div(tiles, 2); }
};

// Where the sums go: panel_width of them for each row, in the order of the tiles.
struct tile_sums {
    float * start;
    int64_t stride;  // in floats
    bool    accumulate;
};

#if defined(__AMX_TILE__)

#if defined(_WIN32)  // GCC 12's own pass the stride as a `long`, which has 32 bits there
#define SDRT_MOVE_TILE(text, start, stride) asm volatile(text ::"r"(start), "r"(int64_t(stride)) : "memory")
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#define _tile_loadd(tile, start, stride) SDRT_MOVE_TILE("tileloadd (%0,%1), %%tmm" #tile, start, stride)
#define _tile_stream_loadd(tile, start, stride) SDRT_MOVE_TILE("tileloaddt1 (%0,%1), %%tmm" #tile, start, stride)
#define _tile_stored(tile, start, stride) SDRT_MOVE_TILE("tilestored %%tmm" #tile ", (%0,%1)", start, stride)
#endif

// Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the panel's halves.
#define SDRT_DOT(sums, rows, columns)                                                   \
    if constexpr (std::is_same_v<Value, int8_t>) _tile_dpbssd(sums, rows, columns);     \
    if constexpr (std::is_same_v<Value, uint8_t>) _tile_dpbusd(sums, rows, columns);    \
    if constexpr (std::is_same_v<Value, bf16>) _tile_dpbf16ps(sums, rows, columns)

// Multiplies one tile or two. The rows bypass L1, so that they do not push the panel out of it.
template <typename Value, int Tiles>
SDRT_INLINE void multiply_tiles(const tile_rows_of & rows, int64_t tile, const char * panel,
                                const tile_sums & sums, prefetchers & ahead) {
    const char *  upper      = rows.start + rows.tile_offsets[tile];
    const char *  lower      = rows.start + rows.tile_offsets[tile + Tiles - 1];
    float *       upper_sums = sums.start + tile * tile_height * sums.stride;
    float *       lower_sums = upper_sums + tile_height * sums.stride;
    const int64_t sums_bytes = 4 * sums.stride;

    if (sums.accumulate) {
        _tile_stream_loadd(0, upper_sums, sums_bytes);
        _tile_stream_loadd(1, upper_sums + lanes, sums_bytes);
        if (Tiles == 2) _tile_stream_loadd(2, lower_sums, sums_bytes);
        if (Tiles == 2) _tile_stream_loadd(3, lower_sums + lanes, sums_bytes);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (int64_t step = 0; step < rows.steps; step++, panel += panel_step_bytes) {
        _tile_stream_loadd(4, upper + rows.step_offsets[step], rows.stride);
        _tile_loadd(6, panel, panel_row_bytes);
        _tile_loadd(7, panel + line_bytes, panel_row_bytes);
        if (Tiles == 2) _tile_stream_loadd(5, lower + rows.step_offsets[step], rows.stride);
        SDRT_DOT(0, 4, 6);
        SDRT_DOT(1, 4, 7);
        if constexpr (Tiles == 2) {
            SDRT_DOT(2, 5, 6);
            SDRT_DOT(3, 5, 7);
        }
        ahead.step();
    }
    _tile_stored(0, upper_sums, sums_bytes);
    _tile_stored(1, upper_sums + lanes, sums_bytes);
    if (Tiles == 2) _tile_stored(2, lower_sums, sums_bytes);
    if (Tiles == 2) _tile_stored(3, lower_sums + lanes, sums_bytes);
}

#elif defined(__aarch64__)

// Multiplies one of each row's four `words` by that word of 16 columns.
template <typename Value, int Word>
SDRT_INLINE void add_dots(floats (&totals)[16], const int32x4_t (&words)[4], const char * panel_rows) {
    static_assert(!std::is_same_v<Value, int8_t>);
    asm volatile("" ::: "memory");  // or the compiler would load all four words' weights first, and spill registers
    const int8x16x4_t weights = vld1q_s8_x4(reinterpret_cast<const int8_t *>(panel_rows + Word * panel_row_bytes));
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) {
        const int8x16_t columns = weights.val[i / 4];
        if constexpr (std::is_same_v<Value, bf16>) {
            totals[i] = vbfdotq_laneq_f32(totals[i], bfloat16x8_t(columns), bfloat16x8_t(words[i % 4]), Word);
        } else {
            totals[i] = floats(vsudotq_laneq_s32(int32x4_t(totals[i]), columns, uint8x16_t(words[i % 4]), Word));
        }
    }
}

// Multiplies one tile or two, four rows by four vectors of columns at a time.
template <typename Value, int Tiles>
SDRT_INLINE void multiply_tiles(const tile_rows_of & rows, int64_t tile, const char * panel,
                                const tile_sums & sums, prefetchers & ahead) {
    for (int64_t part = 0; part < Tiles * tile_height / 4 * 2; part++) {
        const int64_t first  = part / 2 * 4;
        const int64_t column = part % 2 * 4 * lanes;
        const char * x = rows.start + rows.tile_offsets[tile + first / tile_height] + first % tile_height * rows.stride;
        float *      out = sums.start + (tile * tile_height + first) * sums.stride + column;

        floats totals[16];
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) {
            totals[i] = sums.accumulate ? load(out + i % 4 * sums.stride + i / 4 * lanes) : floats{};
        }
        for (int64_t step = 0; step < rows.steps; step++) {
#pragma GCC unroll 1
            for (int word = 0; word < 16; word += 4) {
                const char * weights = panel + (16 * step + word) * panel_row_bytes + 4 * column;
                int32x4_t    words[4];
#pragma GCC unroll 4
                for (int row = 0; row < 4; row++) {
                    const char * line = x + rows.step_offsets[step] + row * rows.stride;
                    words[row]        = vld1q_s32(reinterpret_cast<const int32_t *>(line) + word);
                }
                add_dots<Value, 0>(totals, words, weights);
                add_dots<Value, 1>(totals, words, weights);
                add_dots<Value, 2>(totals, words, weights);
                add_dots<Value, 3>(totals, words, weights);
            }
            if (part == 0) ahead.step();
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) store(out + i % 4 * sums.stride + i / 4 * lanes, totals[i]);
    }
}

#else

template <typename Value> SDRT_INLINE floats add_dots(floats total, __m512i words, __m512i weights) {
    static_assert(!std::is_same_v<Value, int8_t>);
    if constexpr (std::is_same_v<Value, bf16>) return _mm512_dpbf16_ps(total, __m512bh(words), __m512bh(weights));
    return floats(_mm512_dpbusd_epi32(__m512i(total), words, weights));
}

// Multiplies one tile or two, eight rows at a time.
template <typename Value, int Tiles>
SDRT_INLINE void multiply_tiles(const tile_rows_of & rows, int64_t tile, const char * panel,
                                const tile_sums & sums, prefetchers & ahead) {
    constexpr int height = 8;
    for (int64_t first = 0; first < Tiles * tile_height; first += height) {
        const char * x = rows.start + rows.tile_offsets[tile + first / tile_height] + first % tile_height * rows.stride;
        float *      out = sums.start + (tile * tile_height + first) * sums.stride;

        floats totals[2 * height];
#pragma GCC unroll 16
        for (int i = 0; i < 2 * height; i++) {
            totals[i] = sums.accumulate ? load(out + i / 2 * sums.stride + i % 2 * lanes) : floats{};
        }
        for (int64_t step = 0; step < rows.steps; step++) {
            for (int word = 0; word < 16; word++) {
                const auto * weights = reinterpret_cast<const __m512i *>(panel + (16 * step + word) * panel_row_bytes);
#pragma GCC unroll 16
                for (int i = 0; i < 2 * height; i++) {
                    int32_t bits;
                    memcpy(&bits, x + rows.step_offsets[step] + i / 2 * rows.stride + 4 * word, 4);
                    totals[i] = add_dots<Value>(totals[i], _mm512_set1_epi32(bits), weights[i % 2]);
                }
            }
            if (first == 0) ahead.step();
        }
#pragma GCC unroll 16
        for (int i = 0; i < 2 * height; i++) store(out + i / 2 * sums.stride + i % 2 * lanes, totals[i]);
    }
}

#endif

// Multiplies every tile by one panel. A row's result does not depend on the rows beside it.
template <typename Value>
__attribute__((noinline)) void multiply_panel(const tile_rows_of rows, const char * panel, const tile_sums sums,
                                              prefetchers * fetching = nullptr) {
    prefetchers ahead = fetching ? *fetching : prefetchers{};  // a copy, which can stay in registers
    asm volatile("" ::: "memory");  // the compiler does not know what AMX reads and writes
    for (int64_t tile = 0; tile + 1 < rows.tiles; tile += 2) multiply_tiles<Value, 2>(rows, tile, panel, sums, ahead);
    if (rows.tiles % 2) multiply_tiles<Value, 1>(rows, rows.tiles - 1, panel, sums, ahead);
    asm volatile("" ::: "memory");
    if (fetching) *fetching = ahead;
}
