// The part of a convolution's output that one task computes, and how its patch of the input is laid out.
//
// A patch, with its padding, is packed as [line of channels][row][column][line]. A tile is 16 places that
// follow one another in it, and each tap reads the same tiles at an offset. Where a tile runs over the end
// of a row, the sums of the places between are not used.
#pragma once

#include "../convolution.h"
#include "blocking.h"

constexpr int64_t max_pixels = max_tiles * tile_height;

// The fields match the state in convolution.py.
struct tile_conv_params {
    conv_shape shape;  // of one phase
    blocking   blocks;
    int64_t    task_samples;  // more than one only if it takes them whole
    int64_t    task_height;
    int64_t    task_width;
    int64_t    plane;        // the bytes of one line of channels of a patch
    int64_t    has_phases;
    int64_t    is_int8;
    int64_t    x_is_bf16;
    int64_t    out_is_bf16;

    int64_t regions_across() const { return ceil_div(shape.out_width, task_width); }
    int64_t regions_down() const { return ceil_div(shape.out_height, task_height); }
    int64_t regions() const { return ceil_div(shape.batch, task_samples) * regions_down() * regions_across(); }
};

struct output_pixel {
    int32_t sample;
    int32_t y;
    int32_t x;
    int32_t row;  // of the sums
};

struct region {
    int64_t first_sample;
    int64_t samples;

    // Each sample's patch, in the padded input.
    int64_t top;
    int64_t left;
    int64_t height;
    int64_t width;

    int64_t      pixel_count;
    output_pixel pixels[max_pixels];
    int64_t      tiles;
    int32_t      tile_offsets[max_tiles];

    void lay_out(const tile_conv_params & params, int64_t number) {
        const conv_shape & shape   = params.shape;
        const int64_t      first_x = number % params.regions_across() * params.task_width;
        const int64_t      first_y = number / params.regions_across() % params.regions_down() * params.task_height;
        const int64_t      columns = std::min(params.task_width, shape.out_width - first_x);
        const int64_t      rows    = std::min(params.task_height, shape.out_height - first_y);

        first_sample = number / params.regions_across() / params.regions_down() * params.task_samples;
        samples      = std::min(params.task_samples, shape.batch - first_sample);
        top          = first_y * shape.stride_y;
        left         = first_x * shape.stride_x;
        height       = (rows - 1) * shape.stride_y + shape.kernel_y + params.has_phases;
        width        = (columns - 1) * shape.stride_x + shape.kernel_x + params.has_phases;

        pixel_count = tiles = 0;
        for (int64_t row = 0; row < samples * rows; row++) {
            const int64_t row_start = (row / rows * height + row % rows * shape.stride_y) * width;
            for (int64_t x = 0; x < columns; x++) {
                const int32_t sums_row = row_of_sums(row_start + x * shape.stride_x, shape.stride_x);
                pixels[pixel_count++]  = { int32_t(first_sample + row / rows), int32_t(first_y + row % rows),
                                           int32_t(first_x + x), sums_row };
            }
        }
    }

    // Finds a place of the patch in the last tile, or else starts a tile there.
    int32_t row_of_sums(int64_t place, int64_t stride) {
        const int64_t distance = tiles ? place - tile_offsets[tiles - 1] / line_bytes : 0;
        if (tiles && distance < tile_height * stride && distance % stride == 0) {
            return (tiles - 1) * tile_height + distance / stride;
        }
        tile_offsets[tiles] = place * line_bytes;
        return tiles++ * tile_height;
    }

    // Calls body(index) for each place of a sample's patch, with where it starts in the input, or -1 in the padding.
    template <typename Body>
    SDRT_INLINE void for_each_place(const conv_shape & shape, int64_t sample, Body body) const {
        for (int64_t y = top; y < top + height; y++) {
            for (int64_t x = left; x < left + width; x++) body(shape.input_index(first_sample + sample, y, x));
        }
    }
};
