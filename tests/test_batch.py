"""`sdrt batch`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_cli
from PIL import Image
from serving import until

import sdrt
from sdrt import cluster
from sdrt.atomic import Inputs
from sdrt.batch import manifest, tasks
from sdrt.batch.prompts import read_rows

WANTED = [{"prompt": 'a "red", café; kite', "seed": 7, "cfg_scale": 1.5}, {"prompt": "a boat"}]
CSV = 'prompt,seed,cfg_scale\n"a ""red"", café; kite",7,1.5\na boat,,\n'
FORMS = {
    "plain.csv": CSV.encode(),
    "excel.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old.csv": CSV.replace("\n", "\r").encode("cp1252"),
    "unmarked.csv": CSV.encode("utf-16-le"),
    "german.csv": 'sep=;\n Prompt ;SEED;CFG Scale;Notes;\n;;;;\n"a ""red"", café; kite";7;1,5;x;\n\na boat\n'.encode(),
    "unicode.tsv": 'Our list\n\nPROMPT\tSeed\tcfg\na "red", café; kite\t7.0\t1.5\na boat\t\t\n'.encode("utf-16"),
    "pasted.csv": f"```csv\n{CSV}```".replace("boat", "boat\0")
    .replace("a b", "a\xa0b")
    .replace("1.5", "15E-1")
    .encode(),
    "excel.txt": 'prompt\tseed\tcfg_scale\r\n"a ""red"", café; kite"\t7\t1.5\r\na boat\t\t\r\n'.encode("utf-16"),
    "commas.txt": CSV.encode(),
    "rows.jsonl": f'{json.dumps(WANTED[0])}\r\n\r\n"a boat"'.encode("utf-8-sig"),
    "array.json": json.dumps(WANTED, indent=2).replace("prompt", "Prompt").encode("utf-16"),
}


@pytest.fixture
def batch(sd, tmp_path):
    def run(text, *flags, name="p.csv", folder="out"):
        (tmp_path / name).write_text(text)
        small = ["--steps", 1, "-W", 8, "-H", 8, "--device", "cpu"]
        return run_cli("batch", tmp_path / name, "-o", tmp_path / folder, "-m", sd("sd1").folder, *small, *flags)

    return run


def pictures(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != manifest.NAME}


def entries(folder):
    return [json.loads(line) for line in (folder / manifest.NAME).read_text().splitlines()[1:]]


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    assert [(row.values, row.fault) for row in read_rows(tmp_path / name)] == [(values, "") for values in WANTED]


def test_text_and_single_columns_keep_their_commas(tmp_path):
    (tmp_path / "p.txt").write_bytes("# one, 1\r\n\r\n two\u2028half ".encode("utf-16"))
    assert read_rows(tmp_path / "p.txt") == [(1, {"prompt": "# one, 1"}, ""), (3, {"prompt": "two\u2028half"}, "")]
    (tmp_path / "p.csv").write_text('prompt\na, b\n"c, d"')
    assert [row.values["prompt"] for row in read_rows(tmp_path / "p.csv")] == ["a, b", "c, d"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.json", '[["a kite", "blurry"]]', "must be a string, or an object"),
        ("p.jsonl", '["a kite", "blurry"]\n["a boat", "dark"]', "must be a string, or an object"),
        ("p.jsonl", '{"prompt": "a", "negative": "b", "negative_prompt": "c"}', "negative_prompt twice"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "prompt twice"),
        ("p.jsonl", '{"prompt": "a", "options": {"steps": 4}}', "beside the prompt"),
        ("p.txt", "a kite\tblurry", "add a header"),
    ],
)
def test_a_row_that_could_mean_two_things_is_a_fault(name, text, words, tmp_path):
    (tmp_path / name).write_text(text)
    assert all(words in row.fault for row in read_rows(tmp_path / name))


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ("num_inference_steps", "steps"),
        ("size", "width"),
        ("lora", "<lora:"),
        ("neg", "negative_prompt"),
        ("llm", "flag"),
    ],
)
def test_another_tools_column_is_refused_with_our_spelling(column, words, tmp_path):
    (tmp_path / "p.csv").write_text(f"prompt,{column}\na,1")
    with pytest.raises(sdrt.SettingError, match=f"line 2: .*{column}.*{words}"):
        read_rows(tmp_path / "p.csv")


OTHER_CODE_PAGES = {
    "красный змей": "cp1251",
    "кот": "cp1251",
    "ネコ": "shift_jis",
    "červený drak nad mořem": "cp1250",
    "kırmızı uçurtma dağda": "cp1254",
}


@pytest.mark.parametrize(("text", "encoding"), OTHER_CODE_PAGES.items())
def test_another_code_page_must_be_named(text, encoding, tmp_path):
    (tmp_path / "p.txt").write_text(f"a kite\n{text}", encoding)
    with pytest.raises(sdrt.SettingError, match="line 2 .* --encoding"):
        read_rows(tmp_path / "p.txt")
    assert read_rows(tmp_path / "p.txt", encoding)[1].values == {"prompt": text}


def test_a_stray_byte_does_not_turn_utf8_into_something_else(tmp_path):
    (tmp_path / "p.txt").write_bytes("a café\n\n".encode() + b"a kite\x92s tail")
    with pytest.raises(sdrt.SettingError, match="line 3 "):
        read_rows(tmp_path / "p.txt")


def test_reading_stops_after_many_rows_that_are_not_json(tmp_path):
    (tmp_path / "p.jsonl").write_text("{'prompt': 'a kite'}\n" * 20_000)
    assert [row.line for row in read_rows(tmp_path / "p.jsonl") if row.fault] == list(range(1, 101))


def test_every_bad_row_is_reported_before_any_work(batch, tmp_path):
    rows = [
        '"two\nlines",1',
        "a,1,,,extra",
        "b,1.024",
        "<lora:none:1>",
        ",3",
        "c,,../up",
        "d,,,no.png",
        "e,,x",
        "f,,X.png",
    ]
    status, _, err = batch("\n".join(["prompt,steps,name,init_img", *rows, '"open']))
    assert (status, (tmp_path / "out").exists()) == (2, False)
    lines = [line.strip() for line in err.splitlines()[1:]]
    words = ["more cells", "'1.024'", "no LoRA", "no prompt", "plain file name", "no.png", "line 10 writes", "quotes"]
    for line, number, word in zip(lines, [4, 5, 6, 7, 8, 9, 11, 12], words, strict=True):
        assert line.startswith(f"line {number}: ") and word in line
    assert "line 2: it is not JSON" in batch('"a"\n{"prompt": \n', name="p.jsonl")[2]
    assert "Write steps" in batch("prompt,stpes\na,1")[2]


def test_only_what_is_missing_is_made(batch, sd, tmp_path):
    out, rows = tmp_path / "out", "prompt,seed,batch_count,name\na kite,5,2\nany,-1\na boat,,,boat.jpg\n"
    assert batch(rows)[:2] == (0, "4 made, 0 there already\n")
    first, second, *_, named = entries(out)
    assert (first["line"], second["arguments"]["seed"], Image.open(out / named["file"]).format) == (2, 6, "JPEG")
    [wanted] = sdrt.load(sd("sd1").folder, "cpu").generate("a kite", seed=6, steps=1, width=8, height=8)
    assert second["file"].startswith("0002-a-kite-") and Image.open(out / second["file"]).tobytes() == wanted.tobytes()

    before = pictures(out)
    assert batch(rows)[1] == "0 made, 4 there already\n"
    (out / first["file"]).unlink()
    with open(out / manifest.NAME, "a") as file:
        file.write('{"file": "cut sho')
    assert batch(rows)[1] == "1 made, 3 there already\n" and pictures(out) == before
    assert batch(rows.replace("name\n", "name\nnew row\n"))[1] == "1 made, 4 there already\n"
    assert batch(rows, "--cfg-scale", 2)[1] == "4 made, 0 there already\n"
    assert batch(rows)[1] == "1 made, 3 there already\n"  # boat.jpg had been replaced


def test_a_picture_that_fails_fails_the_batch_and_spares_the_rest(batch, tmp_path, monkeypatch):
    real = tasks.draw
    monkeypatch.setattr(
        tasks, "draw", lambda model, task: real(model, task) if task.line > 2 else sdrt.ModelError("no")
    )
    status, out, err = batch("prompt\na\nb")
    assert (status, out, len(pictures(tmp_path / "out"))) == (1, "1 made, 0 there already\n", 1)
    assert "1 could not be made" in err
    with manifest.opened(tmp_path / "out", [], Inputs([]), {}):
        assert "another batch" in batch("prompt\nc")[2]


def test_manifest_version_1_still_opens_and_a_later_one_is_refused(tmp_path):
    data = Path(__file__).with_name("data")
    shutil.copytree(data / "batch-1", tmp_path / "out")
    run = lambda: run_cli("batch", tmp_path / "out/prompts.csv", "-o", tmp_path / "out", "-m", data / "format-1.gguf")
    assert run()[:2] == (0, "0 made, 2 there already\n")
    (tmp_path / "out" / manifest.NAME).write_text('{"sdrt_batch": 2}\n')
    assert "Upgrade sdrt" in run()[2]


def test_workers_are_one_to_a_gpu_or_a_machine():
    nodes = [{"CPU": 8, "GPU": 2}, {"CPU": 4, "GPU": 1}, {}]
    assert cluster.shares_of(nodes, None, True) == [cluster.Share(gpus=1, cpus=0)] * 3
    assert [x.cpus for x in cluster.shares_of(nodes, None, False)] == [8, 4]
    assert [x.cpus for x in cluster.shares_of(nodes, 3, False)] == [4, 2, 4]


def descendants(pid):
    children = [int(x) for path in Path(f"/proc/{pid}/task").glob("*/children") for x in path.read_text().split()]
    return [*children, *(each for child in children for each in descendants(child))]


@pytest.mark.slow
def test_on_ray_a_killed_worker_loses_and_doubles_nothing(sd, tmp_path):
    (tmp_path / "p.txt").write_text("".join(f"kite {i}\n" for i in range(24)))
    flags = ["batch", tmp_path / "p.txt", "-m", sd("sd1").folder, "--steps", "8", "--device", "cpu", "-o"]
    assert run_cli(*flags, tmp_path / "alone")[0] == 0
    command = [sys.executable, "-m", "sdrt", *flags, tmp_path / "ray", "--ray", "local", "--workers", "2"]
    child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        until(lambda: len(list(tmp_path.glob("ray/*.png"))) >= 6 or child.poll() is not None)
        titles = lambda: {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants(child.pid)}
        assert sum(title.startswith("ray::Worker") for title in titles().values()) == 2
        os.kill(until(lambda: [pid for pid, x in titles().items() if x.startswith("ray::Worker.make")])[0], 9)
        assert "a worker was lost" in child.communicate(timeout=200)[1] and child.returncode == 0
    finally:
        child.send_signal(signal.SIGINT)
    assert pictures(tmp_path / "ray") == pictures(tmp_path / "alone")
    assert sorted(entry["line"] for entry in entries(tmp_path / "ray")) == list(range(1, 25))


def test_a_card_by_its_number_is_refused_on_ray(batch):
    status, _, err = batch("prompt\na", "--ray", "--device", "te=cuda:1")
    assert status == 2 and "CUDA_VISIBLE_DEVICES" in err
