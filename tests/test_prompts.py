"""Tokens, emphasis, long prompts and learned words."""

import copy
import os
import subprocess
import sys

import pytest
import sd_miniatures as mini
import torch
from helpers import psnr
from PIL import Image
from safetensors.torch import save_file
from test_sd import CLOSE, ours

import sdrt
from sdrt.text.clip_tokenizer import ClipTokenizer, standard_vocabulary
from sdrt.text.emphasis import Span, parse_emphasis

UNICODE = "crème brûlée, 猫, 🦊"


def rows_of(prompt):
    return ClipTokenizer(standard_vocabulary()).rows(parse_emphasis([prompt], "a1111"), 77)


def test_the_bundled_vocabulary_is_clips():
    assert len(standard_vocabulary()["vocab"]) == 49408
    assert rows_of("A photo of a cat").ids[0, :8].tolist() == [49406, 320, 1125, 539, 320, 2368, 49407, 49407]


@pytest.mark.parametrize("merge", ["a", "a b c", "a 猫", "<|startoftext|> <|startoftext|>"])
def test_merges_that_do_not_fit_the_vocabulary(merge):
    with pytest.raises(sdrt.ModelError, match="merges do not fit"):
        ClipTokenizer(standard_vocabulary() | {"merges": [merge]})


@pytest.mark.parametrize("pad", ["<|endoftext|>", "!"])
def test_ids_equal_the_references(pad):
    tokenizer = ClipTokenizer(standard_vocabulary() | {"pad_token": pad})
    texts = [
        "",
        UNICODE,
        "cre\u0300me",
        "It's 2024!! They'LL pay $3.50",
        " a\tb\n\nc\u00a0d ",
        "İß ΟΔΟΣ",
        "👩‍👩‍👧 مرحبا",
        "a <|endoftext|> b",
    ]
    for text in texts:
        want = mini.tokenizer(pad)([text], padding="max_length").input_ids
        assert tokenizer.rows([Span(text)], 77).ids.tolist() == want


@pytest.mark.parametrize(
    ("prompt", "spans"),
    [
        ("a (cat:1.0)", [("a cat", 1)]),
        ("a (b (c)) [d]", [("a ", 1), ("b ", 1.1), ("c", 1.21), (" ", 1), ("d", 1 / 1.1)]),
        ("(a:1.5) (b: -.5 )", [("a", 1.5), (" ", 1), ("b", -0.5)]),
        (r"\(x\) \\ \n", [(r"(x) \ \n", 1)]),
        ("(open", [("open", 1.1)]),
        ("shut) :2) ]", [("shut) :2) ]", 1)]),
        ("(x:abc)", [("x:abc", 1.1)]),
        ("a BREAK b BREAKS", [("a ", 1), (None, 1), (" b BREAKS", 1)]),
    ],
)
def test_emphasis(prompt, spans):
    def rounded(spans):
        return [(text, round(weight, 6)) for text, weight in spans]

    assert rounded(parse_emphasis([prompt], "a1111")) == rounded(spans)


@pytest.mark.parametrize(
    ("prompt", "lengths"),
    [("cat " * 75, [75]), ("cat " * 76, [75, 1]), ("cat " * 200, [75, 75, 50]), ("a BREAK b c", [1, 2])],
)
def test_rows(prompt, lengths):
    assert (rows_of(prompt).ids < 49406).sum(1).tolist() == lengths


def encoded(pipeline, text):
    return pipeline.encode_prompt(text, "cpu", 1, False)[0].detach()


def test_weights_scale_the_states_and_keep_their_mean(sd):
    pipeline = sd("sd1").pipeline
    states = encoded(pipeline, "a red kite")
    weighted = states * torch.tensor([1, 1, 3] + [1] * 74)[:, None]
    want = mini.picture(pipeline, None, prompt_embeds=weighted * states.mean() / weighted.mean())
    assert psnr(ours(sd("sd1").folder, "a (red:3) kite"), want) > CLOSE
    assert psnr(ours(sd("sd1").folder, "a red kite"), want) < CLOSE


