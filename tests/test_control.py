"""ControlNets and IP-Adapters against diffusers, and Canny's edges against OpenCV."""

import copy
import functools
import json
import re
import types

import control_miniatures as controls
import cv2
import diffusers
import flow_miniatures
import numpy as np
import pytest
import sd_miniatures as mini
import torch
import transformers
import upscalers
from helpers import psnr
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from test_guidance import ours
from test_memory import capped, least_room, watched

import sdrt
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.kernels.match import DeviceInfo
from sdrt.pictures.canny import canny
from sdrt.runtime.jit import Jitted
from sdrt.weights import catalogue

HINT, OTHER = mini.photograph(1), mini.photograph(2)
MASK = Image.new("L", HINT.size)
MASK.paste(255, (16, 16, 48, 40))
PIPELINES = {"sd1": diffusers.StableDiffusionControlNetPipeline, "sdxl": diffusers.StableDiffusionXLControlNetPipeline}


@pytest.fixture(scope="session")
def control(sd, tmp_path_factory):
    @functools.cache
    def get(family, seed=1, types_=0, **changes):
        network, folder = (
            controls.control_net(sd(family).pipeline.unet, seed, types_, **changes),
            tmp_path_factory.mktemp("net"),
        )
        network.save_pretrained(folder)
        return types.SimpleNamespace(network=network, folder=folder)

    return get


def theirs(model, kind, network, **options):
    return mini.picture(kind.from_pipe(model.pipeline, controlnet=network), **options)


@pytest.mark.slow
@pytest.mark.parametrize("family", PIPELINES)
def test_a_control_net_in_each_of_its_files(family, sd, control, tmp_path):
    model, net = sd(family), control(family)
    want = theirs(model, PIPELINES[family], net.network, image=HINT, controlnet_conditioning_scale=0.9)
    got = ours(model, {"control_net": net.folder}, control_image=HINT)
    assert psnr(got, want) > 50 and psnr(ours(model, {"control_net": net.folder}, control_image=OTHER), want) < 40

    save_file(net.network.state_dict(), tmp_path / "bare.safetensors")
    original = controls.save_original(net.network, model.pipeline.unet, tmp_path / "original.pth")
    for file in (tmp_path / "bare.safetensors", original):
        assert np.array_equal(ours(model, {"control_net": file}, control_image=HINT), got)


def test_a_small_control_net_without_attention(sd, control, tmp_path):
    model = sd("sdxl")
    net = control("sdxl", down_block_types=("DownBlock2D",) * 2, mid_block_type="UNetMidBlock2D")
    want = theirs(model, PIPELINES["sdxl"], net.network, image=HINT, controlnet_conditioning_scale=0.9)
    save_file(net.network.state_dict(), tmp_path / "small.safetensors")
    assert psnr(ours(model, {"control_net": tmp_path / "small.safetensors"}, control_image=HINT), want) > 50


def test_several_with_a_start_and_an_end(sd, control):
    model, nets = sd("sd1"), [control("sd1"), control("sd1", seed=2)]
    options = {"controlnet_conditioning_scale": [1.0, 0.5], "control_guidance_start": [0, 0.25]}
    options |= {"control_guidance_end": [0.5, 0.75], "image": [HINT, OTHER]}
    want = theirs(model, PIPELINES["sd1"], [net.network for net in nets], **options)
    load = {"control_net": [net.folder for net in nets]}
    settings = {"control_image": [HINT, OTHER], "control_strength": [1, 0.5], "control_start": [0, 0.25]}
    assert (
        psnr(ours(model, load, **settings, control_end="0.5,0.75"), want)
        > 50
        > psnr(ours(model, load, **settings), want)
    )
    by_name = ours(model, load, control_image=HINT, control_model=nets[1].folder.name)
    assert np.array_equal(by_name, ours(model, {"control_net": nets[1].folder}, control_image=HINT))
    assert json.loads(by_name.info["sdrt"])["arguments"]["control_net"] == [nets[1].folder.name]


