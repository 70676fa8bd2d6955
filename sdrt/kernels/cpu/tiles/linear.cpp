// One or two linear layers of one input in BF16 or INT8, and their fused epilogue.
//
// A task's sums stay in L2 while the depth passes, a chunk of steps at a time. Each chunk of x is packed
// as [pair of tiles][step][row][line], and multiplied by one panel after another. On AMX, quantised weights are
// unpacked into a panel just before that.
#include "../linear.h"
#include "blocking.h"
#include "lines.h"

namespace {

// The fields match the state in linear.py.
struct tile_linear_params {
    blocking      blocks;
    int64_t       x_is_bf16;
    int64_t       out_is_bf16;
    linear_params layer;
};

constexpr int64_t pair_rows  = 2 * tile_height;
constexpr int64_t pair_bytes = pair_rows * line_bytes;

// Returns where a row's first line lies in a packed chunk of so many `steps`.
constexpr int64_t packed_offset(int64_t row, int64_t steps) {
    return row / pair_rows * steps * pair_bytes + row % pair_rows * line_bytes;
}

#if defined(__AMX_TILE__)
template <typename Block> SDRT_INLINE line_bits dequantised_line(const Block & block, int group) {
    const group_factors factors = block.factors(group);
    floats              halves[2];
    for (int half = 0; half < 2; half++) {
        const float  scale   = factors.scale * block.multiplier(group, half);
        const float  minimum = std::is_same_v<Block, q6_K> ? Block::zero * scale : factors.minimum;
        const ints   codes   = ints(_mm512_maskz_cvtepu8_epi32(-1, __m128i(half_of(block.codes(group), half))));
        halves[half]         = __builtin_convertvector(codes, floats) * scale - minimum;
    }
    return line_of(halves[0], halves[1]);
}
#endif

// One thread, with the task that it has in hand.
struct worker {
    const sdrt_call *          call;
    const tile_linear_params & params;
    const linear_params &      layer  = params.layer;
    const blocking &           blocks = params.blocks;
    const bool                 is_int8 = layer.weights[0].type == int8_rows;
    const int64_t              steps   = ceil_div(layer.depth, is_int8 ? line_values<int8_t> : line_values<bf16>);
    const thread_memory        memory{ call, blocks };
    const activations          out{ call->outputs[0], !!params.out_is_bf16 };

    int64_t first_row = -1;
    int64_t rows      = 0;
    int64_t first_column = 0;
    int64_t columns      = 0;

    void pack_x(int64_t first_step, int64_t count, char * packed) const {
        for (int64_t row = 0; row < rows; row++) {
            const int64_t start = (first_row + row) * layer.depth;
            for (int64_t step = 0; step < count; step++) {
                const int64_t k  = (first_step + step) * line_values<bf16>;
                const line_bits line =
                    is_int8 ? codes_at(call->inputs[0], start, first_step + step)
                            : load_line({ call->inputs[0], !!params.x_is_bf16 }, start + k, layer.depth - k);
                store_line(packed + packed_offset(row, count) + step * pair_bytes, line);
            }
        }
    }

    // Reads a line of the INT8 row that begins at `start`.
    line_bits codes_at(const void * codes, int64_t start, int64_t step) const {
        const int64_t k = step * line_bytes;
        return load_bytes(static_cast<const int8_t *>(codes) + start + k, layer.depth - k);
    }

    // Returns the row of a weight that a column of the task comes from. Columns past the last repeat it.
    int64_t weight_row(int number, int64_t column) const {
        return layer.weights[number].first_row + std::min(first_column + column, layer.width - 1);
    }

