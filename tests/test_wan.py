"""Wan against diffusers: its variants, its files, its LoRAs and its memory."""

import copy
import re

import diffusers
import flow_files
import gguf
import numpy as np
import pytest
import torch
import transformers
import wan_miniatures as mini
from helpers import error, psnr, run_cli
from PIL import ImageOps
from test_flow_lora import SPELLINGS, adapted

import sdrt
from sdrt.codecs import frames
from sdrt.graph.dtypes import F32
from sdrt.graph.weight import lazy_weight
from sdrt.nets import wan as wan_net
from sdrt.pipeline.identify import identify
from sdrt.weights import catalogue
from sdrt.weights.checkpoint import Checkpoint, Part

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
FILE_DEFAULTS = {"flow_shift": 3, "moe_boundary": 0.8}  # which a miniature's folder states


def by_frame(got, want):
    return [psnr(*pair) for pair in zip(got, want, strict=True)]


@pytest.mark.parametrize("variant", [pytest.param(x, marks=[] if x == "t2v" else slow) for x in mini.VARIANTS])
def test_every_frame_is_diffusers(variant, wan):
    model = wan(variant)
    loaded = sdrt.load(model.folder, "cpu")
    settings = {"prompt": mini.PROMPT, **mini.SETTINGS, **mini.KEY_FRAMES.get(variant, {})}

    def likeness(**changes):
        return by_frame(loaded.generate(**settings | changes)[0], model.reference())

    assert min(likeness()) > 55
    assert max(likeness(prompt="the boat in snow")[1:]) < 45
    for name in mini.KEY_FRAMES.get(variant, {}):
        assert min(likeness(**{name: ImageOps.invert(settings[name])})[1:]) < 50


@exhaustive
def test_the_5b_takes_text_alone_and_long_clips_go_through_the_mlp_in_pieces(wan, monkeypatch):
    model = wan("ti2v")
    parts = {name: x for name, x in model.pipeline.components.items() if not name.startswith("image")}
    want = mini.clip(diffusers.WanPipeline(**parts, expand_timesteps=True))
    monkeypatch.setattr(wan_net, "MAX_HIDDEN_VALUES", 400)
    assert min(by_frame(model.ours(init_img=None), want)) > 55
    assert min(by_frame(model.ours(), model.reference())) > 55


@slow
def test_each_expert_has_its_own_guidance_and_steps(wan):
    model = wan("t2v-a14b")
    want = model.reference(guidance_scale=5, guidance_scale_2=1.5)
    assert min(by_frame(model.ours(cfg_scale=1.5, high_noise_cfg_scale=5, steps=2, high_noise_steps=2), want)) > 55
    assert psnr(model.ours(cfg_scale=1.5, high_noise_cfg_scale=5, steps=3, high_noise_steps=1), want) < 45


@pytest.mark.parametrize("packed", [pytest.param(False, marks=exhaustive), pytest.param(True, marks=slow)])
def test_a_vae_gives_in_strips_what_diffusers_gives_whole(packed, wan, monkeypatch):
    model = wan("ti2v" if packed else "t2v")
    vae, loaded = model.pipeline.vae, sdrt.load(model.folder, "cpu").loaded
    codec = loaded.model.codec
    pixels = torch.rand(1, 3, 9, 48 * codec.reduction, 2 * codec.reduction, generator=torch.manual_seed(0)) * 2 - 1
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    with torch.no_grad():
        latent = vae.encode(pixels).latent_dist.mean[0]
        want = vae.decode(latent[None]).sample[0]
    monkeypatch.setattr(frames, "STRIP_COUNTS", (2,))
    standardised = ((latent - mean) / std).numpy()

    def work():
        return codec.encode_clip(pixels[0].transpose(0, 1).numpy()), list(codec.decode_clip(standardised))

    loaded.planner.plan(work, 0)
    encoded, decoded = work()
    assert error(encoded, standardised) < 1e-3 and error(np.stack(decoded, 1).clip(-1, 1), want) < 1e-3
    [strips] = codec._decode._strips.values()
    assert all(end - first < 48 * 2 for first, end in (strip.crops[2] for strip in strips))


