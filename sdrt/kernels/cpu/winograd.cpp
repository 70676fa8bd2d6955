// 3x3 convolution by Winograd's F(4x4, 3x3): 36 products for a tile of 16 outputs, in place of 144.
//
// The picture's tiles are transformed a chunk at a time into the workspace, where each of the 36
// points of the 6x6 has a plane. A task multiplies up to block_tiles tiles by one panel of weights,
// with a GEMM for each point. Weights are transformed on the fly, one row of the 6x6 at a time, so
// they stay in memory at their stored size.
#include "convolution.h"

namespace {

// The interpolation points are 0, ±a, ±b and infinity. These round about three times less than the
// textbook's 1 and 2.
constexpr float a  = 0.625f;
constexpr float b  = 1.5f;
constexpr float a2 = a * a;
constexpr float b2 = b * b;

constexpr int     points      = 6 * 6;
constexpr int64_t block_tiles = 96;
constexpr int64_t block_depth = 128;
constexpr int64_t chunk_bytes = 6 << 20;  // of transformed input, which every panel reads from L3
constexpr int64_t skew        = 16;  // floats between planes, so that they fall in different cache sets
constexpr int64_t sums_plane  = block_tiles * panel_width + skew;

// Computes the one-dimensional input transform, B^T d.
SDRT_INLINE void transform_input(const floats (&d)[6], floats (&out)[6]) {
    const floats even_a = d[4] - b2 * d[2];
    const floats odd_a  = d[3] - b2 * d[1];
    const floats even_b = d[4] - a2 * d[2];
    const floats odd_b  = d[3] - a2 * d[1];

    out[0] = a2 * b2 * d[0] - (a2 + b2) * d[2] + d[4];
    out[1] = even_a + a * odd_a;
    out[2] = even_a - a * odd_a;
    out[3] = even_b + b * odd_b;
    out[4] = even_b - b * odd_b;
    out[5] = a2 * b2 * d[1] - (a2 + b2) * d[3] + d[5];
}

// Computes one entry of the filter transform, G g: the filter as a polynomial, at one point.
// Interpolation's divisors are left to transform_output.
template <int Point> SDRT_INLINE floats filter_at(floats g0, floats g1, floats g2) {
    if constexpr (Point == 0) return g0;
    if constexpr (Point == 5) return g2;
    constexpr float p = (Point < 3 ? a : b) * (Point % 2 ? 1 : -1);
    return (g0 + p * p * g2) + p * g1;
}

// Computes the one-dimensional output transform, A^T m.
SDRT_INLINE void transform_output(const floats (&m)[6], floats (&out)[4]) {
    constexpr float scale_a = 1 / (2 * a2 * (a2 - b2));
    constexpr float scale_b = 1 / (2 * b2 * (b2 - a2));

    const floats even_a = m[1] + m[2];
    const floats odd_a  = m[1] - m[2];
    const floats even_b = m[3] + m[4];
    const floats odd_b  = m[3] - m[4];

    out[0] = 1 / (a2 * b2) * m[0] + scale_a * even_a + scale_b * even_b;
    out[1] = a * scale_a * odd_a + b * scale_b * odd_b;
    out[2] = a2 * scale_a * even_a + b2 * scale_b * even_b;
    out[3] = a * a2 * scale_a * odd_a + b * b2 * scale_b * odd_b + m[5];
}

// The top left pixel of a tile of the output.
struct tile_origin {
    int64_t sample;
    int64_t y;
    int64_t x;
};

// How the output is cut into tiles and chunks, and where things lie in the workspace. That holds
// the chunk's input as [channel block][point][tile][block_depth], and each thread's sums.
struct tiling {
    int64_t tiles_down;
    int64_t tiles_across;
    int64_t tiles;
    int64_t channel_blocks;
    int64_t chunk_tiles;
    int64_t input_plane;  // in floats

