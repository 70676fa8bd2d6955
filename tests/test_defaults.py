"""Defaults come from what a model states, then from the card that it matches, and the command says which."""

import copy
import logging
import shutil

import diffusers
import flow_files
import flow_miniatures
import pytest
import sd_miniatures as mini
from edited_folders import INDEX, REMOVED, SCHEDULER, edited
from helpers import psnr, run_cli
from test_sd import CLOSE, ours

import sdrt
from sdrt.sampling.defaults import preferred_sampler
from sdrt.weights import catalogue


def chosen(model, *names, **parts):
    defaults = sdrt.load(model, "cpu", **parts).defaults
    return tuple(defaults[name] for name in names or ("steps", "cfg_scale"))


@pytest.mark.parametrize(
    ("family", "name", "card"),
    [
        ("sdxl", "sd_xl_turbo_1.0_fp16", "sdxl-turbo"),
        ("sdxl", "SDXLTurbo", "sdxl-turbo"),
        ("sdxl", "sd_xl_base_1.0_0.9vae", "sdxl"),
        ("sdxl", "dreamshaperXL_v21TurboDPMSDE", None),  # a merge that wants several steps at 1024 px
        ("sd1", "sd_turbo", None),
        ("sd1", "v1-5-pruned-emaonly", "sd-1.5"),
        ("sd1", "sd-v1-5-inpainting", "sd-1.5-inpainting"),
        ("sd1", "LCM_Dreamshaper_v7_4k", "lcm-dreamshaper"),
        ("sd2", "sd_turbo-f16-q8_0", "sd-turbo"),
        ("sd2", "v2-1_768-ema-pruned", "sd-2.1"),
        ("sd2", "v2-1_512-ema-pruned", "sd-2.1-base"),
        ("flux2-klein", "flux-2-klein-4b-Q4_K_M", "flux2-klein-4b"),
        ("flux2-klein", "flux-2-klein-base-9b-fp8", "flux2-klein-base-9b"),
        ("flux2-klein", "Flux2Klein4bBase", "flux2-klein-base-4b"),
        ("flux2-klein", "klein_database", None),
        ("flux1", "flux1-dev-kontext_fp8_scaled", "flux1-kontext-dev"),
        ("z-image", "z_image_turbo_bf16", "z-image-turbo"),
        ("z-image", "z_image_bf16", "z-image"),
        ("z-image", "z_image_de_turbo_v1", "z-image"),
    ],
)
def test_published_names_match_their_cards(family, name, card):
    match = catalogue.match_name(name, family)
    assert (match and match.card.name) == card


def test_each_repository_matches_its_own_card():
    for card in catalogue.cards():
        match = catalogue.match_name(card.repository.partition("/")[2], card.family)
        if card.named == catalogue.Card.named:  # its tensors tell it from its relatives, or it has none
            assert match is None
        else:
            assert match.card == card


@pytest.mark.parametrize(("repository", "want"), [("Z-Image-Turbo", (8, 1)), ("Z-Image", (50, 5))])
def test_a_snapshot_in_the_hubs_cache(repository, want, flow, tmp_path):
    snapshot = tmp_path / f"models--Tongyi-MAI--{repository}/snapshots/0e36c2b379e6"
    assert chosen(edited(flow("z-image").folder, snapshot, {SCHEDULER: {"shift": 4}})) == want


@pytest.mark.parametrize(("shift", "want"), [(3.0, (8, 1)), (6.0, (50, 5))])
def test_a_z_image_folder_of_any_name_is_told_by_its_shift(shift, want, flow, tmp_path):
    assert chosen(edited(flow("z-image").folder, tmp_path / "m", {SCHEDULER: {"shift": shift}})) == want


@pytest.mark.parametrize(
    ("name", "stated", "want"), [("base", True, (4, 1)), ("klein-4b", False, (50, 4)), ("m", REMOVED, (50, 4))]
)
def test_kleins_index_outweighs_its_name_and_survives_converting(name, stated, want, flow, tmp_path):
    folder = edited(flow("flux2-klein").folder, tmp_path / name, {INDEX: {"is_distilled": stated}})
    assert chosen(folder) == want
    assert chosen(folder, vae=folder / "vae/diffusion_pytorch_model.safetensors") == want
    sdrt.convert(folder, tmp_path / "other.gguf")
    assert chosen(tmp_path / "other.gguf") == want