def test_a_long_prompt_is_encoded_row_by_row(sd):
    pipeline = sd("sd1").pipeline
    words = ["cat " * 75, "red kite " * 20]
    states = torch.cat([encoded(pipeline, row) for row in words], 1)
    empty = encoded(pipeline, "")
    # Two empty rows are attended to just as one is.
    want = mini.picture(pipeline, None, None, prompt_embeds=states, negative_prompt_embeds=torch.cat([empty] * 2, 1))
    assert psnr(ours(sd("sd1").folder, "".join(words), negative_prompt=""), want) > CLOSE
    want = mini.picture(pipeline, None, None, prompt_embeds=torch.cat([empty] * 2, 1), negative_prompt_embeds=states)
    assert psnr(ours(sd("sd1").folder, "", negative_prompt="".join(words)), want) > CLOSE


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
@pytest.mark.parametrize("count", [75, 76, 200])
def test_the_last_word_counts(count, family, sd):
    pipeline = sdrt.load(sd(family).folder, "cpu")
    start = "cat " * (count - 1)
    small = {"width": 16, "height": 16, "steps": 1}
    for role, other in (("prompt", "negative_prompt"), ("negative_prompt", "prompt")):
        first, second = (pipeline.generate(**{role: start + end, other: ""}, **small)[0] for end in ("red", "boat"))
        assert first.tobytes() != second.tobytes()


def test_unicode_survives_a_c_locale(sd, tmp_path):
    flags = ["-m", sd("sd1").folder, "-p", UNICODE, "--steps", "1", "--device", "cpu"]
    command = [sys.executable, "-m", "sdrt", "generate", *flags]
    subprocess.run([*command, "-o", tmp_path / "é.png"], check=True, env={**os.environ, "LC_ALL": "C"})
    picture = Image.open(tmp_path / "é.png")
    assert picture.info["parameters"].startswith(UNICODE + "\n")
    assert picture.tobytes() == sdrt.load(sd("sd1").folder, "cpu").generate(UNICODE, steps=1)[0].tobytes()


@pytest.mark.parametrize("form", ["safetensors", "pt"])
def test_textual_inversion(form, sd, tmp_path):
    vectors = torch.randn(3, 32, generator=mini.seeded())
    pipeline = copy.deepcopy(sd("sd1").pipeline)
    if form == "pt":
        torch.save(
            {"string_to_token": {"*": torch.tensor(265)}, "string_to_param": {"*": torch.nn.Parameter(vectors)}},
            tmp_path / "My_Cat.pt",
        )
    else:
        save_file({"emb_params": vectors}, tmp_path / "My_Cat.safetensors")
    pipeline.load_textual_inversion({"my_cat": vectors})
    want = mini.picture(pipeline, "a my_cat here")
    assert psnr(ours(sdrt.load(sd("sd1").folder, "cpu", embd_dir=tmp_path), "a my_cat here"), want) > CLOSE
    assert psnr(ours(sd("sd1").folder, "a my_cat here"), want) < CLOSE
    with pytest.raises(sdrt.ModelError, match="clip_g needs vectors of width 128"):
        ours(sdrt.load(sd("sdxl").folder, "cpu", embd_dir=tmp_path), "embedding:my_cat")


def test_an_sdxl_embedding_reaches_both_encoders(sd, tmp_path):
    pipeline = sd("sdxl").pipeline
    ids = mini.tokenizer()("red kite", add_special_tokens=False).input_ids
    tables = [x.get_input_embeddings().weight.detach()[ids] for x in (pipeline.text_encoder, pipeline.text_encoder_2)]
    save_file(dict(zip(("clip_l", "clip_g"), tables, strict=True)), tmp_path / "toy.safetensors")
    model = sdrt.load(sd("sdxl").folder, "cpu", embd_dir=tmp_path)
    assert psnr(ours(model, mini.PROMPT.replace("red kite", "toy")), sd("sdxl").reference()) > CLOSE
