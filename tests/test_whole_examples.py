"""The examples that run published models, against transformers. And the pages that teach graphs."""

import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import error
from llama_files import REPOSITORY, Llama, RandomLlama, write_smollm
from PIL import Image

import sdrt

ROOT = Path(__file__).parents[1]


def run_example(name, monkeypatch, *arguments):
    """Run it as a program, and return its variables."""
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.slow
def test_the_classifier_matches_transformers(monkeypatch, capsys):
    path = ROOT / "docs/demo.png"
    example = run_example("classify.py", monkeypatch, path)

    oracle = transformers.ResNetForImageClassification.from_pretrained(example["REPOSITORY"])
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(example["REPOSITORY"])
    with torch.no_grad():
        want = oracle(**processor(Image.open(path).convert("RGB"), return_tensors="pt")).logits.numpy()

    run = sdrt.jit(example["model"], "cpu")
    assert np.abs(np.asarray(run(example["pixels"])) - want).max() < 1e-3
    printed = [line.partition("%  ")[2] for line in capsys.readouterr().out.splitlines()]
    assert printed == [oracle.config.id2label[index] for index in np.argsort(-want[0])[:5]]


@pytest.mark.slow
def test_the_chat_matches_transformers(monkeypatch, capsys, tmp_path):
    questions = ["What is the capital of France? Answer in 1 sentence.", "And of Italy?"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(questions)))
    chat = run_example("chat.py", monkeypatch, write_smollm(tmp_path / "a.gguf"), "--temperature", 0)["chat"]

    oracle = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    tokenizer, text, replies = transformers.AutoTokenizer.from_pretrained(REPOSITORY), "", ""
    for question in questions:
        text += f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        ids = tokenizer(text, return_tensors="pt").input_ids
        whole = oracle.generate(ids, do_sample=False, max_new_tokens=200)
        reply = tokenizer.decode(whole[0, ids.shape[1] : -1])
        text, replies = f"{text}{reply}<|im_end|>\n", f"{replies}{reply}\n\n"
    assert capsys.readouterr().out == replies and "Rome" in replies
    with torch.no_grad():
        assert np.abs(chat.read([chat.end]) - oracle(whole).logits[0, -1].numpy()).max() < 1e-3


def test_a_card_decodes_with_the_q8_0_patterns(gpu):
    model = Llama(RandomLlama("q8_0", layers=1, width=512, words=64), 64, gpu)
    plan = sdrt.jit(model, gpu).explain(np.array([7]), np.int32(3))
    kernels = {step.kernel for step in plan.steps}
    assert kernels >= {f"cuda.{name}.v1" for name in ("q8_triple", "q8_gate_and_up", "cached_attention")}
    assert plan.splits == 1 and not plan.fallbacks


def test_a_card_decodes_as_the_cpu_does(cuda):
    weights = RandomLlama("q8_0", layers=4, width=2048, words=1000)
    run = sdrt.jit(Llama(weights, 128, cuda), cuda)
    exact = sdrt.jit(Llama(weights, 128, "cpu"), "cpu", precision="f32")
    for ids, position in [(range(40), 0), *(([7 * position], position) for position in range(40, 128))]:
        arguments = np.array(ids), np.int32(position)
        assert error(run(*arguments), exact(*arguments)) < 1e-4


@pytest.mark.slow
def test_the_transcript_matches_transformers(monkeypatch, capsys):
    example = run_example("transcribe.py", monkeypatch, ROOT / "tests/data/speech.wav")  # spoken by eSpeak NG
    assert "how are you today" in capsys.readouterr().out.lower()

    oracle = transformers.WhisperForConditionalGeneration.from_pretrained(example["REPOSITORY"])
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(example["REPOSITORY"])
    features = extractor(example["samples"], sampling_rate=16000, return_tensors="pt").input_features
    assert example["tokens"] == oracle.generate(features, task="transcribe")[0].tolist()

    ids = np.array([50258, 50259, 50359, 50363, *example["tokens"]])
    _, logits = example["model"].choose(ids[-1:], np.int32(len(ids) - 1), np.ones(example["WORDS"], bool))
    with torch.no_grad():
        want = oracle(features, decoder_input_ids=torch.tensor(ids[None])).logits[0, -1].numpy()
    assert np.abs(np.asarray(logits) - want).max() < 1e-3


def test_the_reference_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()
    assert page == (ROOT / "docs/reference.md").read_text("utf-8"), "run python docs/make_reference.py"


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "tutorial.py").write_text("\n".join(blocks), "utf-8")
    result = subprocess.run([sys.executable, "tutorial.py"], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.search(r"µs +my.squared_relu.v1", result.stdout)