def test_turbos_single_file_and_what_the_command_says(sd, tmp_path, caplog):
    path = flow_files.save(
        tmp_path / "sd_xl_turbo_1.0_fp16.safetensors", mini.joined(mini.single_file_parts("sdxl", sd("sdxl").pipeline))
    )
    sdrt.convert(path, tmp_path / "m.gguf")
    assert chosen(tmp_path / "m.gguf", "width", "steps", "cfg_scale", "scheduler") == (512, 1, 1, "trailing")
    with caplog.at_level(logging.INFO, "sdrt"):
        assert run_cli("generate", "-m", path, "-W", 16, "-H", 16, "-o", tmp_path / "a.png")[0] == 0
    [line] = [message for message in caplog.messages if message.startswith("defaults:")]
    assert "steps 1, cfg_scale 1" in line and "(from the card sdxl-turbo, going by its name)" in line
    assert "width" not in line


def test_a_single_z_image_file_has_its_versions_shift(flow, tmp_path):
    model = flow("z-image")
    denoiser, parts = flow_files.single_files("z-image", model.pipeline, tmp_path)
    for name, shift in (("z_image_bf16", 6), ("z_image_turbo_bf16", 3)):
        path = shutil.copy(denoiser, tmp_path / f"{name}.safetensors")
        want = model.ours(steps=2, cfg_scale=1, flow_shift=shift)
        assert model.ours(model=path, load=parts, steps=2, cfg_scale=1).tobytes() == want.tobytes()


def test_schnell_reads_256_tokens(flow):
    model = flow("flux1", guided=False)
    assert psnr(model.ours(), flow_miniatures.picture("flux1", model.pipeline, max_sequence_length=256)) > CLOSE


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("EulerDiscrete", {"timestep_spacing": "leading"}),
        ("EulerAncestralDiscrete", {"timestep_spacing": "leading", "use_karras_sigmas": True}),  # which it ignores
        ("EulerDiscrete", {"timestep_spacing": "linspace", "use_exponential_sigmas": True}),
        ("DDIM", {"timestep_spacing": "leading", "clip_sample": False, "set_alpha_to_one": False}),
        ("DPMSolverMultistep", {"timestep_spacing": "leading"}),
        ("DPMSolverMultistep", {"timestep_spacing": "leading", "algorithm_type": "sde-dpmsolver++"}),
    ],
)
def test_a_folders_sampler_gives_diffusers_picture(kind, options, sd, tmp_path):
    name = f"{kind}Scheduler"
    changes = {SCHEDULER: {"_class_name": name, **options}, INDEX: {"scheduler": ["diffusers", name]}}
    folder = edited(sd("sd1").folder, tmp_path / "m", changes)
    pipeline = copy.copy(sd("sd1").pipeline)
    pipeline.scheduler = getattr(diffusers, name).from_pretrained(folder / "scheduler")
    size = {"width": 32, "height": 32}
    want = mini.picture(pipeline, num_inference_steps=3, guidance_scale=1, **size)
    assert psnr(ours(folder, sampling_method=None, scheduler=None, steps=3, cfg_scale=1, **size), want) > 55


@pytest.mark.parametrize(
    ("config", "method", "source"),
    [
        ({"_class_name": "DEISMultistepScheduler"}, "dpm++2m", "the nearest to its DEISMultistepScheduler"),
        ({"_class_name": "PNDMScheduler", "skip_prk_steps": False}, "pndm", "skip_prk_steps=False"),
        ({"_class_name": "DPMSolverMultistepScheduler", "solver_order": 3}, "dpm++2m", "with solver_order=3"),
        ({"_class_name": "EulerDiscreteScheduler", "use_beta_sigmas": True}, "euler", "with use_beta_sigmas=True"),
        ({"_class_name": "FlowMatchEulerDiscreteScheduler", "stochastic_sampling": True}, "lcm", "the nearest"),
    ],
)
def test_a_sampler_that_sdrt_lacks_is_named(config, method, source):
    default = preferred_sampler(config)["sampling_method"]
    assert default.value == method
    assert source in default.source
