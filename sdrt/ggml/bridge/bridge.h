// What sdrt adds to an unmodified ggml. The cffi declarations are generated from this file.
#pragma once

#include "ggml-backend.h"
#include "sdrt_kernel.h"

#ifdef __cplusplus
extern "C" {
#endif

// guard.cpp: assertions as errors

void         sdrt_install_handlers(bool verbose);
void *       sdrt_guarded(const char * name);  // the named function, made to return when ggml asserts; or null
const char * sdrt_take_error(void);            // the assertion that this thread's last guarded call hit; or null

// kernel_node.cpp: kernels as GGML_OP_CUSTOM nodes

typedef struct sdrt_operand {
    int                  source;  // an index into the node's sources, which the scheduler may repoint; or -1
    struct ggml_tensor * beside;  // for -1: a tensor that outlives the node, or null
} sdrt_operand;

typedef struct sdrt_kernel_node {
    sdrt_kernel_fn       function;
    const void *         state;
    bool                 on_pool;  // run on every thread of ggml's CPU pool, rather than once on the caller's
    bool                 capture_safe;
    bool                 replay_reusable;
    int                  n_inputs;
    const sdrt_operand * inputs;
    int                  n_outputs;
    const size_t *       output_offsets;
    int                  workspace_source;  // or -1
    void **              addresses;         // room for n_inputs + n_outputs pointers
    int                  status;            // what a failed call returned
    int                  arrived;           // the barrier's state
    int                  phase;
} sdrt_kernel_node;

// A null `kernel` makes a node that computes nothing: scratch memory for the node that takes it as a source.
struct ggml_tensor * sdrt_custom_node(struct ggml_context * context, enum ggml_type type, int64_t count,
                                      struct ggml_tensor ** sources, int n_sources, sdrt_kernel_node * kernel);

// Called between nodes on the CPU, by the thread that started the run, at most 20 times a second. Non-zero ends the run.
typedef int (*sdrt_poll_fn)(void);

void sdrt_set_poll(sdrt_poll_fn poll);

// captures.cpp: a plan's recorded work, one graph for each split

// CUDA, HIP and MUSA agree on these signatures.
typedef struct sdrt_capture_calls {
    int (*begin_capture)(void * stream, int mode);
    int (*end_capture)(void * stream, void ** graph);
    int (*instantiate)(void ** executable, void * graph, unsigned long long flags);
    int (*launch_graph)(void * executable, void * stream);
    int (*destroy_graph)(void * graph);
    int (*destroy_executable)(void * executable);
    bool pool_stays;  // ggml's pool never frees a block, so a capture may point into it
} sdrt_capture_calls;

typedef struct sdrt_captures sdrt_captures;

sdrt_captures * sdrt_captures_new(void);
void            sdrt_captures_free(sdrt_captures * captures);

// wrapper.cpp: a backend that also runs kernel nodes, captures and replays

typedef struct sdrt_counters {
    int64_t eager;
    int64_t captured;
    int64_t replayed;
} sdrt_counters;

typedef void (*sdrt_profile_fn)(struct ggml_tensor * node, double seconds);

// `driver` is null for a device that cannot capture. `driver` and `counters` must outlive the wrapper.
ggml_backend_t sdrt_wrap(ggml_backend_t inner, void * stream, const sdrt_capture_calls * driver,
                         sdrt_counters * counters);

// Call before each run of a scheduler. Null `captures` runs eagerly. With `profile`, nodes run one at a time,
// perhaps repeatedly, and the results are meaningless.
void sdrt_begin_run(ggml_backend_t wrapper, sdrt_captures * captures, sdrt_profile_fn profile);

// arena.cpp: a buffer type that lends one buffer to every scheduler

ggml_backend_buffer_type_t sdrt_arena_new(ggml_backend_buffer_type_t real);

// Without a buffer the type grants any size and backs it with nothing, which serves to measure a graph.
void sdrt_arena_set_buffer(ggml_backend_buffer_type_t arena, ggml_backend_buffer_t buffer);

// Backends know their own buffers by the function that frees them. So once a scheduler has allocated, its loan (null
// if it took none) gets that function, and must lose it again before the scheduler is freed.
ggml_backend_buffer_t sdrt_arena_confirm_loan(ggml_backend_buffer_type_t arena);
void                  sdrt_arena_end_loan(ggml_backend_buffer_t loan);

#ifdef __cplusplus
}
#endif
