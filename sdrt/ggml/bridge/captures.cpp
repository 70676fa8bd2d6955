// Capturing a split's work as a graph, and deciding whether a capture still holds.
#include <stdexcept>
#include <string>

#include "internal.h"

namespace {

constexpr int relaxed_capture_mode = 2;

// Throws if a call of the driver failed.
void check(int status, const char * what) {
    if (status != 0) {
        throw std::runtime_error(std::string(what) + " failed with driver error " + std::to_string(status) +
                                 ". A kernel may be wrongly marked capture-safe; try again with capture off.");
    }
}

constexpr ggml_op ops_without_pool[] = {
    GGML_OP_ADD,    GGML_OP_SUB,    GGML_OP_MUL,      GGML_OP_DIV, GGML_OP_SCALE,
    GGML_OP_UNARY,  GGML_OP_SIN,    GGML_OP_COS,      GGML_OP_CPY, GGML_OP_CONT,
    GGML_OP_CONCAT, GGML_OP_REPEAT, GGML_OP_GET_ROWS, GGML_OP_PAD, GGML_OP_UPSCALE,
};

// Tells whether a stock node may take temporary memory from ggml's pool.
bool may_use_pool(const ggml_tensor * node) {
    for (ggml_op op : ops_without_pool) {
        if (node->op == op) return false;
    }
    return !ggml_op_is_empty(node->op);
}

}  // namespace

sdrt::captured_graph::~captured_graph() {
    if (executable) driver->destroy_executable(executable);
}

ggml_status sdrt::captured_graph::capture(const work & enqueue) {
    check(driver->begin_capture(stream, relaxed_capture_mode), "starting a capture");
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

void sdrt::captured_graph::replay() const {
    check(driver->launch_graph(executable, stream), "a replay");
}

bool sdrt::is_capture_safe(const ggml_tensor * node, const sdrt_capture_calls * driver) {
    if (const auto * kernel = kernel_of(node)) return kernel->capture_safe;
    if (!driver->pool_stays) return is_scratch(node) || !may_use_pool(node);
    // These stock ops may synchronise with the host.
    return node->op != GGML_OP_MUL_MAT_ID && node->op != GGML_OP_ARGSORT && node->op != GGML_OP_TOP_K;
}

void sdrt::split_state::update(const ggml_cgraph * graph, const sdrt_capture_calls * driver) {
    if (graph->uid != 0 && graph->uid == uid) return;

    std::vector<const void *> new_addresses;
    bool                      replay_reusable = true;
    capture_safe                              = true;
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        capture_safe &= is_capture_safe(node, driver);
        new_addresses.push_back(node->data);
        for (const ggml_tensor * source : node->src) {
            if (source) new_addresses.push_back(source->data);
        }
        if (const auto * kernel = kernel_of(node)) {
            replay_reusable &= kernel->replay_reusable;
            resolve_addresses(node);
            void ** inputs = kernel->addresses;
            new_addresses.insert(new_addresses.end(), inputs, inputs + kernel->n_inputs);
        }
    }
    if (!replay_reusable || new_addresses != addresses) {
        captured.reset();
        warm = false;
    }
    uid       = graph->uid;
    addresses = std::move(new_addresses);
}

sdrt_captures * sdrt_captures_new(void) {
    return new sdrt_captures;
}

void sdrt_captures_free(sdrt_captures * captures) {
    delete captures;
}
