"""Compiling and tuning ahead of time, into a folder that is then moved and cannot be written."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from helpers import run_cli

from sdrt import host
from sdrt.kernels import compile_workers, compiling

_LAUNCHES = """
import sys, numpy as np, pathlib, standin, triton, sdrt
from sdrt.kernels import compiling, tuner
from standin.interpreter import compile_for_interpreter

compiling.compile_for = compile_for_interpreter
card = standin.open_device(pathlib.Path(sys.argv[1]))
counts = {"compiled": 0, "timed": 0}
def counted(name, function):
    def call(*arguments):
        counts[name] += 1
        return function(*arguments)
    return call
triton.compile = counted("compiled", triton.compile)
tuner._seconds = counted("timed", lambda *_: 1 / counts["timed"])
x, weight = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
product = sdrt.jit(lambda x: sdrt.ops.linear(x, WEIGHT), card, precision="f16")
WEIGHT = sdrt.Weight(weight)
assert np.allclose(product(x), x @ weight.T, atol=0.05)
print(*counts.values())
"""


@pytest.mark.slow
def test_a_shipped_folder_leaves_nothing_to_compile_or_tune(tmp_path):
    def counts(folder):
        """Its home is a file, so that not even root can write there."""
        places = dict.fromkeys(["HOME", "TRITON_HOME", "XDG_CACHE_HOME"], os.devnull)
        environment = os.environ | places | {"SDRT_KERNEL_CACHE": str(folder), "PYTHONPATH": os.path.dirname(__file__)}
        result = subprocess.run([sys.executable, "-c", _LAUNCHES, tmp_path], env=environment, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()[-3000:]
        return [int(word) for word in result.stdout.split()]

    compiled, timed = counts(tmp_path / "made")
    assert compiled > 1 and timed > 1
    shipped = shutil.move(tmp_path / "made", tmp_path / "shipped")
    listing = lambda: {path: path.stat().st_mtime_ns for path in shipped.rglob("*")}
    before = listing()
    assert counts(shipped) == [0, 0] and listing() == before
    for path in shipped.glob("binaries/*"):
        path.write_bytes(path.read_bytes()[:-40])
    assert counts(shipped) == [1, 0]


def test_the_command(tiny_ddpm, tmp_path, monkeypatch):
    monkeypatch.setenv("SDRT_KERNEL_CACHE", "")
    flags = ["tune", "-m", tiny_ddpm, "--device", "cpu", "-o"]
    status, out, _ = run_cli(*flags, tmp_path / "kernels", "--warm-up", "16x8")
    assert status == 0 and "cpu needs neither" in out and (tmp_path / "kernels").is_dir()
    assert run_cli(*flags, os.devnull)[0] == 1 and run_cli(*flags, tmp_path, "--warm-up", "16")[0] == 2


def test_on_a_card(tiny_ddpm, tmp_path, cuda):
    command = [sys.executable, "-m", "sdrt", "tune", "-m", tiny_ddpm, "-o", tmp_path / "kernels"]
    subprocess.run(command, check=True)
    environment = os.environ | {"SDRT_KERNEL_CACHE": str(tmp_path / "kernels"), "TRITON_CACHE_DIR": str(tmp_path / "t")}
    subprocess.run([*command[:3], "generate", "-m", tiny_ddpm, "-o", tmp_path / "a.png"], env=environment, check=True)
    assert list(tmp_path.glob("kernels/binaries/*")) and not list(tmp_path.glob("t/*/*.cubin"))


HASHES = """
import sys
from sdrt.kernels import source_hash
from sdrt.kernels.gpu import sage_kernels
for name in sys.argv[1:]:
    source_hash.settle(getattr(sage_kernels, name))
print(sage_kernels.attend.cache_key)
"""


def test_a_kernels_hash_does_not_depend_on_what_was_compiled_before():
    orders = (["attend"], ["quantise_kv", "softmax_step", "attend"])
    first, second = (subprocess.check_output([sys.executable, "-c", HASHES, *order]) for order in orders)
    assert first == second


@pytest.fixture
def one_worker(monkeypatch):
    """Threads that leave all compiling to one worker."""
    monkeypatch.setattr(compile_workers, "OWN_TURNS", 0)
    monkeypatch.setattr(host, "cpu_count", lambda physical=False: 1)
    with compile_workers.pool() as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result(120)


def test_one_thread_reads_kernels_until_one_must_be_compiled(monkeypatch):
    monkeypatch.setattr(host, "cpu_count", lambda physical=False: 2)
    read = lambda _: time.sleep(0.01) or threading.get_ident()
    with compile_workers.pool() as pool:
        assert len(set(pool.map(read, range(8)))) == 1
        both = threading.Barrier(2, timeout=60)
        assert sorted(pool.map(compile_workers.call, [both.wait] * 2)) == [0, 1]


@pytest.mark.slow
def test_a_worker_compiles_what_this_process_would(one_worker, tmp_path, monkeypatch):
    from sdrt.kernels.gpu import expressions

    monkeypatch.setenv("SDRT_KERNEL_CACHE", os.devnull)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "worker"))
    monkeypatch.setattr(compiling, "_read_or_compiled", compiling._read_or_compiled.__wrapped__)
    generated = expressions.generate("fill", ("out",), (), ("tl.store(out, 7)",))
    request = generated, (compiling.Parameter("out", "*i32"),), "sm_90", 1, 1
    worker = one_worker(compile_workers.call, os.getpid)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "here"))
    theirs = one_worker(compiling.compile_for, *request)
    assert worker != os.getpid() and not (tmp_path / "here").exists()
    assert theirs == compiling.compile_for(*request) and (tmp_path / "here").exists()

    # What a worker cannot do is done here: a function that it would see otherwise, an error, and all once it is dead.
    changed = expressions.generate("fill", ("out",), (), ("tl.store(out, 8)",))
    monkeypatch.setattr(changed, "made_by", generated.made_by)
    assert one_worker(compiling.compile_for, changed, *request[1:]).image != theirs.image
    assert one_worker(compile_workers.call, lambda: os.getpid()) == os.getpid()
    with pytest.raises(ZeroDivisionError):
        one_worker(compile_workers.call, divmod, 1, 0)
    assert one_worker(compile_workers.call, os.getpid) == worker
    os.kill(worker, signal.SIGKILL)
    assert one_worker(compile_workers.call, os.getpid) == os.getpid()


WITH_A_WORKER = """
import os, sys
from sdrt import host
from sdrt.kernels import compile_workers
compile_workers.OWN_TURNS, host.cpu_count = 0, lambda: 1
with compile_workers.pool() as pool:
    print(pool.submit(compile_workers.call, os.getpid).result(), flush=True)
    sys.stdin.readline()
print("ended", flush=True)
sys.stdin.readline()
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_worker_ends_with_its_pool_or_its_parent(is_killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WITH_A_WORKER], bufsize=0, **pipes) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        if is_killed:
            parent.kill()
        else:
            parent.stdin.write(b"\n")
            assert parent.stdout.readline() == b"ended\n"
        assert not psutil.wait_procs([worker], 10)[1] or worker.status() == psutil.STATUS_ZOMBIE
