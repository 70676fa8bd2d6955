"""Processes that help to compile. A fifth of Triton's work holds the GIL, so threads cannot keep many cores busy.

A worker answers pickled calls until its input closes, so none outlives its parent. They start only once several kernels
wait to be compiled, and this process compiles meanwhile. It also does whatever a worker could not.
"""

import contextlib
import functools
import importlib
import inspect
import io
import multiprocessing
import os
import pickle
import pkgutil
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from sdrt import host
from sdrt.errors import CancelledError
from sdrt.kernels import triton_start

T = TypeVar("T")
OWN_TURNS = 3  # the kernels that this process compiles at a time
BYTES_PER_WORKER = 2 << 30  # that one may take
_THREADS_PER_CORE = 2  # since some wait for another that compiles the same

_this_thread = threading.local()


class _Pickler(pickle.Pickler):
    """It also takes modules and sdrt's Triton functions. Importing a user's would run their program again."""

    def reducer_override(self, value: Any) -> Any:
        from triton.runtime.jit import JITCallable

        if inspect.ismodule(value):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, JITCallable) and value.__module__.startswith("sdrt."):
            by_name = pkgutil.resolve_name, (f"{value.__module__}:{value.__qualname__}",)
            return getattr(value, "made_by", by_name)
        return NotImplemented


class _Worker:
    """One process."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.answer_calls()"]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=variables)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        assert self.process.stdin and self.process.stdout
        message = io.BytesIO()
        _Pickler(message).dump((function, arguments))
        pickle.dump(message.getvalue(), self.process.stdin)  # wrapped, so that one that cannot be read is passed over
        self.process.stdin.flush()
        [result] = pickle.load(self.process.stdout)
        return result

    def end(self) -> None:
        with contextlib.suppress(OSError), self.process:  # which closes its pipes, and waits
            self.process.kill()


class _Workers:
    """The workers of one pool of threads."""

    def __init__(self, spare_ram: int | None) -> None:
        self._spare_ram = spare_ram
        self._free: queue.SimpleQueue[_Worker | None] = queue.SimpleQueue()  # None is a turn in this process
        for _ in range(min(OWN_TURNS, host.cpu_count())):
            self._free.put(None)
        self._started: list[_Worker] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self.called_or_closed = threading.Event()

    @functools.cached_property
    def _most(self) -> int:
        if multiprocessing.parent_process():  # this process's siblings have the other cores
            return 0
        ram = host.available_ram() if self._spare_ram is None else self._spare_ram
        return min(host.cpu_count() - OWN_TURNS, ram // BYTES_PER_WORKER)

    def close(self) -> None:
        """End the workers. A call that is under way fails, and is not made again."""
        with self._lock:
            self._is_closed = True
        self.called_or_closed.set()
        for worker in self._started:
            worker.end()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self.called_or_closed.set()
        if self._free.empty():
            threading.Thread(target=self._add_worker, name="sdrt-compiler", daemon=True).start()
        worker = self._free.get()
        try:
            if worker:
                with contextlib.suppress(Exception):  # an error in the kernel recurs below, with its traceback
                    return worker.call(function, *arguments)
            if self._is_closed:
                raise CancelledError("the kernel is no longer wanted")
            return function(*arguments)
        finally:
            self._free.put(worker)

    def _add_worker(self) -> None:
        """Start one if there is room, and offer it once it is ready."""
        with contextlib.suppress(Exception):  # as where Python is embedded, and cannot be started
            with self._lock:
                if self._is_closed or len(self._started) >= self._most:
                    return
                triton_start.make_cache_writable()  # or each would leave a temporary folder
                worker = _Worker()
                self._started.append(worker)
            worker.call(triton_start.hash_library)
            self._free.put(worker)


@contextlib.contextmanager
def pool(spare_ram: int | None = None) -> Iterator[futures.Executor]:
    """Yield threads in which `call` has workers. What is unfinished at the end is dropped.

    The workers take no more than `spare_ram` bytes, or than what is free. Only one thread runs before the first `call`:
    reading kernels from disk holds the GIL, and more threads would only keep it from those that load weights.
    """
    workers = _Workers(spare_ram)
    first = threading.Lock()

    def begin_thread() -> None:
        host.block_ctrl_c()
        _this_thread.workers = workers
        if not first.acquire(blocking=False):
            workers.called_or_closed.wait()

    threads = futures.ThreadPoolExecutor(_THREADS_PER_CORE * host.cpu_count(), "sdrt-compiler", begin_thread)
    try:
        yield threads
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        workers.close()


def call(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function: in a worker if this thread has them, or else here."""
    workers: _Workers | None = getattr(_this_thread, "workers", None)
    return workers.call(function, *arguments) if workers else function(*arguments)


def answer_calls() -> None:
    """Be a worker. An answer is a list of the result, or an empty one."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # for what the compiler prints
    while True:
        message = pickle.load(sys.stdin.buffer)
        answer = []
        with contextlib.suppress(Exception):
            function, arguments = pickle.loads(message)
            answer.append(function(*arguments))
        pickle.dump(answer, answers)
        answers.flush()
