"""Tags, schedules and alternation, and the limits on what a prompt may hold."""

import time
import timeit

import numpy as np
import pytest
import sd_miniatures as mini
import torch
from helpers import drawer, psnr
from release_pictures import model_file
from test_sd import CLOSE, ours

import sdrt
from sdrt.declarations.limits import MAX_PROMPT
from sdrt.encoders.clip import ClipEncoder, weigh_row
from sdrt.text.emphasis import parse_emphasis
from sdrt.text.scheduling import parse_schedule
from sdrt.text.tags import split_lora_tags
from sdrt.weights.embeddings import Embeddings


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("[cat:dog:0.5]", "cat,cat,dog,dog"),
        ("a[b: 3 ]", "a,a,a,ab"),
        ("a[b::.25]", "ab,a,a,a"),
        ("[a:b:0][c:d:1.0][e:f:99]", "bce,bce,bce,bce"),
        ("[a:[b:c:2]:1]", "a,b,c,c"),
        ("[(a:2):3]", ",,,(a:2)"),
        ("[cat|dog]", "cat,dog,cat,dog"),
        ("[fe||]male", "female,male,male,female"),
        ("([a|(b:1.1)]:1.2)", "(a:1.2),((b:1.1):1.2),(a:1.2),((b:1.1):1.2)"),
        ("((a][:b [d:3]", "((a][:b ,((a][:b ,((a][:b ,((a][:b d"),
    ],
)
def test_the_text_of_each_step(prompt, texts):
    schedule = parse_schedule([prompt], 4)
    assert [schedule.variants[i][0] for i in schedule.by_step] == texts.split(",")
    assert len(schedule.variants) == len(set(texts.split(",")))


@pytest.mark.parametrize("prompt", ["[a]", "[a:b]", "[a:b:c:1]", r"\[a:b:1\]", "a|b", "[a|b", "(a|b)", "(a:1)", "[a:]"])
def test_other_brackets_are_left_alone(prompt):
    assert parse_schedule([prompt], 4).variants == [(prompt,)]


def test_a_schedule_gives_the_picture_of_switching_the_conditioning(sd):
    pipeline = sd("sd1").pipeline
    pairs = [("a red kite", "blur"), ("a red kite", "fog"), ("an old boat", "blur"), ("an old boat", "fog")]
    with torch.no_grad():
        states = [torch.cat(pipeline.encode_prompt(text, "cpu", 1, True, negative)[::-1]) for text, negative in pairs]

    def switch(_pipeline, step, _timestep, _tensors):
        return {"prompt_embeds": states[min(step + 1, 3)]}

    want = mini.picture(pipeline, *pairs[0], num_inference_steps=4, callback_on_step_end=switch)
    model = sdrt.load(sd("sd1").folder, "cpu")
    assert psnr(ours(model, "[a red kite:an old boat:0.5]", negative_prompt="[blur|fog]", steps=4), want) > CLOSE
    assert psnr(ours(model, "[a red kite:an old boat:0.25]", negative_prompt="[blur|fog]", steps=4), want) < CLOSE


@pytest.mark.parametrize("name", ["sdxl", "z-image"])
def test_each_picture_starts_its_schedule_afresh(name):
    pipeline = sdrt.load(model_file(name), "cpu")
    settings = {"width": 16, "height": 16, "steps": 2, "prompt_syntax": "a1111", "sampling_method": "heun"}
    prompt = f"[a red kite:{'boat ' * 80}:1]"
    second = pipeline.generate(prompt, seed=1, batch_count=2, **settings)[1]
    assert psnr(second, pipeline.generate(prompt, seed=2, **settings)[0]) > 50
    assert second.tobytes() != pipeline.generate("a red kite", seed=2, **settings)[0].tobytes()


def test_the_memory_plan_sees_every_prompt_of_a_schedule():
    pipeline = sdrt.load(model_file("sd1"), "cpu")

    def need(prompt):
        return [part.peak_bytes for part in pipeline.plan(prompt, width=16, height=16, cfg_scale=1).parts]

    long = "boat " * 700
    assert all(np.greater_equal(need(f"[kite:{long}:0.9]"), need(long)))
    assert any(np.greater(need(long), need("kite")))


