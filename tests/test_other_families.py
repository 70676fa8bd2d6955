"""FLUX.2 dev, Anima, Chroma and Stable Diffusion 3, against diffusers."""

import base64
import copy
import json

import flow_files
import flow_miniatures as mini
import numpy as np
import oracles
import other_files
import other_miniatures
import pytest
import tiktoken
import torch
from diffusers.loaders import single_file_utils
from helpers import error, psnr

import sdrt
from sdrt.graph.weight import Weight
from sdrt.text.emphasis import Span
from sdrt.text.subwords import SubwordTokenizer
from sdrt.weights.checkpoint import Part
from sdrt.weights.vocabularies import embedded_vocabulary, header_of

SIZE = {"width": 96, "height": 64}
OTHER_PROMPT = "a blue boat under a grey sky, far from any shore"


@pytest.mark.parametrize(
    ("family", "options"), [*((family, {}) for family in other_miniatures.FAMILIES), ("sd3", {"version": 3})]
)
def test_a_picture_matches_diffusers(family, options, flow):
    model = flow(family, attentive=True, **options)
    want = mini.picture(family, model.pipeline, **SIZE)
    assert psnr(model.ours(**SIZE), want) > 50
    assert psnr(model.ours(OTHER_PROMPT, **SIZE), want) < 35


def test_flux2_dev_edits_and_takes_guidance_as_diffusers_does(flow):
    model, photo = flow("flux2-dev", attentive=True), mini.sd_miniatures.photograph(0).resize((85, 70))
    want = model.pipeline(
        photo, mini.PROMPT, 48, 80, 4, guidance_scale=2.5, generator=mini.seeded(), text_encoder_out_layers=(1, 2, 3)
    ).images[0]
    assert psnr(model.ours(ref_images=photo, guidance=2.5), want) > 50
    assert psnr(model.ours(guidance=2.5), want) < 40 and psnr(model.ours(ref_images=photo), want) < 40


def test_mistral_from_llama_cpp(flow, tmp_path):
    model = flow("flux2-dev", attentive=True)
    network = model.pipeline.text_encoder.model.language_model
    llm = flow_files.llama_cpp_file(tmp_path / "llm.gguf", network, model.pipeline.tokenizer)
    assert psnr(model.ours(load={"llm": llm}), model.ours()) > 60
    with pytest.raises(sdrt.ModelError, match="is a qwen3, but it needs a Mistral"):
        sdrt.load(model.folder, "cpu", llm=flow("z-image").folder / "text_encoder")


@pytest.mark.slow
def test_mistrals_whole_vocabulary_cuts_text_as_tiktoken_does():
    tekken = oracles.tekken(130072)
    stored = Weight(np.frombuffer(json.dumps(tekken).encode(), np.int8), "tekken_model")
    ours = SubwordTokenizer(embedded_vocabulary(header_of(Part({}, {"tekken_model": stored}))), "llama")
    ranks = {base64.b64decode(entry["token_bytes"]): i for i, entry in enumerate(tekken["vocab"])}
    theirs = tiktoken.Encoding("tekken", pat_str=tekken["config"]["pattern"], mergeable_ranks=ranks, special_tokens={})
    text = "It's McDonald's 1920s café/cafe\u0301, \"OPEN\"...\n\n  猫と月 🌙 Überraschungsei and/or 3.14"
    first = len(tekken["special_tokens"])
    assert ours.encode([Span(text)]).ids == [first + rank for rank in theirs.encode(text)]


@pytest.mark.parametrize(("family", "name"), [("sd3", "sd3"), ("anima", "cosmos")])
def test_the_original_names_are_those_that_diffusers_reads(family, name, flow):
    pipeline = flow(family, attentive=True).pipeline
    state = {key: x for key, x in other_files.original_state(family, pipeline).items() if "llm_adapter" not in key}
    converted = getattr(single_file_utils, f"convert_{name}_transformer_checkpoint_to_diffusers")(state)
    want = pipeline.transformer.state_dict()
    assert converted.keys() == want.keys() and all(torch.equal(converted[key], want[key]) for key in want)


def test_sd3_in_one_file_does_without_t5_and_ignores_clip_ls_projection(flow, tmp_path, caplog):
    model = flow("sd3", attentive=True)
    pipeline = copy.copy(model.pipeline)
    pipeline.text_encoder_3 = None
    parts = {
        "model.diffusion_model.": other_files.original_state("sd3", pipeline),
        "first_stage_model.": pipeline.vae.state_dict(),
        "text_encoders.clip_l.transformer.": pipeline.text_encoder.state_dict()
        | {"text_projection.weight": torch.randn(16, 16)},
        "text_encoders.clip_g.transformer.": pipeline.text_encoder_2.state_dict(),
    }
    state = {prefix + name: x for prefix, part in parts.items() for name, x in part.items()}
    got = model.ours(model=flow_files.save(tmp_path / "sd3.safetensors", state))
    assert psnr(got, mini.picture("sd3", pipeline)) > 50 > psnr(got, model.ours()) and "--t5xxl" in caplog.text
    with pytest.raises(sdrt.ModelError, match="check --t5xxl"):
        sdrt.load(model.folder, "cpu", t5xxl=model.folder / "text_encoder")


def test_sd3_refuses_a_picture_larger_than_its_table(flow):
    with pytest.raises(sdrt.SettingError, match="up to 192 pixels"):
        flow("sd3", attentive=True).ours(width=208)


def test_anima_weighs_the_adapters_states(flow):
    pipeline = sdrt.load(flow("anima", attentive=True).folder, "cpu")
    plain, weighted = (pipeline.encode_prompt(prompt).states[0] for prompt in ("a red", "a (red:1.5)"))
    assert np.allclose(weighted[:3], plain[:3] * [[1], [1.5], [1]]) and plain[:3].all() and not plain[3:].any()


def test_anima_stretches_rope_as_diffusers_does(flow):
    """A picture as small as the miniature's hardly shows that, so this compares one wide velocity."""
    model = flow("anima", attentive=True)
    generator = mini.seeded()
    latent, states = torch.randn(16, 8, 64, generator=generator), torch.randn(8, 48, generator=generator)
    with torch.no_grad():
        inputs = latent[None, :, None], torch.tensor([0.5]), states[None]
        want = model.pipeline.transformer(*inputs, padding_mask=torch.zeros(1, 1, 8, 64)).sample[0, :, 0]
    network = model.networks()["transformer"]
    velocity = sdrt.jit(lambda x, sigma, text: network(x, sigma, network.embed_text(text)), device="cpu")
    assert error(np.asarray(velocity(latent.numpy(), np.float32([0.5]), states.numpy())), want) < 1e-3
