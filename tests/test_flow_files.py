"""The transformer families from the files that people have."""

import copy

import flow_files as files
import flow_miniatures as mini
import gguf
import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils
from helpers import psnr, run_cli
from PIL import Image
from real_layouts import header_only, real_layout

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.families.moss import MossImage
from sdrt.pipeline.identify import identify
from sdrt.weights import catalogue, mapped
from sdrt.weights.locate import open_checkpoint

CLOSE = 42
each_family = pytest.mark.parametrize("family", mini.FAMILIES)


def flags(parts):
    return [word for flag, path in parts.items() for word in (f"--{flag}", path)]


@each_family
def test_original_files_and_our_own(family, flow, tmp_path):
    model = flow(family)
    denoiser, parts = files.single_files(family, model.pipeline, tmp_path)
    settings = [
        "-p",
        mini.PROMPT,
        "-W",
        80,
        "-H",
        48,
        "--steps",
        4,
        "-s",
        3,
        "--rng",
        "cpu",
        "--cfg-scale",
        mini.CFG[family],
    ]
    status, _, err = run_cli(
        "generate", "--diffusion-model", denoiser, *flags(parts), *settings, "--device", "cpu", "-o", tmp_path / "a.png"
    )
    assert status == 0, err
    assert psnr(Image.open(tmp_path / "a.png"), model.reference()) > CLOSE
    command = run_cli("inspect", tmp_path / "a.png")[1]
    assert all(f"--{flag} {path.name}" in command for flag, path in parts.items())
    assert run_cli("convert", denoiser, *flags(parts), "-o", tmp_path / "all.gguf")[0] == 0
    assert psnr(model.ours(model=tmp_path / "all.gguf"), model.reference()) > CLOSE


@pytest.mark.parametrize(("family", "name"), [("flux2-klein", "flux2"), ("z-image", "z_image")])
def test_our_original_files_are_what_diffusers_takes_for_them(family, name, flow):
    transformer = flow(family).pipeline.transformer
    convert = getattr(single_file_utils, f"convert_{name}_transformer_checkpoint_to_diffusers")
    torch.testing.assert_close(convert(files.original_state(family, transformer)), dict(transformer.state_dict()))


def test_flux_with_every_part_in_one_file(flow, tmp_path):
    model = flow("flux1")
    denoiser, parts = files.single_files("flux1", model.pipeline, tmp_path)
    prefixes = {"model.diffusion_model.": denoiser, "vae.": parts["vae"]}
    prefixes |= {f"text_encoders.{flag}.transformer.": parts[flag] for flag in ("clip_l", "t5xxl")}
    state = {
        p + name: torch.tensor(x.numpy()) for p, path in prefixes.items() for name, x in sdrt.load_weights(path).items()
    }
    whole = files.save(tmp_path / "whole.safetensors", state)
    assert psnr(model.ours(model=whole, load={"tokenizer": parts["tokenizer"]}), model.reference()) > CLOSE


@each_family
@pytest.mark.parametrize("dialect", ["sd.cpp", "ComfyUI-GGUF"])
def test_gguf_denoisers_and_llama_cpp_encoders(family, dialect, flow, tmp_path):
    """The denoiser is given under -m, and the vocabulary is the encoder's own."""
    model, ours = flow(family), dialect == "sd.cpp"
    _, parts = files.single_files(family, model.pipeline, tmp_path)
    state = files.original_state(family, model.pipeline.transformer)
    arrays = {"model.diffusion_model." * ours + name: x.squeeze() if ours else x for name, x in state.items()}
    denoiser = files.write_gguf(tmp_path / "turbo.gguf", None if ours else "pig", arrays)
    flag, suffix = ("t5xxl", "_2") if family == "flux1" else ("llm", "")
    encoder = (getattr(model.pipeline, name + suffix) for name in ("text_encoder", "tokenizer"))
    parts |= {"tokenizer": None, flag: files.llama_cpp_file(tmp_path / "encoder.gguf", *encoder)}
    assert psnr(model.ours(model=denoiser, load=parts), model.reference()) > CLOSE