@pytest.mark.parametrize(
    ("prompt", "strengths"),
    [
        ("<LORA:x:1>", (1, 1)),
        ("< Lyco : x >", (1, 1)),
        ("<lora:x:0.7:0.5>", (0.7, 0.5)),
        ("<lora:x:unet=0.5>", (1, 0.5)),
        ("<lora:x:unet=2:te=0>", (0, 2)),
        ("<lora:x:0.5><lora:x:0:1>", (0.5, 1.5)),
    ],
)
def test_lora_tags(prompt, strengths):
    assert split_lora_tags(f"a {prompt}b") == ("a b", {"x": strengths})


@pytest.mark.parametrize("syntax", ["a1111", "prose"])
@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("<hypernet:x:1>", "no tag like"),
        ("<lroa:x:1>", "no tag like"),
        ("a <lora:x:1", "not closed"),
        ("<lora:x:1 <lora:y:1>", "not closed"),
        *(
            (f"<lora:{x}>", "needs a name")
            for x in ["", ":1", "x:", "x:nan", "x:1e9", "x:1:1:8", "x:1:lbw=IN", "x:1:te=2"]
        ),
    ],
)
def test_a_bad_tag_is_refused(prompt, words, syntax):
    with pytest.raises(sdrt.SettingError, match=words):
        split_lora_tags(prompt, syntax)


def test_markup_in_prose_is_no_tag():
    prompt = "<svg:rect> <https://example.com:80> <time:12:30> I <3: you> <cat-toy>"
    assert split_lora_tags(prompt, "prose") == (prompt, {})


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("(" * 2000 + "a" * 2000, "more than 64 deep"),
        ("[" * 65, "more than 64 deep"),
        (f"(a:{'9' * 400})", "beyond 1000"),
        ("[a|b][a|b|c][a|b|c|d|e|f|g]", "more than 32 ways"),
        ("a BREAK " * 300, "300 runs of 75 tokens"),
    ],
    ids=["round", "square", "weight", "variants", "rows"],
)
def test_limits(prompt, words):
    with pytest.raises(sdrt.SettingError, match=words):
        sdrt.load(model_file("sd1"), "cpu").generate(prompt, steps=50)


@pytest.mark.parametrize(
    ("start", "unit"),
    [("(" * 63, "(a) "), ("(a:", "1"), ("[a:", " "), ("<lora:x", " "), ("", "<a"), ("", "(a)BREAK "), ("", "[a|b]")],
)
def test_parsing_is_linear(start, unit):
    def parse(prompt):
        split_lora_tags(prompt + ">", "a1111")
        parse_schedule([prompt], 20)
        Embeddings(None).split(prompt)
        parse_emphasis([prompt], "prose")
        parse_emphasis([prompt], "a1111")

    def seconds(length):  # of this thread alone, and without garbage collection
        return timeit.timeit(lambda: parse(start + unit * (length // len(unit))), timer=time.thread_time, number=1)

    assert seconds(MAX_PROMPT // 4) < 50 * seconds(MAX_PROMPT // 64) + 0.05  # 16 times if linear, 256 if quadratic


@pytest.mark.parametrize("mean", [0, 1e-7, -1e-5, 1e-4, -1e-4, 1e-3, 0.1])
def test_a_small_weight_makes_a_small_change_whatever_the_mean(mean):
    states = drawer("states")(77, 64)
    states += mean - states.mean()
    for position in range(77):
        weights = np.ones(77, np.float32)
        weights[position] = 1.1
        change = np.linalg.norm(weigh_row(states, weights) - states)
        assert 0 < change < 0.21 * np.linalg.norm(states[position])


def test_a_last_layer_that_is_not_finite_suggests_clip_skip_2():
    pipeline = sdrt.load(model_file("sdxl"), "cpu")
    [encoder] = (x for x in pipeline.loaded.model.encoders if isinstance(x, ClipEncoder) and x.name == "clip_l")
    layer = pipeline.loaded.model.networks["text_encoder"].encoder["layers"][-1].mlp["fc2"]
    layer.bias = sdrt.Weight(np.full(encoder.width, np.nan, np.float32))
    pipeline.generate("a", width=16, height=16, steps=1)
    with pytest.raises(sdrt.ModelError, match="--clip-skip 2"):
        pipeline.generate("a", width=16, height=16, steps=1, clip_skip=1)
