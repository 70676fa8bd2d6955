"""A tensor beside a weight in use, or a key of a configuration, is obeyed, known to be harmless, or an error."""

import copy
import inspect
import json

import diffusers
import flow_files
import flow_miniatures
import numpy as np
import pytest
import sd_miniatures as mini
import torch
import transformers
from edited_folders import INDEX, REMOVED, SCHEDULER, edited
from helpers import psnr
from real_layouts import header_only, real_layout
from test_sd import CLOSE, ours

import sdrt
from sdrt.codecs import vae
from sdrt.denoisers import flux_files, unet_files
from sdrt.encoders import clip_files, llm_files, t5
from sdrt.families import ddpm, z_image
from sdrt.pipeline.identify import identify, known_families
from sdrt.sampling import scheduler_keys
from sdrt.sampling.defaults import DIFFUSION_SCHEDULERS, FLOW_SCHEDULERS
from sdrt.weights.locate import open_checkpoint

SMALL = {"width": 32, "height": 32}
UNET, VAE, TRANSFORMER = (f"{part}/config.json" for part in ("unet", "vae", "transformer"))
ENCODER, ENCODER_2 = "text_encoder/config.json", "text_encoder_2/config.json"


@pytest.fixture
def folder_of(sd, flow):
    return lambda family: (sd if family.startswith("sd") else flow)(family).folder


def recognised(model, **parts):
    return identify(open_checkpoint(model, parts))[1].parts


def single_file(path, family, sd, extra=None, header=None):
    tensors = mini.joined(mini.single_file_parts(family, sd(family).pipeline))
    return flow_files.save(path, tensors | (extra or {}), metadata=header)


def test_every_option_of_the_oracles_classes_is_judged():
    tables = {
        "UNet2DModel": ddpm.KEYS,
        "UNet2DConditionModel": unet_files.KEYS,
        "AutoencoderKL": vae.KEYS,
        "AutoencoderKLFlux2": vae.KEYS,
        "FluxTransformer2DModel": flux_files.keys(),
        "Flux2Transformer2DModel": flux_files.keys(),
        "ZImageTransformer2DModel": z_image.KEYS,
        "AnimaTextConditioner": known_families()["anima"].components["text_conditioner"].keys,
        **{
            f"{name}DModel": known_families()[family].components["transformer"].keys
            for name, family in {
                "ChromaTransformer2": "chroma",
                "CosmosTransformer3": "anima",
                "Flux3Transformer2": "flux3-klein",
                "Krea2Transformer2": "krea2",
                "QwenImage21Transformer2": "qwen-image-2.1",
                "QwenImageTransformer2": "qwen-image",
                "SD3Transformer2": "sd3",
            }.items()
        },
        **{name: scheduler_keys.DIFFUSION_SCHEDULER for name in DIFFUSION_SCHEDULERS if not name.startswith("Flax")},
        **{name: scheduler_keys.FLOW_SCHEDULER for name in FLOW_SCHEDULERS if not name.startswith("MOSS")},
    }
    for name, keys in tables.items():
        options = inspect.signature(getattr(diffusers, name)).parameters.keys() - {"args", "kwargs"}
        assert [key for key in options if not keys.knows(key)] == [], name
    for config, keys in (
        (transformers.CLIPTextConfig(), clip_files.KEYS),
        (transformers.T5Config(), t5.KEYS),
        (transformers.MistralConfig(), llm_files.KEYS),
        (transformers.Mistral3Config(), llm_files.KEYS),
        (transformers.Qwen3Config(), llm_files.KEYS),
        (transformers.Qwen3_5TextConfig(), llm_files.KEYS),
    ):
        assert [key for key in config.to_dict() if not keys.knows(key)] == [], config.model_type


@pytest.mark.parametrize(
    ("family", "file", "key", "value"),
    [
        ("sdxl", SCHEDULER, "_class_name", "EDMEulerScheduler"),
        ("sdxl", SCHEDULER, "_class_name", "FlowMatchEulerDiscreteScheduler"),
        ("sdxl", SCHEDULER, "timestep_type", "continuous"),
        ("sdxl", INDEX, "controlnet", ["diffusers", "ControlNetModel"]),
        ("sdxl", UNET, "resnet_time_scale_shift", "scale_shift"),
        ("sdxl", UNET, "an_option_to_come", False),
        ("sdxl", VAE, "latents_mean", [1, 2, 3, 4]),
        ("sdxl", ENCODER_2, "is_causal", False),
        ("flux1", SCHEDULER, "shift_terminal", 0.02),
        ("flux1", SCHEDULER, "invert_sigmas", True),
        ("flux1", TRANSFORMER, "num_layers", 1),
        ("flux1", ENCODER_2, "dense_act_fn", "silu"),
        ("flux2-klein", TRANSFORMER, "eps", 0.1),
        ("flux2-klein", ENCODER, "use_sliding_window", True),
        ("z-image", ENCODER, "hidden_act", "gelu"),
        ("z-image", ENCODER, "num_hidden_layers", 3),
        ("z-image", TRANSFORMER, "t_scale", 1),
    ],
)
def test_a_key_that_sdrt_would_not_honour_is_refused(family, file, key, value, folder_of, tmp_path):
    with pytest.raises(sdrt.ModelError, match=f"sets {key} to"):
        sdrt.load(edited(folder_of(family), tmp_path / "m", {file: {key: value}}), "cpu")


