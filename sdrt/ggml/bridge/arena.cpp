// Schedulers on one device never run at once, so they can all work in the same buffer.
#include <utility>

#include "internal.h"

namespace {

struct arena_type : ggml_backend_buffer_type {
    ggml_backend_buffer_type_t real;
    ggml_backend_buffer_t      buffer;
    ggml_backend_buffer_t      loan;  // the latest, until it is confirmed
};

ggml_backend_buffer_t lend(ggml_backend_buffer_type_t type, size_t size) {
    auto * self = static_cast<arena_type *>(type);
    if (!self->buffer) {
        ggml_backend_buffer_i unbacked{};
        unbacked.get_base = [](ggml_backend_buffer_t) { return reinterpret_cast<void *>(4096); };
        return ggml_backend_buffer_init(self->real, unbacked, nullptr, size);
    }
    if (size > self->buffer->size) return nullptr;
    ggml_backend_buffer_i borrowed = self->buffer->iface;
    borrowed.free_buffer           = nullptr;
    // The loan carries the real type, which backends compare by identity.
    return self->loan = ggml_backend_buffer_init(self->real, borrowed, self->buffer->context, size);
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
    static_cast<arena_type *>(arena)->buffer = buffer;
    static_cast<arena_type *>(arena)->loan   = nullptr;
}

ggml_backend_buffer_t sdrt_arena_confirm_loan(ggml_backend_buffer_type_t arena) {
    auto *                self = static_cast<arena_type *>(arena);
    ggml_backend_buffer_t loan = std::exchange(self->loan, nullptr);
    if (loan) loan->iface.free_buffer = self->buffer->iface.free_buffer;
    return loan;
}

void sdrt_arena_end_loan(ggml_backend_buffer_t loan) {
    loan->iface.free_buffer = nullptr;
}
