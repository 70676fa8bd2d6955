"""Running a batch again: what is made anew, and which files it may replace."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_cli
from PIL import Image
from safetensors.torch import load_file, save_file
from test_lora import kohya_lora, save

from sdrt import atomic
from sdrt.batch import tasks

DATA = Path(__file__).with_name("data")
SD1 = DATA / "release/sd1.gguf"
SMALL = ["--steps", "1", "-W", "8", "-H", "8", "--device", "cpu"]
ONE_MADE, ONE_THERE = "1 made, 0 there already\n", "0 made, 1 there already\n"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def batch(rows, *flags, model=DATA / "format-1.gguf", folder="out"):
    Path("p.csv").write_text(rows)
    return run_cli("batch", "p.csv", "-o", folder, "-m", model, *SMALL, *flags)


def contents(folder="."):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.suffix not in (".csv", "")}


def retouch(path):
    picture = Image.open(path)
    picture.putpixel((0, 0), (1, 2, 3))
    picture.save(path)
    return Path(path).read_bytes()


def test_a_file_of_the_users_is_refused_before_any_work():
    Image.new("RGB", (8, 8), "red").save("photo.png")
    Path("other.png").write_bytes(b"mine")
    before = contents()
    rows = "prompt,init_img,name\na,,new\nb,photo.png,photo\nc,,other"
    status, _, err = batch(rows, model=SD1, folder=".")
    assert (status, contents()) == (2, before)
    assert "line 3: photo.png is one of the inputs" in err and "line 4: other.png exists" in err


def test_its_own_picture_is_not_replaced_while_a_row_reads_it():
    assert batch("prompt,name\na,a", model=SD1)[1] == ONE_MADE
    assert "one of the inputs" in batch("prompt,name,init_img\na,a,out/a.png", model=SD1)[2]


def test_a_retouched_picture_stays():
    rows = "prompt,name\na,kite"
    assert batch(rows)[1] == batch(rows, "-s", 2)[1] == ONE_MADE
    retouched = retouch("out/kite.png")
    assert batch(rows, "-s", 2)[1] == ONE_THERE
    status, _, err = batch(rows, "-s", 3)
    assert (status, Path("out/kite.png").read_bytes()) == (2, retouched) and "has changed since sdrt made it" in err


def test_a_file_that_appears_during_the_batch_stays(monkeypatch):
    real = tasks.draw
    monkeypatch.setattr(tasks, "draw", lambda *given: Path("out/kite.png").write_bytes(b"mine") and real(*given))
    assert batch("prompt,name\na,kite")[0] == 2
    assert Path("out/kite.png").read_bytes() == b"mine"


def test_an_empty_picture_is_made_again_and_a_cut_one_is_reported():
    batch("prompt,seed\na,1")
    [path] = Path("out").glob("*.png")
    whole = path.read_bytes()
    path.write_bytes(b"")
    assert batch("prompt,seed\nb,2\na,1")[1] == "2 made, 0 there already\n" and path.read_bytes() == whole
    path.write_bytes(whole[:-30])
    assert "has changed" in batch("prompt,seed\na,1")[2]


def test_a_crash_between_a_line_and_its_picture(monkeypatch):
    def crash(*_):
        raise KeyboardInterrupt

    rows = "prompt,name\na,kite"
    batch(rows, "-s", 1)
    with monkeypatch.context() as patch:
        patch.setattr(atomic, "write_own", crash)
        assert batch(rows, "-s", 2)[0] == 130
    assert batch(rows, "-s", 1)[1] == ONE_THERE
    assert batch(rows, "-s", 2)[1] == ONE_MADE


def test_weights_and_inputs_count_by_their_contents(sd):
    def run(*flags, model="here/model"):
        return batch("prompt,init_img\nink <lora:a:1>,photo.png", *flags, model=model)[1]

    shutil.copytree(sd("sd1").folder, "here/model")
    Image.new("RGB", (8, 8), "red").save("photo.png")
    save("a.safetensors", kohya_lora(sd("sd1").pipeline, only="mid_block"))
    assert run() == ONE_MADE
    save("a.safetensors", kohya_lora(sd("sd1").pipeline, only="mid_block", seed=1))
    assert run() == ONE_MADE
    retouch("photo.png")
    assert run() == ONE_MADE

    Path("embeddings").mkdir()
    assert run("--embd-dir", "embeddings") == ONE_THERE
    vectors = sd("sd1").pipeline.text_encoder.get_input_embeddings().weight.data[:2]
    save("embeddings/ink.safetensors", {"emb_params": vectors})
    assert run("--embd-dir", "embeddings") == ONE_MADE

    weights = "unet/diffusion_pytorch_model.safetensors"
    shutil.copytree("here/model", "there/model")
    assert run(model="there/model") == ONE_THERE
    save_file({name: x * 0.9 for name, x in load_file(f"here/model/{weights}").items()}, f"there/model/{weights}")
    assert run(model="there/model") == ONE_MADE
    assert str(Path.cwd()) not in Path("out/manifest.jsonl").read_text()
    assert "here/" not in Path("out/manifest.jsonl").read_text()


def test_neither_stating_a_default_nor_changing_one_makes_a_picture_again(monkeypatch, caplog):
    from sdrt.families.ddpm import Ddpm

    assert batch("prompt\na")[1] == ONE_MADE
    assert batch("prompt,rng\na,cuda")[1] == ONE_THERE
    assert batch("prompt\na", "-s", -1)[1] == ONE_MADE
    real = Ddpm.__init__

    def with_another_default(self, *arguments):
        real(self, *arguments)
        self.defaults["rng"] = "cpu"

    monkeypatch.setattr(Ddpm, "__init__", with_another_default)
    assert batch("prompt\na")[1] == ONE_THERE
    assert "rng cuda (the default is now cpu)" in caplog.text


def test_rows_share_the_reading_of_a_photo_and_all_are_checked_first(monkeypatch):
    Image.new("RGB", (8, 8), "red").save("photo.png")
    real, opened = Image.open, []
    monkeypatch.setattr(Image, "open", lambda *given, **more: opened.append(given[0]) or real(*given, **more))
    rows = "prompt,init_img,clip_skip\n" + "a,photo.png\n" * 50 + "b,,50"
    status, _, err = batch(rows, model=SD1)
    assert (status, len(opened), Path("out").exists()) == (2, 1, False)
    assert "line 52: clip_skip" in err


def test_names_need_no_locale():
    Path("p.csv").write_text("prompt,name\nZoë,\na, Zoë \n", "utf-8")
    command = [sys.executable, "-m", "sdrt", "batch", "p.csv", "-o", "out", "-m", DATA / "format-1.gguf", *SMALL]
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run(command, env=ascii_only, check=True, capture_output=True)
    assert [name[:8] for name in sorted(contents("out"))] == ["0001-zoë", "Zoë.png", "manifest"]
    assert run_cli(*command[3:])[1] == "0 made, 2 there already\n"


class TestAManifestOfVersion01:
    @pytest.fixture(autouse=True)
    def copied(self, in_a_new_folder):
        shutil.copytree(DATA / "batch-1", "out")
        Path("out/manifest.jsonl").touch()  # a checkout keeps no times

    def run(self, rows="a kite,1,2,\na boat,2,2,boat"):
        Path("p.csv").write_text(f"prompt,seed,steps,name\n{rows}")
        return run_cli("batch", "p.csv", "-o", "out", "-m", DATA / "format-1.gguf")

    def test_its_rows_are_found_in_any_run(self):
        assert self.run("a boat,2,2,boat")[1] == ONE_THERE
        assert self.run()[1] == self.run()[1] == "0 made, 2 there already\n"

    @pytest.mark.parametrize("row", ["a kite,2,2,", "a kite,-1,2,", "a kite,1,,", "a kite,1,2,kite", "a boat,3,2,boat"])
    def test_another_row_is_made(self, row):
        assert self.run(row)[1] == ONE_MADE

    def test_a_changed_input_or_another_default_sampler(self):
        shutil.copytree(DATA / "release/batch", "half")
        Image.new("RGB", (48, 32), "red").save("photo.png")
        Path("p.csv").write_text("prompt,seed,init_img,strength,name\na red kite,1\na boat,2,photo.png,0.5,from-photo")
        Path("half/manifest.jsonl").touch()
        flags = ["-W", 48, "-H", 32, "--steps", 3, "--cfg-scale", 1]  # it was made with euler, which is no default
        assert run_cli("batch", "p.csv", "-o", "half", "-m", SD1, *flags)[1] == "1 made, 1 there already\n"

    def test_a_deleted_picture_gets_its_name_back(self):
        names = set(contents("out"))
        Path("out/0001-a-kite-d17fac.png").unlink()
        assert (self.run()[1], set(contents("out"))) == ("1 made, 1 there already\n", names)

    @pytest.mark.parametrize("keeps_its_record", [False, True])
    def test_a_retouched_picture_stays(self, keeps_its_record):
        if keeps_its_record:
            os.utime("out/boat.png", (0, Path("out/manifest.jsonl").stat().st_mtime + 60))
        else:
            retouch("out/boat.png")
        assert self.run()[1] == "0 made, 2 there already\n"
        assert "has changed" in self.run("a boat,3,2,boat")[2]
