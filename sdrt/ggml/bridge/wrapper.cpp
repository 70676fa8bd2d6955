// A copy of a backend with graph_compute replaced. It keeps the inner guid and context, so that copies, events and
// graph optimisation need no forwarding.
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
    sdrt_captures *            captures   = nullptr;
    sdrt_profile_fn            profile    = nullptr;
    size_t                     next_split = 0;

    // The CPU backend runs pool kernels and passes over scratch by itself; no other knows custom nodes.
    bool is_for_inner(const ggml_tensor * node) const {
        if (const auto * kernel = kernel_of(node)) return kernel->on_pool;
        return is_cpu || !is_scratch(node);
    }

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

    ggml_status run(const ggml_cgraph * graph, int begin, int end) {
        for (int i = begin; i < end;) {
            const int first = i;
            while (i < end && is_for_inner(graph->nodes[i])) i++;
            if (i > first) {
                if (const ggml_status status = run_inner(graph, first, i)) return status;
            } else if (ggml_tensor * node = graph->nodes[i++]; kernel_of(node)) {
                resolve_addresses(node);
                if (!run_on_stream(node, stream)) return GGML_STATUS_FAILED;
            }
        }
        return GGML_STATUS_SUCCESS;
    }

    // Eager on the first run, captured on the second, replayed from then on.
    ggml_status run_split(const ggml_cgraph * graph, split_state & split) {
        const auto all = [&] { return run(graph, 0, graph->n_nodes); };
        split.adopt(graph, driver);
        if (!split.safe || !split.warm) {
            counters->eager++;
            const ggml_status status = all();
            split.warm               = status == GGML_STATUS_SUCCESS;
            return status;
        }
        if (!split.recorded) {
            auto fresh = std::make_unique<recording>(driver, stream);
            if (const ggml_status status = fresh->record(all)) return status;
            split.recorded = std::move(fresh);
            counters->captured++;
        }
        split.recorded->launch();
        counters->replayed++;
        return GGML_STATUS_SUCCESS;
    }

    ggml_status timed(const work & task, double & seconds) {
        ggml_backend_synchronize(inner);
        const auto        start  = std::chrono::steady_clock::now();
        const ggml_status status = task();
        ggml_backend_synchronize(inner);
        seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        return status;
    }

    // A launch can cost more than a small kernel does, so where it can, this times a replay of many.
    ggml_status profile_node(const ggml_cgraph * graph, int i) {
        constexpr int repeats = 32;
        double        seconds;
        ggml_status   status = timed([&] { return run(graph, i, i + 1); }, seconds);
        if (!status && driver && is_capture_safe(graph->nodes[i], driver) && seconds < 1e-3) {
            recording many(driver, stream);
            status = many.record([&] {
                for (int n = 0; n < repeats; n++) {
                    if (const ggml_status failed = run(graph, i, i + 1)) return failed;
                }
                return GGML_STATUS_SUCCESS;
            });
            if (status) return status;
            many.launch();
            timed([&] { return many.launch(), GGML_STATUS_SUCCESS; }, seconds);
            seconds /= repeats;
        }
        profile(graph->nodes[i], seconds);
        return status;
    }

    ggml_status compute(const ggml_cgraph * graph) {
        if (profile) {
            for (int i = 0; i < graph->n_nodes; i++) {
                if (ggml_op_is_empty(graph->nodes[i]->op) || is_scratch(graph->nodes[i])) continue;
                if (const ggml_status status = profile_node(graph, i)) return status;
            }
            return GGML_STATUS_SUCCESS;
        }
        if (!captures || !driver) {
            counters->eager++;
            return run(graph, 0, graph->n_nodes);
        }
        if (captures->splits.size() <= next_split) captures->splits.emplace_back();
        return run_split(graph, captures->splits[next_split++]);
    }
};

}  // namespace

ggml_backend_t sdrt_wrap(ggml_backend_t inner, void * stream, const sdrt_capture_calls * driver,
                         sdrt_counters * counters) {
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(inner->device);
    if (void * address = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_abort_callback")) {
        reinterpret_cast<ggml_backend_set_abort_callback_t>(address)(inner, should_stop, nullptr);
    }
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
