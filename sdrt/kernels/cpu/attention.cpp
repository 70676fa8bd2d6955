// Attention with an online softmax. Queries lie along the vectors, so that no head size wastes lanes and the softmax
// needs no sum across them.
#include <cmath>

#include "product.h"

namespace {

constexpr int64_t block_panels = 4;
constexpr int64_t block_keys   = 192;

// The fields match the state in attention.py. Strides are by sample, head and token; the mask's also by key.
struct attention {
    int64_t batch, heads, shared, queries, keys, size, value_size, causal;
    int64_t q[3], k[3], v[3], out[3], mask[4];
    double  scale;

    int64_t blocks() const { return ceil_div(keys, block_keys); }
    int64_t block_floats() const { return block_keys * (size + value_size); }
    int64_t packed_floats() const { return batch * shared * blocks() * block_floats(); }
    int64_t thread_floats() const { return panel_width * (block_keys + block_panels * (size + value_size + 2)); }
};

const float * input(const sdrt_call * call, int number, const int64_t * strides, int64_t sample, int64_t head) {
    const auto * start = static_cast<const float *>(call->inputs[number]);
    return start ? start + sample * strides[0] + head * strides[1] : nullptr;
}

// One block of one head: its keys by rows, and then its values by channels.
void pack(const sdrt_call * call, const attention & s, int64_t number, float * packed) {
    const int64_t pair = number / s.blocks(), first = number % s.blocks() * block_keys;
    const float * k = input(call, 1, s.k, pair / s.shared, pair % s.shared) + first * s.k[2];
    const float * v = input(call, 2, s.v, pair / s.shared, pair % s.shared) + first * s.v[2];
    float *       values = packed + block_keys * s.size;
    for (int64_t key = 0; key < std::min(block_keys, s.keys - first); key++) {
        std::copy_n(k + key * s.k[2], s.size, packed + key * s.size);
        for (int64_t e = 0; e < s.value_size; e++) values[e * block_keys + key] = v[key * s.v[2] + e];
    }
}

void hide(const attention & s, const float * mask, int64_t query, int64_t key, int64_t keys, float * scores) {
    for (int64_t i = 0; i < keys * panel_width; i++) {
        const int64_t at = key + i / panel_width, row = std::min(query + i % panel_width, s.queries - 1);
        const float bias = mask ? mask[row * s.mask[2] + at * s.mask[3]] : 0.0f;
        scores[i] += std::max(bias, -1e38f);
        if (bias == -INFINITY || (s.causal && at > row)) scores[i] = -INFINITY;
    }
}

// Turns scores into weights, and fades what has been summed so far. `state` is each query's top score and weight.
void soften(float * scores, int64_t keys, float * state, float * totals, int64_t channels) {
    for (int half = 0; half < panel_width; half += lanes) {
        const floats before = load(state + half);
        floats       top = before, weight = {};
        for (int64_t key = 0; key < keys; key++) {
            const floats score = load(scores + key * panel_width + half);
            top                = score > top ? score : top;
        }
        const auto share_of = [&](floats score) { return score - top < -80.0f ? floats{} : exp(score - top); };
        for (float * at = scores + half; at < scores + keys * panel_width; at += panel_width) {
            const floats p = share_of(load(at));
            store(at, p), weight += p;
        }
        const floats fade = share_of(before);
        for (float * at = totals + half; at < totals + channels * panel_width; at += panel_width) store(at, load(at) * fade);
        store(state + half, top);
        store(state + panel_width + half, load(state + panel_width + half) * fade + weight);
    }
}

void attend(const sdrt_call * call, const attention & s, int64_t pair, int64_t first, const float * packed, float * room) {
    const int64_t sample = pair / s.heads, head = pair % s.heads, each = (s.size + s.value_size + 2) * panel_width;
    const int64_t queries = std::min(block_panels * panel_width, s.queries - first), panels = ceil_div(queries, panel_width);
    const float * q = input(call, 0, s.q, sample, head) + first * s.q[2], *mask = input(call, 3, s.mask, sample, head);
    float *       scores = room + block_panels * each;
    const auto    totals = [&](int64_t p) { return room + p * each + s.size * panel_width; };
    const auto    state  = [&](int64_t p) { return totals(p) + s.value_size * panel_width; };

    std::fill_n(room, panels * each, 0.0f);
    for (int64_t i = 0; i < panels * panel_width; i++) {
        const int64_t p = i / panel_width, lane = i % panel_width;
        for (int64_t d = 0; i < queries && d < s.size; d++) room[p * each + d * panel_width + lane] = q[i * s.q[2] + d] * float(s.scale);
        state(p)[lane] = -3e38f;
    }
    packed += pair / (s.heads / s.shared) * s.blocks() * s.block_floats();
    const int64_t end = s.causal ? std::min(s.keys, first + queries) : s.keys;
    for (int64_t key = 0; key < end; key += block_keys, packed += s.block_floats()) {
        const int64_t keys = std::min(block_keys, end - key);
        for (int64_t p = 0; p < panels; p++) {
            multiply(strided_rows{ packed, s.size }, keys, room + p * each, s.size, scores, false);
            if (mask || s.causal) hide(s, mask, first + p * panel_width, key, keys, scores);
            soften(scores, keys, state(p), totals(p), s.value_size);
            multiply(strided_rows{ packed + block_keys * s.size, block_keys }, s.value_size, scores, keys, totals(p), true);
        }
    }
    float * out = static_cast<float *>(call->outputs[0]) + sample * s.out[0] + head * s.out[1] + first * s.out[2];
    for (int64_t i = 0; i < queries; i++) {
        const int64_t p = i / panel_width, lane = i % panel_width;
        const float   weight  = state(p)[panel_width + lane];
        const float   inverse = weight == 0 ? 0 : 1 / weight;  // a query that sees no key gives zeros
        for (int64_t e = 0; e < s.value_size; e++) out[i * s.out[2] + e] = totals(p)[e * panel_width + lane] * inverse;
    }
}

}  // namespace

SDRT_EXPORT int64_t sdrt_attention_workspace(const attention * s, int threads) {
    return 128 + 4 * (s->packed_floats() + threads * s->thread_floats());
}

// The workspace starts with a counter.
SDRT_EXPORT int sdrt_attention(const sdrt_call * call) {
    const auto &  s       = *static_cast<const attention *>(call->state);
    auto *        counter = static_cast<int64_t *>(call->workspace);
    auto *        packed  = reinterpret_cast<float *>((reinterpret_cast<uintptr_t>(counter) + 127) / 64 * 64);
    float *       room    = packed + s.packed_floats() + call->thread * s.thread_floats();
    const int64_t runs    = ceil_div(s.queries, block_panels * panel_width);
    parallel_for(call, counter, s.batch * s.shared * s.blocks(), [&](int64_t i) { pack(call, s, i, packed + i * s.block_floats()); });
    parallel_for(call, counter, s.batch * s.heads * runs, [&](int64_t i) {
        attend(call, s, i / runs, i % runs * block_panels * panel_width, packed, room);
    });
    return 0;
}
