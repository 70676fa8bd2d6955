"""Triton kernels for the stand-in card: each is compiled for real, and then run by Triton's interpreter."""

import dataclasses
import functools
import itertools
import struct

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from triton.runtime import interpreter

from sdrt.ggml.library import address_of, ffi
from sdrt.kernels import triton_launch

compile_for_real = triton_launch.compile_for
_NUMPY = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}
_callbacks = []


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
        _interpret(function.fn, list(grid[0:3]), arguments)
        return 0

    _callbacks.append(run)
    sizes = [np.dtype(_NUMPY.get(item.type, np.uint64)).itemsize for item in passed]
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
            interpreter.interpreter_builder.set_grid_dim(*grid)
            for index in itertools.product(*map(range, grid)):
                interpreter.interpreter_builder.set_grid_idx(*index)
                _rewritten(function)(**arguments)
    finally:
        for scope in reversed(scopes):
            scope.restore()


def _dot(builder, a, b, total, *_):
    """The interpreter would multiply BF16's bits as integers."""
    a, b = (x.data.view(ml_dtypes.bfloat16) if x.dtype == tl.bfloat16 else x.data for x in (a, b))
    return interpreter.TensorHandle(a.astype(total.data.dtype) @ b.astype(total.data.dtype) + total.data, total.dtype)


def _narrow(builder, source, wanted):
    """It would also truncate to BF16, where a card rounds."""
    if wanted.scalar == tl.bfloat16:
        return interpreter.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return builder.cast_impl(source, wanted)
