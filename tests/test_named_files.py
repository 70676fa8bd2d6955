"""Finding the LoRAs and embeddings that a prompt names."""

import os
import shutil

import pytest
from helpers import drawer
from release_pictures import model_file
from safetensors.numpy import save_file

import sdrt
from sdrt.graph.weight import gathered
from sdrt.text.emphasis import Span
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.named_files import lora_folder

INK = model_file("sd1").with_name("ink.safetensors")
draw = drawer("named files")


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def save(path, **tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)


def pixels(pipeline, prompt):
    return pipeline.generate(prompt, width=16, height=16, steps=1, cfg_scale=1)[0].tobytes()


@pytest.fixture
def loras(tmp_path):
    inside = ["top.pt", "top.safetensors", "a/top.pt", "a/b/ink (v2).sft", "a/twin.pt", "c/twin.pt", "v1.5.pt", "x.txt"]
    touch(tmp_path / "loras", *inside, ".trash/old.pt", "a/._twin.pt", "e\u0301té.pt")
    touch(tmp_path, "other.safetensors", "elsewhere/linked.pt")
    (tmp_path / "loras/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "loras/c/linked.pt").symlink_to(tmp_path / "elsewhere/linked.pt")
    (tmp_path / "loras/a/loop").symlink_to(tmp_path / "loras")
    (tmp_path / "loras/broken.pt").symlink_to(tmp_path / "gone")
    return lora_folder(tmp_path / "loras")


def test_a_lora_is_found_by_its_place_or_its_stem(loras, tmp_path):
    for name, place in {
        "top": "loras/top.safetensors",
        "top.pt": "loras/top.pt",
        "a\\top": "loras/a/top.pt",
        "INK (v2)": "loras/a/b/ink (v2).sft",
        "ink (v2).sft": "loras/a/b/ink (v2).sft",
        "v1.5": "loras/v1.5.pt",
        "été": "loras/e\u0301té.pt",
        "linked": "elsewhere/linked.pt",
    }.items():
        assert loras.find(name).path.samefile(tmp_path / place)
    with pytest.raises(sdrt.ModelError, match="more than one LoRA is called 'twin': 'a/twin', 'c/twin'"):
        loras.find("twin")


def test_a_prompt_names_only_what_is_inside_the_folder(loras, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    outside = ["../other", "..\\other", "a/../../other", "link/../other", "~/other", f"{tmp_path}/other.safetensors"]
    for name in [*outside, f"{tmp_path}/loras/top", ".trash/old", "old", "x.txt", "broken", "a", "..", "\0", "n" * 999]:
        with pytest.raises(sdrt.ModelError, match="there is no LoRA"):
            loras.find(name)
    shutil.copy(INK, tmp_path / "other.safetensors")
    with pytest.raises(sdrt.ModelError, match="only what is inside"):
        pixels(sdrt.load(model_file("sd1"), "cpu", lora_model_dir=tmp_path / "loras"), "<lora:../other:1>")


def test_a_folder_is_listed_once_until_it_changes(tmp_path, monkeypatch):
    touch(tmp_path, *(f"styles/{i}.safetensors" for i in range(200)))
    listed = []
    scandir = os.scandir
    pipeline = sdrt.load(model_file("sd1"), "cpu", lora_model_dir=tmp_path)
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    check = pipeline.checker()
    shutil.copy(INK, tmp_path / "styles/7.safetensors")
    for _ in range(100):
        assert check({"prompt": "<lora:7:1>"}).files == [tmp_path / "styles/7.safetensors"]
        with pytest.raises(sdrt.ModelError, match="no LoRA 'new'"):
            check({"prompt": "<lora:new:1>"})
    assert len(listed) == 2
    shutil.copy(INK, tmp_path / "styles/new.safetensors")
    assert check({"prompt": "<lora:new:1>"}).files == [tmp_path / "styles/new.safetensors"]


def test_a_pipeline_sees_files_that_are_added_or_retrained(tmp_path):
    (tmp_path / "embeddings").mkdir()
    pipeline = sdrt.load(model_file("sd1"), "cpu", lora_model_dir=tmp_path, embd_dir=tmp_path / "embeddings")
    width = pipeline.loaded.model.encoders[0].width
    factors = {name: x.numpy().copy() for name, x in sdrt.load_weights(INK).items()}
    seen = {pixels(pipeline, "a toy")}
    for scale in (1, -1):
        save(tmp_path / "embeddings/toy.safetensors", emb_params=draw(2, width))
        seen.add(pixels(pipeline, "a toy"))
        save(tmp_path / "ink.safetensors", **{name: x * scale if "up" in name else x for name, x in factors.items()})
        os.utime(tmp_path / "ink.safetensors", (0, 0))  # as a copy that keeps its time
        seen.add(pixels(pipeline, "<lora:ink:1>"))
    assert len(seen) == 5


@pytest.mark.parametrize("content", [b"", b"<html>", INK.read_bytes()[:-9]], ids=["empty", "page", "cut"])
def test_errors_name_a_file_and_not_its_path(content, tmp_path):
    touch(tmp_path, "sub/bad.safetensors")
    (tmp_path / "sub/bad.safetensors").write_bytes(content)
    pipeline = sdrt.load(model_file("sd1"), "cpu", lora_model_dir=tmp_path, embd_dir=tmp_path)
    pixels(pipeline, "a kite")
    for prompt in ("<lora:bad>", "bad", "<lora:bad2>", "embedding:bad2"):
        with pytest.raises(sdrt.ModelError, match="bad") as raised:
            pixels(pipeline, prompt)
        assert tmp_path.name not in str(raised.value)


@pytest.fixture
def embeddings(tmp_path):
    for name in ("ink", "styles/ink (v2)", "a/twin", "b/twin", "1"):
        save(tmp_path / f"{name}.safetensors", emb_params=draw(1, 8))
    for name in ("learned_embeds", "learned_embeds-steps-500"):
        save(tmp_path / f"run/{name}.safetensors", **{"<cat-toy>": draw(1, 8)})
    return Embeddings(tmp_path)


@pytest.mark.parametrize(
    ("prompt", "marked"),
    [
        ("a INK, inky pink emb_params", "a {ink}, inky pink emb_params"),
        (r"(ink (v2):1.2) ink \(v2\)", "({styles/ink (v2)}:1.2) {styles/ink (v2)}"),
        ("embedding:ink.safetensors. (Embedding:a/twin:1)", "{ink}. ({a/twin}:1)"),
        ("embedding:b\\twin.", "{b/twin}."),
        ("a <cat-toy>", "a {run/learned_embeds}"),
        ("(word embedding:1.2) an embedding: ink", "(word embedding:1.2) an embedding: {ink}"),
    ],
)
def test_embeddings_in_a_prompt(prompt, marked, embeddings):
    pieces = embeddings.split(prompt)
    assert "".join(x if isinstance(x, str) else f"{{{x.sources[0].file.name}}}" for x in pieces) == marked


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("a embedding:missing, b", "no embedding 'missing'"),
        ("embedding:ink-v3", "no embedding 'ink-v3'"),
        ("embedding:../ink", "only what is inside"),
        ("a twin", "'a/twin', 'b/twin'"),
    ],
)
def test_a_missing_or_ambiguous_embedding_is_refused(prompt, words, embeddings):
    with pytest.raises(sdrt.ModelError, match=words):
        embeddings.split(prompt)
    with pytest.raises(sdrt.ModelError, match="--embd-dir"):
        Embeddings(None).split("embedding:ink")


