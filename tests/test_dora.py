"""DoRA, and alphas that are kept outside the tensors."""

import json

import numpy as np
import peft
import pytest
import torch
from helpers import drawer, error
from safetensors.torch import save_file
from test_lora import adapters_of, kinds, loaded_net, lora, save

import sdrt
from sdrt import nn
from sdrt.lora.adapters import Adapters

draw = drawer("dora")


def test_dora_equals_pefts(tmp_path):
    net = loaded_net()
    theirs = torch.nn.ModuleDict({"dense": torch.nn.Linear(64, 12), "conv": torch.nn.Conv2d(6, 8, 3)})
    theirs.load_state_dict({name: torch.tensor(x.numpy()) for name, x in net.named_weights().items()})
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["dense", "conv"], use_dora=True)
    model = peft.get_peft_model(theirs, config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data += torch.tensor(draw(*parameter.shape))
    save_file(peft.get_peft_model_state_dict(model), tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config.to_dict(), default=list))
    adapters_of(net).apply([lora(tmp_path / "adapter_model.safetensors")])
    for name, want in model.merge_and_unload().state_dict().items():
        assert error(net.named_weights()[name].numpy(), want) < 1e-5


def decomposed(weight, change, axis):
    """LyCORIS's magnitudes for this axis, and the weight that they give."""
    merged = weight + change.reshape(weight.shape)
    norms = torch.linalg.vector_norm(merged, dim=[i for i in range(merged.ndim) if i != axis], keepdim=True)
    magnitudes = torch.tensor(np.abs(draw(*norms.shape))) + 1
    return magnitudes, merged * magnitudes / norms


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("kind", ["lora", "locon", "loha", "lokr, conv split"])
def test_dora_on_either_axis(kind, axis, tmp_path):
    name, tensors, change = kinds()[kind]
    net = loaded_net()
    layer = getattr(net, name)
    weight = torch.tensor(layer.weight.numpy())
    magnitudes, want = decomposed(weight, change, axis)
    tensors = {**tensors, "alpha": 2.0, "dora_scale": magnitudes}
    path = save(tmp_path / "a", {f"lora_unet_{name}.{key}": x for key, x in tensors.items()})
    adapters = adapters_of(net)
    for strength in (1, 0.25, 0):
        adapters.apply([lora(path, strength)])
        assert error(layer.weight.numpy(), weight + strength * (want - weight)) < 1e-5


@pytest.mark.parametrize("axis", [0, 1])
def test_a_fused_dora_on_layers_that_are_apart(axis, tmp_path):
    net = nn.Module()
    net.layers = [nn.Linear(12, 4, bias=False) for _ in range(3)]
    weight = torch.tensor(draw(12, 12))  # square, so only the magnitudes' shape tells their axis
    net.load({f"layers.{i}.weight": rows.numpy() for i, rows in enumerate(weight.split(4))})
    down = torch.tensor(draw(2, 12))
    up = torch.tensor(draw(12, 2))
    magnitudes, want = decomposed(weight, up @ down, axis)
    path = save(tmp_path / "a", {"qkv.lora_down.weight": down, "qkv.lora_up.weight": up, "qkv.dora_scale": magnitudes})
    Adapters({"unet": net}, lambda _, paths: {"qkv": list(paths)}, "toy").apply([lora(path)])
    assert error(np.concatenate([layer.weight.numpy() for layer in net.layers]), want) < 1e-5


@pytest.mark.parametrize(
    ("header", "scale"),
    [
        ({"lora_alpha": "6"}, 2),
        ({"alpha": "1.5"}, 0.5),
        ({"lora_alpha": "3", "use_rslora": "True"}, 3**0.5),
        ({"lora_adapter_metadata": json.dumps({"lora_alpha": 3, "alpha_pattern": {"d.nse": 12}})}, 4),
        ({"ss_network_alpha": "6"}, 1),
    ],
)
def test_alpha_in_the_header(header, scale, tmp_path):
    _, tensors, change = kinds()["lora"]
    net = loaded_net()
    weight = net.dense.weight.numpy()
    save_file({f"dense.{key}": x for key, x in tensors.items()}, tmp_path / "a", header)
    adapters_of(net).apply([lora(tmp_path / "a")])
    assert error(net.dense.weight.numpy(), weight + scale * 1.5 * change.numpy()) < 1e-5


@pytest.mark.parametrize("alpha", ["high", "nan"])
def test_an_alpha_that_is_no_number_is_refused(alpha, tmp_path):
    save_file({f"dense.{key}": x for key, x in kinds()["lora"][1].items()}, tmp_path / "a", {"lora_alpha": alpha})
    with pytest.raises(sdrt.ModelError, match=r"damaged.*alpha"):
        adapters_of(loaded_net()).apply([lora(tmp_path / "a")])
