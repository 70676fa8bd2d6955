"""Each family in each type, on miniatures with the outliers of trained models."""

import functools
import types

import flow_miniatures
import numpy as np
import outliers
import pytest
import sd_miniatures
import torch
from helpers import psnr

import sdrt

pytestmark = pytest.mark.slow
each_family = pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl", *flow_miniatures.FAMILIES])
each_device = pytest.mark.parametrize("where", ["cpu", "cuda", "vulkan"])
WITHOUT_HIDDEN = ("stream", "logits", "vae")  # with that, a file would hold some layers in 16 bits


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    @functools.cache
    def get(family, kinds):
        if family.startswith("sd"):
            pipeline = sd_miniatures.build(family)
            theirs = functools.partial(sd_miniatures.picture, pipeline, num_inference_steps=2)
            settings = sd_miniatures.SETTINGS | {"negative_prompt": sd_miniatures.NEGATIVE, "steps": 2}
        else:
            pipeline = flow_miniatures.build(family)
            theirs = functools.partial(flow_miniatures.picture, family, pipeline, num_inference_steps=2)
            settings = flow_miniatures.SETTINGS | {"cfg_scale": flow_miniatures.CFG[family], "steps": 2}
        outliers.add(pipeline, theirs, kinds)
        outliers.round_weights(pipeline, torch.bfloat16)
        pipeline.save_pretrained(folder := tmp_path_factory.mktemp(family))

        def ours(device, model=folder, count=1, **options):
            """So many pictures, one below another."""
            loaded = sdrt.load(model, device, **options)
            return np.concatenate(loaded.generate(sd_miniatures.PROMPT, batch_count=count, **settings))

        return types.SimpleNamespace(pipeline=pipeline, folder=folder, theirs=theirs, want=theirs(), ours=ours)

    return get


@each_family
def test_the_miniatures_have_outliers_and_hear_the_prompt(family, miniature, monkeypatch):
    model, logits, ratios = miniature(family, outliers.KINDS), [], []
    attend = torch.nn.functional.scaled_dot_product_attention

    def attention(query, key, *rest, **options):
        if query.shape[1] == key.shape[1]:
            logits.append((query @ key.mT).abs().max() / query.shape[-1] ** 0.5)
        return attend(query, key, *rest, **options)

    def measure(module, arguments, result):
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            ratios.append(result.abs().max() / result.abs().median())

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    with torch.nn.modules.module.register_module_forward_hook(measure):
        assert psnr(model.theirs(prompt="a blue boat in the snow"), model.want) < 33
    assert max(logits) > 100
    assert max(ratios) > 1e5


@each_family
@each_device
def test_in_16_and_32_bits(family, where, miniature, request):
    model, device = miniature(family, outliers.KINDS), request.getfixturevalue(where)
    # Past F16's range, a card multiplies in BF16, and SD 1's small heads lose the most by that.
    least = 50 if where == "cpu" else 35 if family in ("sd1", "sd2") else 42
    for stock in (False, True):
        for kind in ("f32", "f16", "bf16"):
            assert psnr(model.ours(device, type=kind, stock=stock), model.want) > least, (kind, stock)


@pytest.mark.parametrize("family", ["sd1", "flux1", "z-image"])
@pytest.mark.parametrize(("kind", "is_converted"), [("int8", False), ("int8", True), ("q4_1", True)])
def test_huge_hidden_channels_cost_a_quantised_picture_little(family, kind, is_converted, miniature, tmp_path):
    def figure(model):
        if not is_converted:
            return psnr(model.ours("cpu", type=kind), model.want)
        sdrt.convert(model.folder, file := tmp_path / f"{model.folder.name}.gguf", kind)
        return psnr(model.ours("cpu", file), model.want)

    assert figure(miniature(family, ("hidden",))) > figure(miniature(family, ())) - 3


@pytest.mark.exhaustive
@each_family
@each_device
@pytest.mark.parametrize("kind", ["q8_0", "q4_1", "int8", "fp8"])
def test_quantised_arithmetic_loses_little_beyond_the_weights(family, where, kind, miniature, request, tmp_path):
    model, device = miniature(family, WITHOUT_HIDDEN), request.getfixturevalue(where)
    sdrt.convert(model.folder, file := tmp_path / "model.gguf", kind)
    # Any change in rounding moves one picture's figure by up to 3 dB either way, so this takes several.
    ours = functools.partial(model.ours, count=6)
    exact = ours("cpu", type="f32")
    weights_alone = psnr(ours("cpu", file, type="f32"), exact)
    assert psnr(ours(device, file), exact) > weights_alone - 7
