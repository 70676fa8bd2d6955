// 3x3 convolution by Winograd's F(4x4, 3x3): 36 products for a tile of 16 outputs, in place of 144.
//
// The picture's tiles are transformed a chunk at a time into the workspace. Weights are transformed on the fly, one row
// of the 6x6 at a time, so they stay in memory at their stored size.
#include "convolution.h"

namespace {

// The points are 0, ±a, ±b and infinity. These round about three times less than the textbook's 1 and 2.
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;

constexpr int64_t block_tiles = 96;
constexpr int64_t block_depth = 128;
constexpr int64_t chunk_bytes = 6 << 20;  // of transformed input, which every panel reads from L3
constexpr int64_t skew        = 16;       // floats between planes, so that they fall in different cache sets
constexpr int64_t sums_plane  = block_tiles * panel_width + skew;

SDRT_INLINE void transform_input(const floats (&d)[6], floats (&out)[6]) {
    const floats even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const floats even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    out[0] = aa * bb * d[0] - (aa + bb) * d[2] + d[4];
    out[1] = even_a + a * odd_a;
    out[2] = even_a - a * odd_a;
    out[3] = even_b + b * odd_b;
    out[4] = even_b - b * odd_b;
    out[5] = aa * bb * d[1] - (aa + bb) * d[3] + d[5];
}

// The filter as a polynomial, at one point. Interpolation's divisors are left to transform_output.
template <int Point> SDRT_INLINE floats evaluate(floats g0, floats g1, floats g2) {
    constexpr float p = (Point < 3 ? a : b) * (Point % 2 ? 1 : -1);
    return Point == 0 ? g0 : Point == 5 ? g2 : (g0 + p * p * g2) + p * g1;
}

SDRT_INLINE void transform_output(const floats (&m)[6], floats (&out)[4]) {
    constexpr float over_a = 1 / (2 * aa * (aa - bb)), over_b = 1 / (2 * bb * (bb - aa));
    const floats    even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    out[0] = 1 / (aa * bb) * m[0] + over_a * even_a + over_b * even_b;
    out[1] = a * over_a * odd_a + b * over_b * odd_b;
    out[2] = aa * over_a * even_a + bb * over_b * even_b;
    out[3] = a * aa * over_a * odd_a + b * bb * over_b * odd_b + m[5];
}

struct tile {
    int64_t sample, y, x;
};

// The workspace is a counter, the chunk's input as [channel block][36][tile][block_depth], and each thread's sums.
struct layout {
    int64_t down, across, tiles, blocks, chunk, plane;

    explicit layout(const convolution & s) :
        down(ceil_div(s.out_height, 4)), across(ceil_div(s.out_width, 4)), tiles(s.batch * down * across),
        blocks(ceil_div(s.channels, block_depth)) {
        const int64_t most = std::max<int64_t>(chunk_bytes / (blocks * 36 * block_depth * 4 * block_tiles), 1) * block_tiles;
        chunk              = ceil_div(tiles, ceil_div(tiles, most));
        plane              = chunk * block_depth + skew;
    }

