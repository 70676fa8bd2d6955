// Flash attention: tiled, with an online softmax. Queries lie along the vectors, so that no head size
// wastes lanes and the softmax needs no sum across them.
//
// Keys and values are first packed in blocks of block_keys. A task then takes block_panels panels of
// queries, each of panel_width, through all the blocks of their head.
#include "attention.h"

namespace {

constexpr int64_t block_panels  = 4;
constexpr int64_t block_queries = block_panels * panel_width;
constexpr int64_t block_keys    = 192;

struct f32_attention_params : attention_params {
    int64_t key_blocks() const { return ceil_div(keys, block_keys); }
    int64_t block_floats() const { return block_keys * (head_size + value_size); }
    int64_t packed_floats() const { return batch * kv_heads * key_blocks() * block_floats(); }

    // For a panel of queries: q transposed, the output so far, and the softmax's maximum and sum.
    int64_t panel_floats() const { return (head_size + value_size + 2) * panel_width; }

    // A thread has block_panels of those, and then the scores of one panel for one block of keys.
    int64_t thread_floats() const { return block_panels * panel_floats() + block_keys * panel_width; }
};

// Reads the keys or the values of one head. The first `cached` rows are in a cache, which has the same strides.
struct key_rows {
    const float * fresh;
    const float * cache;
    int64_t       cached;
    int64_t       stride;

