// What sdrt adds to an unmodified ggml. The cffi declarations are generated from this file.
#pragma once

#include "ggml-backend.h"
#include "sdrt_kernel.h"

#ifdef __cplusplus
extern "C" {
#endif

// guard.cpp: assertions as errors

// Takes over ggml's abort callback and its log.
void sdrt_install_handlers(void);

// Returns what ggml has logged since the last call, or null. It is valid until this thread's next.
const char * sdrt_take_log(void);

// Returns the named function, made to return when ggml asserts; or null.
void * sdrt_guarded(const char * name);

// Returns, once, the assertion that this thread's last guarded call hit; or null.
const char * sdrt_take_error(void);

// kernel_node.cpp: kernels as GGML_OP_CUSTOM nodes

// Where a kernel finds one of its inputs.
typedef struct sdrt_operand {
    // An index into the node's sources, which the scheduler may repoint; or -1.
    int source;
    // For -1: a tensor that outlives the node, or null.
    struct ggml_tensor * beside;
} sdrt_operand;

// A kernel, and what the bridge needs to call it. It is the user data of a custom node.
typedef struct sdrt_kernel_node {
    sdrt_kernel_fn       function;
    const void *         state;
    bool                 on_pool;  // runs on every thread of the CPU pool, not once on the caller's
    bool                 capture_safe;
    bool                 replay_reusable;
    int                  n_inputs;
    const sdrt_operand * inputs;
    int                  n_outputs;
    const size_t *       output_offsets;
    int                  workspace_source;  // or -1
    void **              addresses;         // room for n_inputs + n_outputs pointers
    int                  status;            // what a failed call returned
    int                  arrived;           // how many threads wait at the barrier
    int                  phase;             // flips each time that the barrier opens
} sdrt_kernel_node;

// Makes a node of `count` elements that runs `kernel`. A null `kernel` makes a node that computes
// nothing: scratch memory for the node that takes it as a source.
struct ggml_tensor * sdrt_custom_node(struct ggml_context * context, enum ggml_type type, int64_t count,
                                      struct ggml_tensor ** sources, int n_sources, sdrt_kernel_node * kernel);

// Called between nodes on the CPU, by the thread that started the run, at most 20 times a second.
// Non-zero ends the run.
typedef int (*sdrt_poll_fn)(void);

void sdrt_set_poll(sdrt_poll_fn poll);

// captures.cpp: a plan's recorded work, one graph for each split

// The driver's calls for capturing graphs. CUDA, HIP and MUSA agree on these signatures.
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

// How many times a split has run in each way.
typedef struct sdrt_counters {
    int64_t eager;
    int64_t captured;
    int64_t replayed;
} sdrt_counters;

typedef void (*sdrt_profile_fn)(struct ggml_tensor * node, double seconds);

// Wraps a backend, and takes over freeing it. `driver` is null for a device that cannot capture.
// `driver` and `counters` must outlive the wrapper.
ggml_backend_t sdrt_wrap(ggml_backend_t inner, void * stream, const sdrt_capture_calls * driver,
                         sdrt_counters * counters);

// Call before each run of a scheduler. Null `captures` runs eagerly. With `profile`, nodes run one
// at a time, perhaps repeatedly, and the results are meaningless.
void sdrt_begin_run(ggml_backend_t wrapper, sdrt_captures * captures, sdrt_profile_fn profile);

// arena.cpp: a buffer type that lends the same buffers to every scheduler

// Makes an arena over a device's buffer type, of which ggml then asks for chunks of up to that size.
ggml_backend_buffer_type_t sdrt_arena_new(ggml_backend_buffer_type_t real, size_t chunk_bytes);

// Sets the buffers to lend, one for each chunk. Without any the type grants any size and backs it with
// nothing, which serves to measure a graph.
void sdrt_arena_set_buffers(ggml_backend_buffer_type_t arena, ggml_backend_buffer_t * buffers, size_t count);

// Backends know their own buffers by the function that frees them. So once a scheduler has
// allocated, each of its loans gets that function, and must lose it again before the scheduler is
// freed. This returns them in turn, and then null.
ggml_backend_buffer_t sdrt_arena_confirm_loan(ggml_backend_buffer_type_t arena);
void                  sdrt_arena_end_loan(ggml_backend_buffer_t loan);

#ifdef __cplusplus
}
#endif
