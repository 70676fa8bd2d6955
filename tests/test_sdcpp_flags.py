"""stable-diffusion.cpp's flags: the docs' table of them is true, and the commands that its docs show parse."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import run_cli
from release_pictures import model_file

import sdrt
from sdrt.cli import make_parser, runtime_flags, sdcpp_flags
from sdrt.families.chroma import ChromaFamily
from sdrt.pipeline.memory.budget import GIB, Budget

DATA = Path(__file__).parent / "data"
FLAGS = (DATA / "sdcpp_flags.txt").read_text().split()
PAGE = Path(__file__).parents[1] / "docs/stable-diffusion-cpp.md"
SMALL = ["-m", model_file("sd1"), "-W", 16, "-H", 16, "--steps", 1]


def documented():
    """Each flag's status, from the table's rows."""
    rows = re.findall(r"^\| (Works|No effect|Missing) \|(.*?)\|", PAGE.read_text("utf-8"), re.MULTILINE)
    return [(flag, status) for status, cell in rows for flag in re.findall(r"`(--[\w-]+)`", cell)]


def test_the_table_has_every_flag_once():
    flags = [flag for flag, _ in documented()]
    assert set(FLAGS) <= set(flags) and len(flags) == len(set(flags))


def test_the_table_is_true(tmp_path):
    known = set(re.findall(r"--[\w-]+", run_cli("generate", "--help", "all")[1]))
    idle = {*sdcpp_flags.IDLE_SWITCHES, *sdcpp_flags.IDLE_VALUES, "--model-args"}
    for flag, status in documented():
        assert status == ("No effect" if flag in idle else "Works" if flag in known else "Missing"), flag
    for flag in (flag for flag, status in documented() if status == "Missing"):
        status, _, err = run_cli("-m", "x", flag, "1")
        assert status == 2 and f"sdrt lacks stable-diffusion.cpp's {flag}. " in err

    all_idle = [*sdcpp_flags.IDLE_SWITCHES, *(f"{flag}=1" for flag in sdcpp_flags.IDLE_VALUES)]
    for name, flags in {"a.png": [], "b.png": [*all_idle, "--model-args", "chroma_use_dit_mask=false"]}.items():
        assert run_cli(*SMALL, *flags, "-o", tmp_path / name)[0] == 0
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


def test_the_commands_of_its_docs_parse():
    parser, commands = make_parser(), (DATA / "sdcpp_commands.txt").read_text().splitlines()
    assert len(commands) > 50
    for command in commands:
        arguments = parser.parse_args(["generate", *shlex.split(command)])
        assert arguments.prompt.startswith("a kite")


def test_its_samplers_schedulers_and_predictions(flow, tmp_path):
    samplers = "euler euler_a heun dpm2 dpm++2s_a dpm++2m dpm++2mv2 ipndm ipndm_v lcm ddim_trailing tcd res_multistep "
    samplers += "res_2s er_sde euler_cfg_pp euler_a_cfg_pp euler_ge dpm++2m_sde dpm++2m_sde_bt lms"
    pipeline = sdrt.load(model_file("sd1"), "cpu")
    pictures = [
        pipeline.generate("a", steps=5, width=16, height=16, sampling_method=x)[0].tobytes() for x in samplers.split()
    ]
    assert len(set(pictures)) >= 19  # ipndm_v is lms, and tcd without eta is nearly DDIM
    schedulers = "discrete normal karras exponential ays gits sgm_uniform simple smoothstep kl_optimal lcm beta"
    for name in [*schedulers.split(), "bong_tangent"]:
        assert name in pipeline.generate(steps=2, width=8, height=8, scheduler=name)[0].info["sdrt"]
    pipeline = sdrt.load(flow("flux1").folder, "cpu", prediction="flux_flow")
    for name in ("ltx2", "logit_normal", "flux", "flux2"):
        assert name in pipeline.generate(steps=2, width=16, height=16, scheduler=name)[0].info["sdrt"]
    assert "no flow model" in run_cli(*SMALL, "--prediction", "flux_flow", "-o", tmp_path / "a.png")[2]


def test_its_ways_to_name_devices_and_memory(rpc, cpu):
    def options(*flags):
        return runtime_flags.options(make_parser().parse_args(["generate", *flags]))

    server = ["--rpc-servers", rpc.name.removeprefix("rpc:")]
    want = {"diffusion": [rpc], "te": [cpu], "vae": [rpc]}
    assert options(*server, "--backend", "RPC0", "--backend", "clip=cpu")["device"] == want
    assert options(*server, "--backend", "Text_Encoder=CPU,all=rpc0")["device"] == want
    assert Budget(options("--max-vram", f"{rpc.name}=0.5")["max_vram"]).room(rpc) == GIB // 2
    spared = Budget().room(rpc) - Budget(options("--max-vram", "-1")["max_vram"]).room(rpc)
    assert spared == pytest.approx(GIB, rel=0.3)  # what is free moves meanwhile


def test_what_it_asks_of_a_model_is_not_ignored(tmp_path):
    for flags, words in [
        (["--qwen-image-zero-cond-t"], "is for Qwen-Image-Edit 2511"),
        (["--model-args", "other=1"], "lacks stable-diffusion.cpp's --model-args"),
        (["-M", "vid_gen"], "makes pictures. For --mode vid_gen"),
    ]:
        assert words in run_cli(*SMALL, *flags, "-o", tmp_path / "a.png")[2]


def test_chromas_masks_cannot_be_changed():
    arguments = make_parser().parse_args(["generate", "--chroma-disable-dit-mask"])
    with pytest.raises(sdrt.SettingError, match="cannot follow chroma_use_dit_mask"):
        sdcpp_flags.check_model_args(arguments, ChromaFamily)


def test_a_picture_that_cannot_be_repeated_is_refused_until_that_is_dropped(tmp_path):
    pipeline = sdrt.load(model_file("sd1"), "cpu")
    small = {"width": 16, "height": 16, "steps": 1}
    [plain] = pipeline.generate(**small)
    flags = ["generate", "--from", tmp_path / "a.png", "-m", model_file("sd1"), "-o", tmp_path / "b.png"]
    for name, given in {"strength": {"init_img": plain}, "unrecorded": {"callback": lambda *_: None}}.items():
        sdrt.save(pipeline.generate(**small, **given)[0], tmp_path / "a.png")
        status, _, err = run_cli(*flags)
        assert status == 2 and f"--without {name}" in err and run_cli(*flags, "--without", name)[0] == 0
