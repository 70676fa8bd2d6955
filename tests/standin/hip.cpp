// The stand-in card behind HIP's calls. They are declared by AMD's own header, so a wrong signature does not compile.
// hipBLASLt's are checked as they are made, and multiply F16 matrices for real.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <hip/library_types.h>
#include <hipblas-common/hipblas-common.h>

#include "card.cpp"

#define FORWARD(call) { return static_cast<hipError_t>(call); }

hipError_t hipInit(unsigned flags) FORWARD(flags)
hipError_t hipDrvGetErrorString(hipError_t error, const char ** text) FORWARD(cuGetErrorString(error, text))
hipError_t hipDeviceGet(hipDevice_t * card, int index) FORWARD(cuDeviceGet(card, index))
hipError_t hipSetDevice(int index) FORWARD(index != 0)
hipError_t hipModuleLoadData(hipModule_t * to, const void * image) FORWARD(cuModuleLoadData((module **) to, (const module *) image))
hipError_t hipModuleGetFunction(hipFunction_t * to, hipModule_t from, const char * name) FORWARD(cuModuleGetFunction((module **) to, (module *) from, name))
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) FORWARD(mode != hipStreamCaptureModeRelaxed || cuStreamBeginCapture_v2(stream, mode))
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t * graph) FORWARD(cuStreamEndCapture(stream, (tasks **) graph))
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t * to, hipGraph_t graph, unsigned long long flags) FORWARD(cuGraphInstantiateWithFlags((tasks **) to, (tasks *) graph, flags))
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) FORWARD(cuGraphLaunch((tasks *) executable, stream))
hipError_t hipGraphDestroy(hipGraph_t graph) FORWARD(cuGraphDestroy((tasks *) graph))
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) FORWARD(cuGraphExecDestroy((tasks *) executable))
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t size, hipStream_t stream) FORWARD(cuMemcpyDtoDAsync_v2(to, from, size, stream))
hipError_t hipMemcpyDtoHAsync(void * to, hipDeviceptr_t from, size_t size, hipStream_t stream) FORWARD(cuMemcpyDtoHAsync_v2(to, from, size, stream))
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char byte, size_t size, hipStream_t stream) FORWARD(cuMemsetD8Async(to, byte, size, stream))
hipError_t hipStreamSynchronize(hipStream_t stream) FORWARD(cuStreamSynchronize(stream))

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned block_y,
                                 unsigned block_z, unsigned shared, hipStream_t stream, void ** arguments, void ** extra) {
    if (threads % 32 || threads > 1024 || shared > 65536) return hipErrorInvalidValue;
    FORWARD(cuLaunchKernel((module *) function, x, y, z, threads, block_y, block_z, shared, stream, arguments, extra))
}

hipError_t hipDeviceGetAttribute(int * value, hipDeviceAttribute_t attribute, int) {
    *value = attribute == hipDeviceAttributeMultiprocessorCount ? 4 : attribute == hipDeviceAttributeMaxSharedMemoryPerBlock ? 65536 : 0;
    FORWARD(!*value)
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t * properties, int) {
    memset(properties, 'x', sizeof *properties);
    strcpy(properties->gcnArchName, "gfx1100:xnack-");
    return hipSuccess;
}

namespace {

struct product { int transposed = 0, ending = 1; const ggml_fp16_t * bias = nullptr; };
struct layout { int64_t rows, columns, stride; };

}  // namespace

extern "C" {

size_t standin_properties_bytes() { return sizeof(hipDeviceProp_t); }

int hipblasLtCreate(void ** handle) { return *handle = &device, 0; }
int hipblasLtMatmulDescCreate(product ** made, hipblasComputeType_t sums, hipDataType scale) { return *made = new product, sums != HIPBLAS_COMPUTE_32F || scale != HIP_R_32F; }
int hipblasLtMatrixLayoutCreate(layout ** made, hipDataType type, int64_t rows, int64_t columns, int64_t stride) { return *made = new layout{ rows, columns, stride }, type != HIP_R_16F; }
int hipblasLtMatmulPreferenceCreate(void ** made) { return *made = &device, 0; }
int hipblasLtMatmulPreferenceDestroy(void *) { return 0; }
int hipblasLtMatmulPreferenceSetAttribute(void *, int attribute, const void *, size_t size) { return attribute != 1 || size != 8; }

int hipblasLtMatmulDescSetAttribute(product * p, int attribute, const void * value, size_t size) {
    void * field = attribute == 0 ? (void *) &p->transposed : attribute == 2 ? (void *) &p->ending : attribute == 3 ? &p->bias : nullptr;
    return !field || size != (attribute == 3 ? 8u : 4u) || !memcpy(field, value, size);
}

int hipblasLtMatmulAlgoGetHeuristic(void *, product * p, layout * a, layout * b, layout * c, layout *, void *, int, void *, int * found) {
    return *found = p->transposed == HIPBLAS_OP_T && a->rows == b->rows && a->columns == c->rows && b->columns == c->columns, 0;
}

int hipblasLtMatmul(void *, product * p, const float * alpha, const ggml_fp16_t * a, layout * of_a, const ggml_fp16_t * b, layout * of_b,
                    const float * beta, const ggml_fp16_t * c, layout *, ggml_fp16_t * d, layout * of_d, void *, void *, size_t, void * stream) {
    if (stream != standin_stream()) return 1;
    return enqueue([=, p = *p, alpha = *alpha, beta = *beta] {
        for (int64_t j = 0; j < of_d->columns; j++) {
            for (int64_t i = 0; i < of_d->rows; i++) {
                float sum = 0;
                for (int64_t k = 0; k < of_a->rows; k++) sum += ggml_fp16_to_fp32(a[i * of_a->stride + k]) * ggml_fp16_to_fp32(b[j * of_b->stride + k]);
                sum = alpha * sum + (beta ? beta * ggml_fp16_to_fp32(c[j * of_d->stride + i]) : 0) + (p.ending & 4 ? ggml_fp16_to_fp32(p.bias[i]) : 0);
                if (p.ending & 32) sum *= 0.5f + 0.5f * tanhf(0.7978845608f * (sum + 0.044715f * sum * sum * sum));
                d[j * of_d->stride + i] = ggml_fp32_to_fp16(sum);
            }
        }
        return 0;
    });
}
}
