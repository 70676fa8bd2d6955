// Flash attention with both products in BF16. As in F32, queries lie along the vectors.
//
// Keys and values are first packed as tiles, in blocks of block_keys. A task then takes block_panels panels
// of queries through all the blocks of their head. Scores are in units of ln 2 wherever they meet a maximum.
#include "../attention.h"
#include "lines.h"

namespace {

constexpr int64_t block_panels  = 8;
constexpr int64_t block_queries = block_panels * panel_width;
constexpr int64_t block_keys    = 128;
constexpr int64_t line          = line_values<bf16>;
constexpr int64_t tile_bytes    = tile_height * line_bytes;
constexpr int64_t key_steps     = block_keys / line;
constexpr float   log2_e        = 1.44269504f;

// The fields match the state in attention.py.
struct tile_attention_params : attention_params {
    int64_t is_bf16[4];  // for q, k, v and the output

    int64_t head_steps() const { return ceil_div(head_size, line); }
    int64_t value_tiles() const { return ceil_div(value_size, tile_height); }
    int64_t key_blocks() const { return ceil_div(keys, block_keys); }

    // A block has its keys as [tile of keys][step], and then its values as [tile of channels][step].
    int64_t values_offset() const { return block_keys / tile_height * head_steps() * tile_bytes; }
    int64_t block_bytes() const { return values_offset() + value_tiles() * key_steps * tile_bytes; }
    int64_t packed_bytes() const { return batch * kv_heads * key_blocks() * block_bytes(); }

    // For a panel of queries: q, the output so far as [channel][query], and the softmax's maximum and sum.
    int64_t output_offset() const { return head_steps() * panel_step_bytes; }
    int64_t running_offset() const { return output_offset() + value_tiles() * tile_height * panel_row_bytes; }
    int64_t panel_bytes() const { return running_offset() + 2 * panel_row_bytes; }
};

// Computes 2^x within 1e-4, which is far below what rounding to BF16 then loses. Minus infinity gives 0.
SDRT_INLINE floats rough_exp2(floats x) {
    const auto of_fraction = [](floats f) { return ((0.07706704f * f + 0.22764488f) * f + 0.69511664f) * f + 1.0f; };
#if defined(__aarch64__)
    x                  = vmaxq_f32(x, splat(-127));  // whose power below has the bits of 0
    const floats whole = vrndmq_f32(x);
    return of_fraction(x - whole) * floats((vcvtq_s32_f32(whole) + 127) << 23);
#else
    return _mm512_maskz_scalef_ps(-1, of_fraction(_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)), x);
#endif
}

SDRT_INLINE bool differ(floats a, floats b) {
#if defined(__aarch64__)
    return !vminvq_u32(vceqq_f32(a, b));
#else
    return _mm512_cmpneq_ps_mask(a, b);
#endif
}

SDRT_INLINE floats larger(floats a, floats b) {
#if defined(__aarch64__)
    return vmaxq_f32(a, b);
#else
    return _mm512_maskz_max_ps(-1, a, b);
#endif
}

void pack_block(const sdrt_call * call, const tile_attention_params & params, int64_t block, char * packed) {
    const int64_t batch_head = block / params.key_blocks();
    const int64_t first_key  = block % params.key_blocks() * block_keys;
    const auto line_at = [&](input_number number, const strides & stride, int64_t key, int64_t channel, int64_t count) {
        const int64_t index = stride.index(batch_head / params.kv_heads, batch_head % params.kv_heads, first_key + key);
        const bool    is_key = first_key + key < params.keys;
        return load_line({ call->inputs[number], !!params.is_bf16[number] }, index + channel, is_key ? count : 0);
    };

    for (int64_t key = 0; key < block_keys; key++) {
        char * to = packed + key / tile_height * params.head_steps() * tile_bytes + key % tile_height * line_bytes;
        for (int64_t channel = 0; channel < params.head_size; channel += line, to += tile_bytes) {
            store_line(to, line_at(k_input, params.k, key, channel, params.head_size - channel));
        }
    }
    char * to = packed + params.values_offset();
    for (int64_t channel = 0; channel < params.value_size; channel += tile_height) {
        const int64_t count = std::min(tile_height, params.value_size - channel);
        for (int64_t key = 0; key < block_keys; key += line, to += tile_bytes) {
            store_transposed(to, line_bytes, [&](int pair) {
                return interleave_first_halves(line_at(v_input, params.v, key + 2 * pair, channel, count),
                                               line_at(v_input, params.v, key + 2 * pair + 1, channel, count));
            });
        }
    }
}

