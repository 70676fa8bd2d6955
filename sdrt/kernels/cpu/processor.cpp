// Which instructions for BF16 the processor has. ggml's choice of this variant vouches for the others.
#include "simd.h"

#if defined(__AVX512VNNI__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// Returns 0 for none, 1 for AVX-512's or NEON's, and 2 for AMX as well.
SDRT_EXPORT int sdrt_bf16_instructions() {
#if defined(__AVX512VNNI__)
    constexpr unsigned avx512_bf16 = 1 << 5;
    constexpr unsigned amx         = 1 << 22 | 1 << 24 | 1 << 25;  // BF16, the tiles and INT8

    unsigned eax, ebx, ecx, edx;
    __cpuid_count(7, 1, eax, ebx, ecx, edx);
    if (!(eax & avx512_bf16)) return 0;
    __cpuid_count(7, 0, eax, ebx, ecx, edx);
    return (edx & amx) == amx ? 2 : 1;
#elif defined(__ARM_FEATURE_MATMUL_INT8) && defined(__linux__)
    constexpr unsigned long bf16 = 1 << 14;
    return (getauxval(AT_HWCAP2) & bf16) != 0;
#else
    return 0;
#endif
}
