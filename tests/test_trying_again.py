"""Starting from a picture's record, comparing values, the shell, completion and the help."""

import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import run_cli
from PIL import Image
from release_pictures import FOLDER, model_file
from test_pictures import with_text

import sdrt
from sdrt.cli import make_parser

SMALL = ["-m", "sd1.gguf", "-p", "a kite", "-W", 24, "-H", 16, "--steps", 2]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sd1.gguf").symlink_to(model_file("sd1"))
    shutil.copy(FOLDER / "photo.png", ".")


def made(*flags):
    status, _, err = run_cli(*flags, "-o", "made.png")
    assert status == 0, err
    return Path("made.png").read_bytes()


def test_from_a_picture_with_one_change():
    flags = [*SMALL, "-i", "photo.png", "--outpaint", "4,0", "--sigmas", "9,2,0.5", "--circularx", "--eta", 0]
    flags += ["--sampling-method", "euler_a", "--variation-strength", 0.2, "--variation-seed", 9, "--mask-blur", 1]
    Path("first.png").write_bytes(first := made(*flags))
    assert made("--from", "first.png") == first
    assert made("--from", "first.png", "--seed", 5) == made(*flags, "--seed", 5) != first
    assert made("--from", "first.png", "--without", "circularx") == made(*(x for x in flags if x != "--circularx"))
    assert "one of the inputs" in run_cli("--from", "first.png", "-o", "first.png")[2]

    with_text("text.png", "parameters", Image.open("first.png").text["parameters"])
    assert made("--from", "text.png", "-m", "sd1.gguf", "-i", "photo.png") == first


def test_a_record_leads_to_no_other_folder_and_starts_no_download(tmp_path):
    (tmp_path / "private").mkdir()
    shutil.move("photo.png", "private")
    for arguments, words in [
        ({"model": "sd1.gguf", "init_img": str(tmp_path / "private/photo.png")}, "which is not here"),
        ({"model": "sd1.gguf", "init_img": "private/photo.png"}, "which is not here"),
        ({"model": "stranger/model"}, "To download that, give it with --model"),
    ]:
        with_text("a.png", "sdrt", json.dumps({"version": 1, "arguments": arguments | {"output": "x.png"}}))
        status, _, err = run_cli("--from", "a.png")
        assert status == 2 and words in err


def test_a_labelled_sheet_of_values():
    made(*SMALL, "-W", 96, "--compare", "steps=1,2,3", "--compare", "prompt=a kite|a red, red kite")
    sheet, pipeline = np.asarray(Image.open("made.png")), sdrt.load("sd1.gguf")
    tops = []
    for prompt in ("a kite", "a red, red kite"):
        for column, steps in enumerate((1, 2, 3)):
            [cell] = map(np.asarray, pipeline.generate(prompt, width=96, height=16, steps=steps))
            tops += [
                y for y in range(len(sheet) - 15) if np.array_equal(sheet[y : y + 16, 100 * column :][:, :96], cell)
            ]
    assert len(tops) == 6 and tops[0] == tops[2] < tops[3] == tops[5]
    labels = [sheet[:15, 100 * column :][:, :96].tobytes() for column in range(3)]
    assert len(set(labels)) == 3 and sheet[tops[3] - 14 : tops[3]].min() < 128

    Path("made.png").unlink()
    for value, words in {"steps=1,many": "steps must be", "cfg=1,2": "Write cfg_scale", "seed": "needs values"}.items():
        assert words in run_cli(*SMALL, "--compare", value, "-o", "made.png")[2] and not Path("made.png").exists()


