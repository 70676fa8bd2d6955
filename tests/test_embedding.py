"""sdrt inside another program: bytes, cancelling, closing, messages and types."""

import contextlib
import io
import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image
from release_pictures import FOLDER, model_file

import sdrt
from sdrt.ggml.library import lib

SMALL = {"width": 48, "height": 32, "steps": 2}
ROOT = Path(__file__).parents[1]
PHOTO = FOLDER / "photo.png"


@pytest.fixture(scope="module")
def pipe():
    return sdrt.load(model_file("sd1"), "cpu")


def python(code, *arguments):
    result = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_bytes_and_file_objects_in(pipe):
    made = lambda source: [x.tobytes() for x in pipe.generate(["a", "b"], init_img=source, mask=PHOTO, **SMALL)]
    wanted = made(PHOTO)
    reading, writing = os.pipe()  # which can be read only once
    os.write(writing, PHOTO.read_bytes())
    os.close(writing)
    with open(reading, "rb") as once, PHOTO.open("rb") as file:
        assert all(made(x) == wanted for x in (PHOTO.read_bytes(), io.BytesIO(PHOTO.read_bytes()), file, once))
        assert not file.closed
    for wrong in (b"<html>" * 5000, io.StringIO("text"), 7):
        with pytest.raises(sdrt.SdrtError, match=r"^cannot read the picture given: .{0,100} Give a PNG"):
            made(wrong)


def test_file_objects_out(pipe, tmp_path):
    [picture] = pipe.generate("a kite", **SMALL)
    for kind in (None, "jpg", "WebP"):
        sdrt.save(picture, path := tmp_path / f"a.{kind or 'png'}")
        sdrt.save(picture, file := io.BytesIO(), format=kind)
        assert file.getvalue() == path.read_bytes()
    with open(tmp_path / "b.webp", "wb") as file:
        sdrt.save(picture, file)
    assert Image.open(tmp_path / "b.webp").format == "WEBP"
    for to, kind in [(io.StringIO(), None), (None, None), (io.BytesIO(), "gif"), (tmp_path / "c.png", "jpeg")]:
        with pytest.raises(sdrt.SettingError):
            sdrt.save(picture, to, format=kind)


def test_a_seed_of_none_is_random(pipe):
    seeds = lambda **given: [x.info["seed"] for x in pipe.generate(["a", "b"], **SMALL, **given)]
    first, second = seeds(seed=None)
    assert second == first + 1 and seeds(seed=None)[0] != first and seeds() == [42, 43]


class SetAfter:
    """An event that is set once it has been looked at so often, and notes where."""

    def __init__(self, looks):
        self.looks, self.places = looks, []

    def is_set(self):
        self.places.append(Path(sys._getframe(2).f_code.co_filename).stem)
        return len(self.places) > self.looks


