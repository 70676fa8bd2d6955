"""Devices like Vulkan's: their buffers are limited and share an address, they multiply in F16, and may be wrong."""

import functools
import gc

import f16_range_cases
import numpy as np
import pytest
import standin as standin_card
import torch
from helpers import drawer, error, psnr

import sdrt
from sdrt import ops
from sdrt.diagnostics import drivers
from sdrt.ggml import ffi, lib
from sdrt.runtime.compiler.lowering import context, products
from sdrt.runtime.devices import arena, memory

LIMIT = 64 << 10
draw = drawer("limited buffers")


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sdrt.runtime.devices.device.largest_buffer", lambda *_: LIMIT)
        return standin_card.open_device(tmp_path_factory.mktemp("limited"))


@pytest.mark.parametrize(("accepted", "found"), [(2 << 30, 2 << 30), ((4 << 30) - 1, 4094 << 20), (1 << 27, 1 << 30)])
def test_the_limit_is_found_from_the_tensors_that_ggml_accepts(accepted, found, monkeypatch):
    monkeypatch.setattr(lib, "ggml_backend_buft_get_max_size", lambda _: 1 << 30)
    monkeypatch.setattr(lib, "ggml_backend_dev_supports_op", lambda _, op: lib.ggml_nbytes(op) <= accepted)
    assert arena.largest_buffer(None, None) == found


def test_a_workspace_spans_several_buffers_which_smaller_plans_share(limited):
    def function(x, terms):
        return ops.stack([ops.tanh(x * each).sum(0) for each in [ops.sin(x + i) for i in range(terms)]]), x * 2

    jitted, x = sdrt.jit(function, limited, stock=True), draw(100, 100)
    for terms in (5, 1, 5):
        sums, doubled = jitted(x, terms)
        assert error(sums, [np.tanh(x * np.sin(x + i)).sum(0) for i in range(terms)]) < 1e-5
        assert np.array_equal(doubled, 2 * x)
    sizes = [span.nbytes for span in limited.arena.spans]
    assert len(sizes) > 2 and set(sizes[:-1]) == {LIMIT} and limited.arena.allocations == 1
    assert jitted.explain(x, 5).workspace_bytes == sum(sizes)


def test_a_tensor_too_large_for_a_buffer_goes_to_the_cpu_or_is_refused(limited):
    x = draw(200)
    outer = sdrt.jit(lambda x: ops.tanh(x[:, None] * x).sum(0), limited, stock=True)
    assert error(outer(x), np.tanh(x[:, None] * x).sum(0)) < 1e-5
    with pytest.raises(sdrt.OutOfMemoryError, match="needs a buffer of .* Use smaller sizes"):
        outer(draw(LIMIT))


def test_a_vae_goes_in_strips_rather_than_to_the_cpu(limited, sd, monkeypatch):
    monkeypatch.setattr(limited.arena, "chunk_bytes", 1 << 20)
    latent, exact = draw(4, 16, 16), sdrt.load(sd("sd1").folder, "cpu")
    pipeline = sdrt.load(sd("sd1").folder, limited, stock=True)
    ran = []
    pipeline.loaded.planner.watch = lambda runner, *_: ran.append(runner.label)
    assert psnr(pipeline.decode(latent)[0], exact.decode(latent)[0]) > 50
    assert any("level" in label for label in ran)


def test_arrays_with_one_address_keep_their_own_buffers(cpu, monkeypatch):
    monkeypatch.setattr(memory, "address_of", lambda pointer: 4096)
    allocator = memory.Allocator(lib.ggml_backend_get_device(cpu.backend))
    loans = [allocator.allocate_pooled(1000) for _ in range(3)]
    gc.collect()
    allocator.empty_pool()
    assert allocator.allocated == 3000
    loans.clear()
    allocator.empty_pool()
    assert allocator.allocated == 0


@pytest.mark.parametrize("options", [{"causal": True}, {"mask": draw(2, 1, 11, 13)}, {"mask": draw(13)}])
def test_large_scores_are_made_a_few_queries_at_a_time(options, monkeypatch):
    q, k, v = draw(2, 4, 11, 8), draw(2, 2, 13, 8), draw(2, 2, 13, 6)

    def compiled():
        return sdrt.jit(lambda *qkv: ops.attention(*qkv, **options), "cpu", stock=True)

    whole = compiled()(q, k, v)
    monkeypatch.setattr("sdrt.graph.ops.sequences.MAX_SCORES", 2 * 4 * 4 * 14)
    assert error(compiled()(q, k, v), whole) < 1e-6
    assert sum("softmax" in step.ops for step in compiled().explain(q, k, v).steps) == 3


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"dilation": 2, "groups": 2}])
def test_large_patches_are_made_a_few_rows_at_a_time(options, standin, monkeypatch):
    x, weight = draw(2, 8, 45, 20), draw(4, 8 // options.get("groups", 1), 3, 3)
    want = torch.conv2d(torch.tensor(x), torch.tensor(weight), padding=1, **options).numpy()
    monkeypatch.setattr("sdrt.runtime.compiler.lowering.products.MAX_PATCH_VALUES", 12_000)
    jitted = sdrt.jit(lambda x, weight: ops.conv2d(x, weight, padding=1, **options), standin, stock=True)
    assert error(jitted(x, weight), want) < 1e-5
    assert jitted.explain(x, weight).workspace_bytes < 4 * x.size + 4 * 9 * x.size / options.get("stride", 1) ** 2


def test_a_driver_that_gets_products_wrong_is_refused(standin, monkeypatch):
    monkeypatch.setattr(drivers, "jit", functools.partial(sdrt.jit, stock=True))
    assert drivers.check_products(standin) is None
    monkeypatch.setattr(lib, "ggml_mul_mat", lambda ctx, a, b, real=lib.ggml_mul_mat: real(ctx, b, a))
    assert "gives wrong products" in drivers.check_products(standin)


@pytest.mark.parametrize("name", f16_range_cases.CASES)
def test_products_get_operands_in_f16s_range_where_ggml_would_narrow_them(name, standin, monkeypatch):
    """Here each product is given its operands rounded to F16, as Vulkan's round them."""

    def narrowing(real):
        def narrowed(ctx, operand):
            is_f32 = isinstance(operand, ffi.CData) and operand and operand.type == lib.GGML_TYPE_F32
            return ctx.as_f32(ctx.cast(operand, lib.GGML_TYPE_F16)) if is_f32 and not ctx.is_cpu else operand

        return lambda ctx, *operands: real(ctx.for_next_tensor(), *(narrowed(ctx, each) for each in operands))

    for op in ("mul_mat", "flash_attn_ext"):
        monkeypatch.setattr(context.Context, op, narrowing(getattr(lib, f"ggml_{op}")), raising=False)
    assert not f16_range_cases.error(name, standin) < 1
    for module in (context, products):
        monkeypatch.setattr(module, "MULTIPLY_IN_F16", ("cuda",))
    standin.measurements.clear()
    assert f16_range_cases.error(name, standin) < 5e-3
