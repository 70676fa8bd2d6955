"""What every transformer family can do, whatever its network."""

import copy
import types

import diffusers
import flow_files
import flow_miniatures as mini
import numpy as np
import other_files
import other_miniatures
import pytest
import qwen_files
import qwen_miniatures
import torch
import transformers
from helpers import error, psnr, run_cli
from PIL import ImageOps
from sd_miniatures import photograph
from test_comfy_quants import fp8, int8
from test_flow_lora import SPELLINGS, adapted, tag

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.families import qwen_image, qwen_image_21
from sdrt.graph.dtypes import F32
from sdrt.graph.weight import lazy_weight
from sdrt.kernels.gpu import blaslt, cudnn
from sdrt.kernels.match import DeviceInfo
from sdrt.pictures.arrays import to_pixels
from sdrt.pipeline.memory.planner import Runner
from sdrt.runtime.jit import Jitted
from sdrt.weights import catalogue
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.locate import open_checkpoint

FILES = dict.fromkeys(qwen_miniatures.FAMILIES, qwen_files) | dict.fromkeys(other_miniatures.FAMILIES, other_files)
each_family = pytest.mark.parametrize("family", [*mini.FAMILIES, *FILES])
each_further_family = pytest.mark.parametrize("family", FILES)  # test_flow*.py have these tests for mini.FAMILIES
CARDS = ["qwen-image-2.1", "krea2-raw", "flux3-klein", "flux2-dev", "anima", "chroma1-hd", "sd-3.5-medium"]
SMALL = {"width": 64, "height": 64, "steps": 3}
PHOTO = photograph(0).resize((64, 64))


@pytest.fixture
def model(family, flow, monkeypatch):
    monkeypatch.setattr(qwen_image_21, "USUAL_AREA", 64**2)
    monkeypatch.setattr(qwen_image, "USUAL_AREA", 64**2)
    monkeypatch.setattr(qwen_image, "SEEN_AREA", 128**2)
    return flow(family, attentive=True) if family in FILES else flow(family)


def fullest(family):
    """Settings that run every part."""
    edits = family in ("flux2-klein", "flux2-dev", "qwen-image", "qwen-image-2.1", "flux3-klein")
    return {**SMALL, "init_img": PHOTO, "strength": 0.6, "ref_images": PHOTO if edits else None}


@pytest.mark.slow
@each_family
def test_it_is_whole(family, model, tmp_path):
    settings, previews = fullest(family), []
    want = model.ours(**settings, preview=previews.append)
    assert previews and psnr(model.ours(**settings | {"init_img": ImageOps.invert(PHOTO)}), want) < 45

    sdrt.convert(model.folder, tmp_path / "model.gguf")
    assert np.array_equal(model.ours(model=tmp_path / "model.gguf", **settings), want)
    sdrt.convert(model.folder, tmp_path / "small.gguf", "q8_0")
    quantised = model.ours(model=tmp_path / "small.gguf", **settings)
    assert np.array_equal(quantised, model.ours(load={"type": "q8_0"}, **settings)) and 20 < psnr(quantised, want) < 80

    assert psnr(model.ours(**settings, cache_mode="firstblock", cache_option="threshold=0"), want) > 60
    skipping = model.ours(**settings, cache_mode="firstblock", cache_option="threshold=10,warmup=1")
    assert 10 < psnr(skipping, want) < 60


@pytest.mark.exhaustive
@each_family
def test_the_self_test_passes(family, model):
    status, out, _ = run_cli("selftest", "--model", model.folder, "--device", "cpu", "-W", 64, "-H", 64)
    assert status == 0 and "denoiser" in out


