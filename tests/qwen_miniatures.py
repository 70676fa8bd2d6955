"""Miniatures of the families whose text encoder is Qwen3-VL or Qwen2.5-VL."""

import diffusers
import oracles
import torch
import transformers
from miniatures import perturbed
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

FAMILIES = ["qwen-image-2.1", "krea2", "flux3-klein", "qwen-image"]
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if m.content is string else m.content[0].text }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FLOW = diffusers.FlowMatchEulerDiscreteScheduler
QWEN_SCHEDULER = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}


class Qwen3VLProcessor(transformers.Qwen3VLProcessor):
    """Without a processor of videos, which would need torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None):
        self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids(SPECIAL[-2:])
        self.vision_start_token, self.vision_end_token = SPECIAL[2:4]
        self.vision_start_token_id, self.vision_end_token_id = tokenizer.convert_tokens_to_ids(SPECIAL[2:4])
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


def processor(patch_size=16):
    """Its vocabulary is the first 2,000 tokens of Qwen's own."""
    vocabulary, merges = oracles.qwen_vocabulary("qwen", 2000)
    tokenizer = transformers.Qwen2Tokenizer(dict(vocabulary), merges, additional_special_tokens=SPECIAL)
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} if patch_size == 16 else {}
    return Qwen3VLProcessor(
        Qwen2VLImageProcessorPil(patch_size=patch_size, min_pixels=1024, **halves), tokenizer, CHAT_TEMPLATE
    )


def language_model(lively, tokenizer, layers, model_class=transformers.Qwen3VLForConditionalGeneration):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [7, 5, 4], "mrope_interleaved": True}
    text = {"vocab_size": 2016, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": layers, "head_dim": 32}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 3, "hidden_size": 48, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
    ids = special_ids(tokenizer)
    network = lively(model_class(transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)))
    for name, parameter in network.named_parameters():
        parameter.data *= 5 if name.endswith("pos_embed.weight") else 1
    return network


def older_language_model(lively, tokenizer):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    text = {"vocab_size": 2016, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 3, "hidden_size": 48, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    vision["fullatt_block_indexes"] = [1]
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **special_ids(tokenizer))
    network = lively(transformers.Qwen2_5_VLForConditionalGeneration(config))

    def mark_pictures(_, args, named):
        """transformers 5 needs this to number a picture's rows and columns, as in training. diffusers leaves it out."""
        return args, named | {"mm_token_type_ids": (named["input_ids"] == config.image_token_id).int()}

    network.register_forward_pre_hook(mark_pictures, with_kwargs=True)
    return network


def special_ids(tokenizer):
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    return dict(zip(names, tokenizer.convert_tokens_to_ids(SPECIAL[2:]), strict=True))


def qwen_image(lively, blocks, version):
    """The `version` is None, 2509 or 2511."""
    reader = processor(patch_size=14)
    sizes = {"joint_attention_dim": 64, "axes_dims_rope": (4, 14, 14), "zero_cond_t": version == 2511}
    transformer = lively(diffusers.QwenImageTransformer2DModel(**blocks, **sizes))
    encoder = older_language_model(lively, reader.tokenizer)
    parts = [FLOW(**QWEN_SCHEDULER), vae(diffusers.AutoencoderKLQwenImage, base_dim=8), encoder, reader.tokenizer]
    if version:
        pipeline = diffusers.QwenImageEditPlusPipeline(*parts, reader, transformer)
    else:
        pipeline = diffusers.QwenImagePipeline(*parts, transformer)
    preamble = pipeline.prompt_template_encode.partition("{}")[0]
    pipeline.prompt_template_encode_start_idx = len(reader.tokenizer.encode(preamble))
    return pipeline


def vae(vae_class, **sizes):
    """It has the published channels, whose statistics a single file lacks."""
    network = perturbed(vae_class(num_res_blocks=1, **sizes))
    network.encoder.conv_out.weight.data *= 1 if sizes.get("decoder_base_dim") else 4
    network.quant_conv.weight.data[: network.config.z_dim] *= 16
    return network


def build(family, lively, flux2_vae, distilled=False, version=2511):
    torch.manual_seed(0)
    reader = processor()
    blocks = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2, "in_channels": 64}
    if family == "qwen-image":
        return qwen_image(lively, blocks, version)
    if family == "qwen-image-2.1":
        sizes = {"context_in_dim": 64, "axes_dims_rope": (4, 14, 14)}
        transformer = lively(diffusers.QwenImage21Transformer2DModel(**blocks, **sizes))
        scheduler = FLOW(**QWEN_SCHEDULER)
        codec = vae(diffusers.AutoencoderKLQwenImage21, base_dim=8, decoder_base_dim=12)
        encoder = language_model(lively, reader.tokenizer, 3)
        scheduler, sigmas = (FLOW(), [1, 0.9, 0.5]) if distilled else (scheduler, None)
        return diffusers.QwenImage21Pipeline(scheduler, codec, encoder, reader, transformer, sigmas)
    if family == "krea2":
        sizes = {"num_key_value_heads": 1, "intermediate_size": 96, "text_hidden_dim": 64, "num_text_layers": 2}
        sizes |= {"text_num_attention_heads": 4, "text_num_key_value_heads": 2, "text_intermediate_size": 32}
        transformer = lively(diffusers.Krea2Transformer2DModel(**blocks, **sizes, axes_dims_rope=(8, 12, 12)))
        transformer.text_fusion.refiner_blocks[0].attn.to_out[0].weight.data *= 4  # which spreads the prompt's words
        scheduler = FLOW(use_dynamic_shifting=True, max_image_seq_len=6400)
        codec = vae(diffusers.AutoencoderKLQwenImage, base_dim=8)
        encoder = language_model(lively, reader.tokenizer, 6, transformers.Qwen3VLModel)
        pipeline = diffusers.Krea2Pipeline(scheduler, codec, encoder, reader.tokenizer, transformer, (2, 5), distilled)
        pipeline.prompt_template_encode_start_idx = len(reader.tokenizer.encode(pipeline.prompt_template_encode_prefix))
        return pipeline
    sizes = {"cond_in_channels": 16, "num_single_layers": 2, "joint_attention_dim": 8 * 64, "axes_dims_rope": (8,) * 4}
    blocks["in_channels"] = 16
    transformer = lively(diffusers.Flux3Transformer2DModel(**blocks, **sizes, flow_map=distilled))
    steps = (diffusers.Flux3DistilledAutoBlocks if distilled else diffusers.Flux3AutoBlocks)()
    steps.sub_blocks.pop("prompt_upsampler")
    pipeline = steps.init_pipeline()
    encoder = language_model(lively, reader.tokenizer, 9)
    parts = {"text_encoder": encoder, "tokenizer": reader, "vae": flux2_vae()}
    pipeline.update_components(transformer=transformer, **parts)
    return pipeline


def picture(family, pipeline, guidance_scale, **arguments):
    """`guidance_scale` is sdrt's cfg_scale."""
    if family.startswith("qwen-image"):
        return pipeline(true_cfg_scale=guidance_scale, negative_prompt="", **arguments).images[0]
    if family == "krea2":
        return pipeline(guidance_scale=guidance_scale - 1, **arguments).images[0]
    return pipeline(text_encoder_out_layers=tuple(range(1, 9)), **arguments, output="images")[0]
