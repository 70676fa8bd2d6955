// One or two linear layers of one input, and their fused epilogue. A task is a block of the output of
// up to block_rows by block_columns, which is summed block_depth at a time.
#include "gemv_gguf.h"
#include "linear.h"

namespace {

constexpr int64_t block_rows    = 192;
constexpr int64_t block_columns = 128;
constexpr int64_t block_panels  = block_columns / panel_width;
constexpr int64_t block_depth   = 256;  // in floats or words: one panel of this depth stays in L1
constexpr int64_t least_tasks   = 3;    // for each thread, so that none waits long for the last
constexpr int64_t panel_sums    = (block_rows + 1) * panel_width;

// One thread's memory. Each union has a member for each kind of product that needs it.
struct alignas(64) thread_scratch {
    union {
        float   f32_sums[2][block_panels][panel_sums];
        int32_t i32_sums[2][block_panels][panel_sums];
    };
    union {
        float   f32_panel[block_depth * panel_width];
        int32_t word_panel[block_depth * panel_width];

        weight_piece gguf_panel;
    };
    union {
        float   f32_x[block_rows * block_depth];
        int32_t word_x[(block_rows + 1) * block_depth];

        activation_row gguf_x[block_rows];
    };
    float totals[2][block_columns];  // one row of each layer's sums, for the epilogue
    float interpreter[max_instructions * block_columns];
};

// Where x is quantised to, for GGUF weights: after every thread's scratch memory.
quantised_rows quantised_x(const sdrt_call * call, const linear_params & params) {
    return { cache_aligned<thread_scratch>(call->workspace) + call->threads, params.rows, params.depth };
}

// One task.
struct output_block {
    const sdrt_call *     call;
    const linear_params & params;
    thread_scratch &      scratch;
    int64_t               first_row;
    int64_t               rows;
    int64_t               first_column;
    int64_t               columns;

    int64_t panels() const { return ceil_div(columns, panel_width); }

    // Multiplies the packed part of x, from `k` on, by one layer's panels.
    template <typename Weight> void multiply_layer(int layer, int64_t k, int64_t depth) const {
        const auto * weight = static_cast<const Weight *>(call->inputs[1 + layer]);
        for (int64_t panel = 0; panel < panels(); panel++) {
            const int64_t row = params.weights[layer].first_row + first_column + panel * panel_width;
            const Weight * stored  = weight + (row * params.depth + k * panel_width);
            const float *  weights = panel_as_f32(stored, depth, scratch.f32_panel);
            gemm(strided_rows{ scratch.f32_x, block_depth }, rows, weights, depth,
                 scratch.f32_sums[layer][panel], /*accumulate=*/k != 0);
        }
    }

    // Fills f32_sums, from F32 activations and from weights in panels.
    void multiply_f32() const {
        const float * x = static_cast<const float *>(call->inputs[0]) + first_row * params.depth;
        for (int64_t k = 0; k < params.depth; k += block_depth) {
            const int64_t depth = std::min(block_depth, params.depth - k);
            for (int64_t row = 0; row < rows; row++) {
                std::copy_n(x + row * params.depth + k, depth, scratch.f32_x + row * block_depth);
            }
            for (int layer = 0; layer < params.layers; layer++) {
                const weight_type & type = params.weights[layer].type;
                if (type == panels_f32) multiply_layer<float>(layer, k, depth);
                if (type == panels_f16) multiply_layer<f16>(layer, k, depth);
                if (type == panels_bf16) multiply_layer<bf16>(layer, k, depth);
            }
        }
    }