    explicit tiling(const conv_shape & shape) :
        tiles_down(ceil_div(shape.out_height, 4)),
        tiles_across(ceil_div(shape.out_width, 4)),
        tiles(shape.batch * tiles_down * tiles_across),
        channel_blocks(ceil_div(shape.channels, block_depth)) {
        const int64_t block_bytes = channel_blocks * points * block_depth * 4 * block_tiles;
        const int64_t most_tiles  = std::max<int64_t>(chunk_bytes / block_bytes, 1) * block_tiles;
        const int64_t chunks      = ceil_div(tiles, most_tiles);
        chunk_tiles               = ceil_div(tiles, chunks);
        input_plane               = chunk_tiles * block_depth + skew;
    }

    tile_origin origin(int64_t tile) const {
        const int64_t sample = tile / (tiles_down * tiles_across);
        const int64_t y      = tile / tiles_across % tiles_down * 4;
        const int64_t x      = tile % tiles_across * 4;
        return { sample, y, x };
    }

    // In floats.
    int64_t sums_offset(int thread) const {
        return skew + channel_blocks * points * input_plane + thread * points * sums_plane;
    }
};

// Transforms the 6x6 input pixels of one tile, along x and then along y, into the points' planes.
void transform_input_tile(const conv_operands & operands, const tiling & layout, tile_origin tile,
                          float * transformed) {
    const float * pixels[6][6];
    for (int point = 0; point < points; point++) {
        const int y  = point / 6;
        const int x  = point % 6;
        pixels[y][x] = operands.input_pixel(tile.sample, tile.y + y, tile.x + x);
    }
    for (int64_t channel = 0; channel < operands.shape.channels; channel += lanes) {
        const int64_t block = channel / block_depth;
        float * planes = transformed + block * points * layout.input_plane + channel % block_depth;

        floats along_x[6][6];
        floats line[6];
        floats result[6];
        for (int y = 0; y < 6; y++) {
#pragma GCC unroll 6
            for (int x = 0; x < 6; x++) {
                line[x] = pixels[y][x] ? load(pixels[y][x] + channel) : floats{};
            }
            transform_input(line, along_x[y]);
        }
        for (int x = 0; x < 6; x++) {
#pragma GCC unroll 6
            for (int y = 0; y < 6; y++) line[y] = along_x[y][x];
            transform_input(line, result);
#pragma GCC unroll 6
            for (int y = 0; y < 6; y++) store(planes + (y * 6 + x) * layout.input_plane, result[y]);
        }
    }
}

// A panel for each point in one row of the 6x6.
using weight_row = float[6][block_depth * panel_width + skew];

// Computes one row of the transformed 6x6 filters, for `depth` input channels of a panel.
template <int Row, typename Weight>
void transform_weights(const Weight * panel, int64_t tap_stride, int64_t depth, weight_row & out) {
    for (int64_t i = 0; i < depth * panel_width; i += lanes) {
        const auto along_y = [&](int x) {
            return filter_at<Row>(load(panel + x * tap_stride + i),
                                  load(panel + (3 + x) * tap_stride + i),
                                  load(panel + (6 + x) * tap_stride + i));
        };
        const floats g0 = along_y(0);
        const floats g1 = along_y(1);
        const floats g2 = along_y(2);
        store(out[0] + i, g0);
        store(out[1] + i, filter_at<1>(g0, g1, g2));
        store(out[2] + i, filter_at<2>(g0, g1, g2));
        store(out[3] + i, filter_at<3>(g0, g1, g2));
        store(out[4] + i, filter_at<4>(g0, g1, g2));
        store(out[5] + i, g2);
    }
}

// Multiplies `tiles` transformed tiles by one panel of weights, into sums[point][tile][panel_width].
template <typename Weight>
void multiply_tiles(const conv_shape & shape, const tiling & layout, const Weight * panel,
                    const float * input, int64_t tiles, float * sums) {
    constexpr void (*transform_row[])(const Weight *, int64_t, int64_t, weight_row &) = {
        transform_weights<0>, transform_weights<1>, transform_weights<2>,
        transform_weights<3>, transform_weights<4>, transform_weights<5>,
    };
    alignas(64) weight_row weights;
    for (int64_t block = 0; block < layout.channel_blocks; block++) {
        const int64_t channel = block * block_depth;
        const int64_t depth   = std::min(block_depth, shape.channels - channel);
        for (int point = 0; point < points; point++) {
            if (point % 6 == 0) {
                const int64_t tap_stride = shape.channels * panel_width;
                transform_row[point / 6](panel + channel * panel_width, tap_stride, depth, weights);
            }
            const float * plane = input + (block * points + point) * layout.input_plane;
            gemm(packed_rows<block_depth>{ plane }, tiles, weights[point % 6], depth,
                 sums + point * sums_plane, /*accumulate=*/block > 0);
        }
    }
}

// Transforms one vector of channels of a tile's sums back to 4x4 pixels, and runs their epilogue.
void transform_output_tile(const conv_operands & operands, tile_origin tile, const float * sums,
                           int64_t channel) {
    floats along_y[6][4];
    floats line[6];
    floats result[4];
    for (int x = 0; x < 6; x++) {
#pragma GCC unroll 6
        for (int y = 0; y < 6; y++) line[y] = load(sums + (y * 6 + x) * sums_plane);
        transform_output(line, along_y[x]);
    }
    for (int y = 0; y < 4 && tile.y + y < operands.shape.out_height; y++) {
#pragma GCC unroll 6
        for (int x = 0; x < 6; x++) line[x] = along_y[x][y];
        transform_output(line, result);
        for (int x = 0; x < 4 && tile.x + x < operands.shape.out_width; x++) {
            const int64_t pixel = (tile.y + y) * operands.shape.out_width + tile.x + x;
            operands.epilogue(result[x], tile.sample, pixel, channel);
        }
    }
}

}  // namespace

