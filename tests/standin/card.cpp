// A ggml backend and a CUDA driver that share one stream. Work runs at once, or is recorded during a capture.
// Its memory claims not to be the host's, so that the scheduler copies between it and the CPU.
#include <array>
#include <cstring>
#include <functional>
#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace {

using tasks = std::vector<std::function<int()>>;

tasks *                  recording;
ggml_backend_t           cpu;
ggml_backend             backend;
ggml_backend_device      device;
ggml_backend_buffer_type memory;
int                      refused_op = -1;

int enqueue(std::function<int()> task) {
    if (!recording) return task();
    recording->push_back(task);
    return 0;
}

// A real capture keeps a kernel's arguments and not ggml's tensors, which may be freed before a replay.
ggml_status compute(ggml_backend_t, ggml_cgraph * graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        if (graph->nodes[i]->op == GGML_OP_CUSTOM) return GGML_STATUS_FAILED;
        std::array<ggml_tensor, GGML_MAX_SRC + 1> copies{ *graph->nodes[i] };
        for (int s = 0; s < GGML_MAX_SRC; s++) {
            if (copies[0].src[s]) copies[s + 1] = *copies[0].src[s];
        }
        enqueue([copies]() mutable {
            for (int s = 0; s < GGML_MAX_SRC; s++) {
                copies[s].buffer = copies[s + 1].buffer = nullptr;
                if (copies[0].src[s]) copies[0].src[s] = &copies[s + 1];
            }
            ggml_tensor * node = &copies[0];
            ggml_cgraph   one{};
            one.size = one.n_nodes = 1;
            one.nodes              = &node;
            return cpu->iface.graph_compute(cpu, &one);
        });
    }
    return GGML_STATUS_SUCCESS;
}

// A second stream, for copies. Each is made as late as it may be: when something waits for it.
ggml_backend copier;
tasks        copies;
size_t       copied;

void copy_until(size_t count) {
    while (copied < count) copies[copied++]();
}

void add_copier() {
    copier                        = backend;
    copier.iface.set_tensor_async = [](ggml_backend_t, ggml_tensor * to, const void * from, size_t offset, size_t size) {
        copies.push_back([=, start = (char *) to->data] { return memcpy(start + offset, from, size), 0; });
    };
    copier.iface.synchronize   = [](ggml_backend_t) { copy_until(copies.size()); };
    copier.iface.event_record  = [](ggml_backend_t, ggml_backend_event_t event) { event->context = (void *) copies.size(); };
    copier.iface.event_wait    = [](ggml_backend_t, ggml_backend_event_t) {};  // the first stream is never behind
    backend.iface.event_record = [](ggml_backend_t, ggml_backend_event_t) {};
    backend.iface.event_wait   = [](ggml_backend_t, ggml_backend_event_t event) { copy_until((size_t) event->context); };
    device.iface.init_backend  = [](ggml_backend_dev_t, const char *) { return &copier; };
    device.iface.event_new     = [](ggml_backend_dev_t owner) { return new ggml_backend_event{ owner, nullptr }; };
}

// What a test passes as a compiled module.
struct module {
    int (*run)(const unsigned * grid, const uint64_t * arguments);
    int64_t count;
    int8_t  sizes[64];
};

}  // namespace

extern "C" {

ggml_backend_t standin_backend(ggml_backend_t real) {
    cpu                        = real;
    memory                     = *ggml_backend_cpu_buffer_type();
    memory.device              = &device;
    memory.iface.is_host       = nullptr;
    memory.iface.alloc_buffer  = [](ggml_backend_buffer_type_t, size_t size) {
        auto * buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
        if (buffer) buffer->buft = &memory, ggml_backend_buffer_clear(buffer, 0xff);  // NaN, if read before written
        return buffer;
    };
    device                       = *real->device;
    device.iface.get_type        = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    device.iface.get_buffer_type = [](ggml_backend_dev_t) { return &memory; };
    device.iface.supports_buft   = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) { return type->device == &device; };
    device.iface.supports_op     = [](ggml_backend_dev_t, const ggml_tensor * node) {
        return node->op != refused_op && node->op != GGML_OP_CUSTOM;
    };
    backend                     = *real;
    backend.device              = &device;
    backend.iface.graph_compute = compute;
    add_copier();
    return &backend;
}

void * standin_stream() { return &recording; }
int    standin_queued_copies() { return copies.size(); }
void   standin_refuse(int op) { refused_op = op; }

// A kernel: out[i] = 3 * x[i], for the arguments (x, out, count).
int standin_triple(const unsigned *, const uint64_t * arguments) {
    for (uint64_t i = 0; i < arguments[2]; i++) ((float *) arguments[1])[i] = 3 * ((const float *) arguments[0])[i];
    return 0;
}

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char ** text) { return *text = "the stand-in failed", 0; }
int cuDeviceGet(int * card, int index) { return *card = index, 0; }
int cuDevicePrimaryCtxRetain(void ** context, int) { return *context = &device, 0; }
int cuCtxSetCurrent(void * context) { return context != &device; }
int cuModuleLoadData(module ** loaded, const module * image) { return *loaded = new module(*image), 0; }
int cuModuleGetFunction(module ** function, module * loaded, const char *) { return *function = loaded, 0; }
int cuFuncSetAttribute(module *, int attribute, int) { return attribute != 8; }
int cuGraphInstantiateWithFlags(tasks ** executable, tasks * graph, unsigned long long) { return *executable = new tasks(*graph), 0; }
int cuTensorMapEncodeTiled() { return 0; }  // no kernel that takes one can be interpreted
int cuGraphDestroy(tasks * graph) { return delete graph, 0; }
int cuGraphExecDestroy(tasks * executable) { return delete executable, 0; }

// An sm_90 card with four multiprocessors and virtual memory.
int cuDeviceGetAttribute(int * value, int attribute, int) {
    *value = attribute == 75 ? 9 : attribute == 16 ? 4 : attribute == 97 ? 232448 : attribute == 102;
    return 0;
}

int cuLaunchKernel(module * function, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned,
                   void * stream, void ** pointers, void **) {
    if (stream != standin_stream() && stream != (void *) 2) return 400;  // 2 is the calling thread's own
    std::vector<uint64_t> arguments(function->count);
    for (int i = 0; i < function->count; i++) memcpy(&arguments[i], pointers[i], function->sizes[i]);
    return enqueue([=] { return function->run(std::array{ x, y, z }.data(), arguments.data()); });
}

int cuMemcpyDtoDAsync_v2(void * to, const void * from, size_t size, void *) {
    return enqueue([=] { return memcpy(to, from, size), 0; });
}

int cuMemcpyDtoHAsync_v2(void * to, const void * from, size_t size, void *) { return memcpy(to, from, size), 0; }
int cuMemsetD8Async(void * to, unsigned char byte, size_t size, void *) { return memset(to, byte, size), 0; }
int cuStreamSynchronize(void *) { return recording ? 900 : 0; }

int cuStreamBeginCapture_v2(void *, int) {
    if (recording) return 900;
    recording = new tasks;
    return 0;
}

int cuStreamEndCapture(void *, tasks ** graph) {
    *graph    = recording;
    recording = nullptr;
    return 0;
}

int cuGraphLaunch(tasks * executable, void *) {
    for (auto & task : *executable) {
        if (int status = task()) return status;
    }
    return 0;
}
}
