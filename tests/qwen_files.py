"""The miniatures of qwen_miniatures.py as single files, in their makers' names and llama.cpp's."""

import re

import flow_files
import gguf
import torch

_WAN_RESNET = {
    r"norm1\.": "residual.0.",
    r"conv1\.": "residual.2.",
    r"norm2\.": "residual.3.",
    r"conv2\.": "residual.6.",
    "conv_shortcut": "shortcut",
}
_TRANSFORMER_RULES = {
    "qwen-image": {},
    "qwen-image-2.1": {},
    "krea2": {
        r"attn\.to_gate": "attn.gate",
        r"attn\.to_out\.0": "attn.wo",
        r"attn\.to_": "attn.w",
        r"attn\.norm_(.)\.weight": r"attn.qknorm.\1norm.scale",
        r"\.ff\.": ".mlp.",
        r"norm1\.weight": "prenorm.scale",
        r"norm2\.weight": "postnorm.scale",
        r"final_layer\.scale_shift_table": "last.modulation.lin",
        "scale_shift_table": "mod.lin",
        r"final_layer\.norm\.weight": "last.norm.scale",
        r"txt_in\.norm\.weight": "txtmlp.0.scale",
        **{"final_layer": "last", "img_in": "first", "time_mod_proj": "tproj.1", "text_fusion": "txtfusion"},
        **{"time_embed.linear_1": "tmlp.0", "time_embed.linear_2": "tmlp.2", "transformer_blocks": "blocks"},
        **{"txt_in.linear_1": "txtmlp.1", "txt_in.linear_2": "txtmlp.3"},
    },
    "flux3-klein": {
        r"attn\.to_out\.0": "attn_out",
        r"attn\.to_(.)": r"\1_proj",
        r"attn\.norm_q\.weight": "norm.query_norm.scale",
        r"attn\.norm_k\.weight": "norm.key_norm.scale",
        r"ff\.linear_": "mlp_",
        r"norm_out\.linear": "final_layer.image.adaLN_modulation.1",
        r"\.linear\.weight": ".lin.weight",
        **{"proj_out": "final_layer.image.linear", "x_embedders": "emb_in", "context_embedder": "txt_in"},
        **{"^mode_blocks": "content_mode_blocks", "single_transformer_blocks": "single_blocks"},
        **{"^timestep_embedder": "time_in", "linear_1": "in_layer", "linear_2": "out_layer"},
    },
}


def original_state(family, pipeline):
    transformer = pipeline.transformer
    state = dict(transformer.state_dict())
    for name in list(state):
        if name.endswith("img_mlp.proj.weight"):
            parts = [state.pop(name.replace("proj", "gate_layer")), state.pop(name)]
            state[name.replace("proj", "gate_up")] = torch.cat(parts)
        elif re.fullmatch(r"transformer_blocks.*scale_shift_table", name):
            state[name] = state[name].flatten()
        elif family == "flux3-klein" and name.startswith("norm_out"):
            state[name] = torch.cat(state[name].chunk(2)[::-1])
            state["repa_projectors.0.weight"] = torch.ones(4, 4)
    state |= {"__index_timestep_zero__": torch.zeros(0)} if transformer.config.get("zero_cond_t") else {}
    return flow_files.renamed(state, _TRANSFORMER_RULES[family].items())


def wan_state(vae):
    """Wan 2.2's names for a VAE with shortcuts, and otherwise Wan 2.1's."""
    depth = vae.config.num_res_blocks

    def straight_through(match):
        return f"upsamples.{int(match[1]) * (depth + 2) + (int(match[3]) if match[2] == 'resnets' else depth + 1)}"

    if vae.config.get("is_residual"):
        levels = {r"(down|up)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples"}
        levels[r"down_blocks\.(\d)\.downsampler"] = rf"downsamples.\1.downsamples.{depth}"
        levels[r"up_blocks\.(\d)\.upsampler"] = rf"upsamples.\1.upsamples.{depth + 1}"
    else:
        levels = {"down_blocks": "downsamples", r"up_blocks\.(\d)\.(resnets|upsamplers)\.(\d)": straight_through}
    middle = {r"mid_block\.resnets\.0": "middle.0", r"mid_block\.attentions\.0": "middle.1"}
    ends = {r"mid_block\.resnets\.1": "middle.2", "conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2"}
    rules = _WAN_RESNET | levels | middle | ends | {"^quant_conv": "conv1", "post_quant_conv": "conv2"}
    return flow_files.renamed(vae.state_dict(), rules.items())


def mmproj_file(path, tower):
    """The names are those of gguf's own table."""
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower.config.depth)
    ends = {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2", "merger.norm": "v.post_ln"}
    ends |= {"patch_embed.proj": "v.patch_embd", "pos_embed": "v.position_embd"}
    ends |= {"merger.mlp.0": "mm.0", "merger.mlp.2": "mm.2", "merger.ln_q": "v.post_ln"}
    for number, layer in enumerate(getattr(tower.config, "deepstack_visual_indexes", [])):
        for theirs in ("norm", "linear_fc1", "linear_fc2"):
            ends[f"deepstack_merger_list.{number}.{theirs}"] = f"v.deepstack.{layer}.{theirs.removeprefix('linear_')}"
    arrays = {}
    for name, x in tower.state_dict().items():
        layer, _, kind = name.rpartition(".")
        arrays[f"{ends.get(layer) or table.get_name(f'visual.{layer}')}.{kind}"] = x.numpy()
    frames = arrays["v.patch_embd.weight"]
    arrays |= {"v.patch_embd.weight": frames[:, :, 0].copy(), "v.patch_embd.weight.1": frames[:, :, 1].copy()}

    def describe(writer):
        writer.add_vision_head_count(tower.config.num_heads)
        writer.add_vision_n_wa_pattern(2)

    flow_files.write_gguf(path, "clip", arrays, describe)
    return path


def single_files(family, pipeline, folder):
    """The denoiser's path, and the other parts by their flags. The encoders are llama.cpp's."""
    encoder = getattr(pipeline.text_encoder, "model", pipeline.text_encoder)
    reader = pipeline.processor if family.startswith("qwen-image") else pipeline.tokenizer
    tokenizer = getattr(reader, "tokenizer", reader)
    parts = {"llm": flow_files.llama_cpp_file(folder / "llm.gguf", encoder.language_model, tokenizer)}
    if family.startswith("qwen-image"):
        parts["llm_vision"] = mmproj_file(folder / "mmproj.gguf", encoder.visual)
    state = pipeline.vae.state_dict() if family == "flux3-klein" else wan_state(pipeline.vae)
    parts["vae"] = flow_files.save(folder / "vae.safetensors", state)
    state = original_state(family, pipeline)
    return flow_files.save(folder / "denoiser.safetensors", state, "model.diffusion_model."), parts