def test_the_shell_loads_a_model_once_and_goes_on_after_a_mistake(monkeypatch):
    loads, load = [], sdrt.load
    monkeypatch.setattr(sdrt, "load", lambda **options: loads.append(options) or load(**options))
    lines = [
        "it's a boat",
        "# a remark",
        "--seed 5 -o b.png",
        "--steps 0",
        "--sead 1",
        "",
        "sdrt generate --from b.png --type f16",
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    status, out, err = run_cli("shell", *SMALL)
    assert (status, len(loads)) == (1, 2) and "lines failed, as printed above: 4, 5" in err
    assert out.split()[::3] == ["output.png", "b.png", "output_1.png"]
    assert Path("output.png").read_bytes() == made(*SMALL, "-p", "it's a boat")
    assert Path("b.png").read_bytes() == made(*SMALL, "--seed", 5)


def test_completion_in_bash():
    Path("completion").write_text(run_cli("completion", "bash")[1])
    for words, want in {
        "ups": "upscale",
        "generate --control-st": "--control-strength",
        "generate --preview t": "tae",
    }.items():
        script = f"source completion; COMP_WORDS=(sdrt {words}); COMP_CWORD={len(words.split())}"
        script += "; _shtab_sdrt; echo ${COMPREPLY[@]}"
        assert want in subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize("command", ["generate", "batch", "serve"])
def test_each_page_of_the_help_fits_a_screen_and_no_flag_is_lost(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    first = run_cli(command, "--help")[1]
    names = [line.split()[1] for line in first.partition("more flags:")[2].splitlines() if line.startswith("  --help")]
    pages = [first, *(run_cli(command, "--help", name)[1] for name in names[:-1])]
    assert len(pages) > 6 and max(len(page.splitlines()) for page in pages) <= 45
    flags = lambda text: {word.rstrip(",") for word in text.split() if word.startswith("--")}
    assert flags(run_cli(command, "--help", "all")[1]) <= flags(" ".join(pages))


def test_a_prompt_from_a_file_and_the_numbers_of_outputs():
    Path("p.txt").write_text("a red kite\r\n", "utf-16")
    assert made(*SMALL[:2], *SMALL[4:], "--prompt-file", "p.txt") == made(*SMALL, "-p", "a red kite")
    assert run_cli(*SMALL, "-b", 2, "--output-begin-idx", 7, "-o", "%d.jpg", "--compression-quality", 5)[1].split()[
        ::3
    ] == ["7.jpg", "8.jpg"]


SHARED = "Steps: 20, Sampler: Euler a, CFG scale: 7, Seed: 5, Size: 512x768, Model hash: 0123456789, Model: m, "


@pytest.mark.parametrize(
    ("settings", "flags", "left_out"),
    [
        (
            "Denoising strength: 0.4, Hires upscale: 1.5, Hires steps: 10, Hires upscaler: 4x-UltraSharp, Hires "
            "CFG Scale: 7",
            "--hires --hires-scale 1.5 --hires-upscaler 4x-UltraSharp --hires-steps 10 --hires-denoising-strength 0.4",
            "",
        ),
        ("Variation seed: 9, Variation seed strength: 0.1", "--variation-seed 9 --variation-strength 0.1", ""),
        (
            "VAE hash: 735e4c3a44, VAE: kl-f8.ckpt, Clip skip: 2, ENSD: 31337",
            "--vae kl-f8.ckpt|--clip-skip 2",
            "ENSD: 31337",
        ),
        ("Refiner: r [7440042bbd], Refiner switch at: 0.7", "--refiner r |--refiner-switch-at 0.7", ""),
        (
            "ADetailer model: face.pt, ADetailer model 2nd: hand.pt, Face restoration: CodeFormer",
            "",
            "ADetailer model 2nd: hand.pt; Face restoration: CodeFormer",
        ),
        (
            "Distilled CFG Scale: 2.5, Schedule type: Beta, Module 1: ae, Module 2: clip_l, Module 3: t5xxl_fp16",
            "--vae ae --clip_l clip_l --t5xxl t5xxl_fp16|--guidance 2.5|--scheduler beta",
            "",
        ),
        (
            "Sampler: euler flux, Guidance: 4.000000, Eta: inf, TE: clip_l.sft, TE: t5.gguf, Model: , Unet: "
            "flux.gguf, VAE: ae.sft, Version: stable-diffusion.cpp",
            "--model flux.gguf --vae ae.sft --clip_l clip_l.sft --t5xxl t5.gguf|--guidance "
            "4.000000|--sampling-method euler --scheduler flux",
            "",
        ),
        (
            "SLG scale: 2.500000, Skip layers: [7, 8, 9, ], Custom Sigmas: [1.0, 0.5, 0]",
            "--slg-scale 2.500000|--skip-layers '[7, 8, 9, ]'|--sigmas",
            "",
        ),
        (
            "Mask blur: 4, Inpaint area: Only masked, Masked area padding: 16, Masked content: latent noise, "
            "Tiling: True",
            "--circular|--mask-blur 4 --only-masked --mask-padding 16 --masked-content noise",
            "",
        ),
        (
            'ControlNet 0: "Module: canny, Model: c [d14c016b], Weight: 0.6, Guidance End: 0.8", ControlNet 1: '
            '"Module: openpose, Model: p"',
            "--control-net c --control-net p|--control-strength 0.6,1|--control-end 0.8,1 --canny True,False",
            "ControlNet 1 preprocessor: openpose",
        ),
        (
            'Sampler: DPM++ 3M SDE SGM Uniform, Lora hashes: "a: 01", Version: v1.10.1',
            "--sampling-method dpm++3m_sde --scheduler sgm_uniform",
            "",
        ),
        (
            "Sampler: Restart, Schedule type: Polyexponential",
            "",
            "sampling_method: Restart; scheduler: polyexponential",
        ),
    ],
)
def test_other_tools_settings_are_carried_over_or_listed(settings, flags, left_out):
    status, out, err = run_cli("inspect", with_text(Path("a.png"), "parameters", f"a kite\n{SHARED}{settings}"))
    assert status == 0 and all(each in out for each in flags.split("|")) and "--strength" not in out, out
    assert err.partition("nothing like it: ")[2].strip() == left_out
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {out}"], capture_output=True, text=True).stdout.split("\0")
    make_parser().parse_args(words[1:-1])


def test_inspect_says_what_a_comfyui_picture_or_a_lora_is():
    graph = json.dumps({"3": {"class_type": "KSampler", "inputs": {}}})
    assert "made by ComfyUI" in run_cli("inspect", with_text(Path("a.png"), "prompt", graph))[2]
    assert "a LoRA. Name it in the prompt" in run_cli("inspect", FOLDER / "ink.safetensors")[1]
