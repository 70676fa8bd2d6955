// A copy of a backend with graph_compute replaced. It keeps the inner guid and context, so that
// copies, events and graph optimisation need no forwarding.
#include <chrono>

#include "internal.h"

namespace {

using namespace sdrt;

struct wrapper : ggml_backend {
    ggml_backend_t             inner;
    void *                     stream;
    const sdrt_capture_calls * driver;
    sdrt_counters *            counters;
    bool                       is_cpu;

    // sdrt_begin_run sets these for each run.
    sdrt_captures * captures   = nullptr;
    sdrt_profile_fn profile    = nullptr;
    size_t          next_split = 0;

    // Tells whether the inner backend takes this node. The CPU backend runs pool kernels and passes
    // over scratch by itself; no other knows custom nodes.
    bool is_for_inner(const ggml_tensor * node) const {
        if (const auto * kernel = kernel_of(node)) return kernel->on_pool;
        return is_cpu || !is_scratch(node);
    }

    // Hands the nodes from `begin` to `end` to the inner backend.
    ggml_status run_inner(const ggml_cgraph * graph, int begin, int end) {
        ggml_cgraph view = *graph;  // ggml_graph_view is not exported
        view.nodes += begin;
        view.n_nodes = end - begin;
        view.uid     = 0;
        for (int i = begin; i < end; i++) {
            if (kernel_of(graph->nodes[i])) resolve_addresses(graph->nodes[i]);
        }
        throwing_scope    scope(!is_cpu);
        const ggml_status status = inner->iface.graph_compute(inner, &view);
        return pool_failure() ? GGML_STATUS_FAILED : status;
    }

    // Runs the nodes from `begin` to `end`: stretches of them on the inner backend, and the kernels
    // between those directly.
    ggml_status run_nodes(const ggml_cgraph * graph, int begin, int end) {
        int next = begin;
        while (next < end) {
            const int first = next;
            while (next < end && is_for_inner(graph->nodes[next])) next++;
            if (next > first) {
                const ggml_status status = run_inner(graph, first, next);
                if (status != GGML_STATUS_SUCCESS) return status;
                continue;
            }
            ggml_tensor * node = graph->nodes[next];
            next++;
            if (!kernel_of(node)) continue;  // scratch
            resolve_addresses(node);
            if (!run_on_stream(node, stream)) return GGML_STATUS_FAILED;
        }
        return GGML_STATUS_SUCCESS;
    }

    // Runs a split eagerly the first time, captures it the second, and replays it from then on.
    ggml_status run_split(const ggml_cgraph * graph, split_state & split) {
        const auto run_all = [&] { return run_nodes(graph, 0, graph->n_nodes); };
        split.update(graph, driver);
        if (!split.capture_safe || !split.warm) {
            counters->eager++;
            const ggml_status status = run_all();
            split.warm               = status == GGML_STATUS_SUCCESS;
            return status;
        }
        if (!split.captured) {
            auto              captured = std::make_unique<captured_graph>(driver, stream);
            const ggml_status status   = captured->capture(run_all);
            if (status != GGML_STATUS_SUCCESS) return status;
            split.captured = std::move(captured);
            counters->captured++;
        }
        split.captured->replay();
        counters->replayed++;
        return GGML_STATUS_SUCCESS;
    }

    // Returns the seconds that `task` takes, until the device has finished it.
    double seconds_of(const std::function<void()> & task) {
        ggml_backend_synchronize(inner);
        const auto start = std::chrono::steady_clock::now();
        task();
        ggml_backend_synchronize(inner);
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }

    // Times one node, and reports it to `profile`. A launch can cost more than a small kernel does,
    // so where it can, this times a replay of many.
    ggml_status profile_node(const ggml_cgraph * graph, int index) {
        constexpr int    repeats       = 32;
        constexpr double small_seconds = 1e-3;

        ggml_tensor * node    = graph->nodes[index];
        ggml_status   status  = GGML_STATUS_SUCCESS;
        double        seconds = seconds_of([&] { status = run_nodes(graph, index, index + 1); });

        const bool can_capture = driver && is_capture_safe(node, driver);
        if (status == GGML_STATUS_SUCCESS && can_capture && seconds < small_seconds) {
            captured_graph repeated(driver, stream);
            status = repeated.capture([&] {
                for (int i = 0; i < repeats; i++) {
                    const ggml_status launched = run_nodes(graph, index, index + 1);
                    if (launched != GGML_STATUS_SUCCESS) return launched;
                }
                return GGML_STATUS_SUCCESS;
            });
            if (status != GGML_STATUS_SUCCESS) return status;
            repeated.replay();  // to warm up
            seconds = seconds_of([&] { repeated.replay(); }) / repeats;
        }
        profile(node, seconds);
        return status;
    }

    // Times each node that computes anything.
    ggml_status profile_graph(const ggml_cgraph * graph) {
        for (int i = 0; i < graph->n_nodes; i++) {
            if (ggml_op_is_empty(graph->nodes[i]->op) || is_scratch(graph->nodes[i])) continue;
            const ggml_status status = profile_node(graph, i);
            if (status != GGML_STATUS_SUCCESS) return status;
        }
        return GGML_STATUS_SUCCESS;
    }

    // The wrapper's graph_compute, which a scheduler calls for each of its splits in turn.
    ggml_status compute(const ggml_cgraph * graph) {
        if (profile) return profile_graph(graph);
        if (!captures || !driver) {
            counters->eager++;
            return run_nodes(graph, 0, graph->n_nodes);
        }
        if (captures->splits.size() <= next_split) captures->splits.emplace_back();
        split_state & split = captures->splits[next_split];
        next_split++;
        return run_split(graph, split);
    }
};

// Lets should_stop end a run between nodes, on a backend that offers this.
void set_abort_callback(ggml_backend_t backend) {
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(backend->device);
    void * setter = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_abort_callback");
    if (!setter) return;
    reinterpret_cast<ggml_backend_set_abort_callback_t>(setter)(backend, should_stop, nullptr);
}

}  // namespace

ggml_backend_t sdrt_wrap(ggml_backend_t inner, void * stream, const sdrt_capture_calls * driver,
                         sdrt_counters * counters) {
    set_abort_callback(inner);
    const bool is_cpu = !driver && ggml_backend_dev_type(inner->device) == GGML_BACKEND_DEVICE_TYPE_CPU;
    auto *     self   = new wrapper{ *inner, inner, stream, driver, counters, is_cpu };

    self->iface.graph_compute = [](ggml_backend_t backend, ggml_cgraph * graph) {
        return static_cast<wrapper *>(backend)->compute(graph);
    };
    self->iface.free = [](ggml_backend_t backend) {
        ggml_backend_free(static_cast<wrapper *>(backend)->inner);
        delete static_cast<wrapper *>(backend);
    };
    return self;
}

void sdrt_begin_run(ggml_backend_t backend, sdrt_captures * captures, sdrt_profile_fn profile) {
    auto * self      = static_cast<wrapper *>(backend);
    self->captures   = captures;
    self->profile    = profile;
    self->next_split = 0;
    clear_pool_failure();
}