// Turns scores[keys][panel_width], times `factor`, into a panel of exp2(score - maximum), and rescales
// output[channels][panel_width] to the new maximum. `running` has each query's maximum so far, and then its sum.
void online_softmax(const float * scores, int64_t keys, float factor, char * panel, float * running, float * output,
                    int64_t channels) {
    for (int query = 0; query < panel_width; query += lanes) {
        const auto score_of = [&](int64_t key) { return load(scores + key * panel_width + query); };

        floats maxima[4] = { score_of(0), score_of(1), score_of(2), score_of(3) };
        for (int64_t key = 4; key < keys; key += 4) {
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) maxima[i] = larger(maxima[i], score_of(key + i));
        }
        const floats old_maximum = load(running + query);
        floats       maximum     = old_maximum;
        for (const floats & each : maxima) maximum = each * factor > maximum ? each * factor : maximum;

        floats sums[2] = {};
#pragma GCC unroll 4
        for (int64_t key = 0; key < keys; key += 2) {
            const floats even = rough_exp2(score_of(key) * factor - maximum);
            const floats odd  = rough_exp2(score_of(key + 1) * factor - maximum);
            sums[0] += even;
            sums[1] += odd;
            store(reinterpret_cast<float *>(panel + key / 2 * panel_row_bytes) + query, floats(pairs_of(even, odd)));
        }

        const floats rescale = rough_exp2(old_maximum - maximum);
        if (differ(old_maximum, maximum)) {
            for (float * at = output + query; at < output + channels * panel_width; at += panel_width) {
                store(at, load(at) * rescale);
            }
        }
        store(running + query, maximum);
        float * running_sum = running + panel_width + query;
        store(running_sum, load(running_sum) * rescale + sums[0] + sums[1]);
    }
}

// Up to block_queries queries of one head.
struct task {
    const sdrt_call *             call;
    const tile_attention_params & params;
    char *                        scratch;
    int64_t                       sample;
    int64_t                       head;
    int64_t                       first_query;
    int64_t                       queries = std::min(block_queries, params.queries - first_query);

    char *  panel_of(int64_t query) const { return scratch + query / panel_width * params.panel_bytes(); }
    float * output_of(int64_t query) const {
        return reinterpret_cast<float *>(panel_of(query) + params.output_offset());
    }
    float * running_of(int64_t query) const {
        return reinterpret_cast<float *>(panel_of(query) + params.running_offset());
    }

    void start(int64_t query) const {
        const activations q{ call->inputs[q_input], !!params.is_bf16[q_input] };
        for (int64_t channel = 0; channel < params.head_size; channel += line) {
            store_panel_step(panel_of(query) + channel / line * panel_step_bytes, [&](int lane) {
                const int64_t index = params.q.index(sample, head, first_query + query + lane) + channel;
                return load_line(q, index, query + lane < queries ? params.head_size - channel : 0);
            });
        }
        std::fill(output_of(query), running_of(query) + 2 * panel_width, 0.0f);
        std::fill_n(running_of(query), panel_width, -3e38f);
    }

    // Takes a panel of queries through so many `keys` of a block.
    void attend(int64_t query, const tile_rows_of & k, const tile_rows_of & v, int64_t first_key, int64_t keys) const {
        alignas(64) float scores[block_keys * panel_width];
        alignas(64) char  probabilities[key_steps * panel_step_bytes];
        multiply_panel<bf16>(k, panel_of(query), { scores, panel_width, false });

        float        factor = params.scale * log2_e;
        const auto * mask   = static_cast<const float *>(call->inputs[mask_input]);
        if (mask || params.causal) {
            for (int64_t i = 0; i < keys * panel_width; i++) scores[i] *= float(params.scale);
            apply_masks(params, mask ? mask + params.mask.index(sample, head, 0) : nullptr, first_query + query,
                        first_key, keys, scores);
            for (int64_t i = 0; i < keys * panel_width; i++) scores[i] *= log2_e;
            factor = 1;
        }
        std::fill(scores + keys * panel_width, scores + v.steps * line * panel_width, -INFINITY);
        online_softmax(scores, v.steps * line, factor, probabilities, running_of(query), output_of(query),
                       params.value_size);
        multiply_panel<bf16>(v, probabilities, { output_of(query), panel_width, true });
    }

