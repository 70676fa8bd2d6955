"""Constants are computed once, and a script can quantise and save its weights."""

import gc

import gguf
import numpy as np
import pytest
from helpers import drawer, error

import sdrt
from sdrt import ops

draw = drawer("folding")
X, VALUES = draw(40, 64), draw(64, 64)
PRODUCTS = {
    "transposed": lambda x, w, linear: x @ w.T,
    "plain": lambda x, w, linear: x @ w,
    "scaled": lambda x, w, linear: linear(x, w * 3 + w.T),
    "some rows": lambda x, w, linear: linear(x, w[:32]),
    "scaled and transposed": lambda x, w, linear: x @ (w[8:40] * w[0]).T,
}


def kernels(run, *arguments):
    return [step.kernel for step in run.explain(*arguments).steps]


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_an_expression_of_weights_is_one_kernel(name, device):
    weight = sdrt.Weight(VALUES)
    run = sdrt.jit(lambda x: PRODUCTS[name](x, weight, ops.linear), device)
    assert kernels(run, X) == [f"{device.kind}.linear.v1"]
    assert error(run(X), PRODUCTS[name](X, VALUES, lambda x, w: x @ w.T)) < 1e-5


def test_traces_share_a_folded_weight_until_they_are_gone(cpu):
    weight = sdrt.Weight(VALUES)
    gc.collect()
    before = cpu.stats().weight_bytes
    run = sdrt.jit(lambda x: ops.conv2d(x, (weight / 2)[:, :, None, None]), cpu)
    for side in (2, 3):
        assert kernels(run, draw(1, 64, side, side))[-2:] == ["cpu.conv2d.v1", None]
        run(draw(1, 64, side, side))
        assert cpu.stats().weight_bytes - before == VALUES.nbytes
    del run
    gc.collect()
    assert cpu.stats().weight_bytes == before


def test_expressions_that_differ_in_a_number_or_a_weight_are_told_apart():
    a, b = sdrt.Weight(VALUES), sdrt.Weight(-VALUES)
    formulas = lambda x, a, b: [x + a * 2, x + a * 3, x + b * 2, x + (a - b), x + (b - a), x + a[1], x + a[2]]
    for got, want in zip(sdrt.jit(formulas, "cpu")(VALUES, a, b), formulas(VALUES, VALUES, -VALUES), strict=True):
        assert error(got, want) < 1e-6


def test_both_spellings_of_a_quantised_product_agree_and_f32_is_exact():
    weight, x = sdrt.quantise(VALUES, "q8_0"), X * np.where(np.arange(64) == 5, 300, 1)
    spellings = lambda x: (ops.linear(x, weight), x @ weight.T, x @ weight[:32].T)
    first, second, some = map(np.asarray, sdrt.jit(spellings, "cpu")(x))
    exact = x @ weight.numpy().T
    assert np.array_equal(first, second) and np.array_equal(first[:, :32], some) and error(first, exact) > 1e-4
    for product in sdrt.jit(spellings, "cpu", precision="f32")(x):
        assert error(product, exact[:, : product.shape[1]]) < 1e-6


def test_what_a_users_kernel_matches_is_not_folded():
    @sdrt.numpy_kernel("my.product", sdrt.Pattern("matmul", "x", sdrt.Pattern("transpose", "w")))
    def product(x, w, axes):
        return x @ w.T

    assert kernels(sdrt.jit(lambda x: x @ sdrt.Weight(VALUES).T, "cpu"), X) == ["my.product.v1"]


def test_saved_weights_come_back_with_their_metadata(tmp_path):
    metadata = {"general.architecture": "llama", "llama.block_count": 2, "eps": 0.5, "shift": -3, "on": True}
    metadata |= {"tokenizer.ggml.tokens": ["a", "é"], "tokenizer.ggml.token_type": [1, 3], "scores": [0.5, -1.0]}
    sdrt.save_weights(path := tmp_path / "a.gguf", {"w": sdrt.quantise(VALUES, "q4_0"), "b": X[0]}, metadata)
    loaded = sdrt.load_weights(path)
    assert loaded.metadata == metadata and np.array_equal(loaded["b"], X[0])
    assert loaded["w"].dtype == "q4_0" and 0 < error(loaded["w"], VALUES) < 0.15

    reader = gguf.GGUFReader(path)
    assert reader.fields["llama.block_count"].types == [gguf.GGUFValueType.UINT32]
    assert np.array_equal(gguf.dequantize(reader.tensors[0].data, reader.tensors[0].tensor_type), loaded["w"])

    sdrt.save_weights(path, {"w": sdrt.quantise(loaded["w"], "f16")}, loaded.metadata)  # over the file that it reads
    with pytest.raises(sdrt.ModelError, match="cannot hold w"):
        sdrt.save_weights(path, {"w": sdrt.quantise(VALUES, "int8")})
    with pytest.raises(sdrt.SettingError, match="a list of one kind"):
        sdrt.save_weights(path, {}, {"mixed": [1, "a"]})
    with pytest.raises(sdrt.SettingError, match="multiple of 256"):
        sdrt.quantise(VALUES, "q4_K")
    assert error(sdrt.load_weights(path)["w"], loaded["w"]) < 1e-3 and list(tmp_path.iterdir()) == [path]


def test_any_part_of_a_split_gguf_brings_the_others(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=1)
    writer.add_token_list(["a", "b"])
    for name in "xy":
        writer.add_tensor(name, X)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    whole = sdrt.load_weights(tmp_path / "model-00002-of-00002.gguf")
    assert list(whole) == ["x", "y"] and whole.metadata["tokenizer.ggml.tokens"] == ["a", "b"]
    sdrt.save_weights(tmp_path / "joined.gguf", whole, whole.metadata)
    assert list(sdrt.load_weights(tmp_path / "joined.gguf")) == ["x", "y"]