@pytest.mark.parametrize("variant", [pytest.param("i2v-a14b", marks=slow), pytest.param("t2v", marks=exhaustive)])
def test_comfyuis_files_and_their_conversions(variant, wan, tmp_path):
    model = wan(variant)
    denoiser, parts = mini.single_files(model.pipeline, tmp_path)
    assert min(by_frame(model.ours(model=denoiser, load=parts, **FILE_DEFAULTS), model.reference())) > 55

    makers_umt5 = flow_files.save(tmp_path / "t5.safetensors", mini.makers_umt5(model.pipeline.text_encoder))
    ours = {"vae": tmp_path / "vae.gguf", "t5xxl": tmp_path / "t5.gguf"}
    sdrt.convert(parts["vae"], ours["vae"])
    sdrt.convert(makers_umt5, ours["t5xxl"])
    sdrt.convert(denoiser, tmp_path / "denoiser.gguf")
    got = model.ours(model=tmp_path / "denoiser.gguf", load=parts | ours, **FILE_DEFAULTS)
    assert min(by_frame(got, model.reference())) > 55
    if parts.pop("high_noise_diffusion_model", None):
        with pytest.raises(sdrt.ModelError, match="give the other with --high-noise-diffusion-model"):
            sdrt.load(denoiser, "cpu", **parts)


@exhaustive
def test_ggufs_of_the_community_and_our_own(wan, tmp_path):
    model = wan("t2v-a14b")
    sdrt.convert(model.folder, tmp_path / "whole.gguf")
    assert min(by_frame(model.ours(model=tmp_path / "whole.gguf"), model.reference())) > 55

    def types(name, x):
        return gguf.GGMLQuantizationType.Q8_0 if name.startswith("blocks.") and x.ndim == 2 else None

    encoder = copy.copy(model.pipeline.text_encoder)
    encoder.config = transformers.T5Config(**{"num_layers": 2, "num_heads": 2})
    parts = {"t5xxl": flow_files.llama_cpp_file(tmp_path / "umt5.gguf", encoder, model.pipeline.tokenizer)}
    state = mini.makers_state(model.pipeline.transformer)
    parts["high_noise_diffusion_model"] = flow_files.write_gguf(tmp_path / "high.gguf", "wan", state, types=types)
    assert 25 < psnr(model.ours(load=parts), model.reference()) < 55


@slow
def test_each_expert_takes_its_own_lora(wan, tmp_path):
    model = wan("t2v-a14b")
    pipeline = copy.deepcopy(model.pipeline)
    for name, expert, gain in [("high_noise_model", pipeline.transformer, 0.1), ("low", pipeline.transformer_2, -0.1)]:
        lora, merged = adapted(mini.makers_state(expert), SPELLINGS["comfy"], "^blocks", gain)
        lora["diffusion_model.blocks.0.ffn.2.diff_b"] = torch.ones(256)  # as the four-step ones have
        merged["blocks.0.ffn.2.bias"] = merged["blocks.0.ffn.2.bias"] + 1
        flow_files.save(tmp_path / f"{name}.safetensors", lora)
        expert.load_state_dict(dict(zip(expert.state_dict(), merged.values(), strict=True)))
    want, loaded = mini.clip(pipeline), sdrt.load(model.folder, "cpu", lora_model_dir=tmp_path)

    def likeness(tags):
        return psnr(loaded.generate(mini.PROMPT + tags, **mini.SETTINGS)[0], want)

    assert likeness("<lora:high_noise_model:1><lora:low:1>") > 55 > likeness("<lora:low:1>") + 10
    (tmp_path / "high_noise_model.safetensors").rename(tmp_path / "first.safetensors")
    assert likeness("<lora:|high_noise|first:1><lora:low:1>") > 55


