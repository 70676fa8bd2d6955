// Group norm on channels-last F32, with its weight, its bias and an optional SiLU, in two passes over memory.
#include <cmath>

#include "simd.h"

namespace {

// The fields match the state in group_norm.py.
struct group_norm {
    int64_t batch, pixels, channels, groups;
    int64_t chunk;  // pixels summed at a time; fixed, so that the result does not depend on the thread count
    int64_t with_silu;
    double  eps;
};

// Each channel's mean, and its sum of squares about that mean, over one chunk.
void summarise(const float * x, int64_t pixels, int64_t channels, float * means, float * squares) {
    for (int64_t c = 0; c < channels; c += lanes) {
        const int64_t left = channels - c;
        floats        sum{}, square{};
        for (int64_t i = 0; i < pixels; i++) sum += load(x + i * channels + c, left);
        const floats mean = sum / float(pixels);
        for (int64_t i = 0; i < pixels; i++) {
            const floats offset = load(x + i * channels + c, left) - mean;
            square += offset * offset;
        }
        store(means + c, mean, left);
        store(squares + c, square, left);
    }
}

// Merges the summaries of one group of one sample into its mean and its reciprocal deviation.
void merge(const group_norm & s, const float * summaries, int64_t first_channel, float & mean, float & scale) {
    const int64_t width = s.channels / s.groups;
    const double  origin = summaries[first_channel], count = double(s.pixels) * width;
    double        sum = 0, square = 0;
    for (int64_t start = 0; start < s.pixels; start += s.chunk, summaries += 2 * s.channels) {
        const double pixels = std::min(s.chunk, s.pixels - start);
        for (int64_t c = first_channel; c < first_channel + width; c++) {
            const double offset = summaries[c] - origin;
            sum += pixels * offset;
            square += summaries[s.channels + c] + pixels * offset * offset;
        }
    }
    mean  = origin + sum / count;
    scale = 1 / std::sqrt(std::max(square / count - sum * sum / (count * count), 0.0) + s.eps);
}

}  // namespace

// The workspace holds 2 * channels floats for each chunk of each sample, and as many again for each sample.
SDRT_EXPORT int sdrt_group_norm(const sdrt_call * call) {
    const auto &  s      = *static_cast<const group_norm *>(call->state);
    const auto *  x      = static_cast<const float *>(call->inputs[0]);
    const auto *  weight = static_cast<const float *>(call->inputs[1]);
    const auto *  bias   = static_cast<const float *>(call->inputs[2]);
    auto *        out    = static_cast<float *>(call->outputs[0]);
    const int64_t chunks = ceil_div(s.pixels, s.chunk), width = s.channels / s.groups, pair = 2 * s.channels;
    auto *        summaries = static_cast<float *>(call->workspace);
    float *       factors   = summaries + s.batch * chunks * pair;

    const share my_chunks(call, s.batch * chunks);
    for (int64_t i = my_chunks.begin; i < my_chunks.end; i++) {
        const int64_t start = i % chunks * s.chunk;
        summarise(x + (i / chunks * s.pixels + start) * s.channels, std::min(s.chunk, s.pixels - start), s.channels,
                  summaries + i * pair, summaries + i * pair + s.channels);
    }
    call->barrier(call);

    const share my_groups(call, s.batch * s.groups);
    for (int64_t i = my_groups.begin; i < my_groups.end; i++) {
        const int64_t sample = i / s.groups, first = i % s.groups * width;
        float         mean, scale;
        merge(s, summaries + sample * chunks * pair, first, mean, scale);
        for (int64_t c = first; c < first + width; c++) {
            factors[sample * pair + c]              = mean;
            factors[sample * pair + s.channels + c] = weight ? scale * weight[c] : scale;
        }
    }
    call->barrier(call);

    const share my_pixels(call, s.batch * s.pixels);
    for (int64_t i = my_pixels.begin; i < my_pixels.end; i++) {
        const float * means = factors + i / s.pixels * pair, * scales = means + s.channels;
        for (int64_t c = 0; c < s.channels; c += lanes) {
            const int64_t left = s.channels - c;
            floats y = (load(x + i * s.channels + c, left) - load(means + c, left)) * load(scales + c, left);
            if (bias) y += load(bias + c, left);
            store(out + i * s.channels + c, s.with_silu ? silu(y) : y, left);
        }
    }
    return 0;
}
