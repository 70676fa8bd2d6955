"""What users of diffusers expect of `generate`: lists, arrays, latents, embeddings, a callback and LoRAs."""

import json
import shutil

import flow_miniatures
import numpy as np
import pytest
import sd_miniatures as mini
import torch
from helpers import drawer, error, psnr, run_cli
from PIL import Image
from release_pictures import FOLDER, model_file

import sdrt
from sdrt.pipeline.memory.planner import UnrehearsedCallWarning

TINY = {"width": 16, "height": 16, "steps": 2}
SMALL = {"width": 40, "height": 32}
SETTINGS = mini.SETTINGS | SMALL | {"negative_prompt": mini.NEGATIVE}


@pytest.fixture(scope="module")
def pipe():
    return sdrt.load(model_file("sd1"), "cpu")


def pixels(pictures):
    return [picture.tobytes() for picture in pictures]


def test_a_list_of_prompts(pipe):
    steps = []
    settings = {**TINY, "seed": 5, "batch_count": 2, "progress": lambda *both: steps.append(both)}
    made = pipe.generate(["a kite", "a boat"], negative_prompt=["fog", "rain"], **settings)
    assert [picture.info["seed"] for picture in made] == [5, 6, 7, 8]
    assert steps == [(done, 8) for done in range(1, 9)]
    assert pixels(made[3:]) == pixels(pipe.generate("a boat", negative_prompt="rain", seed=8, **TINY))
    first, second = pipe.generate(("a", "b"), seed=-1, **TINY)
    assert second.info["seed"] == first.info["seed"] + 1
    with pytest.raises(sdrt.SettingError, match="needs a name"):
        pipe.generate(["a kite", "<lora::>"], **TINY, progress=lambda *_: 1 / 0)


def test_arrays_as_input_pictures(pipe):
    photo, mask = mini.photograph(0).resize((24, 16)), Image.new("L", (24, 16))
    mask.paste(255, (0, 0, 12, 16))
    want = pixels(pipe.generate(init_img=photo, mask=mask, steps=2))
    levels, white = np.asarray(photo), np.asarray(mask)
    for forms in [(levels, white), (levels / 255, white > 0), (levels[None].astype(int), white[..., None] / 255)]:
        assert pixels(pipe.generate(init_img=forms[0], mask=forms[1], steps=2)) == want


def test_latents_in_and_out_are_diffusers(sd):
    model, noise = sd("sd1"), drawer(0)(1, 4, 4, 5)
    want = mini.picture(model.pipeline, **SMALL, latents=torch.from_numpy(noise), output_type="latent")
    pipe, settings = sdrt.load(model.folder, "cpu"), SETTINGS | {"width": None, "height": None}
    [latent] = pipe.generate(mini.PROMPT, **settings, latents=noise, output_type="latent")
    assert error(latent, want) < 1e-4

    [picture] = pipe.generate(mini.PROMPT, **settings, latents=noise[0])
    assert pixels(pipe.decode(latent)) == pixels([picture])
    [array] = pipe.generate(mini.PROMPT, **settings, latents=[noise[0]], output_type="np")
    assert np.array_equal(array, np.asarray(picture, np.float32) / 255)
    both = pipe.generate([mini.PROMPT] * 2, **settings, latents=np.concatenate([-noise, noise]))
    assert pixels(both)[0] != pixels(both)[1] == picture.tobytes()


def test_encode_is_the_mean_of_diffusers_posterior(sd):
    model, photo = sd("sd1"), mini.photograph(0)
    with torch.no_grad():
        posterior = model.pipeline.vae.encode(model.pipeline.image_processor.preprocess(photo)).latent_dist
    assert error(sdrt.load(model.folder, "cpu").encode(photo), posterior.mean[0] * 0.18215) < 1e-4


@torch.no_grad()
def test_embeddings_pass_between_diffusers_and_sdrt(sd):
    model = sd("sdxl")
    pipe = sdrt.load(model.folder, "cpu")
    theirs = [x.numpy() for x in model.pipeline.encode_prompt(mini.PROMPT, negative_prompt=mini.NEGATIVE)]
    states, pooled = pipe.encode_prompt(mini.PROMPT)
    assert error(states, theirs[0]) < 1e-4 and error(pooled, theirs[2]) < 1e-4

    names = ["prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds"]
    [got] = pipe.generate(**mini.SETTINGS | SMALL, **dict(zip(names, theirs, strict=True)))
    assert psnr(got, mini.picture(model.pipeline, **SMALL)) > 55


@pytest.mark.parametrize("family", flow_miniatures.FAMILIES)
def test_embeddings_stand_for_a_flow_models_prompts(family, flow):
    pipe = sdrt.load(flow(family).folder, "cpu")
    settings = {"width": 32, "height": 32, "steps": 1, "cfg_scale": 2}
    want = pipe.generate("a kite", negative_prompt="fog", **settings)
    embeds = {"prompt_embeds": pipe.encode_prompt("a kite"), "negative_prompt_embeds": pipe.encode_prompt("fog")}
    assert pixels(pipe.generate(**embeds, **settings)) == pixels(want)
    embeds["prompt_embeds"].states[:] = 0  # it is the caller's own copy
    assert pixels(pipe.generate("a kite", negative_prompt="fog", **settings)) == pixels(want)


def test_a_prompt_is_encoded_once_until_a_lora_changes_the_encoder():
    pipe, labels = sdrt.load(model_file("sd1"), "cpu", lora_model_dir=FOLDER), []
    pipe.loaded.planner.watch = lambda runner, *_: labels.append(runner.label)
    for prompt in ("a kite", "a kite", "a kite<lora:ink:1>"):
        pipe.generate(prompt, **TINY, cfg_scale=1)
    assert labels.count("clip_l") == 2


