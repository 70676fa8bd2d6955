// Direct convolution in BF16, as a product for each tap.
//
// A task's patch of the input, with its padding, is packed as [line of channels][row][column][line]. A tile is
// 16 places that follow one another in it, and each tap reads the same tiles at an offset. Where a tile
// runs over the end of a row, the sums of the places between are not used.
//
// A 3x3 convolution of a picture that is doubled in size has four phases. Each is a 2x2 convolution of the
// picture as it is, and gives one corner of each 2x2 square of the output.
#include "../convolution.h"
#include "blocking.h"
#include "lines.h"

namespace {

constexpr int64_t max_pixels = max_tiles * tile_height;

// The fields match the state in convolution.py.
struct tile_conv_params {
    conv_shape shape;  // of one phase
    blocking   blocks;
    int64_t    task_height;  // in rows of the output, counted through the batch
    int64_t    task_width;
    int64_t    plane;        // the bytes of one line of channels of a patch
    int64_t    has_phases;
    int64_t    x_is_bf16;
    int64_t    out_is_bf16;
};

struct output_pixel {
    int32_t sample;
    int32_t y;
    int32_t x;
    int32_t row;  // of the sums
};

// A part of the output, and how its patch of the input is laid out.
struct region {
    struct patch_row {
        int64_t sample;
        int64_t y;  // in the padded input
    };

    int64_t      left;   // of the patch, in the padded input
    int64_t      width;  // of the patch
    int64_t      height = 0;
    patch_row    rows[max_tiles * max_steps];
    int64_t      pixel_count = 0;
    output_pixel pixels[max_pixels];
    int64_t      tiles = 0;
    int32_t      tile_offsets[max_tiles];

    void lay_out(const tile_conv_params & params, int64_t first_row, int64_t first_x) {
        const conv_shape & shape   = params.shape;
        const int64_t      end_row = std::min(first_row + params.task_height, shape.batch * shape.out_height);
        const int64_t      columns = std::min(params.task_width, shape.out_width - first_x);
        const int64_t      reach   = shape.kernel_y + params.has_phases;

        left   = first_x * shape.stride_x;
        width  = (columns - 1) * shape.stride_x + shape.kernel_x + params.has_phases;
        height = pixel_count = tiles = 0;
        int64_t tile_start = 0;
        for (int64_t row = first_row; row < end_row; row++) {
            const int64_t sample = row / shape.out_height;
            const int64_t y      = row % shape.out_height;
            const int64_t fresh  = row == first_row || y == 0 ? reach : std::min(reach, shape.stride_y);
            for (int64_t i = reach - fresh; i < reach; i++) rows[height++] = { sample, y * shape.stride_y + i };

            for (int64_t x = 0; x < columns; x++) {
                const int64_t place = (height - reach) * width + x * shape.stride_x;
                if (!tiles || (place - tile_start) % shape.stride_x || place - tile_start >= tile_height * shape.stride_x) {
                    tile_start            = place;
                    tile_offsets[tiles++] = place * line_bytes;
                }
                const int64_t sums_row = (tiles - 1) * tile_height + (place - tile_start) / shape.stride_x;
                pixels[pixel_count++]  = { int32_t(sample), int32_t(y), int32_t(first_x + x), int32_t(sums_row) };
            }
        }
    }
};

// One thread, with the task that it has in hand.
struct worker {
    const sdrt_call *        call;
    const tile_conv_params & params;
    const conv_shape &       shape  = params.shape;
    const blocking &         blocks = params.blocks;
    const int64_t            lines  = ceil_div(shape.channels, line_values<bf16>);
    const int64_t            taps   = shape.kernel_y * shape.kernel_x;
    const thread_memory      memory{ call, blocks };

    int64_t region_number = -1;
    region  part{};

    void pack_patch(int64_t first_line, int64_t count, char * packed) const {
        const activations x{ call->inputs[0], !!params.x_is_bf16 };
        for (int64_t row = 0; row < part.height; row++) {
            for (int64_t column = 0; column < part.width; column++, packed += line_bytes) {
                const int64_t start = shape.input_index(part.rows[row].sample, part.rows[row].y, part.left + column);
                for (int64_t line = 0; line < count; line++) {
                    const int64_t channel = (first_line + line) * line_values<bf16>;
                    const __m512i values  = start < 0 ? __m512i{} : load_line(x, start + channel, shape.channels - channel);
                    _mm512_store_si512(packed + line * params.plane, values);
                }
            }
        }
    }

