// Direct convolution as a product whose rows point into the picture, so that no im2col buffer is made.
#include "convolution.h"

namespace {

constexpr int64_t block_pixels = 96;   // their inputs stay in L2 while the panels pass
constexpr int64_t block_panels = 4;
constexpr int64_t block_depth  = 256;  // one panel of this depth stays in L1

alignas(64) const float zeros[block_depth] = {};

template <typename Weight>
void convolve_block(const operands & io, const Weight * weight, int64_t first_pixel, int64_t first_panel) {
    const convolution & s    = io.shape;
    const int64_t       area = s.out_height * s.out_width, taps = s.kernel_y * s.kernel_x;
    const int64_t       pixels = std::min(block_pixels, s.batch * area - first_pixel);
    const int64_t       panels = std::min(block_panels, s.panels() - first_panel);

    alignas(64) float sums[block_panels][block_pixels * panel_width], room[block_depth * panel_width];
    const float *     rows[block_pixels];
    int64_t           sample[block_pixels], y[block_pixels], x[block_pixels];
    for (int64_t i = 0; i < pixels; i++) {
        sample[i] = (first_pixel + i) / area;
        y[i]      = (first_pixel + i) % area / s.out_width;
        x[i]      = (first_pixel + i) % s.out_width;
    }

    for (int64_t channel = 0; channel < s.channels; channel += block_depth) {
        const int64_t depth = std::min(block_depth, s.channels - channel);
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t dy = tap / s.kernel_x * s.dilation_y, dx = tap % s.kernel_x * s.dilation_x;
            for (int64_t i = 0; i < pixels; i++) {
                const float * pixel = io.pixel(sample[i], y[i] * s.stride_y + dy, x[i] * s.stride_x + dx);
                rows[i]             = pixel ? pixel + channel : zeros;
            }
            for (int64_t p = 0; p < panels; p++) {
                const Weight * panel = weight + (((first_panel + p) * taps + tap) * s.channels + channel) * panel_width;
                multiply(scattered_rows{ rows }, pixels, widened(panel, depth, room), depth, sums[p], channel || tap);
            }
        }
    }

    for (int64_t i = 0; i < pixels; i++) {
        for (int64_t column = 0; column < panels * panel_width; column += lanes) {
            const floats sum = load(sums[column / panel_width] + i * panel_width + column % panel_width);
            io.finish(sum, sample[i], y[i] * s.out_width + x[i], first_panel * panel_width + column);
        }
    }
}

}  // namespace

SDRT_EXPORT int sdrt_panel_width() {
    return panel_width;
}

// The workspace is one counter.
SDRT_EXPORT int sdrt_convolution(const sdrt_call * call) {
    const operands      io(call);
    const convolution & s      = io.shape;
    const int64_t       across = ceil_div(s.panels(), block_panels);
    const int64_t       down   = ceil_div(s.batch * s.out_height * s.out_width, block_pixels);
    io.with_weight([&](auto * weight) {
        parallel_for(call, static_cast<int64_t *>(call->workspace), down * across, [&](int64_t i) {
            convolve_block(io, weight, i / across * block_pixels, i % across * block_panels);
        });
    });
    return 0;
}
