"""Steering Stable Diffusion's UNet: ControlNets' files, their hints, and the step that runs them with it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdrt.denoisers import unet_files
from sdrt.denoisers.steering import Hint, ImageTokens, Steering
from sdrt.errors import ModelError
from sdrt.graph.tensor import Tensor
from sdrt.nets.control_net import CONTROL_TYPES, Control, ControlNet, ControlNetConfig
from sdrt.nets.ip_adapter import IpAdapter
from sdrt.nets.running import Compile
from sdrt.nets.text_unet import ImagePrompt, TextUNet
from sdrt.sampling.denoiser import Denoiser
from sdrt.weights.checkpoint import Part
from sdrt.weights.known_keys import OFF, fields_of
from sdrt.weights.names import Tensors, count, renamed, under, unet_names
from sdrt.weights.vetting import check_config

_ORIGINAL_NAMES = {
    "input_hint_block.0": "controlnet_cond_embedding.conv_in",
    **{f"input_hint_block.{2 * i + 2}": f"controlnet_cond_embedding.blocks.{i}" for i in range(6)},
    "input_hint_block.14": "controlnet_cond_embedding.conv_out",
    **{f"zero_convs.{i}.0": f"controlnet_down_blocks.{i}" for i in range(12)},
    "middle_block_out.0": "controlnet_mid_block",
}
_KEYS = dataclasses.replace(
    unet_files.KEYS,
    obeyed=f"{unet_files.KEYS.obeyed} {fields_of(ControlNetConfig)} num_trans_channel num_trans_head num_proj_channel",
    only={
        **unet_files.KEYS.only,
        "mid_block_type": ("UNetMidBlock2DCrossAttn", "UNetMidBlock2D"),
        "conditioning_channels": (3,),
        "controlnet_conditioning_channel_order": ("rgb",),
        "global_pool_conditions": OFF,
    },
)
_FAMILIES = {768: "SD 1.5", 1024: "SD 2", 2048: "SDXL"}  # by the width of their text


class Steer(NamedTuple):
    """The last of a branch's arguments. It is the same for each branch."""

    controls: Sequence[Control] = ()
    ip_adapter: Any = None
    ip_strength: Any = None


def run_steered(unet: TextUNet, x: Tensor, timestep: Tensor, conditions: Mapping[str, Tensor], steer: Steer) -> Tensor:
    """Run the UNet with its ControlNets, as one plan."""
    state = unet.embed(x, timestep, conditions)
    if isinstance(steer.ip_adapter, IpAdapter):
        projections = dict(zip(unet.cross_attentions(), steer.ip_adapter.ip_adapter.values(), strict=True))
        state = state._replace(context=ImagePrompt(state.context, conditions["image"], steer.ip_strength, projections))
    state = unet.run_down(state)
    for control in steer.controls:
        state = control.network.steer(state, control, x, timestep, conditions)
    return unet.finish(unet.run_up(state))


class UNetSteering(Steering):
    def __init__(self, unet: TextUNet, compile: Compile) -> None:
        self._unet = unet
        self._embed_hint = compile("diffusion", unet, ControlNet.embed_hint, label="ControlNet's hint layers")

    def control_net(self, part: Part) -> ControlNet:
        original = unet_names(under(part.tensors, "control_model.", ""))
        tensors = {renamed(name, _ORIGINAL_NAMES): weight for name, weight in original.items()}
        if "controlnet_mid_block.weight" not in tensors:
            raise ModelError("it is a ControlNet for Z-Image. Use one that was made for this model.")
        check_config("configuration", part.config, _KEYS, {})

        unet = self._unet
        text_widths = {weight.shape[1] for name, weight in tensors.items() if name.endswith("attn2.to_k.weight")}
        has_sizes = "add_embedding.linear_1.weight" in tensors
        if text_widths - {unet.config.cross_attention_dim} or (has_sizes and not unet.add_embedding):
            family = "SDXL" if has_sizes else _FAMILIES.get(max(text_widths), "another family")
            raise ModelError(f"it is a ControlNet for {family}. Use one that was made for this model.")
        network = ControlNet(vars(unet.config) | {"time_cond_proj_dim": None} | part.config | _sizes(tensors))
        if network.skip_channels != unet.skip_channels:
            raise ModelError("its layers are not those of this model's UNet. Use one that was made for this model.")
        return network.load(tensors, strict=True)

    def embed_hint(self, network: ControlNet, hint: Hint) -> Any:
        pixels = hint.pixels[None] / 2 + 0.5
        if hint.kind == "repaint" and hint.painted is not None:  # Union was trained with black there, the others -1
            pixels = np.where(hint.painted, np.float32(0 if network.type_count else -1), pixels)
        one_hot = np.eye(network.type_count, dtype=np.float32)[CONTROL_TYPES[hint.kind]] if network.type_count else None
        embedded = self._embed_hint(network, pixels, one_hot)
        self._embed_hint.keep(embedded)
        return embedded

    def steered(self, denoiser: Denoiser, controls: Sequence[Control], image: ImageTokens | None) -> Denoiser:
        conditions = [branch[0] for branch in denoiser.branches]
        steer = Steer(controls)
        if image:
            conditions = [each | {"image": tokens} for each, tokens in zip(conditions, image.by_branch, strict=False)]
            steer = Steer(controls, image.adapter, np.array([image.strength], np.float32))
        return dataclasses.replace(denoiser, branches=[(each, steer) for each in conditions])


def _sizes(tensors: Tensors) -> dict[str, Any]:
    """Read what a ControlNet's tensors show. The rest is as in its configuration, or else in the model's UNet."""
    hint = "controlnet_cond_embedding"
    hint_layers = [f"{hint}.conv_in", *(f"{hint}.blocks.{i}" for i in range(1, count(tensors, f"{hint}.blocks"), 2))]
    return unet_files.encoder_sizes(tensors) | {
        "mid_block_type": "UNetMidBlock2DCrossAttn" if count(tensors, "mid_block.attentions") else "UNetMidBlock2D",
        "addition_embed_type": "text_time" if "add_embedding.linear_1.weight" in tensors else None,
        "conditioning_embedding_out_channels": [len(tensors[f"{layer}.weight"]) for layer in hint_layers],
        "num_control_type": len(tensors["task_embedding"]) if "task_embedding" in tensors else 0,
        "num_trans_layer": count(tensors, "transformer_layes"),
    }