@exhaustive
def test_caches_previews_latents_and_the_self_test(wan):
    model, previews = wan("i2v-a14b"), []
    want = model.reference()
    got = model.ours(cache_mode="firstblock", cache_option="threshold=0", preview=previews.append)
    assert psnr(got, want) > 55 and [each.size for each in previews] == [(8, 4)] * 4
    assert 10 < psnr(model.ours(cache_mode="firstblock", cache_option="threshold=10"), want) < 50
    for mode in ("easycache", "taylorseer"):
        assert len(model.ours(cache_mode=mode, steps=8, preview=previews.append, preview_method="vae")) == 9
    assert previews[-1].size == (64, 32)

    loaded = sdrt.load(model.folder, "cpu")
    latent = model.ours(None, prompt_embeds=loaded.encode_prompt(mini.PROMPT), output_type="latent")
    assert latent.shape == (16, 3, 4, 8) and psnr(loaded.decode(latent)[0], want) > 55
    noise = torch.randn(1, *latent.shape, generator=torch.manual_seed(3)).numpy()
    assert psnr(255 * model.ours(latents=noise, seed=4, video_frames=None, output_type="np"), want) > 55
    status, out, _ = run_cli("selftest", "--model", model.folder, "--device", "cpu", "-W", 64, "-H", 32)
    assert status == 0 and "high-noise denoiser" in out


def _published(card):
    """diffusers' networks at the card's size, with no values."""
    sizes, vae = card.parts["transformer"], {}
    channels = sizes.get("channels", 64) // 4
    if channels == 48:
        vae = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
        vae |= {"in_channels": 12, "out_channels": 12}
    heads, layers, inner = {"1.3b": (12, 30, 8960), "5b": (24, 30, 14336)}.get(
        card.name.split("-")[-1], (40, 40, 13824)
    )
    text = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
    with torch.device("meta"):
        transformer = diffusers.WanTransformer3DModel(
            num_attention_heads=heads,
            num_layers=layers,
            ffn_dim=inner,
            in_channels=channels + 20 * ("-i2v" in card.name),
            out_channels=channels,
        )
        encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**text))
        return {"transformer": transformer, "vae": diffusers.AutoencoderKLWan(**vae), "text_encoder": encoder}


@slow
@pytest.mark.parametrize("card", [x for x in catalogue.cards() if x.family == "wan"], ids=lambda card: card.name)
def test_published_names_and_shapes_are_all_used(card):
    parts = {
        name: Part({}, {key: lazy_weight(key, tuple(x.shape), F32, None) for key, x in network.state_dict().items()})
        for name, network in _published(card).items()
    }
    parts |= {"transformer_2": parts["transformer"]} if "a14b" in card.name else {}
    family, checkpoint = identify(Checkpoint("model", parts))
    assert not family.problems(checkpoint)
    assert catalogue.noted_match(checkpoint.part("scheduler").config).card is card
    described = family.build(Checkpoint("card", {name: Part(config) for name, config in card.parts.items()}))
    assert described.keys() == family.build(checkpoint).keys()
    for name, network in described.items():
        sizes = {key: weight.size for key, weight in checkpoint.parts[name].tensors.items()}
        assert {key: weight.size for key, weight in network.named_weights().items()} == sizes


@exhaustive
def test_a_clip_that_cannot_fit_is_refused_with_one_that_can(wan, standin):
    loaded = sdrt.load(wan("t2v").folder, standin, max_vram=2)
    with pytest.raises(sdrt.OutOfMemoryError, match="A smaller clip would fit") as refusal:
        loaded.generate("a kite", width=1024, height=1024, video_frames=1001, progress=pytest.fail)
    width, height, count = map(int, re.search(r"-W (\d+) -H (\d+) --video-frames (\d+)", str(refusal.value)).groups())
    assert not loaded.plan("a kite", width=width, height=height, video_frames=count).too_large


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("t2v", {"init_img": mini.FIRST}, "takes no first frame"),
        ("t2v", {"hires": True}, "is for pictures"),
        ("t2v", {"video_frames": 5000}, "from 0 to 4093"),
        ("t2v", {"width": 8192, "height": 8192, "video_frames": 801}, "clips have up to 121 frames"),
        ("i2v-a14b", {"init_img": None}, "give its first frame"),
    ],
)
def test_refusals(variant, settings, message, wan):
    with pytest.raises(sdrt.SettingError, match=message):
        wan(variant).ours(**settings)


@pytest.mark.parametrize("variant", mini.VARIANTS)
def test_on_a_card(variant, cuda, wan):
    model = wan(variant)
    assert min(by_frame(model.ours(load={"device": cuda, "type": "f32"}), model.reference())) > 50
    assert min(by_frame(model.ours(load={"device": cuda, "type": "f16"}), model.reference())) > 30
    assert (
        min(by_frame(model.ours(load={"device": cuda, "fast": True}, cache_mode="firstblock"), model.reference())) > 25
    )