def test_union(sd, control):
    model, net = sd("sdxl"), control("sdxl", types_=8)
    kind = diffusers.StableDiffusionXLControlNetUnionPipeline
    want = theirs(model, kind, net.network, control_image=[HINT], control_mode=[1], controlnet_conditioning_scale=0.9)
    make = lambda **settings: ours(model, {"control_net": net.folder}, control_image=HINT, **settings)
    assert psnr(make(control_type="depth"), want) > 50 > psnr(make(control_type="tile"), want)
    with pytest.raises(sdrt.SettingError, match="give a control_type of openpose, depth"):
        make()


def test_an_inpainting_control_net_sees_the_mask(sd, control, tmp_path):
    model, net = sd("sd1"), control("sd1")
    hint = (
        torch.tensor(np.where(np.asarray(MASK)[..., None], -1, np.asarray(HINT) / 255)).permute(2, 0, 1)[None].float()
    )
    hints, forward = [], net.network.controlnet_cond_embedding
    save_file(net.network.state_dict(), path := tmp_path / "control_v11p_sd15_inpaint.safetensors")
    pipeline = sdrt.load(model.folder, "cpu", control_net=path)
    pipeline.loaded.planner.watch = lambda runner, _, result: "hint" in runner.label and hints.append(result[0])
    pipeline.generate(init_img=HINT, mask=MASK, control_image=HINT, steps=1)
    assert np.allclose(hints[0], forward(hint).detach(), atol=1e-4)


def z_image_oracle(model, network, kind=diffusers.ZImageControlNetPipeline, **options):
    """diffusers leaves the hints for the refiner out of the model's own path, where the makers add them."""
    parts = copy.deepcopy(model.pipeline.components)
    pipeline, network = kind(**parts, controlnet=(network := copy.deepcopy(network))), network
    refiner, hints = network.config.add_control_noise_refiner, []
    if refiner:
        keep = lambda _, __, stacked: hints.append(stacked[:2] * 0.9)
        getattr(network, refiner)[-1].register_forward_hook(keep)
        network.register_forward_pre_hook(lambda *_: hints.clear())
        network.noise_refiner = copy.deepcopy(network.noise_refiner)
        for i, layer in enumerate(pipeline.transformer.noise_refiner):
            layer.register_forward_hook(lambda _, __, x, i=i: x + hints[0][i])
    return flow_miniatures.picture("z-image", pipeline, controlnet_conditioning_scale=0.9, **options)


@pytest.mark.parametrize("version", ["1", "2.0", "2.1"])
def test_z_image(version, flow, tmp_path):
    model, hint = flow("z-image"), HINT.resize((80, 48))
    network = controls.z_image_control_net(model.pipeline.transformer, version)
    save_file(network.state_dict(), path := tmp_path / "union.safetensors")
    want = z_image_oracle(model, network, control_image=hint)
    make = lambda **settings: model.ours(load={"control_net": path}, **settings)
    assert psnr(make(control_image=hint), want) > 50 > psnr(make(control_image=OTHER), want)
    if version == "2.1":
        assert psnr(make(control_image=hint, cache_mode="firstblock", cache_option="threshold=0"), want) > 50


def test_z_image_is_told_the_mask(flow, tmp_path):
    model, (hint, source, mask) = flow("z-image"), (x.resize((80, 48), 0) for x in (HINT, OTHER, MASK))
    network = controls.z_image_control_net(model.pipeline.transformer, "2.1")
    network.save_pretrained(tmp_path)
    seen = []
    network.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[3][0].squeeze(1)))
    kind = diffusers.ZImageControlNetInpaintPipeline
    z_image_oracle(model, network, kind, control_image=hint, image=source, mask_image=mask, num_inference_steps=1)
    pipeline = sdrt.load(model.folder, "cpu", control_net=tmp_path)
    pipeline.loaded.planner.watch = lambda runner, arguments, _: runner.repeats and seen.append(arguments[-1].hint)
    pipeline.generate(control_image=hint, init_img=source, mask=mask, steps=1, cfg_scale=1)
    assert len(seen) == 2 and np.allclose(*seen, atol=1e-3)