@pytest.mark.parametrize("stated", [{"max_image_seq_len": 256}, {"base_shift": "x"}, {"shift": 0}])
def test_a_scheduler_that_gives_no_shift_is_refused(stated, flow, tmp_path):
    with pytest.raises(sdrt.ModelError, match="Mend scheduler_config.json"):
        sdrt.load(edited(flow("z-image").folder, tmp_path / "m", {SCHEDULER: stated}), "cpu")


def test_scaled_positions_are_refused_in_the_older_spelling(flow, tmp_path):
    changes = {ENCODER: {"rope_scaling": {"type": "yarn", "factor": 4}}}
    with pytest.raises(sdrt.ModelError, match="scales its positions"):
        sdrt.load(edited(flow("z-image").folder, tmp_path / "m", changes), "cpu")


# What published folders have beyond the miniatures' keys. These get no version to excuse them.
PUBLISHED = {
    "sdxl": {
        INDEX: {"_name_or_path": "stabilityai/stable-diffusion-xl-base-1.0", "requires_aesthetics_score": False},
        SCHEDULER: {"clip_sample": False, "sample_max_value": 1.0, "set_alpha_to_one": False, "skip_prk_steps": True},
        UNET: {"decay": 0.9999, "inv_gamma": 1.0, "min_decay": 0.0, "optimization_step": 37000, "power": 0.67}
        | {"update_after_step": 0, "use_ema_warmup": False, "upcast_attention": None},
        ENCODER_2: {"bos_token_id": 0, "eos_token_id": 2, "dropout": 0.0, "torch_dtype": "float16"},
    },
    "flux1": {ENCODER_2: {"decoder_start_token_id": 0, "output_past": True, "tie_word_embeddings": False}},
    "flux2-klein": {
        ENCODER: {"rope_scaling": None, "rope_theta": 1000000, "max_window_layers": 36},
        VAE: {"force_upcast": True, "batch_norm_momentum": 0.1},
    },
    "moss-image": {
        TRANSFORMER: {"_class_name": "MOSSImageTransformer", "ffn_dim": 96, "freq_dim": 256, "latent_channels": 16}
        | {"num_heads": 2, "num_layers": 24, "rope_base": 10000.0, "text_dim": 64},
        ENCODER: {"attn_output_gate": True, "full_attention_interval": 4, "mamba_ssm_dtype": "float32"}
        | {"mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
        | {"image_token_id": 248056, "vision_start_token_id": 248053, "vision_config": {"depth": 27}},
    },
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_the_keys_of_published_folders_are_known(family, folder_of, tmp_path):
    assert sdrt.load(edited(folder_of(family), tmp_path / "m", PUBLISHED[family]), "cpu").family == family


def test_the_published_moss_folders_own_scheduler_and_nested_encoder(flow, tmp_path):
    text = json.loads((flow("moss-image").folder / ENCODER).read_text())
    nested = {**dict.fromkeys(text, REMOVED), "model_type": "qwen3_5", "text_config": text, "video_token_id": 248057}
    index = {"_class_name": "MOSSImagePipeline", "scheduler": ["pipeline_moss_image", "MOSSImageScheduler"]}
    folder = edited(flow("moss-image").folder, tmp_path / "m", {INDEX: index, ENCODER: nested})
    stated = {"_class_name": "MOSSImageScheduler", "shift": 5.0, "training_shift": 1.0, "use_dynamic_shifting": False}
    (folder / "scheduler").mkdir()
    (folder / SCHEDULER).write_text(json.dumps(stated))
    assert sdrt.load(folder, "cpu").defaults == sdrt.load(flow("moss-image").folder, "cpu").defaults


def test_an_old_exports_leftovers_are_ignored_as_its_library_ignores_them(sd, tmp_path):
    changes = {
        UNET: {"_diffusers_version": "0.6.0", "a_trainers_note": 3},
        ENCODER: {"transformers_version": "4.22.0.dev0", "a_trainers_note": 3},
    }
    assert sdrt.load(edited(sd("sd1").folder, tmp_path / "m", changes), "cpu").family == "sd1"


def test_an_sdxl_folder_that_encodes_the_empty_prompt(sd, tmp_path):
    folder = edited(sd("sdxl").folder, tmp_path / "m", {INDEX: {"force_zeros_for_empty_prompt": False}})
    sdrt.convert(folder, tmp_path / "m.gguf")
    want = mini.picture(sd("sdxl").pipeline, negative="", **SMALL)
    assert psnr(ours(tmp_path / "m.gguf", negative_prompt="", **SMALL), want) > CLOSE


@pytest.mark.parametrize(
    ("family", "stated"),
    [
        ("flux1", {"use_dynamic_shifting": False, "shift": 6}),
        ("flux1", {"base_shift": 3, "max_shift": 4, "time_shift_type": "linear"}),
        ("flux2-klein", {"use_dynamic_shifting": False, "shift": 2}),
        ("z-image", {"use_dynamic_shifting": True}),
    ],
)
def test_a_flow_models_shift(family, stated, flow, tmp_path):
    model = flow(family)
    folder = edited(model.folder, tmp_path / "m", {SCHEDULER: stated})
    pipeline = copy.copy(model.pipeline)
    pipeline.scheduler = type(pipeline.scheduler).from_pretrained(folder / "scheduler")
    want = flow_miniatures.picture(family, pipeline, num_inference_steps=2, **SMALL)
    assert psnr(model.ours(model=folder, steps=2, **SMALL), want) > 55


@pytest.mark.parametrize(
    ("family", "flag", "part", "stated", "ours_named"),
    [
        ("z-image", "llm", "text_encoder", {"rope_parameters": {"rope_theta": 5e3}}, {"rope_theta": 5e3}),
        ("z-image", "llm", "text_encoder", {"rms_norm_eps": 0.01}, {"eps": 0.01}),
        ("flux1", "t5xxl", "text_encoder_2", {"relative_attention_max_distance": 32}, None),
        ("flux1", "clip_l", "text_encoder", {"layer_norm_eps": 0.01}, None),
        ("flux2-klein", "vae", "vae", {"batch_norm_eps": 0.01}, None),
    ],
)
def test_a_part_given_apart_keeps_the_models_facts(family, flag, part, stated, ours_named, flow, tmp_path):
    folder = edited(flow(family).folder, tmp_path / "m", {f"{part}/config.json": stated})
    [weights] = (folder / part).glob("*.safetensors")
    assert recognised(folder, **{flag: weights})[part].config.items() >= (ours_named or stated).items()


@pytest.mark.slow
def test_a_vae_folder_without_a_scale_gets_the_models(sd, tmp_path):
    vae = edited(sd("sdxl").folder, tmp_path / "m", {VAE: {"scaling_factor": REMOVED}}) / "vae"
    for model in (sd("sdxl").folder, single_file(tmp_path / "m.safetensors", "sdxl", sd)):
        assert recognised(model, vae=vae)["vae"].config["scaling_factor"] == 0.13025


@pytest.mark.parametrize(
    ("family", "flag", "beside", "stray"),
    [
        ("z-image", "llm", "model.layers.1.mlp.up_proj", "weight_zero_point"),
        ("z-image", "llm", "model.layers.1.self_attn.q_proj", "scale"),
        ("z-image", "vae", "decoder.conv_in", "gain"),
        ("moss-image", "llm", "model.language_model.norm", "gain"),
        ("flux1", "t5xxl", "encoder.block.1.layer.0.SelfAttention.q", "lora_A.weight"),
        ("flux1", "t5xxl", "shared", "gain"),
    ],
)
def test_an_unknown_tensor_beside_a_weight_is_refused(family, flag, beside, stray, flow, tmp_path):
    _, parts = flow_files.single_files(family, flow(family).pipeline, tmp_path)
    state = {name: torch.tensor(x.numpy()) for name, x in sdrt.load_weights(parts[flag]).items()}
    assert f"{beside}.weight" in state
    path = flow_files.save(tmp_path / "stray.safetensors", state | {f"{beside}.{stray}": torch.ones(128)})
    with pytest.raises(sdrt.ModelError, match=f"among its weights, such as '{beside}.{stray}'.*--{flag}"):
        sdrt.load(flow(family).folder, "cpu", **{flag: path})


def test_what_merging_leaves_in_an_sdxl_file_is_harmless(sd, tmp_path, caplog):
    leftovers = {
        "cond_stage_model.transformer.text_model.embeddings.position_ids": torch.arange(77)[None],
        "denoiser.sigmas": torch.ones(1000),
    }
    path = single_file(tmp_path / "m.safetensors", "sdxl", sd, leftovers)
    assert sdrt.load(path, "cpu").family == "sdxl"
    assert "not used" not in caplog.text


def test_an_unknown_tensor_apart_from_the_weights_gets_a_warning(sd, tmp_path, caplog):
    sdrt.load(single_file(tmp_path / "m.safetensors", "sd1", sd, {"first_stage_model.note": torch.ones(1)}), "cpu")
    assert "1 tensors are not used, such as 'note'" in caplog.text


def test_a_bare_transformer_with_comfyuis_sigmas(flow, tmp_path):
    pipeline = flow("flux1").pipeline
    _, parts = flow_files.single_files("flux1", pipeline, tmp_path)
    state = flow_files.original_state("flux1", pipeline.transformer) | {"model_sampling.sigmas": torch.ones(1000)}
    assert sdrt.load(flow_files.save(tmp_path / "m.safetensors", state), "cpu", **parts).family == "flux1"


def test_a_header_that_states_the_prediction(sd, tmp_path):
    path = single_file(tmp_path / "m.safetensors", "sdxl", sd, header={"modelspec.prediction_type": "v"})
    assert recognised(path)["scheduler"].config["prediction_type"] == "v_prediction"
    with pytest.raises(sdrt.ModelError, match="header says that it predicts 'flow'"):
        sdrt.load(single_file(tmp_path / "f.safetensors", "sdxl", sd, header={"modelspec.prediction_type": "flow"}))


def unclear_sd2(path):
    """Its telltale bias has the deviation at which the guess turns."""
    with open(header_only(path, real_layout("sd2")), "r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        bias = header["model.diffusion_model.output_blocks.11.1.transformer_blocks.0.norm1.bias"]
        file.seek(bias["data_offsets"][0], 1)
        file.write(np.resize(np.float16([0.089, -0.089]), 320).tobytes())
    return path


def test_an_unclear_sd2_file_needs_its_yaml_its_published_name_or_the_flag(tmp_path):
    def prediction(path, flag=None):
        return identify(open_checkpoint(path, prediction=flag))[1].parts["scheduler"].config["prediction_type"]

    path = unclear_sd2(tmp_path / "m.safetensors")
    with pytest.raises(sdrt.ModelError, match=r"\.yaml beside it.*--prediction"):
        prediction(path)
    assert prediction(path, "eps") == "epsilon"
    assert prediction(unclear_sd2(tmp_path / "v2-1_768-ema-pruned.safetensors")) == "v_prediction"
    (tmp_path / "m.yaml").write_text('model:\n  params:\n    parameterization: "v"\n    linear_end: 2e-2\n')
    assert prediction(path) == "v_prediction"
    assert recognised(path)["scheduler"].config["beta_end"] == 0.02


@pytest.mark.parametrize("layout", ["tokenizer.json", pytest.param("vocab.json", marks=pytest.mark.slow)])
def test_a_token_added_to_the_tokenizer_and_the_encoder(layout, sd, tmp_path):
    """diffusers reads `<kite>` as `<kite> <kite>_1` where both were added."""
    pipeline = copy.copy(sd("sd1").pipeline)
    pipeline.tokenizer = copy.deepcopy(pipeline.tokenizer)
    pipeline.text_encoder = copy.deepcopy(pipeline.text_encoder)
    pipeline.tokenizer.add_tokens(["<kite>", "<kite>_1"])
    pipeline.text_encoder.resize_token_embeddings(49410, mean_resizing=False)
    folder = edited(sd("sd1").folder, tmp_path / "m")
    for name in ("tokenizer", "text_encoder"):
        for link in (folder / name).iterdir():
            link.unlink()
        getattr(pipeline, name).save_pretrained(folder / name)
    if layout == "vocab.json":
        vocabulary = mini.standard_vocabulary()
        (folder / "tokenizer/tokenizer.json").unlink()
        (folder / "tokenizer/vocab.json").write_text(json.dumps(vocabulary["vocab"]))
        (folder / "tokenizer/merges.txt").write_text("\n".join(vocabulary["merges"]), "utf-8")
        (folder / "tokenizer/added_tokens.json").write_text(json.dumps({"<kite>": 49408, "<kite>_1": 49409}))
    want = mini.picture(pipeline, "a <kite> at sea", num_inference_steps=1, **SMALL)
    assert psnr(ours(folder, "a <kite> at sea", steps=1, **SMALL), want) > 55
