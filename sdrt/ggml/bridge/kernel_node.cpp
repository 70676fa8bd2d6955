// Kernels as custom nodes: the trampoline that ggml's CPU pool calls, and the direct call made on a
// stream.
#include <atomic>
#include <chrono>
#include <thread>

#include "internal.h"

namespace {

constexpr int  spins_before_yielding = 1024;
constexpr auto poll_interval         = std::chrono::milliseconds(50);

std::atomic<bool> pool_failed{ false };
sdrt_poll_fn      poll;

// Waits until every thread of a kernel has arrived. The last one opens it, by flipping the phase.
void barrier(const sdrt_call * call) {
    if (call->threads == 1) return;
    auto *    kernel = static_cast<sdrt_kernel_node *>(call->internal);
    const int phase  = __atomic_load_n(&kernel->phase, __ATOMIC_ACQUIRE);
    if (__atomic_add_fetch(&kernel->arrived, 1, __ATOMIC_ACQ_REL) == call->threads) {
        __atomic_store_n(&kernel->arrived, 0, __ATOMIC_RELAXED);
        __atomic_store_n(&kernel->phase, phase ^ 1, __ATOMIC_RELEASE);
        return;
    }
    int spins = 0;
    while (__atomic_load_n(&kernel->phase, __ATOMIC_ACQUIRE) == phase) {
        if (spins < spins_before_yielding) {
            spins++;
#if defined(__x86_64__)
            __builtin_ia32_pause();  // which leaves the core to its other hyper-thread
#elif defined(__aarch64__)
            asm volatile("yield");
#endif
        } else {
            std::this_thread::yield();  // the thread that we wait for may have no core
        }
    }
}

// Calls a node's kernel as one of `threads`, and tells whether it succeeded.
bool call_kernel(const ggml_tensor * node, void * stream, int thread, int threads) {
    sdrt_kernel_node * kernel = sdrt::kernel_of(node);

    sdrt_call call{};
    call.inputs   = kernel->addresses;
    call.outputs  = kernel->addresses + kernel->n_inputs;
    call.state    = kernel->state;
    call.stream   = stream;
    call.thread   = thread;
    call.threads  = threads;
    call.barrier  = barrier;
    call.internal = kernel;
    if (kernel->workspace_source >= 0) call.workspace = node->src[kernel->workspace_source]->data;

    const int status = kernel->function(&call);
    if (status != 0) __atomic_store_n(&kernel->status, status, __ATOMIC_RELAXED);
    return status == 0;
}

// The function of all our custom nodes, which each thread of ggml's CPU pool calls.
void trampoline(ggml_tensor * node, int thread, int threads, void * kernel) {
    if (!kernel) return;  // scratch
    if (!call_kernel(node, nullptr, thread, threads)) pool_failed = true;
}

// Tells whether sdrt_custom_node made this node. If so, `params` holds its kernel.
bool is_ours(const ggml_tensor * node, ggml_custom_op_params & params) {
    memcpy(&params, node->op_params, sizeof params);
    return node->op == GGML_OP_CUSTOM && params.fun == trampoline;
}

}  // namespace

ggml_tensor * sdrt_custom_node(ggml_context * context, ggml_type type, int64_t count, ggml_tensor ** sources,
                               int n_sources, sdrt_kernel_node * kernel) {
    return ggml_custom_4d(context, type, count, 1, 1, 1, sources, n_sources, trampoline, GGML_N_TASKS_MAX, kernel);
}

sdrt_kernel_node * sdrt::kernel_of(const ggml_tensor * node) {
    ggml_custom_op_params params;
    return is_ours(node, params) ? static_cast<sdrt_kernel_node *>(params.userdata) : nullptr;
}

bool sdrt::is_scratch(const ggml_tensor * node) {
    ggml_custom_op_params params;
    return is_ours(node, params) && !params.userdata;
}

void sdrt::resolve_addresses(const ggml_tensor * node) {
    auto * kernel = kernel_of(node);
    for (int i = 0; i < kernel->n_inputs; i++) {
        const sdrt_operand & operand = kernel->inputs[i];
        const ggml_tensor *  tensor  = operand.source < 0 ? operand.beside : node->src[operand.source];
        kernel->addresses[i]         = tensor ? tensor->data : nullptr;
    }
    void ** outputs = kernel->addresses + kernel->n_inputs;
    for (int i = 0; i < kernel->n_outputs; i++) {
        outputs[i] = static_cast<char *>(node->data) + kernel->output_offsets[i];
    }
}

bool sdrt::run_on_stream(ggml_tensor * node, void * stream) {
    return call_kernel(node, stream, 0, 1);
}

void sdrt_set_poll(sdrt_poll_fn function) {
    poll = function;
}

bool sdrt::pool_failure() {
    return pool_failed;
}

bool sdrt::should_stop(void *) {
    using clock = std::chrono::steady_clock;
    static clock::time_point next_poll;
    if (poll && !pool_failed && clock::now() >= next_poll) {
        if (poll()) pool_failed = true;
        next_poll = clock::now() + poll_interval;
    }
    return pool_failed;
}

void sdrt::clear_pool_failure() {
    pool_failed = false;
}
