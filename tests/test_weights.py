"""Reading GGUF and safetensors, good and bad."""

import json
import random
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import drawer, error

import sdrt
from sdrt import ops
from sdrt.ggml import ffi, lib
from sdrt.ggml.quants import quantise
from sdrt.graph.dtypes import BY_GGML_ID

draw = drawer("weights")


def write_gguf(path, tensors, alignment=None):
    """`tensors` maps a name to an array, or to (shape, ggml type, bytes)."""
    writer = gguf.GGUFWriter(path, "test")
    writer.add_array("words", ["é", "猫"])
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, item in tensors.items():
        if isinstance(item, tuple):
            shape, ggml_type, raw = item
            writer.add_tensor(name, raw.view(np.int8), shape, ggml_type)
        else:
            writer.add_tensor(name, item)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_our_table_of_types_is_ggmls():
    theirs = {
        kind: (ffi.string(lib.ggml_type_name(kind)).decode(), lib.ggml_blck_size(kind), lib.ggml_type_size(kind))
        for kind in range(lib.GGML_TYPE_COUNT)
        if lib.ggml_blck_size(kind)
    }
    assert {kind: (dtype.name, dtype.block, dtype.block_bytes) for kind, dtype in BY_GGML_ID.items()} == theirs


def encoded(dtype, values):
    """Bytes of this type, and the values that an independent decoder finds in them."""
    if not dtype.quantised:
        stored = (values * (1 if dtype.is_float else 20)).astype(dtype.numpy)
        return stored.view(np.uint8), stored.astype(np.float32)
    if dtype.name in ("q8_1", "q8_K"):
        raw = np.empty(dtype.nbytes(values.shape), np.uint8)
        lib.ggml_get_type_traits_cpu(dtype.ggml).from_float(
            ffi.from_buffer("float[]", values), ffi.from_buffer(raw), values.size
        )
        return raw, None
    if dtype.name.startswith(("iq1", "iq2", "iq3")):  # making these takes an importance matrix, or seconds
        raw = draw.rng.integers(0, 0x30, dtype.nbytes(values.shape), np.uint8)
    else:
        raw = quantise(values, dtype.ggml)
    if dtype.name in ("q1_0", "q2_0"):
        return raw, None
    return raw, gguf.dequantize(raw.reshape(len(values), -1), gguf.GGMLQuantizationType(dtype.ggml))


@pytest.mark.parametrize("dtype", BY_GGML_ID.values(), ids=str)
def test_every_ggml_type_opens_and_computes(dtype, device, tmp_path):
    values = draw(6, 512)
    raw, want = encoded(dtype, values)
    weight = sdrt.load_weights(write_gguf(tmp_path / "m.gguf", {"w": (values.shape, dtype.ggml, raw)}))["w"]
    assert (weight.shape, weight.dtype) == (values.shape, dtype)
    decoded = weight.numpy().astype(np.float32)
    if want is None:  # the gguf package cannot decode it
        assert np.corrcoef(decoded.ravel(), values.ravel())[0, 1] > (0.999 if "8" in dtype.name else 0.6)
    else:
        assert error(decoded, want) < 1e-6

    def function(x, ids):
        floats = weight if dtype.is_float else weight.astype("f32")
        return ops.linear(x, floats), ops.embedding(ids, weight), floats.T * 1

    x = draw(3, 512)
    product, rows, transposed = sdrt.jit(function, device, stock=True)(x, np.array([5, 0]))
    # Stock ggml quantises the activations for a quantised weight, and on a GPU narrows them for any other.
    float_tolerance = 1e-5 if device.kind == "cpu" else 1e-2
    assert error(product, x @ decoded.T) < (0.03 if dtype.quantised else float_tolerance)
    assert error(rows, decoded[[5, 0]]) < 1e-6
    assert error(transposed, decoded.T) == 0


