"""A C function runs on every thread of ggml's pool. It needs a C compiler, and no rebuild of sdrt."""

import ctypes
import struct
import subprocess
import tempfile

import numpy as np

import sdrt
from sdrt import ops

SOURCE = """
#include <stdint.h>
#include "sdrt_kernel.h"

typedef struct {
    int64_t count;
    float   slope;
} leaky_relu_params;

int leaky_relu(const sdrt_call * call) {
    const leaky_relu_params * params = call->state;
    const float *             x      = call->inputs[0];
    float *                   out    = call->outputs[0];

    // Each thread takes an even share.
    const int64_t begin = params->count * call->thread / call->threads;
    const int64_t end   = params->count * (call->thread + 1) / call->threads;
    for (int64_t i = begin; i < end; i++) out[i] = x[i] < 0 ? params->slope * x[i] : x[i];
    return 0;
}
"""

with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/leaky_relu.so"
    flags = ["-O3", "-shared", "-fPIC", f"-I{sdrt.include_folder()}"]
    subprocess.run(["cc", *flags, "-xc", "-", "-o", path], input=SOURCE, text=True, check=True)
    library = ctypes.CDLL(path)


@sdrt.kernel("example.leaky_relu", "leaky_relu")
def leaky_relu(match: sdrt.Match) -> sdrt.CFunction:
    params = struct.pack("qf", match["x"].size, match.attrs()["slope"])
    return sdrt.CFunction(library.leaky_relu, params)


x = np.random.default_rng(0).normal(size=(300, 301))
print(sdrt.check_kernel(leaky_relu, ops.leaky_relu, x))
