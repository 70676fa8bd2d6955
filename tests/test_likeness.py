"""Each family on a card, in its published type and at its published widths, against its oracle in F32."""

import flow_miniatures
import outliers
import published_widths as published
import pytest
import torch
from helpers import psnr

import sdrt

SIDE = 256


@pytest.mark.parametrize("family", published.CFG)
def test_the_picture_is_the_oracles_and_another_prompts_is_not(family, cuda, tmp_path):
    oracle = published.build(family, 1 / 6, "cuda" if torch.cuda.is_available() else "cpu")
    published.make_the_prompt_matter(family, oracle, SIDE)
    stored = torch.float16 if family.startswith("sd") else torch.bfloat16
    outliers.round_weights(oracle, stored)
    want = published.their_picture(family, oracle, SIDE)
    flow_miniatures.cast_weights(oracle, stored)
    oracle.save_pretrained(tmp_path)
    del oracle
    torch.cuda.empty_cache()

    settings = {"width": SIDE, "height": SIDE, "steps": published.STEPS, "seed": published.SEED, "rng": "cpu"}
    settings["cfg_scale"] = published.CFG[family]
    if family in published.FRAMES:
        settings["video_frames"] = published.FRAMES[family]
    replays = cuda.stats().replays
    with sdrt.load(tmp_path, cuda) as pipeline:
        same, other = (pipeline.generate(published.prompt_of(family, i), **settings)[0] for i in range(2))
    if family in published.FRAMES:
        same, other = published.stacked(same), published.stacked(other)
    assert psnr(same, want) >= 45
    assert psnr(other, want) <= 28
    assert cuda.stats().replays > replays