    // Fills i32_sums, from INT8 codes. A weight's codes are stored by rows, and are packed into a
    // panel here. An extra row of zeros in x measures the excess that activation_offset causes.
    void multiply_int8() const {
        constexpr int64_t block_codes = block_depth * codes_per_word;

        const auto * x = static_cast<const int8_t *>(call->inputs[0]) + first_row * params.depth;
        memset(scratch.i32_sums, 0, params.layers * sizeof scratch.i32_sums[0]);
        memset(scratch.word_x + rows * block_depth, activation_offset, 4 * block_depth);

        for (int64_t k = 0; k < params.depth; k += block_codes) {
            const int64_t depth = std::min(block_codes, params.depth - k);
            const int64_t words = ceil_div(depth, codes_per_word);
            word_part     line[block_codes];
            for (int64_t row = 0; row < rows; row++) {
                pack_words(x + row * params.depth + k, depth, activation_offset, words, line);
                memcpy(scratch.word_x + row * block_depth, line, 4 * words);
            }

            for (int64_t i = 0; i < params.layers * panels(); i++) {
                const int64_t layer = i / panels();
                const int64_t panel = i % panels();
                const auto *  codes = static_cast<const int8_t *>(call->inputs[1 + layer]) +
                                     params.weights[layer].first_row * params.depth;
                for (int64_t lane = 0; lane < panel_width; lane++) {
                    const int64_t column =
                        std::min(first_column + panel * panel_width + lane, params.width - 1);
                    pack_words(codes + column * params.depth + k, depth, 0, words, line);
                    for (int64_t word = 0; word < words; word++) {
                        int32_t * to = scratch.word_panel + word * panel_width + lane;
                        memcpy(to, line + word * codes_per_word, 4);
                    }
                }
                const int64_t x_rows = rows + (activation_offset != 0);
                gemm_int8<block_depth>(scratch.word_x, x_rows, scratch.word_panel, words,
                                       scratch.i32_sums[layer][panel]);
            }
        }
    }

    // Fills one layer's f32_sums, from quantised activations and from a weight in ggml's blocks.
    template <typename Block> void multiply_gguf(int layer) const {
        using packed = packing<Block>;

        const quantised_rows x      = quantised_x(call, params);
        const auto *         blocks = static_cast<const Block *>(call->inputs[1 + layer]);
        weight_piece &       piece  = scratch.gguf_panel;

        // Columns past the last repeat it.
        const auto blocks_at = [&](int64_t column, int64_t group) {
            const int64_t row = params.weights[layer].first_row + std::min(first_column + column, params.width - 1);
            return blocks + (row * x.groups + group) / Block::groups;
        };

        if constexpr (least_unpacked_rows > 0) {
            for (int64_t column = 0; column < columns && params.rows < least_unpacked_rows; column++) {
                float * sums = scratch.f32_sums[layer][column / panel_width] + column % panel_width;
                for (int64_t row = 0; row < rows; row++) {
                    sums[row * panel_width] = dot_product(blocks_at(column, 0), x, first_row + row);
                }
            }
            if (params.rows < least_unpacked_rows) return;
        }

        memset(scratch.f32_sums[layer], 0, sizeof scratch.f32_sums[layer]);
        for (int64_t group = 0; group < x.groups; group += piece_groups) {
            const int64_t groups = std::min(piece_groups, x.groups - group);
            for (int64_t row = 0; row < rows; row++) {
                scratch.gguf_x[row].pack<typename packed::part>(x, (first_row + row) * x.groups + group, groups);
            }
            for (int64_t panel = 0; panel < panels(); panel++) {
                for (int lane = 0; lane < panel_width; lane++) {
                    const int64_t column = panel * panel_width + lane;
                    piece.unpack(blocks_at(column, group), groups, lane);
                    const bool is_last = panel + 1 == panels();
                    prefetch(is_last ? blocks_at(lane, group + groups) : blocks_at(column + panel_width, group),
                             piece_groups / Block::groups * sizeof(Block));
                }
                float * sums = scratch.f32_sums[layer][panel];
                gemm_groups<packed>(scratch.gguf_x, rows, piece, groups, sums);
                if constexpr (packed::in_bytes) {  // 16-bit codes are signed, and have no minimum
                    const strided_rows x_sums = { scratch.gguf_x[0].sums, sizeof(activation_row) / sizeof(float) };
                    gemm(x_sums, rows, piece.offsets[0], groups, sums, /*accumulate=*/true);
                }
            }
        }
    }

    void multiply_gguf() const {
        for (int layer = 0; layer < params.layers; layer++) {
            with_block_type(params.weights[layer].type, [&](auto block) { multiply_gguf<decltype(block)>(layer); });
        }
    }

