"""All that differs between operating systems. Only Linux is implemented."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import platformdirs

# The signals that end a process without running its `finally` blocks, unless it handles them.
TERMINATING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)

_M_MMAP_THRESHOLD = -3  # a parameter of glibc's mallopt
_REQUEST_TILE_DATA = (158, 0x1023, 18)  # arch_prctl, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
_HUGE_PAGE = 2 << 20


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups states a container's memory."""

    limit: str
    statistics: str
    used_key: str  # the statistic that leaves cached files out


_CGROUP_V2 = _CgroupFiles("memory.max", "memory.stat", "anon")
_CGROUP_V1 = _CgroupFiles("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss")


class GpuMaker(NamedTuple):
    name: str
    backend: str  # the one that serves its GPUs best


_GPU_MAKERS = {  # by PCI's numbers
    0x10DE: GpuMaker("NVIDIA", "cuda"),
    0x1002: GpuMaker("AMD", "rocm"),
    0x1ED5: GpuMaker("Moore Threads", "musa"),
    0x8086: GpuMaker("Intel", "vulkan"),
}
_PCI_DISPLAY = 0x03
_PCI_ACCELERATOR = 0x12  # AMD's Instinct cards, but also Intel's NPUs


def gpu_makers(devices: Path = Path("/sys/bus/pci/devices")) -> list[GpuMaker]:
    """List the makers of this machine's GPUs, with or without a driver. The likeliest to be fast is first."""
    found = set()
    for device in devices.glob("*"):
        with contextlib.suppress(OSError):
            base_class = int((device / "class").read_text(), 16) >> 16
            maker = _GPU_MAKERS.get(int((device / "vendor").read_text(), 16))
            if maker and (base_class == _PCI_DISPLAY or (base_class == _PCI_ACCELERATOR and maker.name == "AMD")):
                found.add(maker)
    return [maker for maker in _GPU_MAKERS.values() if maker in found]


def cpu_count(physical: bool = False) -> int:
    """Count the cores that this process may use, within its affinity and its container's quota.

    `physical` leaves out hyper-threads, unless the affinity or the quota sets the count.
    """
    import joblib  # which is slow to import

    return joblib.cpu_count(only_physical_cores=physical)


def allow_amx() -> bool:
    """Ask for the right to use AMX, whose registers make each thread's saved state larger. Say whether it was given."""
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILE_DATA)) == 0


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Ask for pages of 2 MiB where whole ones fit in this memory, which has not been touched yet."""
    start = address + -address % _HUGE_PAGE
    length = (address + nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def cache_folder() -> Path:
    """Return the folder of sdrt's caches for this user."""
    return platformdirs.user_cache_path("sdrt")


def library_file(name: str) -> str:
    """Return the file name of a shared library, as in `libggml.so` for `ggml`."""
    return f"lib{name}.so"


def file_of_function(function: Any) -> Path:
    """Return the shared library that a function of ctypes was loaded from."""
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(ctypes.cast(function, ctypes.c_void_p), info)
    return Path(os.fsdecode(info[0] or b""))


def drop_pages(mapping: mmap.mmap, start: int, length: int) -> None:
    """Take a mapped file's pages out of the resident set.

    They are read again when they are next touched.
    """
    mapping.madvise(mmap.MADV_DONTNEED, start, length)


def resident_bytes() -> int:
    """Return this process's resident set size (RSS), mapped pages included."""
    import psutil  # which commands that load no model need not wait for

    return psutil.Process().memory_info().rss


def available_ram(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the bytes of free memory, within the container's limit. Cached files count as free."""
    import psutil

    available = psutil.virtual_memory().available
    for files in (_CGROUP_V2, _CGROUP_V1):
        # The files are absent in the other version, and the limit reads "max" if there is none.
        with contextlib.suppress(OSError, KeyError, ValueError):
            limit = int((cgroup / files.limit).read_text())
            lines = (cgroup / files.statistics).read_text().splitlines()
            statistics = dict(line.split() for line in lines)
            available = min(available, limit - int(statistics[files.used_key]))
    return available


def set_mmap_threshold(nbytes: int) -> None:
    """Make malloc give blocks of at least this size back to the system as soon as they are freed.

    Left to itself, glibc keeps freed blocks of up to 32 MiB.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):  # musl has none
        libc.mallopt(_M_MMAP_THRESHOLD, nbytes)


def trim_heap() -> None:
    """Give freed memory back to the system, which glibc would otherwise keep."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # musl has none
        libc.malloc_trim(0)


def lock_file(file: IO[Any], blocking: bool = True) -> None:
    """Lock an open file until it is closed or the process ends.

    Raises OSError if the file system has no locks, or if the file is locked and `blocking` is off.
    """
    fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)


def block_ctrl_c() -> None:
    """Keep Ctrl-C from this thread, and so from the programs that it starts."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def copy_owner(path: Path, source: os.stat_result) -> None:
    """Give a file the owner and the group of another, if that is allowed."""
    with contextlib.suppress(OSError):  # only root gives files away
        os.chown(path, source.st_uid, source.st_gid)


def on_fork(before: Callable[[], None], after_in_child: Callable[[], None]) -> None:
    """Register functions to call whenever this process forks."""
    os.register_at_fork(before=before, after_in_child=after_in_child)
