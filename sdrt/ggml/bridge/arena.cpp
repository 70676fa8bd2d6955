// The arena: a buffer type that lends one buffer to every scheduler. Schedulers on one device
// never run at once, so they can all work in the same memory.
#include <utility>

#include "internal.h"

namespace {

struct arena_type : ggml_backend_buffer_type {
    ggml_backend_buffer_type_t real;    // the device's own buffer type
    ggml_backend_buffer_t      buffer;  // null while graphs are measured
    ggml_backend_buffer_t      loan;    // the latest, until it is confirmed
};

arena_type * as_arena(ggml_backend_buffer_type_t type) {
    return static_cast<arena_type *>(type);
}

// Makes a buffer with no memory behind it, in which a graph can be laid out but not run.
ggml_backend_buffer_t unbacked_buffer(ggml_backend_buffer_type_t real, size_t size) {
    ggml_backend_buffer_i unbacked{};
    unbacked.get_base = [](ggml_backend_buffer_t) { return reinterpret_cast<void *>(4096); };
    return ggml_backend_buffer_init(real, unbacked, nullptr, size);
}

// The arena's alloc_buffer. Returns a handle on the shared buffer that frees nothing, or null if
// that buffer is too small.
ggml_backend_buffer_t lend(ggml_backend_buffer_type_t type, size_t size) {
    arena_type * self = as_arena(type);
    if (!self->buffer) return unbacked_buffer(self->real, size);
    if (size > self->buffer->size) return nullptr;

    ggml_backend_buffer_i borrowed = self->buffer->iface;
    borrowed.free_buffer           = nullptr;
    // The loan carries the real type, which backends compare by identity.
    self->loan = ggml_backend_buffer_init(self->real, borrowed, self->buffer->context, size);
    return self->loan;
}

}  // namespace

ggml_backend_buffer_type_t sdrt_arena_new(ggml_backend_buffer_type_t real) {
    auto * self                = new arena_type{ *real, real, nullptr, nullptr };
    self->iface.alloc_buffer   = lend;
    self->iface.alloc_buffer_n = nullptr;
    self->iface.get_max_size   = nullptr;  // a second chunk would overlap the first
    return self;
}

void sdrt_arena_set_buffer(ggml_backend_buffer_type_t arena, ggml_backend_buffer_t buffer) {
    arena_type * self = as_arena(arena);
    self->buffer      = buffer;
    self->loan        = nullptr;
}

ggml_backend_buffer_t sdrt_arena_confirm_loan(ggml_backend_buffer_type_t arena) {
    arena_type *          self = as_arena(arena);
    ggml_backend_buffer_t loan = std::exchange(self->loan, nullptr);
    if (loan) loan->iface.free_buffer = self->buffer->iface.free_buffer;
    return loan;
}

void sdrt_arena_end_loan(ggml_backend_buffer_t loan) {
    loan->iface.free_buffer = nullptr;
}
