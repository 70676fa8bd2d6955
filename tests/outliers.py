"""Giving a pipeline with random weights what trained ones are reported to have. Each change keeps the prompt heard.

stream: two channels of a residual stream are constant, and 1e3 to 1e5 times the rest. The norms' gains make up for it.
hidden: two channels inside each feed-forward layer are 1e4 times the rest, and the next layer undoes that.
logits: one attention of the denoiser has logits in the hundreds.
vae: the decoder's stream has channels of 1e5, and groups whose mean is thousands of times their spread.
"""

import re

import torch
from flow_miniatures import networks_of

KINDS = ("stream", "hidden", "logits", "vae")
CHANNELS = [1, 6]
SIGNS = [1.0, -1.0]

# Where a constant enters a stream, and its size. The text encoders have theirs on every token (T5), or on the first.
_STREAM_BIASES = r"((x|context|video)_embedder|all_x_embedder\.2-1|cap_embedder\.1|text_embedder\.proj|.*proj_in)\.bias"
_FEED_FORWARD = {
    "net.0.proj": "net.2",
    "linear_in": "linear_out",
    "w3": "w2",
    "wi_1": "wo",
    "up_proj": "down_proj",
    "fc1": "fc2",
}
_QUERIES = r"(transformer_blocks\.0\.attn\.norm_q|layers\.0\.attention\.norm_q|layers\.0\.q_norm)\.weight"
_UNET_ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn1"


def _networks(pipeline):
    names = ("text_encoder", "text_encoder_2", "unet", "transformer")
    return {name: network for name in names if (network := getattr(pipeline, name, None)) is not None}


def _denoiser(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


def _constants(like, size):
    return size * torch.tensor(SIGNS).to(like)


def _stream(pipeline, run):
    denoiser = _denoiser(pipeline)
    for name, parameter in denoiser.named_parameters():
        if re.fullmatch(_STREAM_BIASES, name) or name.endswith("pad_token"):
            parameter[..., CHANNELS] = _constants(parameter, 1e5)
        elif re.fullmatch(r".*attentions\.\d+\.proj_out\.weight", name):
            parameter[:, CHANNELS] = 0
    for network in _networks(pipeline).values():
        for name, parameter in network.named_parameters():
            if name == "shared.weight":
                parameter[:, CHANNELS] = _constants(parameter, 1e4)
            elif name.endswith("position_embedding.weight"):
                parameter[0, CHANNELS] = _constants(parameter, 1e3)
            elif name.endswith("embed_tokens.weight") and network is not denoiser:
                first = pipeline.tokenizer.convert_tokens_to_ids("<|im_start|>")
                parameter[first, CHANNELS] = _constants(parameter, 1e4)
    if hasattr(pipeline, "unet") and getattr(pipeline, "text_encoder_2", None):  # SDXL reads states that are not normed
        columns = [start + each for start in (0, pipeline.text_encoder.config.hidden_size) for each in CHANNELS]
        for name, parameter in denoiser.named_parameters():
            if re.search(r"attn2\.to_[kv]\.weight", name):
                parameter[:, columns] /= 100
    _restore_gains(pipeline, run)


def _restore_gains(pipeline, run):
    """A norm divides by the huge channels. Raise its gain on the others until they are of unit size again."""
    hooks = {}

    def restore(norm, arguments):
        hooks.pop(norm).remove()
        x = arguments[0]
        if x.shape[-1] <= max(CHANNELS):
            return
        others = torch.ones(x.shape[-1], dtype=torch.bool, device=x.device)
        others[CHANNELS] = False
        gain = (x.square().mean(-1) / x[..., others].square().mean(-1)).sqrt().median().item()
        if gain < 10:
            return
        if not hasattr(norm, "linear"):
            norm.weight[others] *= gain
            return
        if type(norm).__name__ == "FinalLayer":  # Z-Image's has no gain, and a linear layer follows
            norm.linear.weight[:, others] *= gain
            return
        scales = {6: (1, 4), 3: (1,), 2: (0,)}[len(norm.linear.weight) // len(others)]  # FLUX.1's modulations
        for i in scales:
            norm.linear.weight.unflatten(0, (-1, len(others)))[i, others] *= gain
            bias = norm.linear.bias.view(-1, len(others))
            bias[i, others] = gain * (1 + bias[i, others]) - 1

    for network in _networks(pipeline).values():
        for module in network.modules():
            kind = type(module).__name__
            has_gain = getattr(module, "weight", None) is not None or hasattr(module, "linear")
            if ("Norm" in kind or kind == "FinalLayer") and kind != "GroupNorm" and has_gain:
                hooks[module] = module.register_forward_pre_hook(restore)
    run()
    for hook in hooks.values():
        hook.remove()


def _hidden(pipeline):
    for network in _networks(pipeline).values():
        layers = dict(network.named_modules())
        for name, first in layers.items():
            for ending, following in _FEED_FORWARD.items():
                if name.endswith(f".{ending}"):
                    second = layers[name.removesuffix(ending) + following]
                    rows = [each + second.in_features * (ending == "linear_in") for each in CHANNELS]  # past the gate's
                    for parameter in first.parameters():
                        parameter[rows] *= 1e4
                    second.weight[:, CHANNELS] /= 1e4


def _logits(pipeline):
    for name, parameter in _denoiser(pipeline).named_parameters():
        if re.fullmatch(_QUERIES, name):
            parameter *= 40 / parameter.mean()
        elif name in (f"{_UNET_ATTENTION}.to_q.weight", f"{_UNET_ATTENTION}.to_k.weight"):
            parameter *= (50 / parameter.shape[1]) ** 0.5 / parameter.std()


def _vae(decoder):
    for stage in decoder.up_blocks:
        first = stage.resnets[0]
        first.conv2.weight[CHANNELS] *= 1e5
        if first.conv_shortcut is not None:
            first.conv_shortcut.weight[:, CHANNELS] = 0
        for upsampler in stage.upsamplers or ():
            upsampler.conv.weight[:, CHANNELS] = 0
            upsampler.conv.weight[CHANNELS] *= 1e5
        for resnet in stage.resnets:
            group = resnet.conv1.out_channels // resnet.norm2.num_groups
            resnet.conv1.weight[-group:] /= 100
            resnet.conv1.bias[-group:] = 10


@torch.no_grad()
def add(pipeline, run, kinds=KINDS):
    """In place. `run` makes a picture with the pipeline."""
    if "stream" in kinds:
        _stream(pipeline, run)
    if "hidden" in kinds:
        _hidden(pipeline)
    if "logits" in kinds:
        _logits(pipeline)
    if "vae" in kinds:
        _vae(pipeline.vae.decoder)


@torch.no_grad()
def round_weights(pipeline, dtype):
    """So that a file of this type holds the very weights that the oracle has."""
    for network in networks_of(pipeline):
        for tensor in network.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(tensor.to(dtype))
