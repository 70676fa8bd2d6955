// One or two linear layers of one input, and the pointwise steps that follow them, a block at a time.
#include "integer_product.h"
#include "steps.h"

namespace {

constexpr int64_t block_rows    = 192;
constexpr int64_t block_columns = 128;
constexpr int64_t block_panels  = block_columns / panel_width;
constexpr int64_t block_depth   = 256;  // in floats or words: one panel of this depth stays in L1
constexpr int64_t panel_sums    = (block_rows + 1) * panel_width;

enum weight_type : int64_t { panels_f32, panels_f16, panels_bf16, int8_rows };

// The fields match the state in linear.py.
struct linear {
    int64_t rows, width, depth, x_scales, count;
    struct {
        weight_type type;
        int64_t     first, scales;  // the row that the first column comes from; the offset of INT8's scales
    } weights[2];
    program code;
};

struct alignas(64) scratch {
    union {
        float   real[2][block_panels][panel_sums];
        int32_t whole[2][block_panels][panel_sums];
    };
    union {
        float   widened[block_depth * panel_width];
        int32_t panel[block_depth * panel_width];
    };
    union {
        float   x[block_rows * block_depth];
        int32_t x_words[(block_rows + 1) * block_depth];
    };
    float totals[2][block_columns], steps[max_steps * block_columns];
};

struct block {
    const sdrt_call * call;
    const linear &    s;
    scratch &         room;
    int64_t           row, rows, column, columns;

    int64_t panels() const { return ceil_div(columns, panel_width); }

    template <typename Weight> void sum_floats(int n, int64_t start, int64_t depth) const {
        const auto * weight = static_cast<const Weight *>(call->inputs[1 + n]);
        for (int64_t p = 0; p < panels(); p++) {
            const Weight * panel = weight + ((s.weights[n].first + column + p * panel_width) * s.depth + start * panel_width);
            multiply(strided_rows{ room.x, block_depth }, rows, widened(panel, depth, room.widened), depth, room.real[n][p], start);
        }
    }

    void sum_floats() const {
        const float * x = static_cast<const float *>(call->inputs[0]) + row * s.depth;
        for (int64_t start = 0; start < s.depth; start += block_depth) {
            const int64_t depth = std::min(block_depth, s.depth - start);
            for (int64_t r = 0; r < rows; r++) std::copy_n(x + r * s.depth + start, depth, room.x + r * block_depth);
            for (int n = 0; n < s.count; n++) {
                if (s.weights[n].type == panels_f32) sum_floats<float>(n, start, depth);
                if (s.weights[n].type == panels_f16) sum_floats<f16>(n, start, depth);
                if (s.weights[n].type == panels_bf16) sum_floats<bf16>(n, start, depth);
            }
        }
    }

    // Codes are stored by rows, and are turned into a panel here. A last row of zeros measures the offset's excess.
    void sum_integers() const {
        const auto * x = static_cast<const int8_t *>(call->inputs[0]) + row * s.depth;
        memset(room.whole, 0, s.count * sizeof room.whole[0]);
        memset(room.x_words + rows * block_depth, activation_offset, 4 * block_depth);
        for (int64_t start = 0; start < s.depth; start += block_depth * per_word) {
            const int64_t depth = std::min(block_depth * per_word, s.depth - start), words = ceil_div(depth, per_word);
            word_part     line[block_depth * per_word];
            for (int64_t r = 0; r < rows; r++) {
                to_words(x + r * s.depth + start, depth, activation_offset, words, line);
                memcpy(room.x_words + r * block_depth, line, 4 * words);
            }
            for (int64_t i = 0; i < s.count * panels(); i++) {
                const int64_t n = i / panels(), p = i % panels();
                const auto *  codes = static_cast<const int8_t *>(call->inputs[1 + n]) + s.weights[n].first * s.depth;
                for (int64_t c = 0; c < panel_width; c++) {
                    to_words(codes + std::min(column + p * panel_width + c, s.width - 1) * s.depth + start, depth, 0, words, line);
                    for (int64_t k = 0; k < words; k++) memcpy(room.panel + k * panel_width + c, line + k * per_word, 4);
                }
                multiply_words<block_depth>(room.x_words, rows + (activation_offset != 0), room.panel, words, room.whole[n][p]);
            }
        }
    }

    void gather_total(int n, int64_t r) const {
        for (int64_t p = 0; p < panels(); p++) {
            float * total = room.totals[n] + p * panel_width;
            if (s.weights[n].type != int8_rows) {
                std::copy_n(room.real[n][p] + r * panel_width, panel_width, total);
                continue;
            }
            const auto    scales = [&](int input, int64_t offset) { return reinterpret_cast<const float *>(static_cast<const char *>(call->inputs[input]) + offset); };
            const float * by_column = scales(1 + n, s.weights[n].scales) + s.weights[n].first + column + p * panel_width;
            const int32_t *sums = room.whole[n][p] + r * panel_width, *excess = room.whole[n][p] + rows * panel_width;
            for (int64_t c = 0; c < std::min<int64_t>(panel_width, columns - p * panel_width); c++) {
                total[c] = int32_t(uint32_t(sums[c]) - uint32_t(excess[c])) * by_column[c] * scales(0, s.x_scales)[row + r];
            }
        }
    }

    void run() const {
        s.weights[0].type == int8_rows ? sum_integers() : sum_floats();
        const float * totals[] = { room.totals[0], room.totals[1] };
        for (int64_t r = 0; r < rows; r++) {
            for (int n = 0; n < s.count; n++) gather_total(n, r);
            const float * values = run_steps(s.code, call->inputs, totals, row + r, column, columns, room.steps, block_columns);
            std::copy_n(values, columns, static_cast<float *>(call->outputs[0]) + (row + r) * s.width + column);
        }
    }
};

}  // namespace

SDRT_EXPORT int64_t sdrt_linear_workspace(int threads) {
    return 128 + threads * sizeof(scratch);
}

// The workspace starts with a counter.
SDRT_EXPORT int sdrt_linear(const sdrt_call * call) {
    const auto &  s      = *static_cast<const linear *>(call->state);
    auto *        rooms  = reinterpret_cast<scratch *>((reinterpret_cast<uintptr_t>(call->workspace) + 127) / 64 * 64);
    const int64_t across = ceil_div(s.width, block_columns), down = ceil_div(s.rows, block_rows);
    const int64_t height = ceil_div(s.rows, down * tile_rows) * tile_rows;  // even shares
    parallel_for(call, static_cast<int64_t *>(call->workspace), ceil_div(s.rows, height) * across, [&](int64_t i) {
        const int64_t row = i / across * height, column = i % across * block_columns;
        block{ call, s, rooms[call->thread], row, std::min(height, s.rows - row), column, std::min(block_columns, s.width - column) }.run();
    });
    return 0;
}
