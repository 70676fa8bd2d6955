"""Mistakes are exceptions that name the op and the shapes, and nothing ends the interpreter."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sdrt
from sdrt import ops
from sdrt.ggml import ffi, lib


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("name", "function", "shapes"),
    [
        ("add", lambda a, b: a + b, [(2, 3), (4,)]),
        ("linear", ops.linear, [(2, 3), (4, 5)]),
        ("linear", ops.linear, [(3,), (4, 3), (5,)]),
        ("matmul", ops.matmul, [(2, 3), (4, 5)]),
        ("matmul", ops.matmul, [(2, 1, 3), (4, 3, 5)]),
        ("conv2d", ops.conv2d, [(1, 3, 8, 8), (4, 2, 3, 3)]),
        ("conv2d", ops.conv2d, [(1, 3, 2, 2), (4, 3, 3, 3)]),
        ("attention", ops.attention, [(3, 4, 8), (2, 4, 8), (2, 4, 8)]),
        ("group_norm", lambda x: ops.group_norm(x, 4), [(1, 6, 2)]),
        ("layer_norm", ops.layer_norm, [(2, 6), (5,)]),
        ("concat", lambda *parts: ops.concat(parts), [(2, 3), (2, 4)]),
        ("reshape", lambda x: x.reshape(4, -1), [(2, 3)]),
        ("transpose", lambda x: x.transpose(0, 0), [(2, 3)]),
        ("index", lambda x: x[2], [(2, 3)]),
        ("index", lambda x: x[:, 3:], [(2, 3)]),
        ("softmax", lambda x: ops.softmax(x, 2), [(2, 3)]),
        ("rope", ops.rope, [(2, 4), (2, 3), (2, 3)]),
        ("glu", ops.glu, [(2, 3)]),
        ("split", lambda x: ops.split(x, 2, 1), [(2, 3)]),
    ],
)
def test_wrong_shapes(name, function, shapes):
    with pytest.raises(sdrt.ShapeError, match=f"^{name}: ") as caught:
        sdrt.jit(function)(*(ones(*shape) for shape in shapes))
    assert str(shapes[-1]) in str(caught.value)


@pytest.mark.parametrize(
    ("function", "argument", "words"),
    [
        (ops.silu, np.arange(3), r"silu: needs floats, got i32 of shape \(3,\)"),
        (lambda x: ops.embedding(x, ones(3, 2)), ones(2), "embedding: ids must be integers"),
        (lambda x: x.astype("q8_0"), ones(32), "cast: cannot convert"),
        (ops.silu, np.array([True]), "needs floats, got bool"),
        (ops.silu, np.array([1j]), "real numbers"),
        (ops.silu, np.array([2**40]), "32 bits"),
        (ops.silu, ones(0, 3), "empty"),
        (lambda x: x if x.sum() > 0 else -x, ones(2), "no values while"),
        (lambda x: x if x == 0 else -x, ones(2), "no values while"),
        (lambda x: np.asarray(x), ones(2), "no values while"),
        (lambda x: None, ones(2), "must return tensors"),
        (lambda x: ops.embedding(x, ones(3, 2)), np.array([0, 3]), "ids from 0 to 3"),
        (lambda x: ops.embedding(x.reshape(2, 1), ones(3, 2)), np.array([-1, 0]), "ids from -1 to 0"),
    ],
)
def test_wrong_types_and_values(function, argument, words):
    with pytest.raises(sdrt.GraphError, match=words):
        sdrt.jit(function)(argument)


def test_computed_ids_are_clamped(device):
    table = np.arange(3.0)[:, None]
    look_up = sdrt.jit(lambda x: ops.embedding(x.astype("i32"), table), device)
    got = look_up(np.array([-5, 1, 1e9, np.nan]))
    assert np.asarray(got)[:3, 0].tolist() == [0, 1, 2]


def test_a_tensor_kept_from_another_trace_is_refused():
    kept = []

    def keep(x):
        kept.append(x)
        return x

    with pytest.raises(sdrt.GraphError, match="keeps the traced value"):
        sdrt.jit(keep)(ones(2))
    with pytest.raises(sdrt.GraphError, match="another traced call"):
        sdrt.jit(lambda x: x + kept[0])(ones(2))


def test_too_much_memory_is_an_error_and_the_device_still_works(device):
    huge = sdrt.jit(lambda x: ops.broadcast_to(x, (2**20, 2**19)).sum(1), device)
    with pytest.raises(MemoryError, match="workspace"):
        huge(ones(1))
    assert np.array_equal(sdrt.jit(lambda x: x + 1, device)(ones(2)), [2, 2])


def test_an_unknown_device_lists_those_there_are():
    with pytest.raises(sdrt.DeviceError, match="this machine has cpu"):
        sdrt.jit(ops.silu, "tpu")(ones(1))


def test_raw_ggml_computes_and_its_assertions_are_errors():
    context = lib.ggml_init((1 << 20, ffi.NULL, False))
    a, b = (lib.ggml_new_tensor_1d(context, lib.GGML_TYPE_F32, size) for size in (3, 4))
    with pytest.raises(sdrt.GgmlError, match="ggml_can_mul_mat"):
        lib.ggml_mul_mat(context, a, b)
    lib.ggml_get_data_f32(a)[0:3] = [1, 2, 3]
    graph = lib.ggml_new_graph(context)
    dot = lib.ggml_mul_mat(context, a, a)
    lib.ggml_build_forward_expand(graph, dot)
    lib.ggml_graph_compute_with_ctx(context, graph, 1)
    assert lib.ggml_get_data_f32(dot)[0] == 14
    lib.ggml_free(context)


def test_every_op_survives_arbitrary_arguments():
    """In a child, so that an abort is seen as one."""
    script = Path(__file__).with_name("fuzz_ops.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    assert int(result.stdout) > 1500
