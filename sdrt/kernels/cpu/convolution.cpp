// Direct convolution as an implicit GEMM: its rows point into the picture, so no im2col buffer is made.
#include "convolution.h"

namespace {

constexpr int64_t block_pixels = 96;  // their inputs stay in L2 while the panels pass
constexpr int64_t block_panels = 4;
constexpr int64_t block_depth  = 256;  // one panel of this depth stays in L1

alignas(64) const float zeros[block_depth] = {};  // the row of a pixel in the padding

// Computes up to block_pixels output pixels by block_panels panels of output channels, with one GEMM
// for each block_depth input channels, tap and panel. Pixels are counted through the whole batch.
template <typename Weight>
void convolve_block(const conv_operands & operands, const Weight * weight, int64_t first_pixel,
                    int64_t first_panel) {
    const conv_shape & shape = operands.shape;

    const int64_t area   = shape.out_height * shape.out_width;
    const int64_t taps   = shape.kernel_y * shape.kernel_x;
    const int64_t pixels = std::min(block_pixels, shape.batch * area - first_pixel);
    const int64_t panels = std::min(block_panels, shape.panels() - first_panel);

    alignas(64) float sums[block_panels][block_pixels * panel_width];
    alignas(64) float widened[block_depth * panel_width];
    const float *     rows[block_pixels];

    int64_t sample[block_pixels];
    int64_t out_y[block_pixels];
    int64_t out_x[block_pixels];
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
        sample[pixel] = (first_pixel + pixel) / area;
        out_y[pixel]  = (first_pixel + pixel) % area / shape.out_width;
        out_x[pixel]  = (first_pixel + pixel) % shape.out_width;
    }

    for (int64_t channel = 0; channel < shape.channels; channel += block_depth) {
        const int64_t depth = std::min(block_depth, shape.channels - channel);
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t tap_y = tap / shape.kernel_x * shape.dilation_y;
            const int64_t tap_x = tap % shape.kernel_x * shape.dilation_x;
            for (int64_t pixel = 0; pixel < pixels; pixel++) {
                const int64_t y      = out_y[pixel] * shape.stride_y + tap_y;
                const int64_t x      = out_x[pixel] * shape.stride_x + tap_x;
                const float * source = operands.input_pixel(sample[pixel], y, x);
                rows[pixel]          = source ? source + channel : zeros;
            }
            for (int64_t panel = 0; panel < panels; panel++) {
                const int64_t row = ((first_panel + panel) * taps + tap) * shape.channels + channel;
                const float * weights    = panel_as_f32(weight + row * panel_width, depth, widened);
                const bool    accumulate = channel || tap;
                gemm(scattered_rows{ rows }, pixels, weights, depth, sums[panel], accumulate);
            }
        }
    }

    for (int64_t pixel = 0; pixel < pixels; pixel++) {
        for (int64_t column = 0; column < panels * panel_width; column += lanes) {
            const float * panel_sums = sums[column / panel_width];
            const floats  sum = load(panel_sums + pixel * panel_width + column % panel_width);
            operands.epilogue(sum, sample[pixel], out_y[pixel] * shape.out_width + out_x[pixel],
                              first_panel * panel_width + column);
        }
    }
}

}  // namespace

SDRT_EXPORT int sdrt_panel_width() {
    return panel_width;
}

// Each block is a task.
SDRT_EXPORT int sdrt_convolution(const sdrt_call * call) {
    const conv_operands operands(call);
    const conv_shape &  shape = operands.shape;

    const int64_t pixels       = shape.batch * shape.out_height * shape.out_width;
    const int64_t panel_blocks = ceil_div(shape.panels(), block_panels);
    const int64_t pixel_blocks = ceil_div(pixels, block_pixels);
    operands.dispatch_weight_type([&](auto * weight) {
        parallel_for(call, pixel_blocks * panel_blocks, [&](int64_t task) {
            const int64_t first_pixel = task / panel_blocks * block_pixels;
            const int64_t first_panel = task % panel_blocks * block_panels;
            convolve_block(operands, weight, first_pixel, first_panel);
        });
    });
    return 0;
}
