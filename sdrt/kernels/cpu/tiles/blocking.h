// How a product is cut into tasks, which blocking.py decides, and the memory of the thread that runs one.
#pragma once

#include "tiles.h"

// The fields match Blocking in blocking.py.
struct blocking {
    int64_t rows;         // of a task's sums
    int64_t columns;      // likewise, for each layer
    int64_t sums_stride;  // in floats
    int64_t chunk_lines;  // of the input's depth, that are multiplied at a time
    int64_t keeps_input;  // all the depth is packed, and serves the next task too if that has the same rows
    int64_t packed_bytes;
    int64_t thread_bytes;
};

// The workspace has these for each thread.
struct thread_memory {
    char *  panel;
    char *  packed;
    float * sums;
    float * rest;

    thread_memory(const sdrt_call * call, const blocking & blocks) :
        panel(cache_aligned<char>(call->workspace) + call->thread * blocks.thread_bytes),
        packed(panel + max_steps * panel_step_bytes),
        sums(reinterpret_cast<float *>(packed + blocks.packed_bytes)),
        rest(sums + blocks.rows * blocks.sums_stride) {}
};
