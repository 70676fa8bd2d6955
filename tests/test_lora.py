"""LoRA and its relatives, in each dialect."""

import copy

import numpy as np
import peft
import pytest
import sd_miniatures as mini
import torch
from helpers import drawer, error, psnr, run_cli
from safetensors.torch import save_file
from test_sd import CLOSE, FAMILIES, ours

import sdrt
from sdrt import nn
from sdrt.lora.adapters import Adapters
from sdrt.lora.matching import Lora
from sdrt.weights.named_files import NamedFile
from sdrt.weights.retype import retyped, storage_type

RANK, ALPHA = 4, 2.0


def save(path, tensors):
    save_file({name: torch.as_tensor(x).contiguous().clone() for name, x in tensors.items()}, path)
    return path


def factors(pipeline, only="", seed=0):
    """(part, path, down, up) for the projections and 3x3 convolutions."""
    generator = torch.Generator().manual_seed(seed)
    for part in ("unet", "text_encoder", "text_encoder_2"):
        for path, layer in getattr(pipeline, part, torch.nn.Module()).named_modules():
            if path.endswith(("to_q", "to_v", "to_out.0", "proj_in", "conv1", "q_proj", "fc2")) and only in path:
                shape = layer.weight.shape
                down = torch.randn(RANK, *shape[1:], generator=generator) * layer.weight.std().item()
                up = torch.randn(shape[0], RANK, *[1] * (len(shape) - 2), generator=generator) * 0.3
                yield part, (path if part == "unet" else "text_model." + path.removeprefix("text_model.")), down, up


def kohya_lora(pipeline, original_names=False, **options):
    xl, tensors = hasattr(pipeline, "text_encoder_2"), {}
    owners = {"unet": "unet", "text_encoder": "te1" if xl else "te", "text_encoder_2": "te2"}
    for part, path, down, up in factors(pipeline, **options):
        path = mini.original_unet_names(pipeline.unet)(path) if original_names and part == "unet" else path
        key = f"lora_{owners[part]}_{path.replace('.', '_')}"
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(ALPHA)}
    return tensors


def merged_picture(pipeline, *strengths):
    pipeline = copy.deepcopy(pipeline)
    for strength, found in [(strength, list(factors(pipeline, seed=seed))) for seed, strength in enumerate(strengths)]:
        for part, path, down, up in found:
            layers = {name.removeprefix("text_model."): x for name, x in getattr(pipeline, part).named_modules()}
            weight = layers[path.removeprefix("text_model.")].weight
            weight.data += strength * ALPHA / RANK * (up.flatten(1) @ down.flatten(1)).reshape(weight.shape)
    return mini.picture(pipeline)


