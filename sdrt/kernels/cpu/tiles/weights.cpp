// Packing a weight into panels of BF16, once, as it is loaded.
#include <vector>

#include "lines.h"

namespace {

// Rounds `count` values to BF16.
template <typename Weight> void round_values(const Weight * from, int64_t count, bf16 * to) {
    for (int64_t i = 0; i < count; i += lanes) {
        Weight part[lanes] = {};
        if (count - i < lanes) std::copy(from + i, from + count, part);
        store(to + i, load(count - i < lanes ? part : from + i), count - i);
    }
}

template <typename Weight>
void pack(const Weight * weight, int64_t outputs, int64_t inputs, int64_t taps, char * panels) {
    constexpr int64_t line = line_values<bf16>;

    std::vector<bf16> rounded(panel_width * line * taps);  // [column][input][tap]
    for (int64_t first = 0; first < outputs; first += panel_width) {
        for (int64_t input = 0; input < inputs; input += line) {
            if (inputs - input < line || outputs - first < panel_width)
                std::fill(rounded.begin(), rounded.end(), bf16{});
            for (int64_t column = 0; column < std::min<int64_t>(panel_width, outputs - first); column++) {
                const Weight * from = weight + ((first + column) * inputs + input) * taps;
                round_values(from, std::min(line, inputs - input) * taps, &rounded[column * line * taps]);
            }
            for (int64_t tap = 0; tap < taps; tap++, panels += panel_step_bytes) {
                store_panel_step(panels, [&](int column) {
                    const bf16 * own = &rounded[column * line * taps];
                    if (taps == 1) return read_line(own);
                    bf16 gathered[line];
                    for (int64_t i = 0; i < line; i++) gathered[i] = own[i * taps + tap];
                    return read_line(gathered);
                });
            }
        }
    }
}

}  // namespace

// Rearranges [output][input][tap] as [panel][line of inputs][tap][step], padded with zeros.
// `type` is 0 for F32, 1 for F16 and 2 for BF16.
SDRT_EXPORT void sdrt_pack_panels(const void * weight, int type, int outputs, int inputs, int taps, char * panels) {
    if (type == 0) pack(static_cast<const float *>(weight), outputs, inputs, taps, panels);
    if (type == 1) pack(static_cast<const f16 *>(weight), outputs, inputs, taps, panels);
    if (type == 2) pack(static_cast<const bf16 *>(weight), outputs, inputs, taps, panels);
}
