"""What T5 and Qwen read of a prompt."""

import functools
import json

import flow_miniatures as mini
import numpy as np
import pytest
import torch
from helpers import psnr, run_cli
from PIL import Image
from release_pictures import model_file

import sdrt
from sdrt.families import moss
from sdrt.text.emphasis import Span, parse_emphasis
from sdrt.text.subwords import SubwordTokenizer
from sdrt.weights.vocabularies import read_vocabulary

CLOSE = 42
PROSE = [
    "a still (aspect ratio 16:9)",
    "(1:1) (a 3:2) (2.39:1) (golden ratio 1:1.618) (scale 100:1) (at 10:30) (John 3:16)",
    'a sign that reads "COFFEE BREAK"',
    json.dumps({"subjects": [{"colours": ["red", "a:b:0.5"], "box": [0, 1]}], "path": 'C:\\new "(x)"'}),
    "a menu [Home|About] at [12:30] and [cat:dog:0.5]",
    "(height: 1.8) (count:7) (cold:-1) (:1.2) ((so)) :( (open",
    "¯\\_(ツ)_/¯ <svg:rect> <https://example.com:80> I <3 you",
]


@pytest.mark.parametrize("prompt", PROSE)
def test_prose_is_read_as_typed(prompt):
    assert parse_emphasis([prompt], "prose") == [Span(prompt)]


@pytest.mark.parametrize(
    ("prompt", "spans"),
    [
        ("a (red:1.3) kite (big)", [("a ", 1), ("red", 1.3), (" kite (big)", 1)]),
        ("(a (16:9) still:.5)", [("a (16:9) still", 0.5)]),
        ("((red:2) kite:0.25)", [("red", 0.5), (" kite", 0.25)]),
        ("(Boeing 747:1.5)(R2D2:2)", [("Boeing 747", 1.5), ("R2D2", 2)]),
        (r"\(red:1.3\) \[x\]", [("(red:1.3) [x]", 1)]),
    ],
)
def test_an_explicit_weight_counts_in_prose(prompt, spans):
    assert parse_emphasis([prompt], "prose") == spans
    assert parse_emphasis([prompt], "literal") == [Span(prompt)]


@pytest.fixture
def qwen(flow):
    return SubwordTokenizer(read_vocabulary(flow("z-image").folder / "tokenizer"), "qwen3")


@pytest.mark.parametrize(
    ("prompt", "plain"),
    [
        ("a (cat:1.0)", "a cat"),
        ("a (b (c))", "a b c"),
        (r"\(x\)", "(x)"),
        ("(open", "open"),
        ("shut)", "shut)"),
        ("(x:abc)", "x:abc"),
        ("a BREAK b", "a b"),
        ("(a) BREAK BREAK (b)", "a b"),
        ("(a) (b) {}", "a b {}"),
    ],
)
def test_a1111s_brackets_never_change_the_tokens(prompt, plain, qwen):
    tokens = qwen.encode(parse_emphasis([prompt], "a1111"), moss.TEMPLATE)
    assert tokens.ids == mini.qwen_tokenizer()(moss.TEMPLATE.replace("{}", plain)).input_ids
    assert len(tokens.weights) == len(tokens.ids)


def test_weights_fall_on_their_tokens(qwen):
    tokens = qwen.encode(parse_emphasis([" the (is:1.5) [of] "], "a1111"), "<|im_start|>{}\n", strip=True)
    words = [mini.qwen_tokenizer().decode([i]) for i in tokens.ids]
    assert dict(zip(words, tokens.weights, strict=True)) == pytest.approx(
        {"<|im_start|>": 1, "the": 1, " is": 1.5, " of": 1 / 1.1, "\n": 1}
    )


@functools.cache
def loaded(name):
    return sdrt.load(model_file(name), "cpu")


def pixels(name, prompt, **settings):
    return np.asarray(loaded(name).generate(prompt, width=16, height=16, steps=1, cfg_scale=1, **settings)[0])


@pytest.mark.parametrize("family", ["moss-image", "flux1", "flux2-klein"])
def test_a_weight_has_an_effect_unless_it_is_one(family, flow):
    pipeline = sdrt.load(flow(family).folder, "cpu")
    prompts = ["a red kite", "a (red:1.0) kite", "a (red:1.5) kite"]
    plain, one, more = (pipeline.generate(x, width=16, height=16, steps=1)[0].tobytes() for x in prompts)
    assert plain == one != more


def test_z_image_reads_a_weight_as_text_and_says_so(caplog):
    prompt = "a (red:1.5) kite"
    assert np.array_equal(pixels("z-image", prompt), pixels("z-image", prompt, prompt_syntax="literal"))
    assert "no effect on this model" in caplog.text


@pytest.mark.parametrize("family", ["flux1", "z-image"])
def test_prose_gives_the_oracles_picture(family, flow):
    model = flow(family)
    prompt = 'a still (aspect ratio 16:9) of "COFFEE BREAK" [a|b] {"a": [1]}'
    want = mini.picture(family, model.pipeline, prompt, num_inference_steps=1)
    assert psnr(model.ours(prompt, steps=1), want) > CLOSE + 10
    assert psnr(model.ours(prompt, steps=1, prompt_syntax="a1111"), want) < CLOSE


def test_the_command_line_chooses_a_syntax_and_the_picture_records_it(tmp_path):
    flags = ["-m", model_file("sd1"), "-W", 16, "-H", 16, "--steps", 1, "--cfg-scale", 1, "-o", tmp_path / "a.png"]
    assert run_cli("generate", *flags, "-p", "a (kite:2) [a|b]", "--prompt-syntax", "literal")[0] == 0
    assert np.array_equal(Image.open(tmp_path / "a.png"), pixels("sd1", r"a \(kite:2\) \[a|b\]"))
    assert "--prompt-syntax literal" in run_cli("inspect", tmp_path / "a.png")[1]


@pytest.mark.slow
def test_flux_reads_all_of_a_long_prompt(flow):
    model = flow("flux1")
    prompt = "a " * 958 + "red"
    ids = mini.t5_tokenizer()(prompt, return_tensors="pt").input_ids
    assert ids.shape == (1, 960)
    with torch.no_grad():
        states = model.pipeline.text_encoder_2(ids)[0]
        pooled = model.pipeline.encode_prompt(prompt, None)[1]
    options = {"prompt_embeds": states, "pooled_prompt_embeds": pooled, "num_inference_steps": 1}
    want = mini.picture("flux1", model.pipeline, None, **options)
    whole = psnr(model.ours(prompt, steps=1), want)
    assert whole > CLOSE + 20
    assert psnr(model.ours("a " * 958 + "the", steps=1), want) < whole - 5


@pytest.mark.parametrize("name", ["flux1-dev", "flux2-klein", "z-image"])
def test_words_past_512_tokens_count(name):
    start = "a " * 520
    assert not np.array_equal(pixels(name, start + "red kite " * 9), pixels(name, start + "old boat " * 9))


@pytest.mark.parametrize(("name", "limit"), [("flux1-dev", "2,048"), ("z-image", "2,048"), ("moss-image", "4,096")])
def test_too_many_tokens_are_refused_with_their_count(name, limit):
    with pytest.raises(sdrt.SettingError, match=rf"has \d+,\d\d\d tokens.* up to {limit}"):
        pixels(name, "a " * 4100)