    tile    at(int64_t i) const { return { i / (down * across), i / across % down * 4, i % across * 4 }; }
    int64_t sums_offset(int thread) const { return skew + blocks * 36 * plane + thread * 36 * sums_plane; }
};

void transform_tile(const operands & io, const layout & l, tile t, float * to) {
    const float * pixels[6][6];
    for (int i = 0; i < 36; i++) pixels[i / 6][i % 6] = io.pixel(t.sample, t.y + i / 6, t.x + i % 6);
    for (int64_t c = 0; c < io.shape.channels; c += lanes) {
        float * planes = to + c / block_depth * 36 * l.plane + c % block_depth;
        floats  half[6][6], line[6], done[6];
        for (int y = 0; y < 6; y++) {
#pragma GCC unroll 6
            for (int x = 0; x < 6; x++) line[x] = pixels[y][x] ? load(pixels[y][x] + c) : floats{};
            transform_input(line, half[y]);
        }
        for (int x = 0; x < 6; x++) {
#pragma GCC unroll 6
            for (int y = 0; y < 6; y++) line[y] = half[y][x];
            transform_input(line, done);
#pragma GCC unroll 6
            for (int y = 0; y < 6; y++) store(planes + (y * 6 + x) * l.plane, done[y]);
        }
    }
}

using weight_row = float[6][block_depth * panel_width + skew];

template <int Row, typename Weight> void transform_weights(const Weight * w, int64_t tap, int64_t depth, weight_row & to) {
    for (int64_t i = 0; i < depth * panel_width; i += lanes) {
        const auto column = [&](int x) {
            return evaluate<Row>(load(w + x * tap + i), load(w + (3 + x) * tap + i), load(w + (6 + x) * tap + i));
        };
        const floats g0 = column(0), g1 = column(1), g2 = column(2);
        store(to[0] + i, g0);
        store(to[1] + i, evaluate<1>(g0, g1, g2));
        store(to[2] + i, evaluate<2>(g0, g1, g2));
        store(to[3] + i, evaluate<3>(g0, g1, g2));
        store(to[4] + i, evaluate<4>(g0, g1, g2));
        store(to[5] + i, g2);
    }
}

template <typename Weight>
void multiply_tiles(const convolution & s, const layout & l, const Weight * panel, const float * input, int64_t count,
                    float * sums) {
    constexpr void (*transforms[])(const Weight *, int64_t, int64_t, weight_row &) = {
        transform_weights<0>, transform_weights<1>, transform_weights<2>,
        transform_weights<3>, transform_weights<4>, transform_weights<5>,
    };
    alignas(64) weight_row weights;
    for (int64_t block = 0; block < l.blocks; block++) {
        const int64_t channel = block * block_depth, depth = std::min(block_depth, s.channels - channel);
        for (int point = 0; point < 36; point++) {
            if (point % 6 == 0) transforms[point / 6](panel + channel * panel_width, s.channels * panel_width, depth, weights);
            const packed_rows<block_depth> rows{ input + (block * 36 + point) * l.plane };
            multiply(rows, count, weights[point % 6], depth, sums + point * sums_plane, block > 0);
        }
    }
}

void finish_tile(const operands & io, tile t, const float * sums, int64_t channel) {
    floats half[6][4], line[6], done[4];
    for (int x = 0; x < 6; x++) {
#pragma GCC unroll 6
        for (int y = 0; y < 6; y++) line[y] = load(sums + (y * 6 + x) * sums_plane);
        transform_output(line, half[x]);
    }
    for (int y = 0; y < 4 && t.y + y < io.shape.out_height; y++) {
#pragma GCC unroll 6
        for (int x = 0; x < 6; x++) line[x] = half[x][y];
        transform_output(line, done);
        for (int x = 0; x < 4 && t.x + x < io.shape.out_width; x++) {
            io.finish(done[x], t.sample, (t.y + y) * io.shape.out_width + t.x + x, channel);
        }
    }
}

}  // namespace

SDRT_EXPORT int64_t sdrt_winograd_workspace(const convolution * shape, int threads) {
    return layout(*shape).sums_offset(threads) * sizeof(float);
}

// The channels must be whole vectors.
SDRT_EXPORT int sdrt_winograd(const sdrt_call * call) {
    const operands      io(call);
    const convolution & s = io.shape;
    const layout        l(s);
    auto *              counter = static_cast<int64_t *>(call->workspace);
    float *             input   = static_cast<float *>(call->workspace) + skew;
    float *             sums    = static_cast<float *>(call->workspace) + l.sums_offset(call->thread);

    for (int64_t first = 0; first < l.tiles; first += l.chunk) {
        const int64_t count = std::min(l.chunk, l.tiles - first);
        const share   mine(call, count);
        for (int64_t i = mine.begin; i < mine.end; i++) transform_tile(io, l, l.at(first + i), input + i * block_depth);

        const int64_t blocks = ceil_div(count, block_tiles);
        const int64_t height = ceil_div(ceil_div(count, blocks), tile_rows) * tile_rows;
        parallel_for(call, counter, ceil_div(count, height) * s.panels(), [&](int64_t task) {
            const int64_t start = task / s.panels() * height, rows = std::min(height, count - start), panel = task % s.panels();
            io.with_weight([&](auto * weight) {
                multiply_tiles(s, l, weight + panel * 9 * s.channels * panel_width, input + start * block_depth, rows, sums);
            });
            for (int64_t i = 0; i < rows; i++) {
                for (int half = 0; half < panel_width; half += lanes) {
                    finish_tile(io, l.at(first + start + i), sums + i * panel_width + half, panel * panel_width + half);
                }
            }
        });
    }
    return 0;
}