    const float * operator[](int64_t key) const {
        return key < cached ? cache + key * stride : fresh + (key - cached) * stride;
    }
};

// Where cached attention has its other inputs, in place of a mask.
constexpr int cache_offset = 2;  // from k and v
constexpr int length_input = 5;

// Returns the start of one head of an input, or null if the input is absent.
const float * input_head(const sdrt_call * call, input_number number, const strides & stride,
                         int64_t sample, int64_t head) {
    const auto * start = static_cast<const float *>(call->inputs[number]);
    return start ? start + stride.index(sample, head, 0) : nullptr;
}

key_rows rows_of(const sdrt_call * call, input_number number, const strides & stride, int64_t sample, int64_t head,
                 int64_t cached) {
    const auto * cache = cached ? static_cast<const float *>(call->inputs[number + cache_offset]) : nullptr;
    return { input_head(call, number, stride, sample, head), cache ? cache + stride.index(sample, head, 0) : nullptr,
             cached, stride.token };
}

// Packs one block of one head: its keys as [key][channel], and then its values as [channel][key].
void pack_kv_block(const sdrt_call * call, const f32_attention_params & params, int64_t cached,
                   int64_t block, float * packed) {
    const int64_t batch_head = block / params.key_blocks();
    const int64_t first_key  = block % params.key_blocks() * block_keys;
    const int64_t sample     = batch_head / params.kv_heads;
    const int64_t head       = batch_head % params.kv_heads;

    const key_rows k = rows_of(call, k_input, params.k, sample, head, cached);
    const key_rows v = rows_of(call, v_input, params.v, sample, head, cached);

    float * packed_values = packed + block_keys * params.head_size;
    for (int64_t key = 0; key < std::min(block_keys, params.keys - first_key); key++) {
        std::copy_n(k[first_key + key], params.head_size, packed + key * params.head_size);
        const float * value = v[first_key + key];
        for (int64_t channel = 0; channel < params.value_size; channel++) {
            packed_values[channel * block_keys + key] = value[channel];
        }
    }
}

// Turns scores[keys][panel_width] into exp(score - maximum), and rescales output[channels][panel_width]
// to the new maximum. `running` has each query's maximum so far, and then each one's sum.
void online_softmax(float * scores, int64_t keys, float * running, float * output,
                    int64_t channels) {
    for (int query = 0; query < panel_width; query += lanes) {
        const floats old_maximum = load(running + query);

        floats maximum = old_maximum;
        for (int64_t key = 0; key < keys; key++) {
            const floats score = load(scores + key * panel_width + query);
            maximum            = score > maximum ? score : maximum;
        }
        const auto shifted_exp = [&](floats score) {
            return score - maximum < -80.0f ? floats{} : exp(score - maximum);
        };

        floats sum = {};
        for (float * at = scores + query; at < scores + keys * panel_width; at += panel_width) {
            const floats probability = shifted_exp(load(at));
            store(at, probability);
            sum += probability;
        }

        const floats rescale = shifted_exp(old_maximum);
        for (float * at = output + query; at < output + channels * panel_width; at += panel_width) {
            store(at, load(at) * rescale);
        }
        store(running + query, maximum);
        float * running_sum = running + panel_width + query;
        store(running_sum, load(running_sum) * rescale + sum);
    }
}

// Computes the output of up to block_queries queries of one head.
void attend(const sdrt_call * call, const f32_attention_params & params, const float * masks, int64_t cached,
            int64_t batch_head, int64_t first_query, const float * packed, float * scratch) {
    const int64_t sample       = batch_head / params.heads;
    const int64_t head         = batch_head % params.heads;
    const int64_t panel_floats = params.panel_floats();
    const int64_t queries      = std::min(block_queries, params.queries - first_query);
    const int64_t panels       = ceil_div(queries, panel_width);

    const float * q = input_head(call, q_input, params.q, sample, head) + first_query * params.q.token;
    const float * mask   = masks ? masks + params.mask.index(sample, head, 0) : nullptr;
    float *       scores = scratch + block_panels * panel_floats;

    // The three parts of a panel's scratch memory.
    const auto q_of = [&](int64_t panel) { return scratch + panel * panel_floats; };
    const auto output_of = [&](int64_t panel) {
        return scratch + panel * panel_floats + params.head_size * panel_width;
    };
    const auto running_of = [&](int64_t panel) {
        return output_of(panel) + params.value_size * panel_width;
    };

    // Transpose and scale the queries. Lanes past the last one stay zero.
    std::fill_n(scratch, panels * panel_floats, 0.0f);
    for (int64_t query = 0; query < panels * panel_width; query++) {
        const int64_t panel = query / panel_width;
        const int64_t lane  = query % panel_width;
        for (int64_t channel = 0; query < queries && channel < params.head_size; channel++) {
            const float scaled = q[query * params.q.token + channel] * float(params.scale);
            q_of(panel)[channel * panel_width + lane] = scaled;
        }
        running_of(panel)[lane] = -3e38f;
    }

    const int64_t batch_kv_head = batch_head / (params.heads / params.kv_heads);
    packed += batch_kv_head * params.key_blocks() * params.block_floats();
    const int64_t end = params.causal ? std::min(params.keys, cached + first_query + queries) : params.keys;
    for (int64_t first_key = 0; first_key < end; first_key += block_keys) {
        const int64_t keys = std::min(block_keys, end - first_key);
        for (int64_t panel = 0; panel < panels; panel++) {
            const strided_rows k{ packed, params.head_size };
            gemm(k, keys, q_of(panel), params.head_size, scores, /*accumulate=*/false);
            const int64_t panel_start = first_query + panel * panel_width;
            if (mask || (params.causal && first_key + keys > cached + panel_start)) {
                apply_masks(params, mask, panel_start, first_key - cached, keys, scores);
            }
            online_softmax(scores, keys, running_of(panel), output_of(panel), params.value_size);
            const strided_rows v{ packed + block_keys * params.head_size, block_keys };
            gemm(v, params.value_size, scores, keys, output_of(panel), /*accumulate=*/true);
        }
        packed += params.block_floats();
    }

    // Divide by the softmax's sum, and transpose back.
    float * out = static_cast<float *>(call->outputs[0]) + sample * params.out.sample +
                  head * params.out.head + first_query * params.out.token;
    for (int64_t query = 0; query < queries; query++) {
        const int64_t panel   = query / panel_width;
        const int64_t lane    = query % panel_width;
        const float   sum     = running_of(panel)[panel_width + lane];
        const float   inverse = sum == 0 ? 0 : 1 / sum;  // a query that sees no key gives zeros
        for (int64_t channel = 0; channel < params.value_size; channel++) {
            const float value = output_of(panel)[channel * panel_width + lane];
            out[query * params.out.token + channel] = value * inverse;
        }
    }
}

void attend_in_panels(const sdrt_call * call, const f32_attention_params & params, const float * masks, int64_t cached) {
    float * packed  = cache_aligned<float>(call->workspace);
    float * scratch = packed + params.packed_floats() + call->thread * params.thread_floats();

    const int64_t query_blocks = ceil_div(params.queries, block_queries);
    const int64_t kv_blocks    = params.batch * params.kv_heads * params.key_blocks();
    parallel_for(call, kv_blocks, [&](int64_t block) {
        pack_kv_block(call, params, cached, block, packed + block * params.block_floats());
    });
    parallel_for(call, params.batch * params.heads * query_blocks, [&](int64_t task) {
        const int64_t batch_head  = task / query_blocks;
        const int64_t first_query = task % query_blocks * block_queries;
        attend(call, params, masks, cached, batch_head, first_query, packed, scratch);
    });
}

// Computes one head of a lone query, which sees every key. Channels lie along the vectors, and nothing is packed.
void attend_alone(const sdrt_call * call, const f32_attention_params & params, int64_t cached, int64_t head) {
    constexpr int64_t block = 4 * lanes;  // keys

    const int64_t  kv_head = head / (params.heads / params.kv_heads);
    const key_rows k       = rows_of(call, k_input, params.k, 0, kv_head, cached);
    const key_rows v       = rows_of(call, v_input, params.v, 0, kv_head, cached);
    const float *  q       = input_head(call, q_input, params.q, 0, head);
    float *        out     = static_cast<float *>(call->outputs[0]) + head * params.out.head;

    std::fill_n(out, params.value_size, 0.0f);
    float maximum = -3e38f;
    float total   = 0;
    for (int64_t first = 0; first < params.keys; first += block) {
        const int64_t keys        = std::min(block, params.keys - first);
        const float   old_maximum = maximum;

        float scores[block];
        std::fill_n(scores, block, -INFINITY);
        for (int64_t key = 0; key < keys; key++) {
            const float * row = k[first + key];
            floats        sums = {};
            for (int64_t at = 0; at < params.head_size; at += lanes) sums += load(q + at) * load(row + at);
            scores[key] = horizontal_sum(sums) * float(params.scale);
            maximum     = std::max(maximum, scores[key]);
        }

        const float rescale = std::exp(old_maximum - maximum);
        floats      sums    = {};
        for (float * at = scores; at < scores + block; at += lanes) {
            const floats shifted = load(at) - maximum;
            store(at, shifted < -80.0f ? floats{} : exp(shifted));
            sums += load(at);
        }
        total = total * rescale + horizontal_sum(sums);

        for (int64_t at = 0; at < params.value_size; at += lanes) store(out + at, load(out + at) * rescale);
        for (int64_t key = 0; key < keys; key++) {
            const float * row = v[first + key];
            for (int64_t at = 0; at < params.value_size; at += lanes) {
                store(out + at, load(out + at) + scores[key] * load(row + at));
            }
        }
    }
    for (int64_t at = 0; at < params.value_size; at++) out[at] /= total;
}

}  // namespace

