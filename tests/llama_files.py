"""Models for examples/chat.py, with llama.cpp's names, header and order of rows."""

import json
import runpy
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

import sdrt
from sdrt.diagnostics.random_models import random_weight
from sdrt.graph.dtypes import F32, as_dtype

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
Llama = runpy.run_path(str(Path(__file__).parents[1] / "examples/chat.py"))["Llama"]


def write_smollm(path):
    """Write SmolLM2 in F32, with the `gguf` package alone."""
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


class RandomLlama(dict):
    """What `sdrt.load_weights` would give for a GGUF file. By default it is as wide as Llama 3 8B."""

    def __init__(self, kind, layers, width=4096, words=128256):
        hidden, kv_width = width * 7 // 2, width // 4
        shapes = {"token_embd": (words, width), "output": (words, width)}
        shapes["output_norm"] = (width,)
        block = {"attn_norm": (width,), "attn_q": (width, width), "attn_output": (width, width)}
        block |= {"attn_k": (kv_width, width), "attn_v": (kv_width, width), "ffn_norm": (width,)}
        block |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
        shapes |= {f"blk.{number}.{name}": shape for number in range(layers) for name, shape in block.items()}
        for name, shape in shapes.items():  # a number in its name has every matrix quantised, as llama.cpp does
            self[f"{name}.weight"] = random_weight(f"all.0.{name}.weight", shape, as_dtype(kind) if shape[1:] else F32)
        self.metadata = {
            "block_count": layers,
            "embedding_length": width,
            "feed_forward_length": hidden,
            "attention.head_count": width // 128,
            "attention.head_count_kv": kv_width // 128,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 5e5,
        }

    def bytes_per_token(self):
        return sum(weight.dtype.nbytes(weight.shape) for name, weight in self.items() if "embd" not in name)
