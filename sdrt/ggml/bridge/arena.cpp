// The arena: a buffer type that lends the same buffers to every scheduler. Schedulers on one device
// never run at once, so they can all work in the same memory.
#include <vector>

#include "internal.h"

namespace {

struct arena_type : ggml_backend_buffer_type {
    ggml_backend_buffer_type_t         real;         // the device's own buffer type
    size_t                             chunk_bytes;  // the most that one of its buffers can hold
    std::vector<ggml_backend_buffer_t> buffers;      // none while graphs are measured
    std::vector<ggml_backend_buffer_t> loans;        // of those in turn, until they are confirmed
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

// Makes a handle on a buffer that frees nothing. It carries the real type, which backends compare by identity.
ggml_backend_buffer_t borrowed_buffer(ggml_backend_buffer_type_t real, ggml_backend_buffer_t buffer, size_t size) {
    ggml_backend_buffer_i borrowed = buffer->iface;
    borrowed.free_buffer           = nullptr;
    return ggml_backend_buffer_init(real, borrowed, buffer->context, size);
}

// The arena's alloc_buffer. Lends the next buffer, or returns null if that is too small.
ggml_backend_buffer_t lend(ggml_backend_buffer_type_t type, size_t size) {
    arena_type * self = as_arena(type);
    const size_t next = self->loans.size();
    if (self->buffers.empty()) return self->loans.emplace_back(unbacked_buffer(self->real, size));
    if (next < self->buffers.size() && size <= self->buffers[next]->size) {
        return self->loans.emplace_back(borrowed_buffer(self->real, self->buffers[next], size));
    }
    self->loans.clear();  // ggml now frees them
    return nullptr;
}

}  // namespace

ggml_backend_buffer_type_t sdrt_arena_new(ggml_backend_buffer_type_t real, size_t chunk_bytes) {
    auto * self                = new arena_type{ *real, real, chunk_bytes, {}, {} };
    self->iface.alloc_buffer   = lend;
    self->iface.alloc_buffer_n = nullptr;
    self->iface.get_max_size   = [](ggml_backend_buffer_type_t type) { return as_arena(type)->chunk_bytes; };
    return self;
}

void sdrt_arena_set_buffers(ggml_backend_buffer_type_t arena, ggml_backend_buffer_t * buffers, size_t count) {
    as_arena(arena)->buffers.assign(buffers, buffers + count);
    as_arena(arena)->loans.clear();
}

ggml_backend_buffer_t sdrt_arena_confirm_loan(ggml_backend_buffer_type_t arena) {
    arena_type * self = as_arena(arena);
    if (self->loans.empty()) return nullptr;
    ggml_backend_buffer_t loan = self->loans.front();
    self->loans.erase(self->loans.begin());
    if (!self->buffers.empty()) loan->iface.free_buffer = self->buffers[0]->iface.free_buffer;
    return loan;
}

void sdrt_arena_end_loan(ggml_backend_buffer_t loan) {
    loan->iface.free_buffer = nullptr;
}