// The workspace is the packed keys and values, and each thread's scratch memory.
SDRT_EXPORT int64_t sdrt_attention_workspace(const f32_attention_params * params, int threads) {
    return alignment_bytes + 4 * (params->packed_floats() + threads * params->thread_floats());
}

SDRT_EXPORT int sdrt_attention(const sdrt_call * call) {
    const auto & params = *static_cast<const f32_attention_params *>(call->state);
    attend_in_panels(call, params, static_cast<const float *>(call->inputs[mask_input]), /*cached=*/0);
    return 0;
}

// Its state counts the keys of a full cache and of the new tokens. Only those in use are read.
SDRT_EXPORT int sdrt_cached_attention(const sdrt_call * call) {
    auto          params = *static_cast<const f32_attention_params *>(call->state);
    const int64_t length = *static_cast<const int32_t *>(call->inputs[length_input]);
    const int64_t cached = std::clamp<int64_t>(length, 0, params.keys - params.queries);
    params.keys          = cached + params.queries;

    if (params.queries == 1 && params.head_size % lanes == 0 && params.value_size % lanes == 0) {
        parallel_for(call, params.heads, [&](int64_t head) { attend_alone(call, params, cached, head); });
    } else {
        attend_in_panels(call, params, /*masks=*/nullptr, cached);
    }
    return 0;
}