def vectors_of(pipeline, words):
    """For each text encoder, the rows of its own table for these words."""
    found = {}
    for encoder in pipeline.loaded.model.encoders:
        if encoder.name.startswith("clip"):
            part = "text_encoder" if encoder.name == "clip_l" else "text_encoder_2"
            table = pipeline.loaded.model.networks[part].embeddings["token_embedding"].weight
            found[encoder.name] = gathered(table, encoder.tokenizer.encode(words))
        else:
            ids = encoder.tokenizer.encode([Span(words)]).ids
            found[encoder.name] = gathered(encoder.network.embed_tokens.weight, ids)
    return found


def test_a_token_that_diffusers_saved_for_sdxl_in_two_files(sd, tmp_path):
    pipeline = sdrt.load(sd("sdxl").folder, "cpu", embd_dir=tmp_path)
    for suffix, vectors in zip(["", "_2"], vectors_of(pipeline, "red kite").values(), strict=True):
        save(tmp_path / f"learned_embeds{suffix}.safetensors", **{"<toy>": vectors})
    assert pixels(pipeline, "a (<toy>:1.5) here") == pixels(pipeline, "a (red kite:1.5) here")


@pytest.mark.parametrize("name", ["flux1-dev", "z-image"])
def test_an_embedding_reaches_t5_and_qwen(name, tmp_path):
    pipeline = sdrt.load(model_file(name), "cpu", embd_dir=tmp_path)
    vectors = {key.replace("t5xxl", "t5"): x for key, x in vectors_of(pipeline, "red kite").items()}
    plain = pixels(pipeline, "toy (v2) here")
    save(tmp_path / "toy (v2).safetensors", **vectors)
    assert pixels(pipeline, "toy (v2) here") == pixels(pipeline, "red kite here") != plain
    save(tmp_path / "xl.safetensors", **vectors, clip_g=draw(2, 24))
    with pytest.raises(sdrt.ModelError, match="'xl' is not an embedding for this model"):
        pixels(pipeline, "xl")
