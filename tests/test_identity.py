"""PhotoMaker and PuLID against their formulas, added to diffusers' pipelines."""

import copy
import json
import struct

import control_miniatures as controls
import flow_miniatures
import numpy as np
import pytest
import sd_miniatures as mini
import serving
import torch
import torch.nn.functional as F
import transformers
from helpers import error, psnr, run_cli
from PIL import Image
from safetensors.torch import save_file
from test_memory import capped, least_room, watched

import sdrt
from sdrt.text.clip_tokenizer import ClipTokenizer, standard_vocabulary
from sdrt.text.emphasis import Span, parse_emphasis
from sdrt.text.trigger import split_at_trigger

PORTRAITS = [mini.photograph(1), mini.photograph(2)]
FACES = torch.randn(2, 24, generator=torch.Generator().manual_seed(0))


class Layers:
    """Makes up each layer's weights when it is first used, and keeps them under its makers' name."""

    def __init__(self):
        self.state, self.generator = {}, torch.Generator().manual_seed(6)

    def weight(self, name, *shape):
        drawn = torch.randn(shape, generator=self.generator)
        return self.state.setdefault(
            name, drawn / shape[1] ** 0.5 if shape[1:] else drawn / 4 + name.endswith("weight")
        )

    def linear(self, name, x, width, bias=True):
        bias = self.weight(f"{name}.bias", width) if bias else None
        return F.linear(x, self.weight(f"{name}.weight", width, x.shape[-1]), bias)

    def norm(self, name, x):
        return F.layer_norm(x, x.shape[-1:], *(self.weight(f"{name}.{k}", x.shape[-1]) for k in ("weight", "bias")))

    def mlp(self, name, x, width):
        hidden = F.gelu(self.linear(f"{name}.fc1", self.norm(f"{name}.layernorm", x), width))
        return self.linear(f"{name}.fc2", hidden, width)

    def attend(self, name, queries, seen, inner):
        heads = lambda x: x.unflatten(-1, (inner // 128, -1)).transpose(1, 2)
        k, v = self.linear(f"{name}.to_kv", seen, 2 * inner, False).chunk(2, -1)
        mixed = F.scaled_dot_product_attention(*map(heads, (self.linear(f"{name}.to_q", queries, inner, False), k, v)))
        return self.linear(f"{name}.to_out", mixed.transpose(1, 2).flatten(2), queries.shape[-1], False)


def person_tokens(layers, encoder, version, width):
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    seen = encoder.vision_model(processor(PORTRAITS, return_tensors="pt").pixel_values)
    second = layers.linear("visual_projection_2", seen.pooler_output, width - 48, False)
    if version == 1:
        return torch.cat([encoder.visual_projection(seen.pooler_output), second], -1)
    hidden = F.gelu(layers.linear("qformer_perceiver.token_proj.0", FACES, 96))
    x = layers.linear("qformer_perceiver.token_proj.2", hidden, 2 * width).reshape(-1, 2, width)
    first = x = layers.norm("qformer_perceiver.token_norm", x)
    path = "qformer_perceiver.perceiver_resampler"
    states = layers.linear(f"{path}.proj_in", seen.last_hidden_state, width)
    for layer in (f"{path}.layers.{i}" for i in range(2)):
        queries = layers.norm(f"{layer}.0.norm2", x)
        keys = torch.cat([layers.norm(f"{layer}.0.norm1", states), queries], 1)
        x = x + layers.attend(f"{layer}.0", queries, keys, width)
        hidden = F.gelu(layers.linear(f"{layer}.1.1", layers.norm(f"{layer}.1.0", x), 4 * width, False))
        x = x + layers.linear(f"{layer}.1.3", hidden, width, False)
    return (first + layers.norm(f"{path}.norm_out", layers.linear(f"{path}.proj_out", x, width))).flatten(0, 1)


@pytest.fixture(scope="module", params=[1, 2])
@torch.no_grad()
def photo_maker(request, sd, tmp_path_factory):
    """The arguments that load it, and the tokens and the picture of "a man img in a hat" from the second step on."""
    model, layers, encoder, folder = sd("sdxl"), Layers(), controls.clip_vision(), tmp_path_factory.mktemp("pm")
    pipeline = type(model.pipeline).from_pipe(model.pipeline, unet=copy.deepcopy(model.pipeline.unet))
    width, lora = pipeline.unet.config.cross_attention_dim, Layers()
    for name, layer in pipeline.unet.named_modules():
        if name.endswith("attn2.to_v"):
            down = lora.weight(f"unet.{name}.lora_A.weight", 4, layer.in_features)
            layer.weight += lora.weight(f"unet.{name}.lora_B.weight", layer.out_features, 4) @ down

    encoder.vision_model.embeddings.patch_embedding.weight *= 30
    person = person_tokens(layers, encoder, request.param, width)
    states, _, pooled, _ = pipeline.encode_prompt(f"a {'man ' * len(person)}in a hat")
    words = states[0, 2 : 2 + len(person)]
    x = words + layers.mlp("fuse_module.mlp1", torch.cat([words, person], -1), width)
    words[:] = layers.norm("fuse_module.layer_norm", x + layers.mlp("fuse_module.mlp2", x, width))

    def join(_, step, __, tensors):
        tensors["prompt_embeds"][1], tensors["add_text_embeds"][1] = states[0], pooled[0]
        return tensors

    inputs = {"callback_on_step_end_tensor_inputs": ["prompt_embeds", "add_text_embeds"]}
    want = mini.picture(pipeline, "a man in a hat", callback_on_step_end=join, **inputs)

    state = encoder.state_dict() | layers.state
    load = {"photo_maker": folder / "photomaker.bin"}
    if request.param == 1:
        torch.save({"id_encoder": state, "lora_weights": lora.state}, load["photo_maker"])
    else:
        load = {"photo_maker": folder / "photomaker.safetensors", "pm_id_embed_path": folder / "id_embeds.bin"}
        state["vision_model.visual_projection.weight"] = state.pop("visual_projection.weight")
        save_file({f"pmid.{name}": x for name, x in (state | lora.state).items()}, load["photo_maker"])
        header = struct.pack("<7i", 4, 9, 0, 24, 2, 1, 1) + b"id_embeds"
        load["pm_id_embed_path"].write_bytes(header + FACES.numpy().tobytes())
    return load, words.numpy(), want


@pytest.mark.slow
def test_photo_maker(photo_maker, sd, caplog):
    load, tokens, want = photo_maker
    pipeline = sdrt.load(sd("sdxl").folder, "cpu", **load)
    usual = mini.SETTINGS | {"negative_prompt": mini.NEGATIVE, "pm_style_strength": 150 / mini.SETTINGS["steps"]}
    make = lambda **settings: pipeline.generate("a man img in a hat", **usual | settings)[0]
    fused = []
    pipeline.loaded.planner.watch = lambda runner, _, result: "PhotoMaker" in runner.label and fused.append(result)
    assert psnr(make(pm_id_images=PORTRAITS), want) > 65 and "WARNING" not in caplog.text
    make(pm_id_images=PORTRAITS[::-1], steps=1)
    assert error(np.concatenate(fused[:2]), tokens) < 1e-5 and error(np.concatenate(fused[2:]), tokens) > 1e-3
    assert psnr(make(pm_id_images=PORTRAITS, pm_style_strength=0), want) < 50
    assert np.array_equal(
        pipeline.generate("a", **usual)[0], sdrt.load(sd("sdxl").folder, "cpu").generate("a", **usual)[0]
    )

    for prompt, words in {"a man": "has 0", "a img, b img": "has 2", "img of a man": "no English word"}.items():
        with pytest.raises(sdrt.SettingError, match=words):
            pipeline.generate(prompt, pm_id_images=PORTRAITS)
    with pytest.raises(sdrt.ModelError, match="for SDXL alone"):
        sdrt.load(sd("sd1").folder, "cpu", **load)
    with pytest.raises(sdrt.SettingError, match="give it with --photo-maker"):
        sdrt.load(sd("sdxl").folder, "cpu").generate("a man img", pm_id_images=PORTRAITS)
    if "pm_id_embed_path" in load:
        with pytest.raises(sdrt.SettingError, match="has 2 for 1 pictures"):
            make(pm_id_images=PORTRAITS[0])


@pytest.mark.slow
@pytest.mark.parametrize("photo_maker", [1], indirect=True)
def test_photo_maker_by_command_and_by_route(photo_maker, sd, tmp_path):
    for number, portrait in enumerate(PORTRAITS):
        portrait.save(tmp_path / f"{number}.png")
    (tmp_path / "notes.txt").write_text("no picture")
    flags = ["-m", sd("sdxl").folder, "--photo-maker", photo_maker[0]["photo_maker"], "-W", 32, "-H", 32, "--steps", 2]
    assert run_cli(*flags, "-p", "a man img", "--pm-id-images-dir", tmp_path, "-o", tmp_path / "out.png")[0] == 0
    made = Image.open(tmp_path / "out.png")
    assert json.loads(made.info["sdrt"])["arguments"]["pm_id_images"] == ["0.png", "1.png"]
    with serving.server(*flags) as client:
        body = {"prompt": "a man img", "seed": 42, "pm_id_images": list(map(serving.base64_of, PORTRAITS))}
        assert np.array_equal(serving.picture(client.post("/sdapi/v1/txt2img", json=body).json()["images"][0]), made)


def test_the_last_token_of_the_word_before_the_trigger_is_repeated():
    tokenizer = ClipTokenizer(standard_vocabulary())
    triggered = split_at_trigger(parse_emphasis(["imgur BREAK a (lighthousekeeper:1.2) IMG, old"], "a1111"))
    spans, places = triggered.repeated(tokenizer, 3, 77)
    rows, word = tokenizer.rows(spans, 77), tokenizer.encode("lighthousekeeper")
    assert len(word) > 1 and rows.ids.ravel()[places].tolist() == word[-1:] * 3 and places[0] == 78 + len(word)
    assert triggered.plain[-2:] == [Span("lighthousekeeper", 1.2), Span(", old")]


@pytest.fixture(scope="module")
def pulid(flow, tmp_path_factory):
    """The model, the arguments that load PuLID, and its picture at a weight of 0.7."""
    model, layers, folder = flow("flux1"), Layers(), tmp_path_factory.mktemp("pulid")
    transformer = copy.deepcopy(model.pipeline.transformer)
    for blocks, count in ((transformer.transformer_blocks, 3), (transformer.single_transformer_blocks, 6)):
        blocks.extend(copy.deepcopy(blocks[-1]) for _ in range(count - len(blocks)))
    transformer.register_to_config(num_layers=3, num_single_layers=6)
    pipeline = type(model.pipeline).from_pipe(model.pipeline, transformer=transformer)
    pipeline.save_pretrained(folder / "model")

    def attend_after(name):
        def hook(_, __, streams):
            queries, keys = layers.norm(f"{name}.norm2", streams[1]), layers.norm(f"{name}.norm1", FACES[None])
            return streams[0], streams[1] + 0.7 * layers.attend(name, queries, keys, 256)

        return hook

    for number, block in enumerate([*transformer.transformer_blocks[::2], *transformer.single_transformer_blocks[::4]]):
        block.register_forward_hook(attend_after(f"pulid_ca.{number}"))
    want = flow_miniatures.picture("flux1", pipeline)
    load = {"pulid_weights": folder / "pulid.safetensors", "pulid_id_embedding": folder / "face.safetensors"}
    save_file(layers.state | {"pulid_encoder.latents": torch.ones(1)}, load["pulid_weights"])
    save_file({"pulid_id": FACES}, load["pulid_id_embedding"])
    return folder / "model", load, want


@pytest.mark.slow
def test_pulid(pulid, flow, sd):
    folder, load, want = pulid
    make = lambda **settings: flow("flux1").ours(model=folder, load=load, **settings)
    assert psnr(make(pulid_id_weight=0.7), want) > 60 > 45 > psnr(make(), want)
    assert psnr(make(pulid_id_weight=0.7, cache_mode="firstblock", cache_option="threshold=0"), want) > 60
    assert np.array_equal(make(pulid_id_weight=0), flow("flux1").ours(model=folder))
    for model, given, words in [
        (folder, {"pulid_weights": load["pulid_weights"]}, "give both"),
        (folder, load | {"pulid_id_embedding": load["pulid_weights"]}, "is PuLID. Give it with --pulid-weights"),
        (flow("flux1").folder, load, "do not fit this model's blocks"),
        (sd("sd1").folder, load, "FLUX.1 alone"),
    ]:
        with pytest.raises(sdrt.SdrtError, match=words):
            sdrt.load(model, "cpu", **given)


@pytest.mark.slow
def test_pulid_holds_a_cap(pulid, rpc):
    folder, load, _ = pulid
    settings = {"width": 32, "height": 32, "steps": 1}
    [want] = sdrt.load(folder, rpc, **load).generate(**settings)
    room = least_room(folder, rpc, settings, **load)
    pipeline, peak = capped(folder, rpc, room, **load), watched(rpc)
    assert psnr(pipeline.generate(**settings)[0], want) > 50 and peak() <= room
