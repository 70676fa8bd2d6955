"""The keys that diffusers 0.43 and transformers 5.27 read from every configuration, and from a model's index.

Those of each network stand beside its component.
"""

import dataclasses
from typing import Any

from sdrt.weights.vetting import Keys

DIFFUSERS = "_diffusers_version", (0, 43)
TRANSFORMERS = "transformers_version", (5, 27)
UNSET = (None,)
OFF = (False, None)


def fields_of(config: Any) -> str:
    """Name the fields of a network's configuration class, as `Keys` takes them."""
    return " ".join(field.name for field in dataclasses.fields(config))


# A folder's model_index.json

INDEX_FACTS = ("is_distilled", "force_zeros_for_empty_prompt", "requires_aesthetics_score")
INDEX = Keys(
    obeyed="unet transformer vae scheduler text_encoder text_encoder_2 tokenizer tokenizer_2 processor",
    harmless="safety_checker requires_safety_checker feature_extractor image_encoder add_watermarker",
    only=dict.fromkeys(INDEX_FACTS, (True, False)),
    library=DIFFUSERS,
)

# diffusers' networks

TRAINING = "dropout decay min_decay inv_gamma power optimization_step update_after_step use_ema_warmup"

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
TRANSFORMERS_HARMLESS = f"{_BOOKKEEPING} {_TEXT_GENERATION}"
TRANSFORMERS_ONLY: dict[str, tuple[Any, ...]] = {"auto_map": UNSET, "pruned_heads": ({}, None)}
