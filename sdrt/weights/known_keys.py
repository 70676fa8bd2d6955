"""Every key that diffusers 0.43 and transformers 5.27 read from the configuration of each kind of part."""

import dataclasses
from typing import Any

from sdrt.nets.clip import ClipConfig
from sdrt.nets.decoder import DecoderConfig
from sdrt.nets.flux import FluxConfig
from sdrt.nets.moss import MossConfig
from sdrt.nets.pixel_unet import PixelUNetConfig
from sdrt.nets.t5 import T5Config
from sdrt.nets.text_unet import TextUNetConfig
from sdrt.nets.vae import VaeConfig
from sdrt.nets.z_image import ZImageConfig
from sdrt.sampling.defaults import DIFFUSION_SCHEDULERS, FLOW_SCHEDULERS, PLAIN_OPTIONS
from sdrt.weights.vetting import Keys

_DIFFUSERS = "_diffusers_version", (0, 43)
_TRANSFORMERS = "transformers_version", (5, 27)
_UNSET = (None,)
_OFF = (False, None)


def _fields(config: Any) -> str:
    return " ".join(field.name for field in dataclasses.fields(config))


# A folder's model_index.json

INDEX_FACTS = ("is_distilled", "force_zeros_for_empty_prompt")
INDEX = Keys(
    obeyed="unet transformer vae scheduler text_encoder text_encoder_2 tokenizer tokenizer_2",
    harmless="safety_checker requires_safety_checker feature_extractor image_encoder add_watermarker",
    only={**dict.fromkeys(INDEX_FACTS, (True, False)), "requires_aesthetics_score": _OFF},
    library=_DIFFUSERS,
)

# Schedulers. A configuration keeps the keys of the classes that it was derived from, so all classes share one list.

_SCHEDULER_OBEYED = f"{' '.join(PLAIN_OPTIONS)} {' '.join(INDEX_FACTS)} sdrt_*"
_SOLVER_DETAILS = (  # of solvers that sdrt lacks, or with no effect unless another option is on
    "skip_prk_steps variance_type lower_order_final euler_at_final predict_x0 disable_corrector solver_p tau_func "
    "predictor_order corrector_order noise_sampler_seed dynamic_thresholding_ratio sample_max_value tensor_format"
)
_SHIFTS = "shift base_shift max_shift base_image_seq_len max_image_seq_len"
DIFFUSION_SCHEDULER = Keys(
    obeyed=f"{_SCHEDULER_OBEYED} num_train_timesteps beta_start beta_end beta_schedule trained_betas "
    "rescale_betas_zero_snr timestep_spacing steps_offset set_alpha_to_one clip_sample_range",
    harmless=f"{_SOLVER_DETAILS} flow_shift time_shift_type shift_terminal",
    only={
        "_class_name": tuple(DIFFUSION_SCHEDULERS),
        "prediction_type": ("epsilon", "v_prediction", "sample"),
        "timestep_type": ("discrete",),
        "predict_epsilon": (True,),
        **dict.fromkeys(["thresholding", "use_flow_sigmas", "use_dynamic_shifting"], _OFF),
    },
    library=_DIFFUSERS,
)
FLOW_SCHEDULER = Keys(
    obeyed=f"{_SCHEDULER_OBEYED} {_SHIFTS} use_dynamic_shifting",
    harmless="training_shift upscale_mode",
    only={
        "_class_name": tuple(FLOW_SCHEDULERS),
        "num_train_timesteps": (1000,),
        "time_shift_type": ("exponential", "linear"),
        **dict.fromkeys(["invert_sigmas", "shift_terminal", "scale_factors"], _OFF),
    },
    library=_DIFFUSERS,
)
MOSS_SCHEDULER = dataclasses.replace(FLOW_SCHEDULER, only={**FLOW_SCHEDULER.only, "use_dynamic_shifting": _OFF})

# diffusers' networks