def test_a_callback_sees_and_replaces_the_latents_as_in_diffusers(sd):
    model, seen = sd("sd1"), []
    pipe = sdrt.load(model.folder, "cpu")

    def theirs(pipeline, index, timestep, values):
        return {"latents": values["latents"].flip(-1)} if index == 1 else {}

    def ours(step, sigma, latents):
        seen.append((step, sigma, pipe.decode(latents)[0]))
        return latents[..., ::-1] if step == 2 else None

    [got] = pipe.generate(mini.PROMPT, **SETTINGS, callback=ours)
    assert psnr(got, mini.picture(model.pipeline, **SMALL, callback_on_step_end=theirs)) > 55
    assert psnr(got, mini.picture(model.pipeline, **SMALL)) < 35
    steps, sigmas, pictures = zip(*seen, strict=True)
    assert steps == (1, 2, 3, 4) and sigmas == pytest.approx(model.pipeline.scheduler.sigmas[1:].tolist(), rel=1e-4)
    assert pictures[-1].tobytes() == got.tobytes()


def test_loras_from_any_path(pipe, tmp_path, monkeypatch):
    path = shutil.copy(FOLDER / "ink.safetensors", tmp_path / "my ink.safetensors")
    tagged = sdrt.load(model_file("sd1"), "cpu", lora_model_dir=FOLDER)
    plain = pixels(pipe.generate("a kite", **TINY))
    for loras, tag in [(path, "<lora:ink>"), ([str(path)], "<lora:ink>"), ({path: 0.5}, "<lora:ink:0.5>")]:
        made = pipe.generate("a kite", **TINY, loras=loras)
        assert plain != pixels(made) == pixels(tagged.generate(f"a kite{tag}", **TINY))
    assert pixels(pipe.generate("a kite", **TINY)) == plain

    record = json.loads(made[0].info["sdrt"])["arguments"]
    assert (record["prompt"], record["lora_model_dir"]) == ("a kite<lora:my ink:0.5>", tmp_path.name)


def test_a_record_admits_what_it_cannot_hold(pipe, tmp_path):
    sdrt.save(pipe.generate(steps=1, latents=drawer(0)(4, 2, 2))[0], tmp_path / "a.png")
    assert "made in Python with ['latents']" in run_cli("inspect", tmp_path / "a.png")[2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prompt": []}, "prompt has 0 items"),
        ({"prompt": ["a", "b", "c"], "negative_prompt": ["a", "b"]}, "one for each prompt"),
        ({"prompt": ["a", 1]}, "must be a string"),
        ({"latents": np.zeros((4, 3, 3))}, r"16x16 has the shape \(4, 2, 2\)"),
        ({"latents": np.zeros((2, 4, 2, 2)), "batch_count": 3}, "2 items, for 3 pictures"),
        ({"latents": np.full((4, 2, 2), np.nan)}, "not finite"),
        ({"latents": "noise"}, "NumPy array"),
        ({"prompt_embeds": np.zeros((77, 5))}, "takes prompt_embeds of width .* got prompt_embeds of width 5"),
        ({"init_img": np.zeros((3, 16, 16))}, r"\(height, width, 3\)"),
        ({"init_img": np.full((16, 16, 3), 200.0)}, "from 0 to 1"),
        ({"output_type": "pt"}, "one of pil, np, latent"),
        ({"callback": lambda *_: np.zeros(3)}, "callback must return"),
        ({"callback": 1}, "must be a function"),
        ({"callback_on_step_end": print}, "Write callback"),
        ({"num_images_per_prompt": 2}, "Write batch_count"),
        ({"loras": "absent.safetensors"}, "no LoRA file absent"),
        ({"loras": {FOLDER / "ink.safetensors": "much"}}, "strength must be"),
    ],
)
def test_a_bad_argument_is_named(arguments, words, pipe):
    with pytest.raises(sdrt.SdrtError, match=words):
        pipe.generate(**TINY | arguments)


def test_other_mistakes(pipe):
    with pytest.raises(sdrt.SettingError, match="not both"):
        pipe.generate("a boat", prompt_embeds=pipe.encode_prompt("a kite"), **TINY)
    with pytest.raises(sdrt.SettingError, match="step to step"):
        pipe.encode_prompt("a [red:blue:0.5] kite")
    with pytest.raises(sdrt.SettingError, match="have 4 channels"):
        pipe.decode(np.zeros((16, 2, 2)))
    with pytest.raises(sdrt.SdrtError, match="while it samples"):
        pipe.generate(**TINY, callback=lambda *_: pipe.generate(**TINY))


def test_a_call_that_was_not_rehearsed_is_planned_when_it_comes(rpc):
    pipe = sdrt.load(model_file("sd1"), {"vae": rpc, "te": "cpu", "diffusion": "cpu"}, type="f32")
    pipe.generate(**TINY)
    decode = lambda: pipe.loaded.model.decode(np.zeros((1, 4, 3, 3), np.float32))
    with pytest.raises(UnrehearsedCallWarning):  # in the tests alone
        decode()
    with pytest.warns(UnrehearsedCallWarning):
        assert decode().shape == (1, 3, 24, 24)

    pipe.loaded.planner.budget.max_vram_bytes = 1
    with pytest.warns(UnrehearsedCallWarning), pytest.raises(sdrt.OutOfMemoryError, match="VAE decoder"):
        pipe.loaded.model.decode(np.zeros((1, 4, 4, 4), np.float32))