@pytest.mark.slow
@each_further_family
def test_single_files(family, model, tmp_path):
    denoiser, parts = FILES[family].single_files(family, model.pipeline, tmp_path)
    want = model.ours(**fullest(family))
    assert psnr(model.ours(model=denoiser, load=parts, **fullest(family)), want) > 60

    ours = {flag: tmp_path / f"our-{flag}.gguf" for flag in parts.keys() - {"tokenizer", "llm_vision"}}
    for flag, path in ours.items():
        sdrt.convert(parts[flag], path)
    sdrt.convert(denoiser, tmp_path / "our-denoiser.gguf")
    assert psnr(model.ours(model=tmp_path / "our-denoiser.gguf", load=parts | ours, **fullest(family)), want) > 60
    missing = r"(?s)no vae; give one with --vae.*hf download \S+/\S+ --include 'vae/\*'.*no text_encoder; give one"
    with pytest.raises(sdrt.ModelError, match=missing):
        sdrt.load(denoiser, "cpu")


@pytest.mark.exhaustive
@each_further_family
def test_comfyuis_quantised_files(family, model, tmp_path):
    """Every second matrix of the blocks is scaled FP8, and the others are INT8 with ConvRot."""
    _, parts = FILES[family].single_files(family, model.pipeline, tmp_path)
    plain = FILES[family].original_state(family, model.pipeline)
    packed = dict(plain)
    matrices = [x for x, w in plain.items() if "blocks." in x and x.endswith(".weight") and w.ndim == 2]
    for number, name in enumerate(matrices):
        w = plain[name]
        tensors, plain[name] = fp8(w, torch.float8_e4m3fn, "weight_scale") if number % 2 else int8(w, 16)
        packed |= {name.removesuffix("weight") + key: x for key, x in tensors.items()}
    want = model.ours(model=flow_files.save(tmp_path / "plain.safetensors", plain), load=parts, **SMALL)
    path = flow_files.save(tmp_path / "packed.safetensors", packed)
    assert psnr(model.ours(model=path, load=parts | {"type": "f32"}, **SMALL), want) > 55
    # As they are, INT8 weights meet 8-bit activations. That costs less than the weights' own rounding.
    assert psnr(model.ours(model=path, load=parts, **SMALL), want) > psnr(model.ours(**SMALL), want)


def test_without_its_vision_tower_qwen_draws_but_does_not_edit(flow, tmp_path):
    model = flow("qwen-image-2.1", attentive=True)
    denoiser, parts = qwen_files.single_files("qwen-image-2.1", model.pipeline, tmp_path)
    del parts["llm_vision"]
    assert psnr(model.ours(model=denoiser, load=parts, **SMALL), model.ours(**SMALL)) > 60
    with pytest.raises(sdrt.SettingError, match="--llm_vision"):
        model.ours(model=denoiser, load=parts, ref_images=PHOTO)

    turbo = sdrt.load(denoiser.rename(tmp_path / "qwen_image_2.1_turbo_bf16.safetensors"), "cpu", **parts)
    sigmas = []
    turbo.generate(width=32, height=32, callback=lambda step, sigma, latents: sigmas.append(sigma))
    assert sigmas == pytest.approx([0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568, 0])


def test_qwen3_and_qwen3_vl_are_not_taken_for_each_other(flow):
    with pytest.raises(sdrt.ModelError, match="is a qwen3, but it needs a qwen3_vl"):
        sdrt.load(flow("krea2", attentive=True).folder, "cpu", llm=flow("z-image").folder / "text_encoder")
    with pytest.raises(sdrt.ModelError, match="is a qwen3_vl, but it needs a qwen3"):
        sdrt.load(flow("z-image").folder, "cpu", llm=flow("krea2", attentive=True).folder / "text_encoder")


@pytest.mark.slow
@each_further_family
@pytest.mark.parametrize("spelling", ["peft", "kohya"])
def test_a_lora(family, spelling, model, tmp_path):
    """PEFT's is on diffusers' names, and kohya's on the makers'."""
    denoiser, parts = FILES[family].single_files(family, model.pipeline, tmp_path)
    original_state = FILES[family].original_state
    if spelling == "peft":
        changed = types.SimpleNamespace(**model.pipeline.components)
        changed.transformer = copy.deepcopy(changed.transformer)
        lora, merged = adapted(changed.transformer.state_dict(), SPELLINGS[spelling])
        changed.transformer.load_state_dict(merged)
        merged = original_state(family, changed)
    else:
        state = {name: x for name, x in original_state(family, model.pipeline).items() if "repa" not in name}
        lora, merged = adapted(state, SPELLINGS[spelling])
    want = model.ours(model=flow_files.save(tmp_path / "merged.safetensors", merged), load=parts, **SMALL)
    got = model.ours(mini.PROMPT + tag(tmp_path, lora), denoiser, parts | {"lora_model_dir": tmp_path}, **SMALL)
    assert psnr(got, want) > 50 and psnr(model.ours(**SMALL), want) < 40