    void multiply(int64_t phase, int64_t first_panel, int64_t panels, bool is_packed) const {
        int32_t step_offsets[max_steps];
        for (int64_t step = 0; step < blocks.chunk_lines * taps; step++) {
            const int64_t y    = step % taps / shape.kernel_x + phase / 2;
            const int64_t x    = step % shape.kernel_x + phase % 2;
            step_offsets[step] = step / taps * params.plane + (y * part.width + x) * line_bytes;
        }
        const auto weights_at = [&](int64_t panel, int64_t line) {
            const int64_t step = ((phase * shape.panels() + first_panel + panel) * lines + line) * taps;
            return static_cast<const char *>(call->inputs[1]) + step * panel_step_bytes;
        };

        if (blocks.keeps_input && !is_packed) pack_patch(0, lines, memory.packed);
        for (int64_t line = 0; line < lines; line += blocks.chunk_lines) {
            const int64_t count  = std::min(blocks.chunk_lines, lines - line);
            char *        packed = memory.packed + (blocks.keeps_input ? line * params.plane : 0);
            if (!blocks.keeps_input) pack_patch(line, count, packed);
            const tile_rows_of x{ packed, shape.stride_x * line_bytes, part.tile_offsets, part.tiles, step_offsets, count * taps };
            for (int64_t panel = 0; panel < panels; panel++) {
                const char * next = panel + 1 < panels ? weights_at(panel + 1, line) : weights_at(0, line + count);
                multiply_panel<bf16>(x, weights_at(panel, line), { memory.sums + panel * panel_width, blocks.sums_stride, line > 0 },
                                     { next, x.steps * panel_step_bytes, 0, 1 });
            }
        }
    }

    // Adds the bias and the addend to the sums, and stores them.
    void epilogue(int64_t phase, int64_t first_channel, int64_t channels) const {
        const auto *      bias   = static_cast<const float *>(call->inputs[2]);
        const auto *      addend = static_cast<const float *>(call->inputs[3]);
        const activations out{ call->outputs[0], !!params.out_is_bf16 };
        const int64_t     scale = 1 + params.has_phases;
        for (const output_pixel * at = part.pixels; at < part.pixels + part.pixel_count; at++) {
            const int64_t pixel = (at->y * scale + phase / 2) * shape.out_width * scale + at->x * scale + phase % 2;
            const int64_t start = (at->sample * shape.out_height * shape.out_width * scale * scale + pixel) * shape.out_channels;
            const int64_t addend_start = at->sample * shape.addend_sample_stride + pixel * shape.addend_pixel_stride;
            for (int64_t i = 0; i < channels; i += lanes) {
                floats sum = load(memory.sums + at->row * blocks.sums_stride + i);
                if (bias) sum += load(bias + first_channel + i, channels - i);
                if (addend) sum += load(addend + addend_start + first_channel + i, channels - i);
                out.write(start + first_channel + i, sum, channels - i);
            }
        }
    }

    void run(int64_t number, int64_t phase, int64_t first_channel) {
        const bool is_packed = number == region_number;
        if (!is_packed) {
            const int64_t across = ceil_div(shape.out_width, params.task_width);
            part.lay_out(params, number / across * params.task_height, number % across * params.task_width);
            region_number = number;
        }
        const int64_t channels = std::min(blocks.columns, shape.out_channels - first_channel);
        multiply(phase, first_channel / panel_width, ceil_div(channels, panel_width), is_packed);
        epilogue(phase, first_channel, channels);
    }
};

}  // namespace

SDRT_EXPORT int sdrt_tile_convolution(const sdrt_call * call) {
    [[maybe_unused]] const tile_registers registers;
    const auto &       params = *static_cast<const tile_conv_params *>(call->state);
    const conv_shape & shape  = params.shape;
    worker             own{ call, params };

    const int64_t regions = ceil_div(shape.batch * shape.out_height, params.task_height) * ceil_div(shape.out_width, params.task_width);
    const int64_t phases  = params.has_phases ? 4 : 1;
    const int64_t column_blocks = ceil_div(shape.out_channels, params.blocks.columns);
    parallel_for(call, static_cast<int64_t *>(call->workspace), regions * phases * column_blocks, [&](int64_t task) {
        own.run(task / column_blocks / phases, task / column_blocks % phases, task % column_blocks * params.blocks.columns);
    });
    return 0;
}
