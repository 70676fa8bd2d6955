// Dividing a kernel's work among threads.
#pragma once

#include <cstdint>

#include "sdrt_kernel.h"

constexpr int max_threads = 512;  // ggml's limit

// What is left of one thread's share of the tasks. A library needs only one set, as kernels run one at a time.
struct alignas(128) task_share {
    int64_t next;
    int64_t end;

    bool is_done() const { return __atomic_load_n(&next, __ATOMIC_RELAXED) >= end; }
};
inline task_share task_shares[max_threads];

// Runs body(task) for each task below `count`. Threads wait for one another before the first and after the last.
//
// Each starts on an even share of neighbouring tasks, so that it finds in its own cache what it packed for
// the last task, or wrote in the last kernel. It then helps with the others' shares, since some cores are slower.
template <typename Body> void parallel_for(const sdrt_call * call, int64_t count, Body body) {
    task_shares[call->thread] = { count * call->thread / call->threads, count * (call->thread + 1) / call->threads };
    call->barrier(call);
    for (int i = 0; i < call->threads; i++) {
        task_share & share = task_shares[(call->thread + i) % call->threads];
        while (!share.is_done()) {
            const int64_t task = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
            if (task < share.end) body(task);
        }
    }
    call->barrier(call);
}

// Does the same for items that are too small to be a task each.
template <typename Body> void parallel_for_small(const sdrt_call * call, int64_t count, Body body) {
    const int64_t tasks = 8 * call->threads;
    parallel_for(call, tasks, [&](int64_t task) {
        for (int64_t item = count * task / tasks; item < count * (task + 1) / tasks; item++) body(item);
    });
}

// The bytes to reserve in a workspace for `cache_aligned`.
constexpr int64_t alignment_bytes = 64;

template <typename T> T * cache_aligned(void * workspace) {
    return reinterpret_cast<T *>((reinterpret_cast<uintptr_t>(workspace) + alignment_bytes - 1) & -alignment_bytes);
}
