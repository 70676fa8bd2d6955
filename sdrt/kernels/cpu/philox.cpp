// Philox 4x32 with ten rounds (Salmon and others, 2011). In NumPy it would keep a GPU waiting.
#include "simd.h"

// Writes words[4][count], for counters whose third word goes up by one from each to the next.
SDRT_EXPORT void sdrt_philox(const uint32_t * key, const uint32_t * counter, int count, uint32_t * __restrict words) {
    for (int i = 0; i < count; i++) {
        uint32_t a = counter[0], b = counter[1], c = counter[2] + i, d = counter[3];
#pragma GCC unroll 10
        for (uint32_t round = 0; round < 10; round++) {
            const uint64_t first  = uint64_t(a) * 0xD2511F53;
            const uint64_t second = uint64_t(c) * 0xCD9E8D57;

            a = second >> 32 ^ b ^ (key[0] + round * 0x9E3779B9);
            c = first >> 32 ^ d ^ (key[1] + round * 0xBB67AE85);
            b = second;
            d = first;
        }
        words[i]             = a;
        words[count + i]     = b;
        words[2 * count + i] = c;
        words[3 * count + i] = d;
    }
}