def test_long_names_five_axes_and_wide_alignment(tmp_path):
    tensors = {"模型." + "x" * 150: draw(2, 3, 4, 5, 6), "half": draw(3).astype(np.float16)}
    folder = tmp_path / "模型 é"
    folder.mkdir()
    weights = sdrt.load_weights(write_gguf(folder / "m.gguf", tensors, alignment=256))
    for name, values in tensors.items():
        assert np.array_equal(sdrt.jit(lambda w: w[..., 1:] * 1)(weights[name]), values[..., 1:])


def test_tensors_are_mapped_and_not_copied(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"w": np.zeros(64, np.float32)})
    weight = sdrt.load_weights(path)["w"]
    with open(path, "r+b") as file:
        file.seek(-4, 2)
        file.write(struct.pack("f", 5))
    assert weight.numpy()[-1] == 5


def test_safetensors_of_every_type(tmp_path):
    kinds = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int16 int8 uint8 bool"
    tensors = {name: (torch.rand(3, 5) * 9).to(getattr(torch, name)) for name in kinds.split()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0)}
    safetensors.torch.save_file(tensors, tmp_path / "M.SafeTensors", {"note": "hello"})
    weights = sdrt.load_weights(tmp_path / "M.SafeTensors")
    assert weights.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert np.array_equal(weights[name].numpy().astype(np.float64), tensor.double().numpy()), name


@pytest.fixture(params=["gguf", "safetensors"])
def sample(request, tmp_path):
    path = tmp_path / f"m.{request.param}"
    tensors = {"a": draw(16, 16), "b": draw(64)}
    if request.param == "gguf":
        return write_gguf(path, tensors)
    safetensors.torch.save_file({name: torch.from_numpy(x) for name, x in tensors.items()}, path)
    return path


def test_a_file_cut_anywhere_is_incomplete(sample):
    whole = sample.read_bytes()
    for size in (*range(1, 200), len(whole) // 2, len(whole) - 1):
        sample.write_bytes(whole[:size])
        with pytest.raises(sdrt.ModelError, match=rf"is incomplete: expected .*\d+ bytes, found {size}\.") as caught:
            sdrt.load_weights(sample)
    assert f"expected {len(whole)} bytes" in str(caught.value)


def test_a_damaged_header_is_refused_or_read_in_bounds(sample):
    whole = sample.read_bytes()
    pick = random.Random(0)
    refused = 0
    for number in range(500):
        damaged = bytearray(whole)
        for _ in range(pick.randint(1, 3)):
            damaged[pick.randrange(200)] = pick.choice([0, 1, 9, 255, *b'9-[]"'])
        path = sample.with_name(f"{number}")
        path.write_bytes(damaged)
        try:
            for weight in sdrt.load_weights(path).values():
                assert weight.numpy().shape == weight.shape
        except sdrt.ModelError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"PK\x03\x04" + b"\x11" * 40, "not a PyTorch checkpoint"),
        (b"\x80\x02" + b"\x11" * 40, "not a PyTorch checkpoint.*safetensors version"),
        (b"just some words", "neither GGUF nor safetensors"),
    ],
)
def test_what_is_not_a_model_is_named(content, words, tmp_path):
    (tmp_path / "m.safetensors").write_bytes(content)
    with pytest.raises(sdrt.ModelError, match=words):
        sdrt.load(tmp_path / "m.safetensors")


def test_a_shard_outside_the_folder_is_refused(tmp_path):
    index = tmp_path / "m.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "../m.safetensors"}}))
    with pytest.raises(sdrt.ModelError, match="outside its folder"):
        sdrt.load_weights(index)


def test_quantising_on_very_many_cores_does_not_overrun_openblas():
    program = """
import numpy as np
from concurrent.futures import ThreadPoolExecutor
from sdrt.graph.scaled import rotated
values = np.ones((8192, 256), np.float32)
with ThreadPoolExecutor(200) as pool:
    print(sum(pool.map(lambda _: rotated(values, 256)[0, 0], range(400))))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("400.0\n", "")
