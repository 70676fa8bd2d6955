"""SmolLM2 as a GGUF file with llama.cpp's names, header and order of rows."""

import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

import sdrt

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_smollm(path):
    """Write it in F32, with the `gguf` package alone."""
    config, tokenizer = (
        json.loads(Path(hf_hub_download(REPOSITORY, f"{x}.json")).read_bytes()) for x in ("config", "tokenizer")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary = tokenizer["model"]["vocab"]
    tokens, special = sorted(vocabulary, key=vocabulary.get), {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    pairs = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, weight in sdrt.load_weights(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        values = weight.numpy().astype(np.float32)
        if "q_proj" in name or "k_proj" in name:  # the rows that RoPE pairs become neighbours
            values = values.reshape(-1, 2, pairs, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