    // Lists where a chunk of a panel's weights lies, and returns the count of the runs.
    int64_t stored(int number, int64_t column, int64_t first_step, int64_t count, byte_run * runs) const {
        const auto * weight = static_cast<const char *>(call->inputs[1 + number]);
        if (layer.weights[number].type == panels_bf16) {
            const int64_t step = weight_row(number, column) / panel_width * steps + first_step;
            runs[0]            = { weight + step * panel_step_bytes, count * panel_step_bytes };
            return 1;
        }
        int64_t row_bytes = layer.depth;
        with_block_type(layer.weights[number].type,
                        [&](auto block) { row_bytes = steps / block.groups * sizeof block; });
        const byte_run within = { weight + row_bytes * first_step / steps, row_bytes * count / steps + line_bytes };
        for (int i = 0; i < panel_width; i++)
            runs[i] = { within.start + weight_row(number, column + i) * row_bytes, within.bytes };
        return panel_width;
    }

    // Lists the task's rows of the output, and those of a residual, and returns the count of the runs.
    int64_t epilogue_runs(byte_run * runs) const {
        const instruction * first    = layer.epilogue.instructions();
        const instruction * last     = first + layer.epilogue.length;
        const instruction * residual = std::find_if(first, last, [&](const instruction & each) {
            return each.op == opcode::load && each.column_stride &&
                   each.index(first_row, 0) != each.index(first_row + 1, 0);
        });
        int64_t count = 0;
        for (int64_t row = first_row; row < first_row + rows; row++) {
            runs[count++] = { out.address(row * layer.width + first_column), columns * out.value_bytes() };
            if (residual == last) continue;
            const activations input{ call->inputs[residual->operands[0]], false };
            runs[count++] = { input.address(residual->index(row, first_column)), columns * input.value_bytes() };
        }
        return count;
    }

    // Returns a chunk of a panel, unpacking it if it is quantised.
    const char * panel(int number, int64_t column, int64_t first_step, int64_t count) const {
#if defined(__AMX_TILE__)
        if (layer.weights[number].type != panels_bf16) return unpacked(number, column, first_step, count);
#endif
        byte_run runs[panel_width];
        stored(number, column, first_step, count, runs);
        return runs[0].start;
    }

#if defined(__AMX_TILE__)
    const char * unpacked(int number, int64_t column, int64_t first_step, int64_t count) const {
        const weight_type type   = layer.weights[number].type;
        const void *      weight = call->inputs[1 + number];

        int64_t starts[panel_width];  // of each column's row, in codes or in groups
        for (int i = 0; i < panel_width; i++)
            starts[i] = weight_row(number, column + i) * (is_int8 ? layer.depth : steps);
        for (int64_t step = 0; step < count && is_int8; step++) {
            store_panel_step(memory.panel + step * panel_step_bytes,
                             [&](int i) { return codes_at(weight, starts[i], first_step + step); });
        }
        with_block_type(type, [&](auto kind) {
            using Block = decltype(kind);
            for (int i = 0; i < panel_width; i++) {
                const Block * block = static_cast<const Block *>(weight) + (starts[i] + first_step) / Block::groups;
                char *        to    = memory.panel + i % lanes * panel_row_bytes + i / lanes * line_bytes;
                for (int64_t step = 0; step < count; step += Block::groups, block++) {
#pragma GCC unroll 8
                    for (int group = 0; group < Block::groups; group++) {
                        store_line(to + (step + group) * panel_step_bytes, dequantised_line(*block, group));
                    }
                }
            }
            for (char * step = memory.panel; step < memory.panel + count * panel_step_bytes; step += panel_step_bytes) {
                store_panel_step(step, [&](int i) {
                    return read_line(step + i % lanes * panel_row_bytes + i / lanes * line_bytes);
                });
            }
        });
        return memory.panel;
    }
#endif

