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

typedef struct { int64_t count; float slope; } settings;

int leaky_relu(const sdrt_call * call) {
    const settings * s   = call->state;
    const float *    x   = call->inputs[0];
    float *          out = call->outputs[0];
    const int64_t    end = s->count * (call->thread + 1) / call->threads;
    for (int64_t i = s->count * call->thread / call->threads; i < end; i++) out[i] = x[i] < 0 ? s->slope * x[i] : x[i];
    return 0;
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = ["cc", "-O3", "-shared", "-fPIC", f"-I{sdrt.include_folder()}", "-xc", "-", "-o", f"{folder}/k.so"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    library = ctypes.CDLL(f"{folder}/k.so")


@sdrt.kernel("example.leaky_relu", "leaky_relu")
def leaky_relu(match: sdrt.Match) -> sdrt.CFunction:
    return sdrt.CFunction(library.leaky_relu, struct.pack("qf", match["x"].size, match.attrs()["slope"]))


print(sdrt.check_kernel(leaky_relu, ops.leaky_relu, np.random.default_rng(0).normal(size=(300, 301))))