def test_a_gguf_with_a_type_for_each_tensor(flow, tmp_path):
    """Norms may be quantised too. The oracle gets the rounded weights; ggml also rounds the activations."""
    model, kinds = flow("flux1"), gguf.GGMLQuantizationType
    pipeline, (_, parts) = copy.deepcopy(model.pipeline), files.single_files("flux1", model.pipeline, tmp_path)
    state = pipeline.transformer.state_dict()

    def types(name, x):
        return (
            None
            if "blocks" not in name
            else kinds.BF16
            if "bias" in name
            else kinds.Q4_0
            if "to_q" in name
            else kinds.Q8_0
        )

    path = files.write_gguf(tmp_path / "mixed.gguf", "flux", state, types=types)
    pipeline.transformer.load_state_dict(
        {name: torch.tensor(x.numpy().astype("f")) for name, x in sdrt.load_weights(path).items()}
    )
    assert psnr(model.ours(model=path, load=parts), mini.picture("flux1", pipeline)) > CLOSE


@pytest.mark.exhaustive
@each_family
@pytest.mark.parametrize("kind", ["int8", "fp8", "q8_0"])
def test_converting_to_eight_bits(family, kind, flow, tmp_path):
    model = flow(family)
    sdrt.convert(model.folder, tmp_path / "m.gguf", kind)
    picture = model.ours(model=tmp_path / "m.gguf")
    pipelines = sdrt.load(tmp_path / "m.gguf", "cpu"), sdrt.load(model.folder, "cpu", type=kind)
    stored, at_load = (x.loaded.model.networks["transformer"].named_weights() for x in pipelines)
    assert all(x.dtype is at_load[name].dtype and np.array_equal(x, at_load[name]) for name, x in stored.items())
    assert kind in {x.dtype.name for x in stored.values()}
    assert psnr(model.ours("a blue boat in the snow"), model.reference()) + 3 < psnr(picture, model.reference()) < 60


def test_every_problem_is_listed_before_a_weight_is_read(flow, tmp_path, monkeypatch):
    denoiser, parts = files.single_files("flux1", flow("flux1").pipeline, tmp_path)
    (tmp_path / "moss").mkdir()
    moss, others = files.single_files("moss-image", flow("moss-image").pipeline, tmp_path / "moss")
    monkeypatch.setattr(mapped.np, "frombuffer", None)

    def problems(model, **given):
        status, _, err = run_cli("generate", "-m", model, *flags(given), "-o", tmp_path / "a.png")
        assert status == 1 and "Traceback" not in err and not (tmp_path / "a.png").exists()
        return err

    assert all(f"give one with --{flag}" in problems(denoiser) for flag in ("vae", "clip_l", "t5xxl"))
    text = problems(denoiser, vae=others["vae"], t5xxl=others["llm"])
    assert all(words in text for words in ("check --vae", "give one with --clip_l", "do not fit T5"))
    text = problems(flow("flux2-klein").folder, llm=others["llm"])
    assert "is a qwen3_5, but it needs a qwen3" in text
    wide = copy.deepcopy(flow("z-image").pipeline.text_encoder.state_dict())
    wide = {name: x.repeat(*(2 if size == 64 else 1 for size in x.shape)) for name, x in wide.items()}
    assert "encoded 128 wide, but its transformer needs 64" in problems(
        moss, llm=files.save(tmp_path / "wide.safetensors", wide)
    )
    assert "--t5xxl" in problems(parts["t5xxl"]) and "--llm" in problems(others["llm"])