@pytest.mark.parametrize("family", ["qwen-image-2.1", "krea2"])
def test_qwens_vaes_match_diffusers_whole_and_in_strips(family, model, monkeypatch):
    pipeline, photo = sdrt.load(model.folder, "cpu"), photograph(0).resize((32, 256))
    latent = pipeline.encode(photo)
    vae = model.pipeline.vae
    pixels = torch.tensor(to_pixels(photo.convert("RGBA" if vae.config.z_dim == 64 else "RGB")))
    mean, std = (np.reshape(vae.config[key], (-1, 1, 1)) for key in ("latents_mean", "latents_std"))
    with torch.no_grad():
        assert error(latent * std + mean, vae.encode(pixels[None, :, None]).latent_dist.mode()[0, :, 0]) < 1e-4
    [want] = pipeline.decode(latent)
    heights = set()

    def fits(runner, x, *moments, **_):
        heights.add(x.shape[2])
        return bool(moments) and x.shape[2] < 100

    monkeypatch.setattr(Runner, "fits", fits)
    assert np.allclose(pipeline.encode(photo), latent, atol=1e-4)
    assert psnr(pipeline.decode(latent)[0], want) > 70 and len(heights) > 6


def published(card):
    """The oracles' networks with their default sizes, which are the published ones."""
    if card == "flux2-dev":
        encoder = other_miniatures.mistral(
            vocab_size=131072, hidden_size=5120, intermediate_size=32768, num_hidden_layers=40
        )
        return {"transformer": diffusers.Flux2Transformer2DModel(), "text_encoder": encoder}
    if card == "chroma1-hd":
        return {"transformer": diffusers.ChromaTransformer2DModel()}
    if card == "anima":
        transformer = other_miniatures.cosmos(num_attention_heads=16)
        return {"transformer": transformer, "text_conditioner": diffusers.AnimaTextConditioner()}
    if card.startswith("sd-3.5"):
        layers, side, dual = (24, 384, range(13)) if "medium" in card else (38, 192, ())
        sizes = {"num_layers": layers, "num_attention_heads": layers, "caption_projection_dim": 64 * layers}
        sizes |= {"pos_embed_max_size": side, "dual_attention_layers": dual, "qk_norm": "rms_norm"}
        return {"transformer": diffusers.SD3Transformer2DModel(**sizes)}
    if card == "qwen-image":
        text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
        text |= {"num_attention_heads": 28, "num_key_value_heads": 4}
        vision = {"hidden_size": 1280, "intermediate_size": 3420}
        encoder = transformers.Qwen2_5_VLModel(transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision))
        transformer = diffusers.QwenImageTransformer2DModel()
        return {"transformer": transformer, "vae": diffusers.AutoencoderKLQwenImage(), "text_encoder": encoder}
    sizes = catalogue.find_card(card).parts["text_encoder"]
    text = {"hidden_size": sizes.get("width", 2560), "intermediate_size": sizes.get("inner", 9728)}
    text |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
    vision = {"out_hidden_size": text["hidden_size"]}
    encoder = transformers.Qwen3VLModel(transformers.Qwen3VLConfig(text_config=text, vision_config=vision))
    transformer, vae = {
        "qwen-image-2.1": lambda: (diffusers.QwenImage21Transformer2DModel(), diffusers.AutoencoderKLQwenImage21()),
        "krea2-raw": lambda: (diffusers.Krea2Transformer2DModel(), diffusers.AutoencoderKLQwenImage()),
        "flux3-klein": lambda: (diffusers.Flux3Transformer2DModel(flow_map=True), diffusers.AutoencoderKLFlux2()),
    }[card]()
    return {"transformer": transformer, "vae": vae, "text_encoder": encoder}


