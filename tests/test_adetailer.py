"""ADetailer: its detector against Ultralytics' layers, and its redrawing against inpainting by hand."""

import copy
import importlib.util
import json
from pathlib import Path

import numpy as np
import oracles
import pytest
import sd_miniatures as mini
import torch
import yaml
from helpers import error, psnr, run_cli
from PIL import Image
from safetensors.torch import save_file
from test_guidance import ours
from test_memory import capped, least_room, watched

import sdrt
from sdrt.addons import detector
from sdrt.declarations.detail_options import DETAIL_KEYS, read_detail_options
from sdrt.pictures.a1111_reading import parse_parameters
from sdrt.pictures.regions import masks_of

PHOTO = mini.photograph(3).resize((96, 96))
FEW = "input_size=96,confidence=0,max_detections=2,mask_blur=1,inpaint_padding=4,steps=2"


class Detection(torch.nn.Module):
    """Ultralytics' own table of YOLOv8's layers, at a sixteenth of its widths."""

    def __init__(self):
        super().__init__()
        kinds = {"nn.Upsample": torch.nn.Upsample}
        for name in ("conv", "block", "head"):
            kinds |= vars(oracles.ultralytics(f"nn.modules.{name}"))
        kinds["Detect"].legacy = True
        root = Path(importlib.util.find_spec("ultralytics").submodule_search_locations[0])
        table = yaml.safe_load((root / "cfg/models/v8/yolov8.yaml").read_text("utf-8"))
        self.model, self.sources, widths = torch.nn.Sequential(), [], [3]
        for source, repeats, kind, arguments in table["backbone"] + table["head"]:
            self.sources.append([x + (x >= 0) for x in np.atleast_1d(source).tolist()])
            inputs = [widths[x] for x in self.sources[-1]]
            width = sum(inputs)
            if kind in ("Conv", "C2f", "SPPF"):
                width = arguments[0] // 16
                arguments = [*inputs, width, *([repeats // 3] if kind == "C2f" else []), *arguments[1:]]
            arguments = {"nn.Upsample": [None, 2], "Detect": [2, 16, False, inputs]}.get(kind, arguments)
            self.model.append(kinds[kind](*arguments))
            widths.append(width)
        self.model[9].cv1.act = torch.nn.SiLU()
        self.model[-1].stride = torch.tensor([8.0, 16, 32])

    def forward(self, x):
        results = [x]
        for layer, sources in zip(self.model, self.sources, strict=True):
            inputs = [results[each] for each in sources]
            results.append(layer(inputs if inputs[1:] else inputs[0]))
        return results[-1]


def pixels_of(picture):
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    torch.manual_seed(0)
    network = Detection()
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.eps, layer.momentum = 1e-3, 1
                layer.weight.uniform_(0.5, 1)
                layer.bias.normal_(0, 0.3)
        network(torch.cat([pixels_of(mini.photograph(seed).resize((96, 96))) for seed in range(8)]))
        for branch in network.model[-1].cv2:  # boxes of a few cells
            branch[-1].bias.copy_(-torch.arange(16.0).repeat(4) / 2)
    network.path = tmp_path_factory.mktemp("yolo") / "face.pt"
    torch.save({"model": network.eval(), "ema": None, "train_args": {"imgsz": 640}}, network.path)
    return network


def boxes_in(picture, model, path, *options):
    return sdrt.load(model.folder, "cpu", ad_model=path).loaded.add_ons.detector().boxes(picture, 96, *options)


def test_the_detector_in_both_its_files(yolo, sd, tmp_path):
    wide = PHOTO.crop((0, 16, 96, 80))
    boxed = Image.new("RGB", PHOTO.size, (114,) * 3)
    boxed.paste(wide, (0, 16))
    with torch.no_grad():
        rows = yolo(pixels_of(boxed))[0][0].T.numpy()
    want = np.concatenate([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1)
    want = (want - (0, 16, 0, 16)).clip(0, (96, 64) * 2)
    scores = rows[:, 4:].max(1) * (detector.areas(want) > 0)
    least = np.sort(scores)[-13:-11].mean()
    want = want[np.argsort(-scores)[:12]]

    fused = copy.deepcopy(yolo)
    for layer in [each for each in fused.modules() if hasattr(each, "bn")]:
        layer.conv = torch.nn.utils.fuse_conv_bn_eval(layer.conv, layer.bn)
        del layer.bn
    save_file(fused.state_dict(), tmp_path / "face.safetensors")
    for path in (yolo.path, tmp_path / "face.safetensors"):
        assert error(boxes_in(wide, sd("sd1"), path, least, 1, 100), want) < 1e-4
    assert np.allclose(boxes_in(wide.resize((192, 128)), sd("sd1"), yolo.path, 0, 1, 1), 2 * want[:1], atol=3)


def test_a_box_yields_to_a_surer_one_of_its_class():
    boxes = np.array([[0, 0, 10, 10], [1, 0, 11, 10], [0, 1, 10, 11], [6, 0, 16, 10]], np.float32)
    scores = np.array([[0.6, 0], [0.9, 0], [0, 0.5], [0.4, 0]])
    assert detector._without_duplicates(boxes, scores, 0.45, 9).tolist() == boxes[[1, 2, 3]].tolist()
    assert detector._without_duplicates(boxes, scores, 0.3, 9).tolist() == boxes[[1, 2]].tolist()


def test_options_choose_and_shape_the_masks():
    boxes = np.array([[60, 10, 70, 20], [10.5, 10, 40, 39.5], [45, 45, 50, 50]], np.float32)

    def regions(text):
        options, _ = read_detail_options(f"dilate_erode=0,{text}")
        return [mask.getbbox() for mask in masks_of(boxes, (100, 100), options)]

    first, large, small = (60, 10, 70, 20), (10, 10, 40, 40), (45, 45, 50, 50)
    assert regions("") == [first, large, small]
    assert regions("sort_by=area") == [large, first, small]
    assert regions("sort_by=left_to_right") == [large, small, first]
    assert regions("sort_by=center_to_edge") == [small, large, first]
    assert regions("mask_k_largest=2") == [first, large]
    assert regions("mask_min_ratio=0.005, mask_max_ratio=0.05") == [first]
    assert regions("mask_k_largest=1,x_offset=3,y_offset=12,dilate_erode=4") == [(11, 0, 45, 30)]
    assert regions("dilate_erode=-12") == [(16, 16, 34, 34)]
    assert regions("mask_mode=merge") == [(10, 10, 70, 50)]
    assert regions("mask_mode=merge_invert") == [(0, 0, 100, 100)]
    page = (Path(__file__).parents[1] / "docs/faces.md").read_text("utf-8")
    assert all(f"`{key}`" in page for key in DETAIL_KEYS)


def test_each_region_is_inpainted_in_turn(yolo, sd):
    model = sd("sd1")
    pipeline = sdrt.load(model.folder, "cpu")
    want = plain = ours(model)
    masks = list(masks_of(boxes_in(plain, model, yolo.path, 0, 0.45, 2), plain.size, read_detail_options("")[0]))
    stages = []
    for number, prompt in enumerate([f"{mini.PROMPT}, eyes", "a hand"]):
        settings = mini.SETTINGS | {"seed": mini.SETTINGS["seed"] + number, "steps": 2, "strength": 0.4}
        settings |= {"init_img": want, "mask": masks[number], "only_masked": True, "mask_padding": 4, "mask_blur": 1}
        [want] = pipeline.generate(prompt, negative_prompt=mini.NEGATIVE, **settings)
        stages.append(want)

    make = lambda **settings: ours(model, {"ad_model": yolo.path}, extra_ad_args=FEW, **settings)
    got = make(ad_prompt="[PROMPT], eyes [SEP] a hand")
    assert np.array_equal(got, want) and psnr(got, plain) < 45
    assert np.array_equal(make(ad_prompt="[PROMPT], eyes [SEP] [SKIP]"), stages[0])
    assert np.array_equal(make(ad_prompt="[PROMPT], eyes [SEP] a hand", init_img=plain, ad_only=True), want)
    assert json.loads(got.info["sdrt"])["arguments"]["ad_model"] == "face.pt"


def test_the_mode_keeps_the_pictures_size_and_can_be_repeated(yolo, sd, tmp_path):
    PHOTO.resize((101, 75)).save(tmp_path / "in.png")
    files = ["-m", sd("sd1").folder, "--ad-model", yolo.path]
    flags = ["-M", "adetailer", "-i", tmp_path / "in.png", "--extra-ad-args", FEW, "-W", 32, "-H", 32]
    assert run_cli(*files, *flags, "-o", tmp_path / "a.png")[0] == 0
    assert run_cli(*files, "--from", tmp_path / "a.png", "-o", tmp_path / "b.png")[0] == 0
    source, made, again = (Image.open(tmp_path / f"{name}.png") for name in ("in", "a", "b"))
    assert made.size == source.size and np.array_equal(made, again) and not np.array_equal(made, source)


def test_a1111s_text_of_it_is_read():
    pairs = "ADetailer model: face.pt, ADetailer confidence: 0.5, ADetailer inpaint only masked: True, "
    found = parse_parameters(f"a\nSteps: 2, {pairs}ADetailer denoising strength: 0.3, ADetailer version: 24.1")
    assert found["ad_model"] == "face.pt" and found["extra_ad_args"] == "confidence=0.5,denoising_strength=0.3"
    assert "left_out" not in found


def test_mistakes(yolo, sd, tmp_path):
    state, load = yolo.state_dict(), {"ad_model": yolo.path}
    save_file(state | {"model.22.cv4.0.2.bias": torch.ones(1)}, tmp_path / "seg.safetensors")
    save_file({name.replace(".22.", ".23."): x for name, x in state.items()}, tmp_path / "11.safetensors")
    for options, settings, words in [
        (load, {"extra_ad_args": "sureness=1"}, "has no key 'sureness'"),
        (load, {"extra_ad_args": "confidence=30"}, "confidence in extra_ad_args must be a number from 0 to 1"),
        (load, {"extra_ad_args": "steps"}, "steps in extra_ad_args must be"),
        (load, {"extra_ad_args": "input_size=100"}, "multiple of 32"),
        (load, {"ad_only": True}, "needs a picture"),
        (load, {"ad_only": True, "init_img": PHOTO, "hires": True}, "no use for hires"),
        ({}, {"ad_only": True, "init_img": PHOTO}, "give --ad-model"),
        ({"ad_model": tmp_path / "seg.safetensors"}, {}, "outlines"),
        ({"ad_model": tmp_path / "11.safetensors"}, {}, "another YOLO"),
        ({"ad_model": sd("sd1").folder / "vae"}, {}, "is a VAE"),
        ({"upscale_model": yolo.path}, {}, "is a detector. Give it with --ad-model"),
    ]:
        with pytest.raises(sdrt.SdrtError, match=words):
            ours(sd("sd1"), options, **settings)


@pytest.mark.slow
def test_it_holds_a_cap(yolo, sd, rpc):
    folder, load = sd("sd1").folder, {"ad_model": yolo.path}
    settings = {"width": 32, "height": 32, "steps": 1, "extra_ad_args": f"{FEW},inpaint_width=48"}
    [want] = sdrt.load(folder, rpc, **load).generate(**settings)
    room = least_room(folder, rpc, settings, **load)
    pipeline, peak = capped(folder, rpc, room, **load), watched(rpc)
    assert psnr(pipeline.generate(**settings)[0], want) > 50 and peak() <= room
