"""The examples that run published models, against transformers. And the pages that teach graphs."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import sdrt

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_classifier_matches_transformers(monkeypatch, capsys):
    path = ROOT / "docs/demo.png"
    monkeypatch.setattr(sys, "argv", ["classify.py", str(path)])
    example = runpy.run_path(str(ROOT / "examples/classify.py"), run_name="__main__")

    oracle = transformers.ResNetForImageClassification.from_pretrained(example["REPOSITORY"])
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(example["REPOSITORY"])
    with torch.no_grad():
        want = oracle(**processor(Image.open(path).convert("RGB"), return_tensors="pt")).logits.numpy()

    run = sdrt.jit(example["model"], "cpu")
    assert np.abs(np.asarray(run(example["pixels"])) - want).max() < 1e-3
    printed = [line.partition("%  ")[2] for line in capsys.readouterr().out.splitlines()]
    assert printed == [oracle.config.id2label[index] for index in np.argsort(-want[0])[:5]]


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
