"""T5 and the causal language models against transformers, and their tokenizers and prompts."""

import functools
import json
from pathlib import Path

import flow_files as files
import flow_miniatures as mini
import gguf
import huggingface_hub
import numpy as np
import oracles
import pytest
import torch
import transformers
from helpers import error, kernels_of

import sdrt
from sdrt.encoders.llm_files import llm_part
from sdrt.encoders.t5 import t5_part
from sdrt.families import moss
from sdrt.graph.weight import gathered
from sdrt.nets.decoder import Decoder
from sdrt.nets.t5 import T5
from sdrt.text.emphasis import Span
from sdrt.text.subwords import SubwordTokenizer
from sdrt.weights.locate import open_checkpoint
from sdrt.weights.retype import retyped, storage_type
from sdrt.weights.vocabularies import embedded_vocabulary, read_vocabulary

TEXT = "A crème brûlée, 猫 and 🦊 — isn't ﬁne?  12345\n\nनमस्ते " + "Far down the road a small red kite is flying. " * 14


def part_at(path, flow):
    return open_checkpoint(flow("z-image").folder, {"llm": path}).replacements["llm"]


def states(kind, part, ids, device="cpu", **options):
    part = (t5_part if kind is T5 else llm_part)(part)
    network = kind(part.config).load(part.tensors)
    rest = () if kind is T5 else (None, network.config.layers)
    return sdrt.jit(network, device, **options)(gathered(network.embed_tokens.weight, ids), *rest)


@functools.cache
def published(repository):
    wanted = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    [folder] = {Path(huggingface_hub.hf_hub_download(repository, name)).parent for name in wanted}
    kind = transformers.T5EncoderModel if "t5" in repository else transformers.AutoModel
    return folder, kind.from_pretrained(folder, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "repository"), [(T5, "google/flan-t5-small"), (Decoder, "HuggingFaceTB/SmolLM2-135M-Instruct")]
)
@torch.no_grad()
def test_published_weights(kind, repository, flow, tmp_path):
    folder, network, tokenizer = published(repository)
    ids = tokenizer(TEXT).input_ids
    want = network(torch.tensor([ids]))[0][0]
    assert len(ids) > 150  # past T5's last bucket
    assert error(states(kind, part_at(folder, flow), ids), want) < 1e-4
    assert (
        error(states(kind, part_at(files.llama_cpp_file(tmp_path / "m.gguf", network, tokenizer), flow), ids), want)
        < 1e-4
    )
    q8_0 = lambda name, x: gguf.GGMLQuantizationType.Q8_0 if x.ndim == 2 and "rel_b" not in name else None
    got = np.asarray(
        states(kind, part_at(files.llama_cpp_file(tmp_path / "m.gguf", network, tokenizer, q8_0), flow), ids)
    )
    assert np.linalg.norm(got - want.numpy()) / np.linalg.norm(want) < 0.1


def test_the_published_t5_tokenizer(flow, tmp_path):
    folder, network, tokenizer = published("google/flan-t5-small")
    header = part_at(files.llama_cpp_file(tmp_path / "m.gguf", network, tokenizer), flow).metadata
    for vocabulary in (read_vocabulary(folder), embedded_vocabulary(header)):
        ours = SubwordTokenizer(json.loads(json.dumps(vocabulary)), "t5")
        for text in (TEXT, "", " a <extra_id_3> b "):
            assert [*ours.encode([Span(text)]).ids, 1] == tokenizer(text).input_ids


def test_flux_fetches_a_missing_vocabulary_and_convert_keeps_it(flow, tmp_path, monkeypatch):
    denoiser, parts = files.single_files("flux1", flow("flux1").pipeline, tmp_path)
    state = flow("flux1").pipeline.text_encoder_2.state_dict()
    state |= dict.fromkeys(["shared.weight", "encoder.embed_tokens.weight"], torch.zeros(32128, 48))
    sdrt.convert(
        denoiser,
        tmp_path / "m.gguf",
        **parts | {"tokenizer": None, "t5xxl": files.save(tmp_path / "t5.safetensors", state)},
    )
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", None)
    assert len(sdrt.load(tmp_path / "m.gguf", "cpu").loaded.model.configs["tokenizer_2"]["pieces"]) == 32100


@pytest.mark.parametrize("family", ["moss-image", "z-image", "flux1"])
@pytest.mark.parametrize("where", ["cpu", "cuda"])
@torch.no_grad()
def test_miniatures(family, where, flow, request):
    device = request.getfixturevalue(where)
    name, ids = "text_encoder_2" if family == "flux1" else "text_encoder", list(range(5, 42))
    want = getattr(flow(family).pipeline, name)(torch.tensor([ids]))[0][0]
    part = part_at(flow(family).folder / name, flow)
    assert error(states(T5 if family == "flux1" else Decoder, part, ids, device), want) < 1e-4


def test_a_q8_0_language_model_gets_the_q8_0_patterns(flow, gpu):
    part = llm_part(part_at(flow("z-image").folder / "text_encoder", flow))
    network = Decoder(part.config).load({k: retyped(k, x, storage_type("q8_0")) for k, x in part.tensors.items()})
    arguments = gathered(network.embed_tokens.weight, [5, 9, 7]), None, 1
    jitted = sdrt.jit(network, gpu, precision="bf16")
    assert {"cuda.q8_triple.v1", "cuda.q8_gate_and_up.v1"} <= {*kernels_of(jitted.explain(*arguments))}
    assert error(jitted(*arguments), sdrt.jit(network, "cpu")(*arguments)) < 2e-2


@pytest.mark.slow
def test_the_known_token_ids_of_moss():
    vocab, merges = oracles.qwen_vocabulary("qwen3_6")
    added = {"<|endoftext|>": 248044, "<|im_start|>": 248045, "<|im_end|>": 248046, "<think>": 248068}
    tokenizer = SubwordTokenizer({"vocab": vocab, "merges": list(map(" ".join, merges)), "added": added}, "qwen3_5")
    encode = lambda text: tokenizer.encode([Span(text)], moss.TEMPLATE, strip=True).ids
    empty = [248045, 846, 198, 248046, 198, 248045, 74455, 198, 248068, 198]
    assert encode("") == empty
    assert encode(" A red apple on a wooden table\n") == [
        *empty[:3],
        32,
        2438,
        22544,
        383,
        264,
        21664,
        1898,
        *empty[3:],
    ]
    theirs = transformers.Qwen3_5Tokenizer(dict(vocab), merges)
    assert tokenizer.encode([Span(TEXT)]).ids == theirs(TEXT).input_ids


@pytest.fixture
def qwen(flow):
    return SubwordTokenizer(read_vocabulary(flow("z-image").folder / "tokenizer"), "qwen3")


def test_qwen_from_its_older_files(qwen, tmp_path):
    vocab, merges = oracles.qwen_vocabulary("qwen", 2000)
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    (tmp_path / "merges.txt").write_bytes("\r\n".join(["#version: 0.2", *map(" ".join, merges)]).encode())
    added = {qwen.id_of(token): {"content": token} for token in mini.SPECIAL}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    for tokenizer in (qwen, SubwordTokenizer(read_vocabulary(tmp_path), "qwen3")):
        ids = tokenizer.encode([Span(TEXT)], moss.TEMPLATE).ids
        assert ids == mini.qwen_tokenizer()(moss.TEMPLATE.format(TEXT)).input_ids
