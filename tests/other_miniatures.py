"""Miniatures of FLUX.2 dev, Anima, Chroma and Stable Diffusion 3.5."""

import types

import diffusers
import oracles
import sd_miniatures
import tokenizers
import torch
import transformers
from diffusers.models.transformers import transformer_cosmos

FAMILIES = ["flux2-dev", "anima", "chroma", "sd3"]
FLOW = diffusers.FlowMatchEulerDiscreteScheduler
MISTRAL_TEMPLATE = (
    "<s>{% for m in messages %}{% set text = m.content[0].text %}{% if m.role == 'system' %}"
    "[SYSTEM_PROMPT]{{ text }}[/SYSTEM_PROMPT]{% else %}[INST]{{ text }}[/INST]{% endif %}{% endfor %}"
)
# Cosmos resizes its mask of zeros with torchvision, which nothing else needs.
transformer_cosmos.transforms = types.SimpleNamespace(
    functional=types.SimpleNamespace(resize=lambda x, size, interpolation: torch.nn.functional.interpolate(x, size)),
    InterpolationMode=types.SimpleNamespace(NEAREST=None),
)


def mistral_tokenizer(size=2000):
    """Its vocabulary is the first tokens of Mistral's own."""
    tekken = oracles.tekken(size)
    special = [token["token_str"] for token in tekken["special_tokens"]]
    vocabulary, merges = oracles.byte_pairs([entry["token_bytes"] for entry in tekken["vocab"]])
    ids = {token: i for i, token in enumerate([*special, *vocabulary])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=True))
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(tekken["config"]["pattern"]), "isolated")
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, to_bytes])
    backend.add_special_tokens(special)
    options = {"pad_token": "<pad>", "padding_side": "left", "chat_template": MISTRAL_TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def mistral(**sizes):
    text = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "sliding_window": None, **sizes}
    text = transformers.MistralConfig(**text, rms_norm_eps=1e-5, rope_parameters={"rope_theta": 1e9})
    vision = transformers.PixtralVisionConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    return transformers.Mistral3ForConditionalGeneration(config)


def cosmos(**sizes):
    return diffusers.CosmosTransformer3DModel(**sizes, rope_scale=(1.0, 4.0, 4.0), extra_pos_embed_type=None)


def build(family, mini, version=3.5):
    """`mini` is flow_miniatures, for its parts."""
    torch.manual_seed(0)
    blocks = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2}
    if family == "flux2-dev":
        sizes = {"num_single_layers": 2, "in_channels": 16, "joint_attention_dim": 192, "axes_dims_rope": (8,) * 4}
        transformer = mini.lively(diffusers.Flux2Transformer2DModel(**blocks, **sizes))
        text = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
        encoder = mini.lively(mistral(**text, num_attention_heads=2, num_key_value_heads=1))
        parts = mini.vae(True), encoder, mistral_tokenizer(), transformer
        return diffusers.Flux2Pipeline(FLOW(use_dynamic_shifting=True), *parts)
    if family == "chroma":
        sizes = {"num_single_layers": 2, "in_channels": 16, "joint_attention_dim": 48, "axes_dims_rope": (4, 14, 14)}
        sizes |= {"approximator_hidden_dim": 96, "approximator_layers": 2}
        transformer = mini.lively(diffusers.ChromaTransformer2DModel(**blocks, **sizes))
        transformer.distilled_guidance_layer.out_proj.weight.data *= 0.5

        def mask_padding(_, args, named):
            """diffusers hands over a mask of floats, which attention adds to its scores. Chroma's makers mask."""
            return args, named | {"attention_mask": named["attention_mask"].bool()}

        transformer.register_forward_pre_hook(mask_padding, with_kwargs=True)
        return diffusers.ChromaPipeline(FLOW(shift=3), mini.vae(False), mini.t5(), mini.t5_tokenizer(), transformer)
    if family == "sd3":
        blocks |= {"num_layers": 3, "attention_head_dim": 64, "num_attention_heads": 1, "caption_projection_dim": 64}
        sizes = {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 48, "pooled_projection_dim": 40}
        sizes |= {"qk_norm": "rms_norm", "dual_attention_layers": (0,)} if version == 3.5 else {}
        transformer = diffusers.SD3Transformer2DModel(16, **blocks, **sizes, pos_embed_max_size=12)
        clip_l, clip_g = sd_miniatures.clip(16, "quick_gelu", 16), sd_miniatures.clip(24, "gelu", 24)
        clip_l.text_projection.weight.data = torch.eye(16)
        vae = mini.vae(False)
        vae.register_to_config(scaling_factor=1.5305, shift_factor=0.0609)
        text = clip_l, sd_miniatures.tokenizer(), clip_g, sd_miniatures.tokenizer("!"), mini.t5(), mini.t5_tokenizer()
        return diffusers.StableDiffusion3Pipeline(mini.lively(transformer), FLOW(shift=3), vae, *text)
    sizes = {"source_dim": 64, "target_dim": 48, "model_dim": 48, "num_attention_heads": 3, "target_vocab_size": 64}
    pipeline = diffusers.AnimaAutoBlocks().init_pipeline()
    pipeline.update_components(
        transformer=mini.lively(cosmos(**blocks, text_embed_dim=48, adaln_lora_dim=32)),
        text_conditioner=mini.lively(diffusers.AnimaTextConditioner(**sizes, num_layers=2)),
        text_encoder=mini.language_model(False),
        tokenizer=mini.qwen_tokenizer(),
        t5_tokenizer=mini.t5_tokenizer(),
        vae=mini.qwen_miniatures.vae(diffusers.AutoencoderKLQwenImage, base_dim=8),
        scheduler=FLOW(shift=3),
    )
    pipeline.vae.quant_conv.weight.data[:16] *= 4  # so that an input picture counts
    return pipeline


def picture(family, pipeline, guidance_scale, **arguments):
    if family == "flux2-dev":
        return pipeline(text_encoder_out_layers=(1, 2, 3), **arguments).images[0]
    if family == "anima":
        pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale))
        return pipeline(**arguments, output="images")[0]
    return pipeline(guidance_scale=guidance_scale, **arguments).images[0]
