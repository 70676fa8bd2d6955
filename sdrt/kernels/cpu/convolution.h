// What the direct and the Winograd convolution share: their shape, their operands and their epilogue.
#pragma once

#include "gemm.h"

// Activations are channels-last F32. Weights are [output panel][tap][input channel][panel_width].
// The fields match _Shape in convolution.py.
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

    // Returns the channels at a position of the padded, upsampled input, or null in the padding.
    const float * input_pixel(int64_t sample, int64_t padded_y, int64_t padded_x) const {
        const int64_t y = (padded_y - shape.pad_top) >> shape.upsample;
        const int64_t x = (padded_x - shape.pad_left) >> shape.upsample;
        if (y < 0 || y >= shape.height || x < 0 || x >= shape.width) return nullptr;
        return input + ((sample * shape.height + y) * shape.width + x) * shape.channels;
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