_TRAINING = "dropout decay min_decay inv_gamma power optimization_step update_after_step use_ema_warmup"
_UNET_ONLY = {
    "act_fn": ("silu", "swish"),
    "time_embedding_type": ("positional",),
    "resnet_time_scale_shift": ("default",),
    "mid_block_scale_factor": (1,),
    **dict.fromkeys(["class_embed_type", "num_class_embeds"], _UNSET),
}
PIXEL_UNET = Keys(
    obeyed=_fields(PixelUNetConfig),
    harmless=f"{_TRAINING} num_train_timesteps",
    only={
        **_UNET_ONLY,
        "downsample_type": ("conv",),
        "upsample_type": ("conv",),
        "mid_block_type": ("UNetMidBlock2D",),
    },
    library=_DIFFUSERS,
)
TEXT_UNET = Keys(
    obeyed=f"{_fields(TextUNetConfig)} use_linear_projection conv_in_kernel conv_out_kernel",
    harmless=f"{_TRAINING} upcast_attention addition_embed_type_num_heads class_embeddings_concat",
    only={
        **_UNET_ONLY,
        **dict.fromkeys(["encoder_hid_dim", "encoder_hid_dim_type", "cross_attention_norm"], _UNSET),
        **dict.fromkeys(["timestep_post_act", "time_embedding_act_fn"], _UNSET),
        **dict.fromkeys(["reverse_transformer_layers_per_block", "num_attention_heads"], _UNSET),
        **dict.fromkeys(["only_cross_attention", "mid_block_only_cross_attention", "dual_cross_attention"], _OFF),
        "resnet_skip_time_act": _OFF,
        "addition_embed_type": (None, "text_time"),
        "mid_block_type": ("UNetMidBlock2DCrossAttn",),
        "attention_type": ("default",),
        "resnet_out_scale_factor": (1,),
    },
    library=_DIFFUSERS,
)
VAE = Keys(
    obeyed=f"{_fields(VaeConfig)} in_channels out_channels down_block_types up_block_types",
    harmless=f"{_TRAINING} sample_size force_upcast batch_norm_momentum",
    only={
        "act_fn": ("silu", "swish"),
        "mid_block_add_attention": (True,),
        "patch_size": ([2, 2],),
        **dict.fromkeys(["latents_mean", "latents_std"], _UNSET),
    },
    counted={name: name for name in ("use_quant_conv", "use_post_quant_conv")},
    library=_DIFFUSERS,
)
FLUX = Keys(
    obeyed=f"{_fields(FluxConfig)} in_channels out_channels num_attention_heads joint_attention_dim "
    "pooled_projection_dim timestep_guidance_channels mlp_ratio",
    only={"patch_size": (1,), "eps": (1e-6,)},
    counted={
        "num_layers": "double_layers",
        "num_single_layers": "single_layers",
        "attention_head_dim": "head_size",
        "guidance_embeds": "guided",
    },
    library=_DIFFUSERS,
)
Z_IMAGE = Keys(
    obeyed=f"{_fields(ZImageConfig)} in_channels dim n_heads n_kv_heads cap_feat_dim",
    harmless="axes_lens siglip_feat_dim",
    only={"all_patch_size": ([2],), "all_f_patch_size": ([1],), "qk_norm": (True,), "t_scale": (1000,)},
    counted={"n_layers": "layers", "n_refiner_layers": "refiner_layers"},
    library=_DIFFUSERS,
)
MOSS = Keys(  # its class is its makers' own, so diffusers' version says nothing of its keys
    obeyed=f"{_fields(MossConfig)} dim ffn_dim freq_dim latent_channels num_heads text_dim",
    only={"rope_base": (10000,)},
    counted={"num_layers": "layers"},
)

# transformers' networks

_BOOKKEEPING = (
    "architectures model_type transformers_version dtype torch_dtype use_bfloat16 torchscript tokenizer_class "
    "*_token_id *dropout* initializer_* use_cache output_* return_dict* tie_* gradient_checkpointing unsloth_* "
    "chunk_size_feed_forward id2label label2id problem_type finetuning_task task_specific_params tf_legacy_loss "
    "is_encoder_decoder add_cross_attention vision_config* text_config*"
)
_TEXT_GENERATION = (
    "do_sample early_stopping temperature top_k top_p typical_p num_beam* num_return_sequences *_penalty "
    "min_length max_length *no_repeat_ngram_size remove_invalid_values"
)
_LIBRARY_HARMLESS = f"{_BOOKKEEPING} {_TEXT_GENERATION}"
_LIBRARY_ONLY: dict[str, tuple[Any, ...]] = {"auto_map": _UNSET, "pruned_heads": ({}, None)}
CLIP = Keys(
    obeyed=_fields(ClipConfig),
    harmless=f"{_LIBRARY_HARMLESS} is_decoder logit_scale_init_value",
    only={**_LIBRARY_ONLY, "is_causal": (True,)},
    library=_TRANSFORMERS,
)
T5 = Keys(
    obeyed=_fields(T5Config),
    harmless=f"{_LIBRARY_HARMLESS} num_decoder_layers scale_decoder_outputs n_positions",
    only={
        **_LIBRARY_ONLY,
        "feed_forward_proj": ("gated-gelu",),
        "dense_act_fn": ("gelu_new", "gelu_pytorch_tanh"),
        "is_gated_act": (True,),
        "is_decoder": _OFF,
    },
    counted={"num_layers": "num_layers"},
    library=_TRANSFORMERS,
)
LANGUAGE_MODEL = Keys(
    obeyed=f"{_fields(DecoderConfig)} hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim "
    "attention_bias mlp_bias rms_norm_eps rope_parameters rope_scaling partial_rotary_factor layer_types "
    "full_attention_interval linear_*",
    harmless=f"{_LIBRARY_HARMLESS} is_decoder max_position_embeddings sliding_window max_window_layers mtp_* "
    "mamba_ssm_dtype mlp_only_layers pretraining_tp",
    only={
        **_LIBRARY_ONLY,
        "hidden_act": ("silu", "swish"),
        "use_sliding_window": _OFF,
        "attn_output_gate": (True,),
        "is_causal": (True,),
    },
    counted={"num_hidden_layers": "layers"},
    library=_TRANSFORMERS,
)