def shapes_of(pipeline):
    networks = pipeline.loaded.model.networks.items()
    return {(part, name): x.shape for part, network in networks for name, x in network.named_weights().items()}


@pytest.mark.parametrize("card", [*CARDS, "qwen-image", "sd-3.5-large"])
def test_the_published_names_and_shapes_load_and_are_the_cards(card, caplog):
    with torch.device("meta"):
        networks = published(card)
    described = random_checkpoint(catalogue.find_card(card), shallow=False)
    parts = {name: part for name, part in described.parts.items() if name != "vision"}
    for part, network in networks.items():
        tensors = {name: lazy_weight(name, tuple(x.shape), F32, bytes) for name, x in network.state_dict().items()}
        parts[part] = Part({}, tensors)
    loaded = sdrt.Pipeline(Checkpoint(card, parts), "cpu")
    assert shapes_of(loaded) == shapes_of(sdrt.Pipeline(described, "cpu")) and not caplog.text


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", [*CARDS, "flux1-fill-dev", "qwen-image-edit-2511"])
def test_at_full_size_a_card_runs_it_in_one_split_and_under_a_cap(card, standin, monkeypatch):
    monkeypatch.setattr(standin, "info", DeviceInfo("cuda", "sm_90", 132, 232448))
    monkeypatch.setattr(standin.allocator, "free_and_total", lambda: (80 << 30, 80 << 30))
    for library in (blaslt, cudnn):
        monkeypatch.setattr(library, "available", lambda device: False)
    checkpoint = random_checkpoint(catalogue.find_card(card), "q4_K")
    pipeline = sdrt.Pipeline(checkpoint, standin, max_vram=6)
    references = PHOTO.resize((1024, 1024)) if pipeline.loaded.model.reference_rule else None
    parts = {part.name: part for part in pipeline.plan("a red kite", ref_images=references).parts}
    if card == "qwen-image-2.1":  # the reference's keys and values take 2 GiB until the end
        assert parts["denoiser"].peak_bytes - parts["denoiser"].resident_bytes > 2 << 30

    traces, trace = [], Jitted._trace
    monkeypatch.setattr(Jitted, "_trace", lambda *args: traces.append(trace(*args)) or traces[-1])
    sdrt.Pipeline(checkpoint, standin).plan("a red kite", ref_images=references)
    assert len(traces) > 3 and all(each.report.splits == 1 and not each.report.fallbacks for each in traces)


@pytest.mark.parametrize("card", [*CARDS, "flux1-fill-dev", "qwen-image-edit-2511"])
def test_the_bench_takes_a_step(card, flow):
    family = catalogue.find_card(card).family
    options = {"version": "FluxFill"} if "fill" in card else {"attentive": True}
    options |= {"distilled": True} if family == "flux3-klein" else {}
    stepper = bench.StepBench(open_checkpoint(flow(family, **options).folder), "cpu")
    assert np.isfinite(stepper.step({"width": 32, "height": 32})()).all() and stepper.explain().splits == 1


@pytest.mark.exhaustive
@each_further_family
def test_on_the_gpus_kernels(family, model, standin):
    """In Triton's interpreter, so as little as will run every layer of the text encoder and the denoiser."""
    settings = {"width": 32, "height": 32, "steps": 1, "cfg_scale": 1}
    devices = {"te": "cpu" if family == "sd3" else standin, "diffusion": standin, "vae": "cpu"}
    want = model.ours(load={"type": "f16"}, **settings)
    assert psnr(model.ours(load={"type": "f16", "device": devices}, **settings), want) > 35


@each_further_family
def test_on_a_card(family, model, cuda):
    settings = fullest(family)
    assert psnr(model.ours(load={"device": cuda, "type": "f32"}, **settings), model.ours(**settings)) > 50