    template <typename Value> void multiply(bool is_packed) const {
        int32_t tile_offsets[max_tiles];
        int32_t step_offsets[max_steps];
        for (int step = 0; step < max_steps; step++) step_offsets[step] = step * pair_bytes;

        const int64_t panels = ceil_div(columns, panel_width);
        byte_run      weight_runs[panel_width];
        byte_run      later_runs[2 * max_tiles * tile_height];
        prefetchers   ahead;
        if (blocks.keeps_input) {  // otherwise the epilogue is a small part of the work, and L2 is full
            ahead.epilogue = { later_runs, epilogue_runs(later_runs),
                               layer.layers * panels * steps * ceil_div(rows, 2 * tile_height) };
        }
        for (int64_t step = 0; step < steps; step += blocks.chunk_lines) {
            const int64_t count  = std::min(blocks.chunk_lines, steps - step);
            char *        packed = memory.packed + (blocks.keeps_input ? step * blocks.rows * line_bytes : 0);
            for (int tile = 0; tile < max_tiles; tile++) tile_offsets[tile] = packed_offset(tile * tile_height, count);
            if (!is_packed) pack_x(step, count, packed);
            const tile_rows_of x{ packed, line_bytes, tile_offsets, ceil_div(rows, tile_height), step_offsets, count };

            for (int64_t i = 0; i < layer.layers * panels; i++) {
                const int64_t next      = (i + 1) % (layer.layers * panels);
                const int64_t next_step = next ? step : step + count;
                const int64_t next_count = std::min(blocks.chunk_lines, steps - next_step);
                float *       sums      = memory.sums + i / panels * blocks.columns + i % panels * panel_width;
                const int64_t runs =
                    stored(next / panels, next % panels * panel_width, next_step, next_count, weight_runs);
                ahead.next_panel        = { weight_runs, runs, x.pairs() * count };
                multiply_panel<Value>(x, panel(i / panels, i % panels * panel_width, step, count),
                                      { sums, blocks.sums_stride, step > 0 }, &ahead);
            }
        }
    }

    // Turns one row of a layer's int32 sums into F32.
    void dequantise(float * sums, int number, int64_t row) const {
        const weight_params & weight = layer.weights[number];
        const float * scales = scales_of(call, 1 + number, weight.scales_offset) + weight.first_row + first_column;
        const float   x_scale = scales_of(call, 0, layer.x_scales_offset)[first_row + row];
        for (int64_t i = 0; i < columns; i += lanes) {
            store(sums + i,
                  __builtin_convertvector(ints(load(sums + i)), floats) * load(scales + i, columns - i) * x_scale);
        }
    }

    void run(int64_t row, int64_t column) {
        const bool is_packed = blocks.keeps_input && row == first_row;
        first_row    = row;
        rows         = std::min(blocks.rows, layer.rows - row);
        first_column = column;
        columns      = std::min(blocks.columns, layer.width - column);
#if defined(__AMX_TILE__)
        if (is_int8) multiply<int8_t>(is_packed);
#endif
        if (!is_int8) multiply<bf16>(is_packed);

        for (row = 0; row < rows; row++) {
            float * totals[] = { memory.sums + row * blocks.sums_stride,
                                 memory.sums + row * blocks.sums_stride + blocks.columns };
            for (int number = 0; number < layer.layers && is_int8; number++) dequantise(totals[number], number, row);
            const float * values = run_program(layer.epilogue, call->inputs, totals, first_row + row, column, columns,
                                               memory.rest, blocks.columns);
            out.write((first_row + row) * layer.width + column, values, columns);
        }
    }
};

}  // namespace

SDRT_EXPORT int sdrt_tile_linear(const sdrt_call * call) {
    [[maybe_unused]] const tile_registers registers;
    worker        own{ call, *static_cast<const tile_linear_params *>(call->state) };
    const int64_t column_blocks = ceil_div(own.layer.width, own.blocks.columns);
    const int64_t tasks         = ceil_div(own.layer.rows, own.blocks.rows) * column_blocks;
    parallel_for(call, tasks, [&](int64_t task) {
        own.run(task / column_blocks * own.blocks.rows, task % column_blocks * own.blocks.columns);
    });
    return 0;
}
