// What the direct and the Winograd convolution share: their description, their operands and their ending.
#pragma once

#include "product.h"

// Activations are channels-last F32. Weights are [output panel][tap][input channel][panel_width].
// The fields match _Shape in convolution.py.
struct convolution {
    int64_t batch, height, width, channels;
    int64_t out_height, out_width, out_channels;
    int64_t kernel_y, kernel_x, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
    int64_t upsample;                      // 1 where the input is read as if doubled in size, else 0
    int64_t addend_sample, addend_pixel;   // the addend's strides, 0 where it is broadcast
    int64_t weight_type;                   // 0 for F32, 1 for F16, 2 for BF16

    int64_t panels() const { return ceil_div(out_channels, panel_width); }
};

struct operands {
    const convolution & shape;
    const float *       x;
    const void *        weight;
    const float *       bias;
    const float *       addend;
    float *             out;

    explicit operands(const sdrt_call * call) :
        shape(*static_cast<const convolution *>(call->state)),
        x(static_cast<const float *>(call->inputs[0])),
        weight(call->inputs[1]),
        bias(static_cast<const float *>(call->inputs[2])),
        addend(static_cast<const float *>(call->inputs[3])),
        out(static_cast<float *>(call->outputs[0])) {}

    // The channels at a position of the padded, upsampled input; null in the padding.
    const float * pixel(int64_t sample, int64_t y, int64_t x_) const {
        y  = (y - shape.pad_top) >> shape.upsample;
        x_ = (x_ - shape.pad_left) >> shape.upsample;
        if (y < 0 || y >= shape.height || x_ < 0 || x_ >= shape.width) return nullptr;
        return x + ((sample * shape.height + y) * shape.width + x_) * shape.channels;
    }

    // Adds the bias and the addend to one vector of sums and stores it.
    SDRT_INLINE void finish(floats sum, int64_t sample, int64_t position, int64_t channel) const {
        const int64_t left = shape.out_channels - channel;
        if (bias) sum += load(bias + channel, left);
        if (addend) sum += load(addend + sample * shape.addend_sample + position * shape.addend_pixel + channel, left);
        const int64_t index = sample * shape.out_height * shape.out_width + position;
        store(out + index * shape.out_channels + channel, sum, left);
    }

    template <typename Body> void with_weight(Body body) const {
        switch (shape.weight_type) {
            case 0: return body(static_cast<const float *>(weight));
            case 1: return body(static_cast<const f16 *>(weight));
            default: return body(static_cast<const bf16 *>(weight));
        }
    }
};
