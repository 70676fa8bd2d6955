"""The miniatures in the forms that people download: original single files, and llama.cpp's encoders."""

import base64
import json
import re

import gguf
import numpy as np
import sd_miniatures
import torch
from safetensors.torch import save_file


def fuse(state, pattern, parts, fused):
    """Stacks the tensors that match `pattern` with each of `parts` in the place of its {}."""
    for found in filter(None, [re.fullmatch(pattern.format(parts[0]), name) for name in state]):
        start, end = found.groups()
        state[start + fused + end] = torch.cat([state.pop(start + part + end) for part in parts])


def renamed(state, rules):
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, name): x for name, x in state.items()}
    return state


def original_state(family, transformer):
    state, block = dict(transformer.state_dict()), r"(.*\.){}(\.\w+)"
    if family == "moss-image":
        fuse(state, block, "qkv", "qkv")
        return state
    if family == "z-image":
        fuse(state, block, ["to_q", "to_k", "to_v"], "qkv")
        return renamed(state, [(r"all_(\w+)\.2-1", r"\1"), (r"to_out\.0", "out"), (r"\.norm_([qk])", r".\1_norm")])
    qkv = [f"attn.to_{x}" for x in "qkv"]
    fuse(state, r"(single.*\.){}(\.\w+)", [*qkv, "proj_mlp"], "linear1")
    fuse(state, block, qkv, "img_attn.qkv")
    fuse(state, block, [f"attn.add_{x}_proj" for x in "qkv"], "txt_attn.qkv")
    state |= {name: torch.cat(x.chunk(2)[::-1]) for name, x in state.items() if name.startswith("norm_out")}
    rules = {
        r"single_transformer_(blocks\.\d+)": r"single_\1",
        r"transformer_(blocks\.\d+)": r"double_\1",
        r"attn\.to_qkv_mlp_proj": "linear1",
        r"(single.*)(attn\.to_out|proj_out)": r"\1linear2",
        r"(single.*)norm\.linear": r"\1modulation.lin",
        r"(single.*)attn\.norm_": r"\1norm.",
        r"attn\.norm_added_": "txt_attn.norm.",
        r"attn\.norm_": "img_attn.norm.",
        r"norm\.q\.weight": "norm.query_norm.scale",
        r"norm\.k\.weight": "norm.key_norm.scale",
        r"attn\.to_out\.0": "img_attn.proj",
        r"attn\.to_add_out": "txt_attn.proj",
        r"norm1\.linear": "img_mod.lin",
        r"norm1_context\.linear": "txt_mod.lin",
        r"ff\.": "img_mlp.",
        r"ff_context\.": "txt_mlp.",
        r"net\.0\.proj|linear_in": "0",
        r"net\.2|linear_out": "2",
        r"(stream_modulation\w*)\.linear": r"\1.lin",
        r"time_\w+_embed\.": "",
        "timestep_embedder": "time_in",
        "guidance_embedder": "guidance_in",
        "^text_embedder": "vector_in",
        "linear_1": "in_layer",
        "linear_2": "out_layer",
        "^x_embedder": "img_in",
        "context_embedder": "txt_in",
        "^proj_out": "final_layer.linear",
        r"norm_out\.linear": "final_layer.adaLN_modulation.1",
    }
    return renamed(state, rules.items())


def save(path, state, prefix="", metadata=None):
    save_file({prefix + name: x.contiguous().clone() for name, x in state.items()}, path, metadata)
    return path


def single_files(family, pipeline, folder):
    """The denoiser's path, and the other parts by their flags."""
    vae = {sd_miniatures.original_vae_name(name): x for name, x in pipeline.vae.state_dict().items()}
    states = {"vae": renamed(vae, [("^quant", "encoder.quant"), ("^post_quant", "decoder.post_quant")])}
    if family == "flux1":
        states |= {"clip_l": pipeline.text_encoder.state_dict(), "t5xxl": pipeline.text_encoder_2.state_dict()}
    else:
        prefix = "model.language_model." if family == "moss-image" else "model."
        states["llm"] = {prefix + name: x for name, x in pipeline.text_encoder.state_dict().items()}
    (pipeline.tokenizer_2 if family == "flux1" else pipeline.tokenizer).save_pretrained(folder / "tokenizer")
    parts = {flag: save(folder / f"{flag}.safetensors", state) for flag, state in states.items()}
    name = "z_image_turbo" if family == "z-image" else "denoiser"  # the miniature has Turbo's shift
    denoiser = save(folder / f"{name}.safetensors", original_state(family, pipeline.transformer))
    return denoiser, parts | {"tokenizer": folder / "tokenizer"}


