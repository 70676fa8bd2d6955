// What the convolutions share: their shape, their operands and their epilogue.
#pragma once

#include "gemm.h"

// Activations are channels-last F32. Weights are [output panel][tap][input channel][panel_width].
// The fields match ConvShape in convolution.py.
struct conv_shape {
    int64_t batch;
    int64_t height;
    int64_t width;
    int64_t channels;
    int64_t out_height;
    int64_t out_width;
    int64_t out_channels;
    int64_t kernel_y;
    int64_t kernel_x;
    int64_t stride_y;
    int64_t stride_x;
    int64_t dilation_y;
    int64_t dilation_x;
    int64_t pad_top;
    int64_t pad_left;
    int64_t upsample;              // 1 where the input is read as if doubled in size, else 0
    int64_t addend_sample_stride;  // 0 where the addend is broadcast
    int64_t addend_pixel_stride;   // likewise
    int64_t weight_type;           // 0 for F32, 1 for F16, 2 for BF16

    int64_t panels() const { return ceil_div(out_channels, panel_width); }

    // Returns where the channels at a position of the padded, upsampled input start, or -1 in the padding.
    int64_t input_index(int64_t sample, int64_t padded_y, int64_t padded_x) const {
        const int64_t y = (padded_y - pad_top) >> upsample;
        const int64_t x = (padded_x - pad_left) >> upsample;
        if (y < 0 || y >= height || x < 0 || x >= width) return -1;
        return ((sample * height + y) * width + x) * channels;
    }
};

struct conv_operands {
    const conv_shape & shape;
    const float *      input;
    const void *       weight;
    const float *      bias;    // may be null
    const float *      addend;  // may be null
    float *            out;

    explicit conv_operands(const sdrt_call * call) :
        shape(*static_cast<const conv_shape *>(call->state)),
        input(static_cast<const float *>(call->inputs[0])),
        weight(call->inputs[1]),
        bias(static_cast<const float *>(call->inputs[2])),
        addend(static_cast<const float *>(call->inputs[3])),
        out(static_cast<float *>(call->outputs[0])) {}

    // Returns those channels, or null in the padding.
    const float * input_pixel(int64_t sample, int64_t padded_y, int64_t padded_x) const {
        const int64_t index = shape.input_index(sample, padded_y, padded_x);
        return index < 0 ? nullptr : input + index;
    }

    // Adds the bias and the addend to one vector of sums and stores it. `pixel` counts within a sample.
    SDRT_INLINE void epilogue(floats sum, int64_t sample, int64_t pixel, int64_t channel) const {
        const int64_t remaining = shape.out_channels - channel;
        if (bias) sum += load(bias + channel, remaining);
        if (addend) {
            const float * of_sample = addend + sample * shape.addend_sample_stride;
            sum += load(of_sample + pixel * shape.addend_pixel_stride + channel, remaining);
        }
        const int64_t pixel_in_batch = sample * shape.out_height * shape.out_width + pixel;
        store(out + pixel_in_batch * shape.out_channels + channel, sum, remaining);
    }

    // Calls body(weight) with a pointer of the weight's own type.
    template <typename Body> void dispatch_weight_type(Body body) const {
        switch (shape.weight_type) {
            case 0: return body(static_cast<const float *>(weight));
            case 1: return body(static_cast<const f16 *>(weight));
            default: return body(static_cast<const bf16 *>(weight));
        }
    }
};
