"""Downloads, by the real huggingface_hub client from a hub on loopback."""

import contextlib
import functools
import json
import logging
import os
import resource
import shutil
import subprocess
import sys
import types

import huggingface_hub
import numpy as np
import pytest
import repositories
from helpers import run_cli
from huggingface_hub import constants, file_download
from loopback_hub import TOKEN, Hub
from PIL import Image

import sdrt
from sdrt.weights import catalogue
from sdrt.weights import hub as sdrt_hub
from sdrt.weights.hub_cache import cache_folder
from sdrt.weights.locate import open_checkpoint

TINY = "someone/tiny"
UNET = "unet/diffusion_pytorch_model.safetensors"
SMALL = ["model_index.json", "scheduler/scheduler_config.json", "unet/config.json"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub, with a client that has an empty cache, no token and no patience between retries."""
    with contextlib.closing(Hub()) as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "HF_TOKEN_PATH": str(tmp_path / "home/token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "DOWNLOAD_CHUNK_SIZE": 4096,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(file_download, "time", types.SimpleNamespace(sleep=lambda _: None))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.chdir(tmp_path)
        yield server


@pytest.fixture
def tiny(hub, tiny_ddpm):
    """The files of TINY, which is published."""
    files = {name: (tiny_ddpm / name).read_bytes() for name in (*SMALL, UNET)}
    hub.publish(TINY, files)
    return files


@pytest.fixture
def sd2(hub, sd):
    files = repositories.filled(repositories.LISTS["sd-2.1"], sd("sd2").folder)
    hub.publish("someone/sd2", files)
    return files


def retrained(files):
    return files | {UNET: files[UNET][:-4] + b"\0\0\0\1"}


def failure(model, *flags):
    """Run a generation that must fail, and return its message."""
    status, _, message = run_cli("generate", "-m", model, "--steps", 1, "--device", "cpu", *flags)
    assert status == 1
    return message.splitlines()[-1]


def loaded_weights(model):
    return (open_checkpoint(model).path / UNET).read_bytes()


@functools.cache
def parts_of(miniature):
    return open_checkpoint(miniature).parts


def miniature_of(card, request):
    if card.family == "ddpm":
        return request.getfixturevalue("tiny_ddpm")
    if card.family == "wan":
        return request.getfixturevalue("wan")("t2v-a14b" if "a14b" in card.name else "t2v").folder
    return request.getfixturevalue("sd" if card.family in ("sd1", "sd2", "sdxl") else "flow")(card.family).folder


@pytest.mark.slow
@pytest.mark.parametrize("card", catalogue.cards(), ids=lambda card: card.name)
def test_every_card(card, hub, request):
    miniature = miniature_of(card, request)
    hub.publish(card.repository, repositories.filled(repositories.LISTS[card.name], miniature))
    checkpoint = open_checkpoint(card.name)

    weights = [name for name in hub.downloaded() if not name.endswith((".json", "merges.txt"))]
    assert {checkpoint.path.joinpath(name).resolve() for name in weights} == {
        file.path for file in checkpoint.files if file.mapped
    }
    assert all((".fp16." in name) == (card.variant == "fp16") for name in weights)
    for name, part in parts_of(miniature).items():
        assert checkpoint.parts[name].tensors.keys() == part.tensors.keys()
        assert checkpoint.parts[name].config.get("merges") == part.config.get("merges")
    assert checkpoint.defaults == card.defaults

    hub.requests.clear()
    with sdrt.load(card.repository, "cpu") as pipeline:
        assert (pipeline.name, pipeline.family) == (card.name, card.family)
    assert not hub.requests


def test_from_a_name_to_a_picture(hub, flow, caplog):
    model = flow("z-image")
    files = repositories.filled(repositories.LISTS["z-image-turbo"], model.folder)
    hub.publish("Tongyi-MAI/Z-Image-Turbo", files)
    caplog.set_level(logging.INFO, "sdrt")
    sent_before = []

    def note_what_was_sent(record):
        sent_before.append([name for name, _ in hub.sent])
        return True

    caplog.handler.addFilter(note_what_was_sent)
    flags = ["-p", "a kite", "-W", 32, "-H", 32, "--steps", 2, "--cfg-scale", 1, "--device", "cpu"]
    assert run_cli("generate", "-m", "z-image-turbo", *flags, "-o", "hub.png")[0] == 0

    size = sum(len(files[name]) for name in hub.downloaded() if ".index." not in name)
    assert caplog.messages[0].startswith(f"downloading {size / 1e6:.1f} MB of Tongyi-MAI/Z-Image-Turbo")
    assert all(".index." in name for name in sent_before[0])
    shares = [int(message.partition("%")[0]) for message in caplog.messages if "% done" in message]
    assert len(shares) == 7 and shares == sorted(shares) and shares[-1] > 50

    assert run_cli("generate", "-m", model.folder, *flags, "-o", "folder.png")[0] == 0
    np.testing.assert_array_equal(Image.open("hub.png"), Image.open("folder.png"))


DIFFUSION = "diffusion_pytorch_model"


@pytest.mark.parametrize(
    ("index", "wanted"),
    [
        (None, f"{DIFFUSION}.fp16.safetensors"),
        (None, f"{DIFFUSION}.bf16.safetensors"),
        (f"{DIFFUSION}.safetensors.index.fp16.json", f"{DIFFUSION}.fp16-00001-of-00001.safetensors"),
        (f"{DIFFUSION}.safetensors.index.fp16.json", f"{DIFFUSION}-00001-of-00001.fp16.safetensors"),
        ("model.safetensors.index.json", "model.safetensors-00001-of-00001.safetensors"),
        ("model.safetensors.index.json", "any name [1].safetensors"),
        (f"{DIFFUSION}.bin.index.json", f"{DIFFUSION}-00001-of-00001.bin"),
    ],
)
def test_variants_and_shards_without_a_card(index, wanted, hub, tiny, tiny_ddpm):
    files = {name: tiny[name] for name in SMALL} | {f"unet/{wanted}": tiny[UNET], "unet/pytorch_model.bin": b"?"}
    if "16" in wanted:
        files[UNET] = b"the full weights"
    tensors = sdrt.load_weights(tiny_ddpm / UNET)
    if index:
        files[f"unet/{index}"] = json.dumps({"weight_map": dict.fromkeys(tensors, wanted)}).encode()
    hub.publish(TINY, files)
    assert open_checkpoint(TINY).parts["unet"].tensors.keys() == tensors.keys()
    assert sorted(hub.downloaded()) == sorted([*SMALL, *(f"unet/{name}" for name in (index, wanted) if name)])


def test_what_the_hub_cannot_give(hub, tiny):
    assert "the hub shows no such model" in failure("someone/else")
    hub.publish(TINY, {"model.gguf": b"GGUF"})
    assert "not a diffusers repository" in failure(TINY)
    index = json.dumps({"weight_map": {"a": "lost.safetensors"}}).encode()
    hub.publish(TINY, {name: tiny[name] for name in SMALL} | {"unet/model.safetensors.index.json": index})
    assert "lacks the shard unet/lost.safetensors" in failure(TINY)


def test_a_gated_repository(hub, tiny, monkeypatch):
    hub.gated.add(TINY)
    advice = f"it is gated. Accept its licence at {hub.url}/{TINY}, and log in with `hf auth login`"
    assert advice in failure(TINY)
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    assert advice in failure(TINY)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert loaded_weights(TINY) == tiny[UNET]


def test_a_dropped_connection_is_resumed(hub, tiny):
    hub.drops[UNET] = [8192, 4096]
    assert loaded_weights(TINY) == tiny[UNET]
    assert [start for name, start in hub.sent if name == UNET] == [0, 8192, 12288]


@pytest.mark.parametrize(
    ("refusal", "words"), [(None, "the connection to"), (403, "refused access (HTTP 403)"), (500, "HTTP 500")]
)
def test_a_rerun_finishes_a_failed_download(refusal, words, hub, tiny):
    hub.refusals = {UNET: refusal} if refusal else {}
    hub.drops = {UNET: [0] * 100}
    assert words in failure(TINY)
    assert words in failure(TINY)
    hub.refusals = {}
    hub.drops = {}
    hub.sent = []
    assert loaded_weights(TINY) == tiny[UNET]
    assert hub.downloaded() == [UNET]


def test_too_little_room_is_refused_before_the_download(hub, tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=5000))
    assert "and the disk has 5.0 kB free" in failure(TINY)
    assert not hub.sent


def test_a_disk_that_fills_meanwhile(hub, tiny):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(tiny[UNET]) // 2, limits[1]))
    try:
        with pytest.raises(sdrt.ModelError, match=r"the disk is full at .*Make room"):
            open_checkpoint(TINY)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert loaded_weights(TINY) == tiny[UNET]


def test_a_cache_that_cannot_be_written(hub, tiny, tmp_path):
    (tmp_path / "home").touch()
    assert "cannot be written" in failure(TINY)


def test_a_cold_cache_and_no_hub(hub, tiny, monkeypatch):
    monkeypatch.setattr(sdrt_hub, "_TIMEOUT", 0.1)
    hub.silent = True
    assert "timed out" in failure(TINY)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in failure(TINY)


@pytest.mark.parametrize("fill", [open_checkpoint, huggingface_hub.snapshot_download], ids=["sdrt", "another program"])
def test_a_warm_cache_needs_no_request(fill, hub, tiny, tmp_path):
    fill(TINY)
    hub.requests.clear()
    hub.silent = True
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment = others | {"HF_HOME": str(tmp_path / "home"), "HF_ENDPOINT": hub.url}
    command = [sys.executable, "-m", "sdrt", "inspect", TINY]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=True)
    assert "ddpm" in result.stdout
    assert (result.stderr, hub.requests) == ("", [])


def test_full_weights_in_the_cache_are_kept_to(hub, sd2):
    huggingface_hub.snapshot_download("someone/sd2", ignore_patterns=["*.fp16.*", "*.bin", "safety_checker/*"])
    hub.requests.clear()
    assert loaded_weights("someone/sd2") == sd2[UNET]
    assert not hub.requests
    hub.downloaded()
    open_checkpoint("someone/sd2", update=True)
    assert not hub.downloaded()


@pytest.mark.parametrize("lost", ["tokenizer/special_tokens_map.json", "tokenizer/merges.txt", "vae/*", "unet/config*"])
def test_another_programs_unfinished_download_is_finished(lost, hub, sd2):
    huggingface_hub.snapshot_download("someone/sd2", ignore_patterns=[lost, "*.bin", "*model.safetensors"])
    assert list(open_checkpoint("someone/sd2").path.glob(lost))


def test_a_repository_that_lacks_a_part_is_whole_all_the_same(hub, sd2):
    hub.publish("someone/sd2", {name: x for name, x in sd2.items() if not name.startswith("vae/")})
    open_checkpoint("someone/sd2")
    hub.requests.clear()
    assert "vae" not in open_checkpoint("someone/sd2").parts
    assert not hub.requests


def test_a_model_is_updated_only_on_demand(hub, tiny):
    open_checkpoint(TINY)
    hub.publish(TINY, retrained(tiny))
    assert loaded_weights(TINY) == tiny[UNET]
    hub.refusals = {UNET: 500}
    assert "HTTP 500" in failure(TINY, "--update")
    assert loaded_weights(TINY) == tiny[UNET]
    hub.refusals = {}
    hub.sent = []
    assert run_cli("generate", "-m", TINY, "--update", "--steps", 1, "--device", "cpu")[0] == 0
    assert loaded_weights(TINY) == retrained(tiny)[UNET]
    assert hub.downloaded() == [UNET]


def test_a_server_on_ray_updates_its_refiner_before_any_worker_starts(hub, sd2, monkeypatch):
    hub.publish("someone/base", sd2)
    open_checkpoint("someone/sd2")
    hub.publish("someone/sd2", sd2 | {"unet/config.json": sd2["unet/config.json"] + b"\n"})
    monkeypatch.setattr("sdrt.cli.ray_flags.joined", lambda _: sys.exit(7))
    flags = ["--refiner", "someone/sd2", "--update", "--ray", "local", "--listen-port", 0]
    status, _, message = run_cli("serve", "-m", "someone/base", *flags)
    assert status == 7, message
    assert (open_checkpoint("someone/sd2").path / "unet/config.json").read_bytes() == sd2["unet/config.json"] + b"\n"


def test_another_programs_unfinished_update_loses_nothing(hub, tiny, caplog):
    huggingface_hub.snapshot_download(TINY)
    hub.publish(TINY, retrained(tiny))
    huggingface_hub.snapshot_download(TINY, ignore_patterns=UNET)
    hub.requests.clear()
    assert loaded_weights(TINY) == tiny[UNET]
    assert not hub.requests
    assert "--update" in caplog.text


def test_a_lost_file_does_not_bring_back_an_older_version(hub, tiny):
    open_checkpoint(TINY)
    hub.publish(TINY, retrained(tiny))
    (open_checkpoint(TINY, update=True).path / UNET).resolve().unlink()
    assert loaded_weights(TINY) == retrained(tiny)[UNET]


def test_cut_files_are_repaired_at_their_own_version(hub, sd2):
    snapshot = open_checkpoint("someone/sd2").path
    cut = ["model_index.json", "tokenizer/merges.txt", "tokenizer/vocab.json", "vae/" + DIFFUSION + ".fp16.safetensors"]
    for name in cut:
        os.truncate(snapshot / name, len(sd2[name]) // 2)
    hub.publish("someone/sd2", dict.fromkeys(sd2, b"newer"))
    hub.refusals = {"model_index.json": 503}
    assert "model_index.json is cut short or damaged in the cache, and sdrt cannot download" in failure("someone/sd2")
    hub.refusals = {}
    hub.sent = []
    open_checkpoint("someone/sd2").check_unchanged()
    assert sorted(hub.downloaded()) == cut
    assert all((snapshot / name).read_bytes() == sd2[name] for name in cut)


def test_a_file_that_is_damaged_on_the_hub_is_not_fetched_for_ever(hub, tiny):
    hub.publish(TINY, tiny | {UNET: tiny[UNET][:-100]})
    assert "is incomplete: expected" in failure(TINY)


def test_an_edited_configuration_in_the_cache_is_kept(hub, tiny):
    (open_checkpoint(TINY).path / SMALL[1]).write_text('{"beta_end": 0.03}')
    assert open_checkpoint(TINY).parts["scheduler"].config == {"beta_end": 0.03}


def test_a_vocabulary_is_fetched_once_and_repaired(hub, flow):
    with pytest.raises(sdrt.ModelError, match="--tokenizer"):
        sdrt_hub.read_tokenizer(TINY, "tokenizer.json")
    hub.publish(TINY, {"tokenizer.json": (flow("z-image").folder / "tokenizer/tokenizer.json").read_bytes()})
    vocabulary = sdrt_hub.read_tokenizer(TINY, "tokenizer.json")
    hub.requests.clear()
    assert sdrt_hub.read_tokenizer(TINY, "tokenizer.json") == vocabulary
    assert not hub.requests
    os.truncate(next(cache_folder(TINY).glob("blobs/*")), 100)
    assert sdrt_hub.read_tokenizer(TINY, "tokenizer.json") == vocabulary


@pytest.mark.parametrize("typed", ["runs/fnal", "rnus/final", "Runs/Final", "runs/zzz", "unmounted/final"])
def test_a_mistyped_path_never_reaches_the_hub(typed, hub, tiny, tmp_path):
    (tmp_path / "runs/final").mkdir(parents=True)
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    message = failure(typed)
    assert ("Did you mean runs/final?" in message) == (typed not in ("runs/zzz", "unmounted/final"))
    assert f"hf://{typed}" in message
    assert not hub.requests


def test_a_repository_whose_owner_is_also_a_folder_here(hub, tiny, tmp_path):
    (tmp_path / "someone").mkdir()
    assert loaded_weights(f"hf://{TINY}") == loaded_weights(TINY) == tiny[UNET]


def recorded(pipeline):
    return json.loads(pipeline.generate(steps=1)[0].info["sdrt"])["arguments"]


def test_a_revision_is_pinned_fetched_ahead_and_recorded(hub, tiny, tmp_path):
    old = hub.tags["v1"] = hub.heads[TINY]
    new = hub.publish(TINY, retrained(tiny))
    shipped = tmp_path / "shipped"
    status, out, _ = run_cli("download", TINY, "--revision", "v1", "--cache-dir", shipped)
    assert (status, out) == (0, f"{shipped}/models--someone--tiny/snapshots/{old}\n")

    moved = shipped.rename(tmp_path / "moved")
    hub.requests.clear()
    offline = {"cache_dir": moved, "local_files_only": True}
    for revision in ("v1", old):
        assert recorded(sdrt.load(TINY, "cpu", revision=revision, **offline))["revision"] == old
    sdrt.convert(TINY, "old.gguf", revision="v1", **offline)
    for revision in (None, new):
        with pytest.raises(sdrt.ModelError, match="local_files_only is on. .* `sdrt download`"):
            sdrt.load(TINY, "cpu", revision=revision, **offline)
    assert not hub.requests and not (tmp_path / "home").exists()
    assert recorded(sdrt.load(TINY, "cpu", cache_dir=moved))["revision"] == new

    assert "no such branch, tag or commit" in failure(TINY, "--revision", "v2")
    for model, revision in [(TINY, "../../x"), (TINY, 7), ("old.gguf", "v1")]:
        with pytest.raises(sdrt.SettingError, match="revision"):
            sdrt.load(model, revision=revision)


def test_a_picture_is_repeated_with_its_own_revision_but_downloads_none(hub, tiny):
    old = hub.heads[TINY]
    flags = ["--steps", 1, "--device", "cpu", "-o"]
    assert run_cli("generate", "-m", TINY, *flags, "first.png")[0] == 0
    assert f"--revision {old}" in run_cli("inspect", "first.png")[1]
    new = hub.publish(TINY, retrained(tiny))
    sdrt.download(TINY, update=True)
    for more, wanted in [([], old), (["--without", "revision"], new), (["-m", TINY], new)]:
        assert run_cli("generate", "--from", "first.png", *more, *flags, "again.png")[0] == 0
        assert wanted in Image.open("again.png").info["sdrt"]
    shutil.rmtree(cache_folder(TINY) / "snapshots" / old)
    status, _, err = run_cli("generate", "--from", "first.png")
    assert status == 2 and f"--revision {old}" in err


def test_a_download_is_cancelled_within_a_file(hub, tiny):
    has_begun = types.SimpleNamespace(is_set=lambda: (UNET, 0) in hub.sent)
    with pytest.raises(sdrt.CancelledError), sdrt.cancel_on(has_begun):
        sdrt.download(TINY)
    assert not list(cache_folder(TINY).glob(f"snapshots/*/{UNET}")) and loaded_weights(TINY) == tiny[UNET]