SDRT_EXPORT int64_t sdrt_winograd_workspace(const conv_shape * shape, int threads) {
    return tiling(*shape).sums_offset(threads) * sizeof(float);
}

// The input channels must be whole vectors.
SDRT_EXPORT int sdrt_winograd(const sdrt_call * call) {
    const conv_operands operands(call);
    const conv_shape &  shape = operands.shape;
    const tiling        layout(shape);

    float * input   = static_cast<float *>(call->workspace) + skew;
    float * sums    = static_cast<float *>(call->workspace) + layout.sums_offset(call->thread);

    for (int64_t chunk_start = 0; chunk_start < layout.tiles; chunk_start += layout.chunk_tiles) {
        const int64_t chunk_tiles = std::min(layout.chunk_tiles, layout.tiles - chunk_start);

        parallel_for_small(call, chunk_tiles, [&](int64_t tile) {
            const tile_origin origin = layout.origin(chunk_start + tile);
            transform_input_tile(operands, layout, origin, input + tile * block_depth);
        });

        // The tiles are divided evenly among the blocks, in whole register tiles.
        const int64_t blocks     = ceil_div(chunk_tiles, block_tiles);
        const int64_t task_tiles = ceil_div(ceil_div(chunk_tiles, blocks), tile_rows) * tile_rows;
        const int64_t tasks      = ceil_div(chunk_tiles, task_tiles) * shape.panels();

        parallel_for(call, tasks, [&](int64_t task) {
            const int64_t first_tile = task / shape.panels() * task_tiles;
            const int64_t tiles      = std::min(task_tiles, chunk_tiles - first_tile);
            const int64_t panel      = task % shape.panels();
            operands.dispatch_weight_type([&](auto * weight) {
                multiply_tiles(shape, layout, weight + panel * 9 * shape.channels * panel_width,
                               input + first_tile * block_depth, tiles, sums);
            });
            for (int64_t tile = 0; tile < tiles; tile++) {
                for (int lane = 0; lane < panel_width; lane += lanes) {
                    transform_output_tile(operands, layout.origin(chunk_start + first_tile + tile),
                                          sums + tile * panel_width + lane,
                                          panel * panel_width + lane);
                }
            }
        });
    }
    return 0;
}
