"""Small Wan pipelines with random weights, the clips that diffusers makes with them, and their single files."""

import diffusers
import flow_files
import numpy as np
import qwen_files
import torch
import transformers
from flow_miniatures import lively, t5_tokenizer
from sd_miniatures import photograph

VARIANTS = ["t2v", "ti2v", "t2v-a14b", "i2v-a14b"]
PROMPT, NEGATIVE = "a red kite above the sea", "blurry"
SETTINGS = {"width": 64, "height": 32, "video_frames": 9, "steps": 4, "seed": 3, "rng": "cpu", "cfg_scale": 3}
SETTINGS |= {"negative_prompt": NEGATIVE}
FIRST, LAST = (photograph(seed).resize((64, 32)) for seed in (0, 1))
KEY_FRAMES = {"ti2v": {"init_img": FIRST}, "i2v-a14b": {"init_img": FIRST, "end_img": LAST}}
_MAKERS_NAMES = {
    r"attn1\.": "self_attn.",
    r"attn2\.": "cross_attn.",
    r"\.to_out\.0\.": ".o.",
    r"\.to_(.)\.": r".\1.",
    "norm2": "norm3",
    r"net\.0\.proj": "0",
    r"net\.2": "2",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "^proj_out": "head.head",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
}
_MAKERS_UMT5 = {
    r"encoder\.block\.(\d)\.layer\.0\.layer_norm": r"blocks.\1.norm1",
    r"encoder\.block\.(\d)\.layer\.1\.layer_norm": r"blocks.\1.norm2",
    r"encoder\.block\.(\d)\.layer\.\d": r"blocks.\1",
    r"SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
    **{"SelfAttention": "attn", "DenseReluDense": "ffn", "wi_0": "gate.0", "wi_1": "fc1", r"\.wo\.": ".fc2."},
    **{r"encoder\.final_layer_norm": "norm", r"shared|encoder\.embed_tokens": "token_embedding"},
}


def vae(packed):
    """`packed` is that of the TI2V model."""
    sizes = {"base_dim": 8, "z_dim": 16, "num_res_blocks": 1}
    if packed:
        sizes |= {"z_dim": 48, "decoder_base_dim": 16, "is_residual": True, "patch_size": 2, "scale_factor_spatial": 16}
        sizes |= {"in_channels": 12, "out_channels": 12}
        sizes |= {"latents_mean": np.linspace(-1, 1, 48).tolist(), "latents_std": np.linspace(0.5, 2, 48).tolist()}
    network = diffusers.AutoencoderKLWan(**sizes).eval()
    for name, parameter in network.named_parameters():
        if name.endswith("weight"):
            parameter.data = torch.randn_like(parameter) * parameter[0].numel() ** -0.5
        else:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return network


def transformer(channels, extra=0):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 128, "ffn_dim": 96, "num_layers": 2}
    sizes |= {"text_dim": 32, "freq_dim": 32, "in_channels": channels + extra, "out_channels": channels}
    network = lively(diffusers.WanTransformer3DModel(**sizes))
    for name, parameter in network.named_parameters():  # or the 500 tokens of padding would drown the prompt
        parameter.data *= 2 if "attn2.norm_" in name or "attn2.to_v.weight" in name else 1
    network.patch_embedding.weight.data[:, channels + 4 :] *= 16  # and the noise the key frames
    return network


def scheduler():
    return diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)


def build(variant):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "num_heads": 2, "d_ff": 64, "num_layers": 2}
    parts = {
        "tokenizer": t5_tokenizer(),
        "text_encoder": lively(transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes))),
    }
    parts["scheduler"] = scheduler()
    shape = {"ti2v": (48,), "i2v-a14b": (16, 20)}.get(variant, (16,))
    parts |= {"vae": vae(variant == "ti2v"), "transformer": transformer(*shape), "expand_timesteps": variant == "ti2v"}
    if "a14b" in variant:
        parts |= {"transformer_2": transformer(*shape), "boundary_ratio": 0.8}
    pipeline = (diffusers.WanImageToVideoPipeline if variant in KEY_FRAMES else diffusers.WanPipeline)(**parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def clip(pipeline, init_img=None, end_img=None, **changes):
    """Frames as (frames, height, width, 3), from 0 to 255."""
    arguments = {"prompt": PROMPT, "negative_prompt": NEGATIVE, "width": 64, "height": 32, "num_frames": 9}
    arguments |= {"num_inference_steps": 4, "guidance_scale": 3, "generator": torch.Generator().manual_seed(3)}
    arguments |= {"max_sequence_length": 512} | ({"image": init_img, "last_image": end_img} if init_img else {})
    return np.rint(255 * pipeline(**arguments | changes).frames[0])


def makers_state(network):
    return flow_files.renamed(network.state_dict(), _MAKERS_NAMES.items())


def makers_umt5(network):
    return flow_files.renamed(network.state_dict(), _MAKERS_UMT5.items())


def single_files(pipeline, folder):
    """The path of the denoiser, and the other parts by their flags, as ComfyUI's users have them."""
    state = pipeline.text_encoder.state_dict()
    parts = {"t5xxl": flow_files.save(folder / "umt5.safetensors", state), "tokenizer": folder / "tokenizer"}
    pipeline.tokenizer.save_pretrained(parts["tokenizer"])
    parts["vae"] = flow_files.save(folder / "wan_vae.safetensors", qwen_files.wan_state(pipeline.vae))
    if pipeline.transformer_2:
        state = makers_state(pipeline.transformer)
        parts["high_noise_diffusion_model"] = flow_files.save(folder / "high_noise.safetensors", state)
    state = makers_state(pipeline.transformer_2 or pipeline.transformer)
    return flow_files.save(folder / "denoiser.safetensors", state, "model.diffusion_model."), parts