def write_gguf(path, architecture, arrays, describe=lambda writer: None, types=lambda name, x: None):
    writer = gguf.GGUFWriter(path, architecture or "none")
    if not architecture:
        writer.kv_data[0].clear()
    describe(writer)
    for name, x in arrays.items():
        x, kind = np.ascontiguousarray(x, np.float32), types(name, x)
        writer.add_tensor(name, gguf.quantize(x, kind) if kind else x, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_vocabulary(writer, tokenizer):
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    ids, added = tokenizer.get_vocab(), {token["content"] for token in whole["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in added else 1 for token in tokens])
    if "merges" in whole["model"]:
        writer.add_token_merges([" ".join(pair) for pair in whole["model"]["merges"]])
    else:
        writer.add_token_scores([score for _, score in whole["model"]["vocab"]])
        if table := re.search(r'"precompiled_charsmap":"(.*?)"', tokenizer.backend_tokenizer.to_str()):
            writer.add_precompiled_charsmap(base64.b64decode(table[1]))


def _as_qwen35(name, x, c):
    """Norms gain their 1, the decay its sign, and value heads are dealt out in turn."""
    keys, size = c.linear_num_key_heads, c.linear_value_head_dim
    deal = lambda x, each: x.reshape(keys, -1, each, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
    if "linear_attn" not in name:
        return x + 1 if "norm" in name else x
    if "in_proj_qkv" in name or "conv1d" in name:
        return torch.cat([x[: 2 * keys * size], deal(x[2 * keys * size :], size)]).squeeze()
    if "out_proj" in name:
        return deal(x.T, size).T
    return x if "norm" in name else deal(-x.exp() if "A_log" in name else x, size if "in_proj_z" in name else 1)


def llama_cpp_file(path, network, tokenizer, types=lambda name, x: None):
    """Named by the gguf package's own table."""
    c, state = network.config, network.state_dict()
    kind = {"t5": "t5encoder", "qwen3_5_text": "qwen35", "qwen3_vl_text": "qwen3vl", "qwen2_5_vl_text": "qwen2vl"}
    kind = (kind | {"mistral": "llama"}).get(c.model_type, c.model_type)
    table = gguf.get_tensor_name_map(
        {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}[kind], c.num_hidden_layers
    )
    arrays = {}
    for name, x in state.items():
        if kind == "llama" and re.search("[qk]_proj", name):
            x = x.reshape(-1, 2, c.head_dim // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        x = _as_qwen35(name, x, c) if kind == "qwen35" else x
        name = name.replace("encoder.embed_tokens", "shared").replace("dt_bias", "dt_proj.bias")
        arrays[table.get_name(name if kind == "t5encoder" else f"model.{name}", (".weight", ".bias"))] = x
    spare = {name.replace("blk.3.", "blk.4."): x for name, x in arrays.items() if kind == "qwen35" and "blk.3." in name}

    def describe(writer):
        writer.add_block_count(c.num_hidden_layers + bool(spare))
        writer.add_head_count(c.num_attention_heads)
        _add_vocabulary(writer, tokenizer)
        if kind != "t5encoder":
            writer.add_rope_freq_base(c.rope_parameters["rope_theta"])
            writer.add_layer_norm_rms_eps(c.rms_norm_eps)
        if kind == "qwen3vl":
            writer.add_rope_dimension_sections([*c.rope_parameters["mrope_section"], 0])
        if spare:
            writer.add_nextn_predict_layers(1)

    return write_gguf(path, kind, arrays | spare, describe, types)
