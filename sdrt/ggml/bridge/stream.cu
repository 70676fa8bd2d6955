// ggml publishes no getter for its stream. This is the only file that knows the layout of its CUDA context, and the
// field that it reads comes before those that depend on build options.
#include "ggml-backend-impl.h"
#include "ggml-cuda/common.cuh"

extern "C" void * sdrt_backend_stream(ggml_backend_t backend) {
    ggml_backend_synchronize(backend);  // creates the stream
    auto * context = static_cast<ggml_backend_cuda_context *>(backend->context);
    return context->streams[context->device][0];
}