    // Gathers one row of a layer's sums from its panels into `totals`, dequantising those of INT8.
    void gather_row(int layer, int64_t row) const {
        const weight_params & weight = params.weights[layer];
        for (int64_t panel = 0; panel < panels(); panel++) {
            float * total = scratch.totals[layer] + panel * panel_width;
            if (weight.type != int8_rows) {
                std::copy_n(scratch.f32_sums[layer][panel] + row * panel_width, panel_width, total);
                continue;
            }
            const float * weight_scales = scales_of(call, 1 + layer, weight.scales_offset) +
                                          weight.first_row + first_column + panel * panel_width;
            const float *   x_scales = scales_of(call, 0, params.x_scales_offset);
            const int32_t * sums     = scratch.i32_sums[layer][panel] + row * panel_width;
            const int32_t * excess   = scratch.i32_sums[layer][panel] + rows * panel_width;
            const int64_t   count    = std::min<int64_t>(panel_width, columns - panel * panel_width);
            for (int64_t lane = 0; lane < count; lane++) {
                const int32_t sum = int32_t(uint32_t(sums[lane]) - uint32_t(excess[lane]));
                total[lane]       = sum * weight_scales[lane] * x_scales[first_row + row];
            }
        }
    }

    // Multiplies, and then runs the epilogue on each row and stores it.
    void run() const {
        if (params.weights[0].type > int8_rows) {
            multiply_gguf();
        } else if (params.weights[0].type == int8_rows) {
            multiply_int8();
        } else {
            multiply_f32();
        }
        const float * totals[] = { scratch.totals[0], scratch.totals[1] };
        for (int64_t row = 0; row < rows; row++) {
            for (int layer = 0; layer < params.layers; layer++) gather_row(layer, row);
            const float * values =
                run_program(params.epilogue, call->inputs, totals, first_row + row, first_column,
                            columns, scratch.interpreter, block_columns);
            auto * out = static_cast<float *>(call->outputs[0]);
            std::copy_n(values, columns, out + (first_row + row) * params.width + first_column);
        }
    }
};

}  // namespace

SDRT_EXPORT int sdrt_has_gguf_dot_product() {
    return least_unpacked_rows > 0;
}

// The workspace is each thread's scratch memory, and the rows of x that are quantised, if any.
SDRT_EXPORT int64_t sdrt_linear_workspace(int threads, int quantised, int depth) {
    return alignment_bytes + threads * sizeof(thread_scratch) + quantised_rows::bytes(quantised, depth);
}

SDRT_EXPORT int sdrt_linear(const sdrt_call * call) {
    const auto & params    = *static_cast<const linear_params *>(call->state);
    auto *       scratches = cache_aligned<thread_scratch>(call->workspace);

    if (params.weights[0].type > int8_rows) {
        parallel_for_small(call, params.rows, [&](int64_t row) {
            quantised_x(call, params).quantise(static_cast<const float *>(call->inputs[0]), row);
        });
    }

    // The rows are divided evenly among the blocks, in whole register tiles.
    const int64_t row_blocks    = ceil_div(params.rows, block_rows);
    const int64_t least_blocks  = ceil_div(least_tasks * call->threads, row_blocks);
    const int64_t task_panels   = ceil_div(params.width, least_blocks * panel_width);
    const int64_t task_columns  = std::min(task_panels * panel_width, block_columns);
    const int64_t column_blocks = ceil_div(params.width, task_columns);
    const int64_t task_rows     = ceil_div(params.rows, row_blocks * tile_rows) * tile_rows;
    const int64_t tasks         = ceil_div(params.rows, task_rows) * column_blocks;

    parallel_for(call, tasks, [&](int64_t task) {
        const int64_t row     = task / column_blocks * task_rows;
        const int64_t column  = task % column_blocks * task_columns;
        const int64_t rows    = std::min(task_rows, params.rows - row);
        const int64_t columns = std::min(task_columns, params.width - column);
        output_block{ call, params, scratches[call->thread], row, rows, column, columns }.run();
    });
    return 0;
}
