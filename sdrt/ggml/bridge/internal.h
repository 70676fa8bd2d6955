// Shared between the bridge's files.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "bridge.h"
#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace sdrt {

// Sets, for this thread and scope, whether an assertion throws. It must not on a pool thread, where nothing catches.
class throwing_scope {
  public:
    explicit throwing_scope(bool throwing);
    ~throwing_scope();

  private:
    bool before;
};

sdrt_kernel_node * kernel_of(const ggml_tensor * node);  // null for stock nodes and scratch
bool               is_scratch(const ggml_tensor * node);
void               resolve_addresses(const ggml_tensor * node);
bool               run_on_stream(ggml_tensor * node, void * stream);
bool               should_stop(void *);  // ggml's abort callback
bool               pool_failure();
void               clear_pool_failure();

using work = std::function<ggml_status()>;

// Work recorded from a stream.
class recording {
  public:
    recording(const sdrt_capture_calls * driver, void * stream) : driver(driver), stream(stream) {}
    recording(const recording &) = delete;
    ~recording();

    ggml_status record(const work & enqueue);
    void        launch() const;

  private:
    const sdrt_capture_calls * driver;
    void *                     stream;
    void *                     executable = nullptr;
};

bool is_capture_safe(const ggml_tensor * node, const sdrt_capture_calls * driver);

struct split_state {
    uint64_t                   uid      = 0;
    bool                       safe     = false;
    bool                       reusable = false;
    bool                       warm     = false;  // has run eagerly, so that nothing is left to set up lazily
    std::vector<const void *>  addresses;
    std::unique_ptr<recording> recorded;

    // Follow `graph`, keeping the recording only if it still holds.
    void adopt(const ggml_cgraph * graph, const sdrt_capture_calls * driver);
};

}  // namespace sdrt

struct sdrt_captures {
    std::vector<sdrt::split_state> splits;
};
