// Direct convolution in BF16 or INT8, as a product for each tap.
//
// A 3x3 convolution of a picture that is doubled in size has four phases. Each is a 2x2 convolution of the
// picture as it is, and gives one corner of each 2x2 square of the output.
#include "ranges.h"
#include "region.h"

namespace {

SDRT_INLINE void add_to(float * sums, const float * addend, int64_t count) {
    for (int64_t i = 0; i < count; i += lanes) store(sums + i, load(sums + i) + load(addend + i, count - i));
}

// One thread, with the task that it has in hand.
struct worker {
    const sdrt_call *        call;
    const tile_conv_params & params;
    const conv_shape &       shape  = params.shape;
    const blocking &         blocks = params.blocks;
    const int64_t lines = ceil_div(shape.channels, params.is_int8 ? line_values<uint8_t> : line_values<bf16>);
    const int64_t            taps   = shape.kernel_y * shape.kernel_x;
    const thread_memory      memory{ call, blocks };
    const activations        x{ call->inputs[0], !!params.x_is_bf16 };
    const activations        out{ call->outputs[0], !!params.out_is_bf16 };

    int64_t region_number = -1;
    int64_t phase         = 0;
    int64_t first_channel = 0;
    int64_t channels      = 0;

    region     part{};
    byte_range ranges[max_tiles] = {};  // of each sample's patch, for INT8

    void find_ranges() {
        for (int64_t sample = 0; sample < part.samples; sample++) {
            range_finder finder;
            part.for_each_place(shape, sample, [&](int64_t start) {
                if (start >= 0) finder.include(x, start, shape.channels);
            });
            ranges[sample] = finder.range();
        }
    }

    template <typename Value> void pack_patch(int64_t first_line, int64_t count, char * packed) const {
        // These are copies, since a store of bytes could be thought to change anything.
        const activations input = x;
        const int64_t     depth = shape.channels;
        const int64_t     plane = params.plane;
        for (int64_t sample = 0; sample < part.samples; sample++) {
            const byte_range range = ranges[sample];
            part.for_each_place(shape, sample, [&](int64_t start) {
                for (int64_t line = 0; line < count; line++) {
                    const int64_t channel = (first_line + line) * line_values<Value>;
                    const int64_t present = start < 0 ? 0 : depth - channel;
                    store_line(packed + line * plane, sizeof(Value) == 1
                                                          ? range.load_line(input, start + channel, present)
                                                          : load_line(input, start + channel, present));
                }
                packed += line_bytes;
            });
        }
    }

    // Returns where the task's channels of a pixel start in the output, and in the addend.
    std::pair<int64_t, int64_t> starts_of(const output_pixel & at) const {
        const int64_t scale = 1 + params.has_phases;
        const int64_t width = shape.out_width * scale;
        const int64_t pixel = (at.y * scale + phase / 2) * width + at.x * scale + phase % 2;
        return { (at.sample * shape.out_height * scale * width + pixel) * shape.out_channels + first_channel,
                 at.sample * shape.addend_sample_stride + pixel * shape.addend_pixel_stride + first_channel };
    }

    // Lists what the epilogue writes and reads, and returns the count of the runs.
    int64_t epilogue_runs(byte_run * runs) const {
        const activations addend{ call->inputs[3], false };
        int64_t           count = 0;
        for (int64_t i = 0; i < part.pixel_count; i++) {
            const auto [start, addend_start] = starts_of(part.pixels[i]);
            runs[count++] = { out.address(start), channels * out.value_bytes() };
            if (shape.addend_pixel_stride)
                runs[count++] = { addend.address(addend_start), channels * addend.value_bytes() };
        }
        return count;
    }

