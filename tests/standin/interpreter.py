"""Triton kernels for the stand-in card: each is compiled for real, and then run by Triton's interpreter."""

import dataclasses
import functools
import itertools
import struct
import threading

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from triton.runtime import interpreter

from sdrt.ggml.library import address_of, ffi
from sdrt.kernels import compiling

compile_for_real = compiling.compile_for
_NUMPY = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}
_BITS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
_callbacks = []
_triton_is_ours = threading.Lock()  # the interpreter patches Triton, and the weight loader has threads


def module_image(function_address, sizes):
    """`struct module` in card.cpp."""
    return struct.pack("Qq64s", function_address, len(sizes), bytes(sizes))


@functools.cache
def compile_for_interpreter(function, parameters, *options):
    passed = [item for item in parameters if item.type != "constexpr"]

    @ffi.callback("int (*)(const uint32_t *, const uint64_t *)", error=719)
    def run(grid, raw):
        arguments = {item.name: item.value for item in parameters}
        for i, item in enumerate(passed):
            kind = tl.str_to_ty(item.type, None)
            value = np.array([raw[i]], np.uint64).view(_NUMPY.get(item.type, np.uint64))[:1]
            arguments[item.name] = tl.tensor(interpreter.TensorHandle(value, kind), kind)
        with _triton_is_ours:
            _interpret(function.fn, list(grid[0:3]), arguments)
        return 0

    _callbacks.append(run)
    sizes = [np.dtype(_NUMPY.get(item.type, np.uint64)).itemsize for item in passed]
    with _triton_is_ours:
        real = compile_for_real(function, parameters, *options)
    return dataclasses.replace(real, image=module_image(address_of(run), sizes))


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _interpret(function, grid, arguments):
    scopes = [interpreter._patch_lang(function), interpreter._patch_lang(tl.standard.sum.fn)]
    try:
        with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
            patch.setattr(triton.JITFunction, "__call__", lambda self, *a, **k: _rewritten(self.fn)(*a, **k))
            patch.setattr(tl.tensor, "__index__", lambda self: self.handle.data.item())  # NumPy 2.4 refuses int()
            patch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)
            patch.setattr(interpreter.InterpreterBuilder, "create_fp_trunc", _narrow)
            patch.setattr(interpreter.InterpreterBuilder, "create_fp_to_fp", _narrow)
            patch.setattr("sdrt.kernels.gpu.common.on_amd", lambda: False)
            patch.setattr(tl, "inline_asm_elementwise", _tanh)
            interpreter.interpreter_builder.set_grid_dim(*grid)
            for index in itertools.product(*map(range, grid)):
                interpreter.interpreter_builder.set_grid_idx(*index)
                _rewritten(function)(**arguments)
    finally:
        for scope in reversed(scopes):
            scope.restore()


def _dot(builder, a, b, total, *_):
    """The interpreter would multiply BF16's bits as integers."""
    a, b = (_values(x).astype(np.float64) for x in (a, b))
    return interpreter.TensorHandle((a @ b + total.data).astype(total.data.dtype), total.dtype)


def _values(handle):
    return handle.data.view(_BITS[handle.dtype.name]) if handle.dtype.name in _BITS else handle.data


def _tanh(text, constraints, arguments, *_):
    assert text.startswith("tanh.approx")
    return tl.tensor(interpreter.TensorHandle(np.tanh(arguments[0].handle.data), tl.float32), arguments[0].type)


def _narrow(builder, source, wanted, *_):
    """It would also truncate to BF16 and misround to FP8, where a card rounds to the nearest."""
    if kind := _BITS.get(wanted.scalar.name):
        values = _values(source).astype(kind)
        return interpreter.TensorHandle(values.view(f"u{values.itemsize}"), wanted.scalar)
    return interpreter.TensorHandle(_values(source).astype(interpreter._get_np_dtype(wanted.scalar)), wanted.scalar)
