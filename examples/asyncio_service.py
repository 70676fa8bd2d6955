"""sdrt inside an asyncio program: progress, a time limit, and a clean shutdown.

python examples/asyncio_service.py [MODEL]
"""

import asyncio
import contextlib
import io
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import sdrt

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Call sdrt. If the task is cancelled, as by a time limit, so is the work."""
    stop = threading.Event()
    try:
        with sdrt.cancel_on(stop):
            return await asyncio.to_thread(function, *arguments, **keywords)
    finally:
        stop.set()


async def paint(pipeline: sdrt.Pipeline, steps: int, on_progress: Callable[[int, int], None]) -> bytes:
    """Return a PNG. Tasks may share the pipeline, and take turns."""
    loop = asyncio.get_running_loop()

    def progress(done: int, total: int) -> None:
        loop.call_soon_threadsafe(on_progress, done, total)

    [picture] = await in_thread(pipeline.generate, steps=steps, seed=None, progress=progress)
    await asyncio.to_thread(sdrt.save, picture, file := io.BytesIO())
    return file.getvalue()


@contextlib.asynccontextmanager
async def loaded(model: str) -> AsyncIterator[sdrt.Pipeline]:
    """Closing ends any work that is still running, and gives the memory back."""
    pipeline = await in_thread(sdrt.load, model)
    try:
        yield pipeline
    finally:
        await asyncio.to_thread(pipeline.close)
        print("closed")


async def main(model: str) -> None:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)

    def show(done: int, total: int) -> None:
        print(f"step {done} of {total}", flush=True)

    with contextlib.suppress(asyncio.CancelledError):
        async with loaded(model) as pipeline:
            try:
                await asyncio.wait_for(paint(pipeline, 1000, show), timeout=2)
            except TimeoutError:
                print("out of time")
            png = await paint(pipeline, 4, show)
            print(f"made {len(png)} bytes")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "ddpm-cifar10"))