    template <typename Value> void multiply(bool is_packed) const {
        const int64_t first_panel = first_channel / panel_width;
        const int64_t panels      = ceil_div(channels, panel_width);

        int32_t step_offsets[max_steps];
        for (int64_t step = 0; step < blocks.chunk_lines * taps; step++) {
            const int64_t down   = step % taps / shape.kernel_x + phase / 2;
            const int64_t across = step % shape.kernel_x + phase % 2;
            step_offsets[step]   = step / taps * params.plane + (down * part.width + across) * line_bytes;
        }
        const auto weights_at = [&](int64_t panel, int64_t line) {
            const int64_t step = ((phase * shape.panels() + first_panel + panel) * lines + line) * taps;
            return static_cast<const char *>(call->inputs[1]) + step * panel_step_bytes;
        };

        byte_run    later_runs[2 * max_pixels];
        prefetchers ahead;
        if (blocks.keeps_input) {  // otherwise the epilogue is a small part of the work, and L2 is full
            ahead.epilogue = { later_runs, epilogue_runs(later_runs), panels * lines * taps * ceil_div(part.tiles, 2) };
        }
        if (blocks.keeps_input && !is_packed) pack_patch<Value>(0, lines, memory.packed);
        for (int64_t line = 0; line < lines; line += blocks.chunk_lines) {
            const int64_t count  = std::min(blocks.chunk_lines, lines - line);
            char *        packed = memory.packed + (blocks.keeps_input ? line * params.plane : 0);
            if (!blocks.keeps_input) pack_patch<Value>(line, count, packed);
            const tile_rows_of rows{
                packed, shape.stride_x * line_bytes, part.tile_offsets, part.tiles, step_offsets, count * taps
            };
            for (int64_t panel = 0; panel < panels; panel++) {
                const byte_run next = { panel + 1 < panels ? weights_at(panel + 1, line) : weights_at(0, line + count),
                                        rows.steps * panel_step_bytes };
                ahead.next_panel    = { &next, 1, rows.pairs() * rows.steps };
                multiply_panel<Value>(rows, weights_at(panel, line),
                                      { memory.sums + panel * panel_width, blocks.sums_stride, line > 0 }, &ahead);
            }
        }
    }

    // Turns a pixel's int32 sums into F32. After a weight's panels come each column's scale, and then the sum of its
    // codes.
    void dequantise(float * sums, byte_range range) const {
        const char *  weight     = static_cast<const char *>(call->inputs[1]);
        const float * scales =
            reinterpret_cast<const float *>(weight + shape.panels() * lines * taps * panel_step_bytes) + first_channel;
        const float * code_sums  = scales + shape.panels() * panel_width;
        for (int64_t i = 0; i < channels; i += lanes) {
            const floats total =
                __builtin_convertvector(ints(load(sums + i)), floats) - range.zero * load(code_sums + i);
            store(sums + i, total * load(scales + i) * range.scale);
        }
    }

    // Adds the bias and the addend to the sums, and stores them.
    void epilogue() const {
        const auto * bias   = static_cast<const float *>(call->inputs[2]);
        const auto * addend = static_cast<const float *>(call->inputs[3]);
        for (int64_t pixel = 0; pixel < part.pixel_count; pixel++) {
            const auto [start, addend_start] = starts_of(part.pixels[pixel]);
            float * sums = memory.sums + part.pixels[pixel].row * blocks.sums_stride;
            if (params.is_int8) dequantise(sums, ranges[part.pixels[pixel].sample - part.first_sample]);
            if (bias) add_to(sums, bias + first_channel, channels);
            if (addend) add_to(sums, addend + addend_start, channels);
            out.write(start, sums, channels);
        }
    }

    void run(int64_t number, int64_t of_phase, int64_t channel) {
        const bool is_packed = number == region_number;
        if (!is_packed) part.lay_out(params, number);
        if (!is_packed && params.is_int8) find_ranges();
        region_number = number;
        phase         = of_phase;
        first_channel = channel;
        channels      = std::min(blocks.columns, shape.out_channels - channel);
        params.is_int8 ? multiply<uint8_t>(is_packed) : multiply<bf16>(is_packed);
        epilogue();
    }
};

}  // namespace

SDRT_EXPORT int sdrt_tile_convolution(const sdrt_call * call) {
    [[maybe_unused]] const tile_registers registers;
    const auto &       params = *static_cast<const tile_conv_params *>(call->state);
    const conv_shape & shape  = params.shape;
    worker             own{ call, params };

    const int64_t phases  = params.has_phases ? 4 : 1;
    const int64_t column_blocks = ceil_div(shape.out_channels, params.blocks.columns);
    parallel_for(call, params.regions() * phases * column_blocks, [&](int64_t task) {
        own.run(task / column_blocks / phases, task / column_blocks % phases,
                task % column_blocks * params.blocks.columns);
    });
    return 0;
}