@pytest.mark.parametrize(("family", "plus"), [("sd1", False), ("sd1", True), ("sdxl", False)])
def test_ip_adapter(family, plus, sd, tmp_path):
    model, encoder = sd(family), controls.clip_vision()
    state = controls.ip_adapter(model.pipeline.unet, plus)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    parts = {"unet": copy.deepcopy(model.pipeline.unet), "image_encoder": encoder, "feature_extractor": processor}
    pipeline = type(model.pipeline).from_pipe(model.pipeline, **parts)
    pipeline.unet._load_ip_adapter_weights(state)
    pipeline.set_ip_adapter_scale(0.8)
    want = mini.picture(pipeline, ip_adapter_image=HINT)

    torch.save(state, tmp_path / "ip.bin")
    save_file(encoder.state_dict(), tmp_path / "vision.safetensors")
    load = {"ip_adapter": tmp_path / "ip.bin", "clip_vision": tmp_path / "vision.safetensors"}
    make = lambda picture: ours(model, load, ip_adapter_image=picture, ip_adapter_strength=0.8)
    assert psnr(make(HINT), want) > 50 > psnr(make(OTHER.point(lambda x: x // 4)), want)
    with pytest.raises(sdrt.ModelError, match="is an IP-Adapter for"):
        sdrt.load(sd("sdxl" if family == "sd1" else "sd1").folder, "cpu", **load)


def test_canny_is_opencvs(sd, control):
    drawn = HINT.resize((300, 200), Image.Resampling.BICUBIC)
    ImageDraw.Draw(drawn).ellipse((40, 30, 220, 170), "navy", "white", 3)
    speckled = Image.fromarray(np.random.default_rng(0).integers(0, 256, (61, 47, 3), np.uint8))
    for picture, thresholds in [(drawn, (100, 200)), (drawn, (5, 20)), (speckled, (300, 900))]:
        want = cv2.Canny(np.asarray(picture), *thresholds)
        assert want.any() and np.array_equal(np.asarray(canny(picture, *thresholds))[..., 0], want)
    make = lambda **settings: ours(sd("sd1"), {"control_net": control("sd1").folder}, steps=1, **settings)
    edges = cv2.Canny(np.asarray(HINT), 30, 60)
    assert np.array_equal(make(control_image=HINT, canny=True, canny_thresholds="30,60"), make(control_image=edges))


def test_the_control_picture_gives_the_proportions_and_follows_each_pass(sd, control):
    pipeline = sdrt.load(sd("sd1").folder, "cpu", control_net=control("sd1").folder)
    make = lambda **settings: pipeline.generate(control_image=HINT.resize((400, 100)), steps=1, **settings)[0]
    assert [make().size, make(width=64).size, make(width=32, hires=True).size] == [(128, 32), (64, 16), (64, 16)]


@pytest.mark.slow
def test_mistakes(sd, flow, control, tmp_path, caplog):
    model, folder = sd("sd1"), control("sd1").folder
    for load, settings, words in [
        ({}, {"control_image": HINT}, "give one with --control-net"),
        ({}, {"ip_adapter_image": HINT}, "give one with --ip-adapter"),
        ({"ip_adapter": folder}, {}, "give both"),
        ({"control_net": [folder] * 2}, {"control_image": HINT}, "2 ControlNets and 1 control"),
        ({"control_net": folder}, {"control_image": HINT, "control_strength": [1, 1]}, "give one for each"),
        ({"control_net": folder}, {"control_image": HINT, "control_start": 0.6, "control_end": 0.5}, "must be below"),
        ({"control_net": folder}, {"control_image": HINT, "control_model": "../x"}, "no ControlNet"),
        ({"control_net": control("sdxl").folder}, {}, "is a ControlNet for SDXL"),
        ({"control_net": control("sd1", global_pool_conditions=True).folder}, {}, "global_pool_conditions"),
        ({"control_net": model.folder / "vae"}, {}, "is a VAE. Give it with --vae"),
        ({"control_net": model.folder / "unet"}, {}, "is a model"),
        ({"control_net": tmp_path / "none.pth"}, {}, "there is no file"),
        ({"taesd": folder}, {}, "is a ControlNet. Give it with --control-net"),
        ({"upscale_model": model.folder / "text_encoder"}, {}, "is a text encoder"),
        ({"ip_adapter": folder, "clip_vision": folder}, {}, "is a ControlNet"),
    ]:
        with pytest.raises(sdrt.SdrtError, match=words):
            ours(model, load, **settings)
    for family, words in {"z-image": "for Stable Diffusion", "flux1": "with SD, SDXL and Z-Image"}.items():
        with pytest.raises(sdrt.ModelError, match=words):
            flow(family).ours(load={"control_net": folder})
    plain = ours(model, {"control_net": folder}, steps=1)
    assert "control_net has no effect" in caplog.text and "control" not in plain.info["sdrt"]


@pytest.mark.slow
def test_it_holds_a_cap(sd, control, rpc):
    folder, load = sd("sdxl").folder, {"control_net": control("sdxl").folder}
    settings = {"control_image": HINT, "width": 32, "height": 32, "steps": 2, "control_end": 0.5}
    [want] = sdrt.load(folder, rpc, **load).generate(**settings)
    room = least_room(folder, rpc, settings, **load)
    pipeline, peak = capped(folder, rpc, room, **load), watched(rpc)
    assert any(part.streamed_bytes for part in pipeline.plan(**settings).parts if part.name == "denoiser")
    assert psnr(pipeline.generate(**settings)[0], want) > 50 and peak() <= room


@pytest.mark.exhaustive
def test_on_the_gpus_kernels(sd, control, standin):
    load = {"control_net": control("sdxl", types_=8).folder, "type": "f16"}
    settings = {"control_image": HINT, "control_type": "depth", "width": 32, "height": 32, "steps": 1, "cfg_scale": 1}
    pipeline = sdrt.load(sd("sdxl").folder, {"te": "cpu", "vae": "cpu", "diffusion": standin}, **load)
    assert (
        psnr(pipeline.generate(**settings)[0], sdrt.load(sd("sdxl").folder, "cpu", **load).generate(**settings)[0]) > 35
    )


def test_on_a_card(sd, control, cuda):
    folder, load = sd("sdxl").folder, {"control_net": control("sdxl", types_=8).folder, "type": "f32"}
    settings = {"control_image": HINT, "control_type": "depth", "steps": 4, "circular": True}
    assert psnr(*(sdrt.load(folder, device, **load).generate(**settings)[0] for device in (cuda, "cpu"))) > 50


def save_header(state, path):
    """A sparse file with these names and shapes, in which each tensor starts with a one."""
    header, end = {}, 0
    for name, x in state.items():
        header[name] = {"dtype": "F16", "shape": list(x.shape), "data_offsets": [end, end := end + 2 * x.numel()]}
    text = json.dumps(header).encode().ljust(1 << 20)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in header.values():
            file.seek(8 + len(text) + entry["data_offsets"][0])
            file.write(np.float16(1).tobytes())
        file.truncate(8 + len(text) + end)
    return path


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", ["sdxl", "z-image-turbo"])
def test_at_full_size_a_card_runs_them_in_one_split_and_under_a_cap(card, standin, monkeypatch, tmp_path):
    monkeypatch.setattr(standin, "info", DeviceInfo("cuda", "sm_90", 132, 232448))
    monkeypatch.setattr(standin.allocator, "free_and_total", lambda: (80 << 30, 80 << 30))
    with torch.device("meta"):
        networks = {"upscale_model": upscalers.esrgan.ESRGAN()}
        if card == "sdxl":
            config = catalogue.find_card(card).parts["unet"] | {"use_linear_projection": True}
            networks["control_net"] = diffusers.ControlNetUnionModel.from_config(config)
            networks["taesd"] = diffusers.AutoencoderTiny()
        else:
            places = list(range(0, 30, 2))
            networks["control_net"] = diffusers.ZImageControlNetModel(places, [0, 1], 33, "control_noise_refiner")
    load = {
        name: save_header(x.state_dict(), tmp_path / f"{i}.safetensors") for i, (name, x) in enumerate(networks.items())
    }
    settings = {"control_image": HINT.resize((64, 64)), "control_type": "depth"}
    checkpoint = random_checkpoint(catalogue.find_card(card))
    assert sdrt.Pipeline(checkpoint, standin, max_vram=4, **load).plan(**settings).parts

    traces, trace = [], Jitted._trace
    monkeypatch.setattr(Jitted, "_trace", lambda *args: traces.append(trace(*args)) or traces[-1])
    sdrt.Pipeline(checkpoint, standin, **load).plan(**settings)
    assert len(traces) > 4 and all(each.report.splits == 1 and not each.report.fallbacks for each in traces)
    assert not [step for each in traces for step in each.report.steps if re.search("ggml .*(conv2d|relu)", step.label)]
