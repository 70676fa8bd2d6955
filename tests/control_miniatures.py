"""ControlNets and IP-Adapters with random weights, for the miniatures."""

import diffusers
import torch
import transformers
from miniatures import perturbed
from safetensors.torch import save_file
from sd_miniatures import original_unet_names


def _without_zeros(network, seed, deviation):
    """The layers that join a ControlNet to its model start at zero."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in network.parameters():
        if parameter.ndim > 1 and not parameter.any():
            parameter.data = torch.randn(parameter.shape, generator=generator) * deviation / parameter[0].numel() ** 0.5
    return perturbed(network, seed)


def control_net(unet, seed=1, types=0, **changes):
    torch.manual_seed(seed)
    config = {key: value for key, value in unet.config.items() if key[0] != "_"} | {"in_channels": 4}
    config["conditioning_embedding_out_channels"] = (8, 8, 16, 16)
    kind = diffusers.ControlNetModel
    if types:
        kind = diffusers.ControlNetUnionModel
        config |= {"num_control_type": types, "num_trans_channel": 32, "num_proj_channel": 32, "num_trans_head": 4}
    network = _without_zeros(kind.from_config(config | changes), seed, 1)
    for name, parameter in network.named_parameters():
        parameter.data *= 2.5 if "cond_embedding" in name and parameter.ndim > 1 else 0.2 if "task" in name else 1
    return network


def save_original(network, unet, path):
    """As its makers' single files have it."""
    rename, hint = original_unet_names(unet), "controlnet_cond_embedding"
    names = {f"{hint}.conv_in": "input_hint_block.0", f"{hint}.conv_out": "input_hint_block.14"}
    names |= {f"{hint}.blocks.{i}": f"input_hint_block.{2 + 2 * i}" for i in range(6)}
    names |= {f"controlnet_down_blocks.{i}": f"zero_convs.{i}.0" for i in range(12)}
    names["controlnet_mid_block"] = "middle_block_out.0"
    state = {}
    for name, x in network.state_dict().items():
        layer, _, kind = name.rpartition(".")
        state["control_model." + (f"{names[layer]}.{kind}" if layer in names else rename(name))] = x
    (torch.save if path.suffix == ".pth" else save_file)(state, path)
    return path


def z_image_control_net(transformer, version):
    torch.manual_seed(2)
    sizes = {key: transformer.config[key] for key in ("dim", "n_heads", "n_kv_heads")}
    if version != "1":
        sizes |= {"control_refiner_layers_places": [0, 1]}
        sizes["add_control_noise_refiner"] = "control_layers" if version == "2.0" else "control_noise_refiner"
    network = diffusers.ZImageControlNetModel([0, 1], control_in_dim=4 if version == "1" else 9, **sizes)
    return _without_zeros(network, 2, 0.7)


def clip_vision(width=64):
    torch.manual_seed(4)
    sizes = {"hidden_size": width, "intermediate_size": 96, "num_attention_heads": 1, "projection_dim": 48}
    config = transformers.CLIPVisionConfig(
        **sizes, num_hidden_layers=2, image_size=28, patch_size=14, hidden_act="gelu"
    )
    return perturbed(transformers.CLIPVisionModelWithProjection(config))


def ip_adapter(unet, plus):
    """The state that its makers save."""
    generator, width = torch.Generator().manual_seed(5), unet.config.cross_attention_dim
    shapes = {"proj.weight": (4 * width, 48), "proj.bias": (4 * width,), "norm.weight": (width,), "norm.bias": (width,)}
    if plus:
        shapes = {"latents": (1, 6, 32), "proj_in.weight": (32, 64), "proj_in.bias": (32,), "proj_out.bias": (width,)}
        shapes |= {"proj_out.weight": (width, 32), "norm_out.weight": (width,), "norm_out.bias": (width,)}
        layer = {f"{norm}.{kind}": (32,) for norm in ("0.norm1", "0.norm2", "1.0") for kind in ("weight", "bias")}
        layer |= {"0.to_q.weight": (128, 32), "0.to_kv.weight": (256, 32), "0.to_out.weight": (32, 128)}
        layer |= {"1.1.weight": (128, 32), "1.3.weight": (32, 128)}
        shapes |= {f"layers.{i}.{name}": shape for i in range(4) for name, shape in layer.items()}
    layers = [unet.get_submodule(name.removesuffix(".processor")) for name in unet.attn_processors]
    projections = {
        f"{i}.to_{x}_ip.weight": (each.inner_dim, width) for i, each in enumerate(layers) if i % 2 for x in "kv"
    }
    draw = lambda shape: torch.randn(shape, generator=generator) / (shape[-1] ** 0.5 if shape[1:] else 1)
    parts = {"image_proj": shapes, "ip_adapter": projections}
    return {part: {name: draw(shape) for name, shape in each.items()} for part, each in parts.items()}