def test_a_tokenizer_of_the_wrong_kind(flow):
    with pytest.raises(sdrt.ModelError, match="not one for qwen3.*--tokenizer"):
        sdrt.load(flow("z-image").folder, tokenizer=flow("flux1").folder / "tokenizer_2")


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("flux1", {"img_in.weight": torch.zeros(64, 32)}, "Canny"),
        ("flux1", {"single_blocks.1.linear2.weight": torch.zeros(64, 256)}, r"has shape \(64, 256\)"),
        ("flux1", {"distilled_guidance_layer.in_proj.weight": torch.zeros(4, 4)}, "this family lacks"),
        ("z-image", {"layers.1.attention.qkv.weight": torch.zeros(192, 96)}, r"has shape \(64, 96\)"),
        ("moss-image", {"layers.0.proj.qkv.weight": torch.zeros(128, 64)}, "do not divide"),
    ],
)
def test_relatives_are_refused(family, change, words, flow, tmp_path):
    _, parts = files.single_files(family, flow(family).pipeline, tmp_path)
    path = files.save(
        tmp_path / "other.safetensors", files.original_state(family, flow(family).pipeline.transformer) | change
    )
    with pytest.raises(sdrt.ModelError, match=words):
        sdrt.load(path, **parts)


@pytest.mark.parametrize(
    ("family", "card", "tensors"), [("moss-image", "moss-image", 463), ("flux1", "flux1-dev", 1439)]
)
def test_real_layouts(family, card, tensors, tmp_path):
    shapes = real_layout(family)
    kind, checkpoint = identify(open_checkpoint(header_only(tmp_path / "m.safetensors", shapes)))
    assert (kind.name, len(shapes)) == (family, tensors)
    networks = {name: x for name, x in kind.build(checkpoint).items() if checkpoint.parts[name].tensors}
    weights = [
        x for name, net in networks.items() for x in net.load(checkpoint.parts[name].tensors).named_weights().values()
    ]
    assert set(shapes) - {x.name for x in weights} == ({"rope.bands"} if kind is MossImage else set())
    assert sum(x.size for x in weights) == sum(np.prod(shape) for name, shape in shapes.items() if name != "rope.bands")
    published = kind.build(random_checkpoint(catalogue.find_card(card)))
    for name in networks.keys() - {"text_encoder_2"}:
        assert {k: x.shape for k, x in published[name].named_weights().items()} == {
            k: x.shape for k, x in networks[name].named_weights().items()
        }


@pytest.mark.parametrize(
    ("card", "billions"),
    [
        ("moss-image", 5.082),
        ("flux1-dev", 11.901),
        ("flux1-schnell", 11.891),
        ("flux2-klein-4b", 3.876),
        ("flux2-klein-9b", 9.079),
        ("z-image-turbo", 6.155),
    ],
)
def test_bench_knows_the_published_sizes(card, billions):
    model = bench.StepBench(random_checkpoint(catalogue.find_card(card)), "cpu").loaded.model
    assert sum(x.size for x in model.networks["transformer"].named_weights().values()) / 1e9 == pytest.approx(
        billions, abs=1e-3
    )


@each_family
def test_bench_times_a_step(family, flow):
    status, out, err = run_cli("bench", flow(family).folder, "-W", 32, "-H", 32, "--repeats", 1, "--device", "cpu")
    assert status == 0 and "the median of 1" in out, err


def test_a_weight_that_is_not_a_number_stops_the_run(flow, tmp_path):
    _, parts = files.single_files("z-image", flow("z-image").pipeline, tmp_path)
    state = copy.deepcopy(files.original_state("z-image", flow("z-image").pipeline.transformer))
    state["layers.1.feed_forward.w2.weight"][3, 5] = np.nan
    path = files.save(tmp_path / "bad.safetensors", state)
    status, _, err = run_cli("generate", "-m", path, *flags(parts), "-W", 32, "-H", 32, "-o", tmp_path / "a.png")
    assert status == 1 and "the denoiser gave values that are not finite at step 1" in err
    assert not (tmp_path / "a.png").exists()