def test_cancelling_is_heard_at_every_stage_and_harms_nothing(pipe):
    wanted = pipe.generate("a kite", **SMALL)[0].tobytes()
    with sdrt.cancel_on(whole := SetAfter(1e9)):
        sdrt.load(model_file("sd1"), "cpu").generate("a kite", **SMALL)
    assert {"rewrite", "assemble", "store", "plan", "run"} <= set(whole.places)
    for place in ("rewrite", "assemble", "store", "run"):
        fresh = sdrt.load(model_file("sd1"), "cpu")
        looks = [i for i, each in enumerate(whole.places) if each == place]
        with pytest.raises(sdrt.CancelledError), sdrt.cancel_on(SetAfter(looks[len(looks) // 3])):
            fresh.generate("a kite", **SMALL)
        assert fresh.generate("a kite", **SMALL)[0].tobytes() == wanted


def test_a_cancelled_conversion_leaves_no_file(tiny_ddpm, tmp_path):
    with pytest.raises(sdrt.CancelledError), sdrt.cancel_on(SetAfter(5)):
        sdrt.convert(tiny_ddpm, tmp_path / "a.gguf")
    assert not list(tmp_path.iterdir())


def test_closing_ends_the_calls_of_other_threads_and_cancelling_ends_a_wait():
    pipeline, has_begun, stop = sdrt.load(model_file("sd1"), "cpu"), threading.Event(), threading.Event()

    def waiting():
        with sdrt.cancel_on(stop):
            pipeline.generate("another", **SMALL)

    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(pipeline.generate, steps=1000, width=256, height=256, progress=lambda *_: has_begun.set())
        assert has_begun.wait(60)
        behind = pool.submit(waiting)
        stop.set()
        assert isinstance(behind.exception(60), sdrt.CancelledError) and not long.done()
        with sdrt.cancel_on(stop):  # which does not keep it from closing
            pipeline.close()
        assert isinstance(long.exception(60), sdrt.CancelledError) and "closed" in str(long.exception())


_CLOSING = """
import gc, sys, sdrt
from sdrt import host
gc.disable()
sdrt.load(sys.argv[1], "cpu").generate(steps=1, width=8, height=8)  # for all the imports
gc.collect()
with sdrt.load("ddpm-cifar10", "cpu") as pipe:
    host.trim_heap()
    before = host.resident_bytes()
    pipe.generate(steps=2)
    during = host.resident_bytes()
print(during - before, host.resident_bytes() - before, pipe.device.stats().weight_bytes)
"""


def test_closing_returns_the_memory_and_a_cached_load_is_silent(tiny_ddpm):
    sdrt.download("ddpm-cifar10")
    result = python(_CLOSING, tiny_ddpm)
    taken, left, weights = map(int, result.stdout.split())
    assert left < taken / 8 and weights == 0 and result.stderr == ""


def test_ggmls_messages_go_to_the_logger(caplog, capfd):
    with caplog.at_level(logging.DEBUG, "sdrt"):
        assert not lib.ggml_backend_load(b"/no/such/backend.so")
    assert "/no/such/backend.so" in caplog.text and caplog.records[-1].name == "sdrt.ggml"
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("is_terminated", [False, True])
def test_the_asyncio_example(is_terminated):
    sdrt.download("ddpm-cifar10")
    command = [sys.executable, ROOT / "examples/asyncio_service.py", "ddpm-cifar10"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        first = child.stdout.readline()
        if is_terminated:
            child.send_signal(signal.SIGTERM)
        lines = [first, *child.stdout]
    kinds = [word for word, _ in itertools.groupby(line.split()[0] for line in lines)]
    assert child.returncode == 0 and kinds[-1] == "closed" and set(kinds) <= {"step", "out", "made", "closed"}
    assert ("made" in kinds) != is_terminated and "step 1000 of 1000\n" not in lines
    assert is_terminated or ("out" in kinds and "step 4 of 4\n" in lines)


_CALLER = """
import io, threading, sdrt
pipe = sdrt.load("sdxl", revision="main", type="int8")
with sdrt.cancel_on(threading.Event()):
    [picture] = pipe.generate("a kite", steps=4, seed=None, init_img=io.BytesIO())
sdrt.save(picture, io.BytesIO(), format="webp")
pipe.generate("a kite", stpes=4)
pipe.generate("a kite", steps="four")
sdrt.lod("sdxl")
sdrt.download("sdxl").upper()
"""


@pytest.mark.slow
def test_a_caller_is_type_checked(tmp_path):
    """The package is found as an installed one is, so without py.typed nothing of it would be read."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sdrt").symlink_to(ROOT / "sdrt")
    (tmp_path / "caller.py").write_text(_CALLER)
    command = [sys.executable, "-m", "mypy", "--strict", "caller.py", ROOT / "examples/asyncio_service.py"]
    with contextlib.chdir(tmp_path):
        out = subprocess.run(command, env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True).stdout
    assert [line.split(": ")[0] for line in out.splitlines() if ": error:" in line] == [
        f"caller.py:{number}" for number in (7, 8, 9, 10)
    ], out
