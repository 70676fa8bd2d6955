"""The miniatures of other_miniatures.py as single files, in their makers' names and ComfyUI's."""

import json

import flow_files
import oracles
import qwen_files
import sd_miniatures
import torch

_SD3 = {
    r"transformer_blocks": "joint_blocks",
    r"attn\.to_add_out": "context_block.attn.proj",
    r"attn\.norm_added_": "context_block.attn.ln_",
    r"\.(attn2?)\.to_out\.0": r".x_block.\1.proj",
    r"\.(attn2?)\.norm_": r".x_block.\1.ln_",
    r"norm1\.linear": "x_block.adaLN_modulation.1",
    r"norm1_context\.linear": "context_block.adaLN_modulation.1",
    r"ff\.": "x_block.mlp.",
    r"ff_context\.": "context_block.mlp.",
    **{r"net\.0\.proj": "fc1", r"net\.2": "fc2", "linear_1": "mlp.0", "linear_2": "mlp.2"},
    **{"time_text_embed.timestep_embedder": "t_embedder", "time_text_embed.text_embedder": "y_embedder"},
    **{"pos_embed.proj": "x_embedder.proj", "pos_embed.pos_embed": "pos_embed"},
    **{"^proj_out": "final_layer.linear", "norm_out.linear": "final_layer.adaLN_modulation.1"},
}
_COSMOS = {
    r"norm1\.linear_": "adaln_modulation_self_attn.",
    r"norm2\.linear_": "adaln_modulation_cross_attn.",
    r"norm3\.linear_": "adaln_modulation_mlp.",
    r"norm_out\.linear_": "final_layer.adaln_modulation.",
    **{r"to_out\.0": "output_proj", r"to_(.)\.": r"\1_proj.", r"norm_(.)\.": r"\1_norm."},
    **{"transformer_blocks": "blocks", "attn1": "self_attn", "attn2": "cross_attn"},
    **{"ff.net.0.proj": "mlp.layer1", "ff.net.2": "mlp.layer2", "^proj_out": "final_layer.linear"},
    **{"time_embed.t_embedder": "t_embedder.1", "time_embed.norm": "t_embedding_norm"},
    "patch_embed.proj": "x_embedder.proj.1",
}


def original_state(family, pipeline):
    state = dict(pipeline.transformer.state_dict())
    if family == "anima":
        adapter = {f"llm_adapter.{name}": x for name, x in pipeline.text_conditioner.state_dict().items()}
        return flow_files.renamed(state, _COSMOS.items()) | adapter
    if family != "sd3":
        state = flow_files.original_state(family, pipeline.transformer)
        return flow_files.renamed(state, [(r"(norms\.\d)\.weight", r"\1.scale")])

    block = r"(.*\.){}(\.\w+)"
    for attention in ("attn", "attn2"):
        flow_files.fuse(state, block, [f"{attention}.to_{x}" for x in "qkv"], f"x_block.{attention}.qkv")
    flow_files.fuse(state, block, [f"attn.add_{x}_proj" for x in "qkv"], "context_block.attn.qkv")
    scale_first = ("norm_out", f"transformer_blocks.{pipeline.transformer.config.num_layers - 1}.norm1_context")
    state |= {name: torch.cat(x.chunk(2)[::-1]) for name, x in state.items() if name.startswith(scale_first)}
    return flow_files.renamed(state, _SD3.items())


def single_files(family, pipeline, folder):
    """The denoiser's path, and the other parts by their flags."""
    vae = {sd_miniatures.original_vae_name(name): x for name, x in pipeline.vae.state_dict().items()}
    parts = {}
    if family == "flux2-dev":  # with its vocabulary inside, and no last norm
        llm = {f"model.{name}": x for name, x in pipeline.text_encoder.model.language_model.state_dict().items()}
        del llm["model.norm.weight"]
        tekken = torch.frombuffer(bytearray(json.dumps(oracles.tekken(2000)).encode()), dtype=torch.uint8)
        states = {"vae": vae, "llm": llm | {"tekken_model": tekken}}
    elif family == "anima":
        states = {"vae": qwen_files.wan_state(pipeline.vae)}
        parts["llm"] = flow_files.llama_cpp_file(folder / "llm.gguf", pipeline.text_encoder, pipeline.tokenizer)
        pipeline.t5_tokenizer.save_pretrained(parts.setdefault("tokenizer", folder / "tokenizer"))
    else:
        states = {"vae": vae}
        t5 = pipeline.text_encoder_3 if family == "sd3" else pipeline.text_encoder
        tokenizer = pipeline.tokenizer_3 if family == "sd3" else pipeline.tokenizer
        parts["t5xxl"] = flow_files.llama_cpp_file(folder / "t5.gguf", t5, tokenizer)
    if family == "sd3":
        clip_l = {name: x for name, x in pipeline.text_encoder.state_dict().items() if "projection" not in name}
        states |= {"clip_l": clip_l, "clip_g": pipeline.text_encoder_2.state_dict()}
    parts |= {flag: flow_files.save(folder / f"{flag}.safetensors", state) for flag, state in states.items()}
    prefix = "net." if family == "anima" else "model.diffusion_model."
    return flow_files.save(folder / "denoiser.safetensors", original_state(family, pipeline), prefix), parts
