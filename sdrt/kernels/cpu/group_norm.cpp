// Group norm on channels-last F32, with its weight, its bias and an optional SiLU, in two passes
// over memory: one for the moments of each chunk of pixels, and one to normalise.
#include <cmath>

#include "simd.h"

namespace {

constexpr int64_t prefetch_floats = 2048;

// The fields match the state in group_norm.py.
struct group_norm_params {
    int64_t batch;
    int64_t pixels;
    int64_t channels;
    int64_t groups;
    int64_t chunk_pixels;  // fixed, so that the result does not depend on the thread count
    int64_t with_silu;
    int64_t out_is_bf16;
    double  eps;
};

struct group_statistics {
    float mean;
    float inverse_deviation;
};

// Computes each channel's mean, and its sum of squares about that mean, over one chunk.
void chunk_moments(const float * x, int64_t pixels, int64_t channels, float * means,
                   float * squares) {
    for (int64_t channel = 0; channel < channels; channel += lanes) {
        const int64_t remaining = channels - channel;

        floats sum{};
        for (int64_t pixel = 0; pixel < pixels; pixel++) {
            sum += load(x + pixel * channels + channel, remaining);
            __builtin_prefetch(x + pixels * (channels + channel) + pixel * lanes, 0, 2);  // the next chunk, in order
        }
        const floats mean = sum / float(pixels);

        floats square{};
        for (int64_t pixel = 0; pixel < pixels; pixel++) {
            const floats offset = load(x + pixel * channels + channel, remaining) - mean;
            square += offset * offset;
        }
        store(means + channel, mean, remaining);
        store(squares + channel, square, remaining);
    }
}

// Merges the moments of one group over the chunks of one sample, in F64 and about the first mean.
group_statistics merge_moments(const group_norm_params & params, const float * moments,
                               int64_t first_channel) {
    const int64_t group_width = params.channels / params.groups;
    const double  origin      = moments[first_channel];
    const double  count       = double(params.pixels) * group_width;

    double sum    = 0;
    double square = 0;
    for (int64_t start = 0; start < params.pixels; start += params.chunk_pixels) {
        const double pixels = std::min(params.chunk_pixels, params.pixels - start);
        for (int64_t channel = first_channel; channel < first_channel + group_width; channel++) {
            const double offset = moments[channel] - origin;
            sum += pixels * offset;
            square += moments[params.channels + channel] + pixels * offset * offset;
        }
        moments += 2 * params.channels;
    }
    const float  mean     = origin + sum / count;
    const double variance = std::max(square / count - sum * sum / (count * count), 0.0);
    return { mean, float(1 / std::sqrt(variance + params.eps)) };
}

}  // namespace

// The workspace holds records of 2 * channels floats: the means and sums of squares of each chunk of
// each sample, and then the means and scales of each sample.
SDRT_EXPORT int sdrt_group_norm(const sdrt_call * call) {
    const auto   params = *static_cast<const group_norm_params *>(call->state);
    const auto * x      = static_cast<const float *>(call->inputs[0]);
    const auto * weight = static_cast<const float *>(call->inputs[1]);
    const auto * bias   = static_cast<const float *>(call->inputs[2]);

    const activations out{ call->outputs[0], !!params.out_is_bf16 };

    const int64_t chunks      = ceil_div(params.pixels, params.chunk_pixels);
    const int64_t group_width = params.channels / params.groups;
    const int64_t record      = 2 * params.channels;
    auto *        moments     = static_cast<float *>(call->workspace);
    float *       factors     = moments + params.batch * chunks * record;

    parallel_for_small(call, params.batch * chunks, [&](int64_t chunk) {
        const int64_t sample = chunk / chunks;
        const int64_t start  = chunk % chunks * params.chunk_pixels;
        const int64_t pixels = std::min(params.chunk_pixels, params.pixels - start);
        const float * source = x + (sample * params.pixels + start) * params.channels;
        float *       means  = moments + chunk * record;
        chunk_moments(source, pixels, params.channels, means, means + params.channels);
    });

    parallel_for_small(call, params.batch * params.groups, [&](int64_t group) {
        const int64_t sample = group / params.groups;
        const int64_t first  = group % params.groups * group_width;
        const auto [mean, scale] = merge_moments(params, moments + sample * chunks * record, first);

        float * means  = factors + sample * record;
        float * scales = means + params.channels;
        for (int64_t channel = first; channel < first + group_width; channel++) {
            means[channel]  = mean;
            scales[channel] = weight ? scale * weight[channel] : scale;
        }
    });

    parallel_for_small(call, params.batch * params.pixels, [&](int64_t pixel) {
        const float * means  = factors + pixel / params.pixels * record;
        const float * scales = means + params.channels;
        for (int64_t channel = 0; channel < params.channels; channel += lanes) {
            const int64_t remaining = params.channels - channel;
            const floats  value     = load(x + pixel * params.channels + channel, remaining);
            __builtin_prefetch(x + pixel * params.channels + channel + prefetch_floats, 0, 2);
            const floats  centred   = value - load(means + channel, remaining);

            floats y = centred * load(scales + channel, remaining);
            if (bias) y += load(bias + channel, remaining);
            if (params.with_silu) y = silu(y);
            out.write(pixel * params.channels + channel, y, remaining);
        }
    });
    return 0;
}
