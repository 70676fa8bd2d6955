// Recording a split's work, and deciding whether a recording still holds.
#include <stdexcept>
#include <string>

#include "internal.h"

namespace {

constexpr int relaxed_mode = 2;

void check(int status, const char * what) {
    if (status != 0) {
        throw std::runtime_error(std::string(what) + " failed with driver error " + std::to_string(status) +
                                 ". A kernel may be wrongly marked capture-safe; try again with capture off.");
    }
}

bool may_use_pool(const ggml_tensor * node) {
    for (ggml_op op : { GGML_OP_ADD, GGML_OP_SUB, GGML_OP_MUL, GGML_OP_DIV, GGML_OP_SCALE, GGML_OP_UNARY, GGML_OP_SIN,
                        GGML_OP_COS, GGML_OP_CPY, GGML_OP_CONT, GGML_OP_CONCAT, GGML_OP_REPEAT, GGML_OP_GET_ROWS,
                        GGML_OP_PAD, GGML_OP_UPSCALE }) {
        if (node->op == op) return false;
    }
    return !ggml_op_is_empty(node->op);
}

}  // namespace

sdrt::recording::~recording() {
    if (executable) driver->destroy_executable(executable);
}

ggml_status sdrt::recording::record(const work & enqueue) {
    check(driver->begin_capture(stream, relaxed_mode), "starting a capture");
    void *      graph = nullptr;
    ggml_status status;
    try {
        status = enqueue();
    } catch (...) {
        if (driver->end_capture(stream, &graph) == 0) driver->destroy_graph(graph);
        throw;
    }
    int error = driver->end_capture(stream, &graph);
    if (error == 0) {
        if (status == GGML_STATUS_SUCCESS) error = driver->instantiate(&executable, graph, 0);
        driver->destroy_graph(graph);
    }
    if (status == GGML_STATUS_SUCCESS) check(error, "a capture");
    return status;
}

void sdrt::recording::launch() const {
    check(driver->launch_graph(executable, stream), "a replay");
}

bool sdrt::is_capture_safe(const ggml_tensor * node, const sdrt_capture_calls * driver) {
    if (const auto * kernel = kernel_of(node)) return kernel->capture_safe;
    if (!driver->pool_stays) return is_scratch(node) || !may_use_pool(node);
    // These stock ops may synchronise with the host.
    return node->op != GGML_OP_MUL_MAT_ID && node->op != GGML_OP_ARGSORT && node->op != GGML_OP_TOP_K;
}

void sdrt::split_state::adopt(const ggml_cgraph * graph, const sdrt_capture_calls * driver) {
    if (graph->uid != 0 && graph->uid == uid) return;
    std::vector<const void *> now;
    safe = reusable = true;
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        safe &= is_capture_safe(node, driver);
        now.push_back(node->data);
        for (const ggml_tensor * source : node->src) {
            if (source) now.push_back(source->data);
        }
        if (const auto * kernel = kernel_of(node)) {
            reusable &= kernel->replay_reusable;
            resolve_addresses(node);
            now.insert(now.end(), kernel->addresses, kernel->addresses + kernel->n_inputs);
        }
    }
    if (!reusable || now != addresses) {
        recorded.reset();
        warm = false;
    }
    uid       = graph->uid;
    addresses = std::move(now);
}

sdrt_captures * sdrt_captures_new(void) {
    return new sdrt_captures;
}

void sdrt_captures_free(sdrt_captures * captures) {
    delete captures;
}