@pytest.mark.parametrize("family", FAMILIES)
def test_several_at_once_and_removal_without_trace(family, sd, tmp_path):
    for seed, name in enumerate("ab"):
        save(tmp_path / f"{name}.safetensors", kohya_lora(sd(family).pipeline, family == "sdxl", seed=seed))
    pipeline = sdrt.load(sd(family).folder, "cpu", lora_model_dir=tmp_path)
    plain, want = ours(pipeline), merged_picture(sd(family).pipeline, 0.8, -0.5)
    held = pipeline.device.stats().weight_bytes
    assert psnr(ours(pipeline, mini.PROMPT + "<lora:a:0.8><lora:b:-.5>"), want) > CLOSE
    assert pipeline.device.stats().weight_bytes <= held  # the plain copies were freed
    assert psnr(plain, want) < CLOSE
    assert ours(pipeline).tobytes() == plain.tobytes()


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_a_lora_that_diffusers_trains_and_saves(family, sd, tmp_path):
    pipeline = copy.deepcopy(sd(family).pipeline)
    torch.manual_seed(1)
    layers, metadata = {}, {}
    for part, targets in (("unet", ["to_k", "to_v", "conv2"]), ("text_encoder", ["v_proj"])):
        config = peft.LoraConfig(r=RANK, lora_alpha=6, target_modules=targets, init_lora_weights=False)
        getattr(pipeline, part).add_adapter(config)
        layers[f"{part}_lora_layers"] = peft.get_peft_model_state_dict(getattr(pipeline, part))
        metadata[f"{part}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(tmp_path, **layers, **metadata)
    model = sdrt.load(sd(family).folder, "cpu", lora_model_dir=tmp_path)
    assert psnr(ours(model, mini.PROMPT + "<lora:pytorch_lora_weights>"), want := mini.picture(pipeline)) > CLOSE
    assert psnr(sd(family).reference(), want) < CLOSE


SPELLINGS = {
    "peft": lambda part, path, role: f"{part}.{path}.lora_{'AB'[role]}.weight",
    "peft, default": lambda part, path, role: (
        f"{'base_model.model' if part == 'unet' else part}.{path}.lora_{'AB'[role]}.default.weight"
    ),
    "older diffusers": lambda part, path, role: (
        f"{part}.{path}.{'lora' if part == 'unet' else 'lora_linear_layer'}.{('down', 'up')[role]}.weight"
    ),
    "processors": lambda part, path, role: (
        f"{part}.{path.replace('.to_', '.processor.to_').removesuffix('.0')}_lora.{('down', 'up')[role]}.weight"
    ),
    "lycoris": lambda part, path, role: (
        f"{'lycoris' if part == 'unet' else 'lora_te'}_{path.replace('.', '_')}.lora_{('down', 'up')[role]}.weight"
    ),
}


@pytest.mark.parametrize("dialect", [*SPELLINGS, "comfy"])
def test_dialects_give_one_picture(dialect, sd, tmp_path, caplog):
    source = sd("sd1").pipeline
    rename = mini.original_unet_names(source.unet)
    comfy = lambda part, path, role: SPELLINGS["peft"](
        *(("diffusion_model", rename(path)) if part == "unet" else (part, path)), role
    )
    spell = SPELLINGS.get(dialect, comfy)
    pairs = [(part, path, (down, up * ALPHA / RANK)) for part, path, down, up in factors(source)]
    save(tmp_path / "other.safetensors", {spell(part, path, i): pair[i] for part, path, pair in pairs for i in (0, 1)})
    save(tmp_path / "kohya.safetensors", kohya_lora(source))
    pipeline = sdrt.load(sd("sd1").folder, "cpu", lora_model_dir=tmp_path)
    assert ours(pipeline, "<lora:other:1>", steps=1).tobytes() == ours(pipeline, "<lora:kohya:1>", steps=1).tobytes()
    assert "were applied" not in caplog.text


class Net(nn.Module):
    def __init__(self):
        self.dense, self.conv = nn.Linear(64, 12), nn.Conv2d(6, 8, 3)


draw = drawer("lora")


def kinds():
    """The layer, a file's tensors for it, and the change that they stand for, with an alpha of 2."""
    t = lambda *shape: torch.from_numpy(draw(*shape))
    a, b, c, d, core, other = t(8, 3), t(3, 6), t(8, 3), t(3, 6), t(3, 3, 3, 3), t(3, 3, 3, 3)
    tucker = lambda left, middle, right: torch.einsum("or,rskl,si->oikl", left, middle, right)
    wide, wider, w1, w2, taps, low = t(3, 54), t(3, 54), t(2, 2), t(4, 3, 3, 3), t(3, 27), t(4, 3)
    up, down, up2, down2, left, right = t(12, 3), t(3, 64), t(12, 3), t(3, 64), t(3, 4), t(4, 16)
    kron = lambda second: torch.kron(w1[..., None, None], second.contiguous())
    return {
        "lora": ("dense", {"lora_down.weight": down, "lora_up.weight": up}, up @ down * 2 / 3),
        "locon": (
            "conv",
            {"lora_down.weight": wide.view(3, 6, 3, 3), "lora_up.weight": a[..., None, None]},
            a @ wide * 2 / 3,
        ),
        "locon, core": (
            "conv",
            {"lora_down.weight": b[..., None, None], "lora_mid.weight": core, "lora_up.weight": a[..., None, None]},
            tucker(a, core, b) * 2 / 3,
        ),
        "loha": (
            "dense",
            {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up2, "hada_w2_b": down2},
            (up @ down) * (up2 @ down2) * 2 / 3,
        ),
        "loha, conv": (
            "conv",
            {"hada_w1_a": a, "hada_w1_b": wide, "hada_w2_a": c, "hada_w2_b": wider},
            (a @ wide) * (c @ wider) * 2 / 3,
        ),
        "loha, cores": (
            "conv",
            {"hada_w1_a": a.T, "hada_w1_b": b, "hada_t1": core, "hada_w2_a": c.T, "hada_w2_b": d, "hada_t2": other},
            tucker(a, core, b) * tucker(c, other, d) * 2 / 3,
        ),
        "lokr, whole": ("dense", {"lokr_w1": left, "lokr_w2": right}, torch.kron(left, right)),
        "lokr, first split": (
            "dense",
            {"lokr_w1_a": left[:, :1], "lokr_w1_b": left[:1], "lokr_w2": right},
            torch.kron(left[:, :1] @ left[:1], right) * 2,
        ),
        "lokr, conv": ("conv", {"lokr_w1": w1, "lokr_w2": w2}, kron(w2)),
        "lokr, conv split": (
            "conv",
            {"lokr_w1": w1, "lokr_w2_a": low, "lokr_w2_b": taps},
            kron((low @ taps).view(4, 3, 3, 3)) * 2 / 3,
        ),
        "lokr, core": (
            "conv",
            {"lokr_w1": w1, "lokr_w2_a": low.T, "lokr_w2_b": b[:, :3], "lokr_t2": core},
            kron(tucker(low, core, b[:, :3])) * 2 / 3,
        ),
        "diff": ("dense", {"diff": up @ down}, up @ down),
    }


def adapters_of(net):
    return Adapters({"unet": net}, lambda *_: {}, "toy")


def lora(path, strength=1.0):
    return Lora(NamedFile(path.stem, path), strength, strength)


def loaded_net():
    net = Net()
    return net.load({name: draw(*x.shape) for name, x in net.named_weights().items()})


@pytest.mark.parametrize("kind", kinds())
def test_kinds(kind, tmp_path):
    name, tensors, change = kinds()[kind]
    net, extra = loaded_net(), draw(len(change))
    layer = getattr(net, name)
    weight, bias = layer.weight.numpy(), layer.bias.numpy()
    path = save(
        tmp_path / "a", {f"lora_unet_{name}.{key}": x for key, x in {**tensors, "alpha": 2.0, "diff_b": extra}.items()}
    )
    adapters_of(net).apply([lora(path, 0.5)])
    assert error(layer.weight.numpy(), weight + 0.5 * change.numpy().reshape(weight.shape)) < 1e-5
    assert error(layer.bias.numpy(), bias + 0.5 * extra) < 1e-6


@pytest.mark.parametrize("kind", ["lora", "loha", "lokr, whole"])
def test_a_change_below_half_a_quantisation_step_takes_effect(kind, device, tmp_path):
    _, tensors, change = kinds()[kind]
    net, x = loaded_net(), np.eye(64, dtype=np.float32)
    net.dense.weight = retyped("layers.0.weight", net.dense.weight, storage_type("q4_0"))
    strength = 0.05 / change.abs().max().item()  # a step is about 0.25
    run, adapters = sdrt.jit(net.dense, device, stock=True), adapters_of(net)
    plain = np.asarray(run(x))
    # A card may round a quantised weight to BF16 as it multiplies, but not the F16 one that a merge leaves.
    unchanged = plain if kind == "lora" else net.dense.weight.numpy().T + net.dense.bias.numpy()
    adapters.apply(
        [lora(save(tmp_path / "a", {f"dense.{key}": x for key, x in {**tensors, "alpha": 2.0}.items()}), strength)]
    )
    assert error(run(x) - unchanged, strength * change.T) < (1e-2 if kind == "lora" else 0.1)
    assert net.dense.weight.dtype.quantised == (kind == "lora")
    adapters.apply([])
    assert np.array_equal(run(x), plain)


PAIR = {
    "lora_unet_conv_in.lora_down.weight": torch.ones(2, 4, 3, 3),
    "lora_unet_conv_in.lora_up.weight": torch.ones(32, 2, 1, 1),
}


@pytest.mark.parametrize(
    ("tensors", "tag", "words"),
    [
        (PAIR, "<lora:absent:1>", "no LoRA 'absent'.*--lora-model-dir"),
        (PAIR, "<lora:a:strong>", "needs a name and one number"),
        ({"transformer.double_blocks.0.qkv.lora_A.weight": torch.ones(1, 1)}, "<lora:a:1>", "none of the 1 layers"),
        (
            PAIR | {"lora_unet_conv_in.lora_down.weight": torch.ones(2, 9, 3, 3)},
            "<lora:a:1>",
            r"conv_in.*\(32, 9, 3, 3\).*\(32, 4, 3, 3\)",
        ),
        (
            PAIR | {"lora_unet_conv_in.lora_down.weight": torch.ones(3, 4, 3, 3)},
            "<lora:a:1>",
            r"conv_in.*\(32, 2, 1, 1\) and \(3, 4, 3, 3\)",
        ),
        ({"lora_unet_conv_in.lora_up.weight": torch.ones(32, 2)}, "<lora:a:1>", "lacks 'down'"),
        (PAIR | {"lora_unet_conv_in.dora_scale": torch.ones(31)}, "<lora:a:1>", r"magnitudes of shape \(31,\)"),
        (PAIR | {"lora_unet_conv_in.oft_blocks": torch.ones(2)}, "<lora:a:1>", "cannot apply.*oft_blocks"),
    ],
)
def test_a_lora_that_cannot_apply_is_an_error_and_changes_nothing(tensors, tag, words, sd, tmp_path):
    save(tmp_path / "a.safetensors", tensors)
    pipeline = sdrt.load(sd("sd1").folder, "cpu", lora_model_dir=tmp_path)
    before = ours(pipeline, steps=1)
    with pytest.raises(sdrt.SdrtError, match=words):
        ours(pipeline, tag)
    assert ours(pipeline, steps=1).tobytes() == before.tobytes()


def test_a_partial_match_gives_counts(sd, tmp_path, caplog):
    (folder := tmp_path / "模型 é").mkdir()
    save(folder / "ink.SAFETENSORS", PAIR | {"lora_te2_x.lora_up.weight": torch.ones(1, 1)})
    flags = ["-p", "<lora:ink:0.1>", "--lora-model-dir", folder, "--steps", 1, "-o", folder / "a.png"]
    assert run_cli("generate", "-m", sd("sd1").folder, *flags)[0] == 0
    assert "1 of 2 layers were applied" in caplog.text


def test_two_strengths_are_the_text_encoders_and_the_denoisers(sd, tmp_path):
    tensors = kohya_lora(sd("sd1").pipeline)
    save(tmp_path / "both.safetensors", tensors)
    for part in ("te", "unet"):
        save(tmp_path / f"{part}.safetensors", {key: x for key, x in tensors.items() if key.startswith(f"lora_{part}")})
    pipeline = sdrt.load(sd("sd1").folder, "cpu", lora_model_dir=tmp_path)
    prompts = ["<lora:both:0.7:0.2>", "<lora:te:0.7><lora:unet:0.2>", "<lora:both:0.2:0.7>"]
    got, want, swapped = (ours(pipeline, prompt, steps=1, width=16, height=16).tobytes() for prompt in prompts)
    assert got == want != swapped
