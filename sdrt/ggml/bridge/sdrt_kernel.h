// What a kernel written in C receives. This is the only header that such a kernel needs.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sdrt_call {
    void * const * inputs;     // in the order of the match; null for an optional operand that is absent
    void * const * outputs;    // never overlap an input or the workspace
    void *         workspace;  // uninitialised; null when none was asked for
    const void *   state;      // the bytes that the kernel's prepare function gave
    void *         stream;     // the GPU stream to launch on; null on the CPU

    // On the CPU the function runs once on each of `threads` threads. Either all of them call `barrier`, or none.
    int thread;
    int threads;
    void (*barrier)(const struct sdrt_call * call);

    void * internal;
} sdrt_call;

// Returns 0, or a status that reaches Python in a KernelError.
typedef int (*sdrt_kernel_fn)(const sdrt_call * call);

#ifdef __cplusplus
}
#endif