    // Divides the output of 16 queries by the softmax's sum, and transposes it back.
    void finish(int64_t query) const {
        const activations out{ call->outputs[0], !!params.is_bf16[3] };
        floats            inverses[tile_height / lanes];
        for (int i = 0; i < tile_height / lanes; i++) {
            const floats sum = load(running_of(query) + panel_width + query % panel_width + i * lanes);
            inverses[i]      = sum == 0 ? floats{} : 1 / sum;  // a query that sees no key gives zeros
        }
        for (int64_t channel = 0; channel < params.value_size; channel += tile_height) {
            alignas(64) float values[tile_height][tile_height];
            store_transposed(reinterpret_cast<char *>(values), line_bytes, [&](int row) {
                const float * sums = output_of(query) + (channel + row) * panel_width + query % panel_width;
                floats        line[tile_height / lanes];
                for (int i = 0; i < tile_height / lanes; i++) line[i] = load(sums + i * lanes) * inverses[i];
                return read_line(line);
            });
            for (int64_t i = 0; i < std::min(tile_height, queries - query); i++) {
                const int64_t index = params.out.index(sample, head, first_query + query + i) + channel;
                out.write(index, values[i], std::min(tile_height, params.value_size - channel));
            }
        }
    }

    void run(const char * packed) const {
        int32_t key_tiles[max_tiles];
        int32_t value_tiles[max_tiles];
        int32_t steps[max_tiles];
        for (int i = 0; i < max_tiles; i++) {
            key_tiles[i]   = i * params.head_steps() * tile_bytes;
            value_tiles[i] = i * key_steps * tile_bytes;
            steps[i]       = i * tile_bytes;
        }

        for (int64_t query = 0; query < queries; query += panel_width) start(query);
        const int64_t end = params.causal ? std::min(params.keys, first_query + queries) : params.keys;
        for (int64_t first_key = 0; first_key < end; first_key += block_keys, packed += params.block_bytes()) {
            const int64_t      keys = std::min(block_keys, end - first_key);
            const tile_rows_of k{
                packed, line_bytes, key_tiles, ceil_div(keys, tile_height), steps, params.head_steps()
            };
            const tile_rows_of v{ packed + params.values_offset(),
                                  line_bytes,
                                  value_tiles,
                                  params.value_tiles(),
                                  steps,
                                  ceil_div(keys, line) };
            for (int64_t query = 0; query < queries; query += panel_width) attend(query, k, v, first_key, keys);
        }
        for (int64_t query = 0; query < queries; query += tile_height) finish(query);
    }
};

}  // namespace

// The workspace is the packed keys and values, and each thread's panels.
SDRT_EXPORT int64_t sdrt_tile_attention_workspace(const tile_attention_params * params, int threads) {
    return alignment_bytes + params->packed_bytes() + threads * block_panels * params->panel_bytes();
}

SDRT_EXPORT int sdrt_tile_attention(const sdrt_call * call) {
    [[maybe_unused]] const tile_registers registers;
    const auto & params  = *static_cast<const tile_attention_params *>(call->state);
    char *       packed  = cache_aligned<char>(call->workspace);
    char *       scratch = packed + params.packed_bytes() + call->thread * block_panels * params.panel_bytes();

    parallel_for(call, params.batch * params.kv_heads * params.key_blocks(), [&](int64_t block) {
        pack_block(call, params, block, packed + block * params.block_bytes());
    });
    const int64_t query_blocks = ceil_div(params.queries, block_queries);
    parallel_for(call, params.batch * params.heads * query_blocks, [&](int64_t number) {
        const int64_t batch_head = number / query_blocks;
        const int64_t kv_head    = batch_head / (params.heads / params.kv_heads);
        const task    own{ call,
                           params,
                           scratch,
                           batch_head / params.heads,
                           batch_head % params.heads,
                           number % query_blocks * block_queries };
        own.run(packed + kv_head * params.key_blocks() * params.block_bytes());
    });
    return 0;
}
