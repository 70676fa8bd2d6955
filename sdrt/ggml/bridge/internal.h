// Shared between the bridge's files.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "bridge.h"
#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace sdrt {

// Sets, for this thread and scope, whether an assertion throws. It must not on a pool thread, where
// nothing catches.
class throwing_scope {
  public:
    explicit throwing_scope(bool throwing);
    ~throwing_scope();

  private:
    bool previous;
};

// Returns a node's kernel, or null for stock nodes and scratch.
sdrt_kernel_node * kernel_of(const ggml_tensor * node);

// Tells whether a node is only memory for another node to work in.
bool is_scratch(const ggml_tensor * node);

// Fills a kernel's `addresses` from where the scheduler has put the node and its sources.
void resolve_addresses(const ggml_tensor * node);

// Calls a node's kernel once, on this thread, and tells whether it succeeded.
bool run_on_stream(ggml_tensor * node, void * stream);

// ggml's abort callback: polls if it is time to, and tells whether the run has failed.
bool should_stop(void *);

// Tells whether a kernel on the CPU pool has failed, or the poll has ended the run.
bool pool_failure();
void clear_pool_failure();

using work = std::function<ggml_status()>;

// Work captured from a stream as a CUDA graph, or as HIP's or MUSA's equal of one.
class captured_graph {
  public:
    captured_graph(const sdrt_capture_calls * driver, void * stream) : driver(driver), stream(stream) {}
    captured_graph(const captured_graph &) = delete;
    ~captured_graph();

    // Captures what `enqueue` launches, without running it. Throws if the driver fails.
    ggml_status capture(const work & enqueue);
    void        replay() const;

  private:
    const sdrt_capture_calls * driver;
    void *                     stream;
    void *                     executable = nullptr;
};

// Tells whether a node may be part of a captured graph.
bool is_capture_safe(const ggml_tensor * node, const sdrt_capture_calls * driver);

// What is kept between runs about one split: a stretch of a plan's nodes on one backend.
struct split_state {
    uint64_t uid          = 0;      // of the ggml graph last seen
    bool     capture_safe = false;  // as all its nodes are
    bool     warm         = false;  // has run eagerly, so that nothing is left to set up lazily

    std::vector<const void *>       addresses;  // all that its nodes read and write
    std::unique_ptr<captured_graph> captured;

    // Follows `graph`, keeping the capture only if it still holds.
    void update(const ggml_cgraph * graph, const sdrt_capture_calls * driver);
};

}  // namespace sdrt

struct sdrt_captures {
    std::vector<sdrt::split_state> splits;
};
