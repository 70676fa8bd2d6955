"""All that differs between operating systems. That for macOS has never been run."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import platformdirs

# The signals that end a process without running its `finally` blocks, unless it handles them.
TERMINATING_SIGNALS = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
ONLY_IF_LOADED: int = getattr(os, "RTLD_NOLOAD", 0)  # a mode of ctypes.CDLL
CAN_READ_AT_AN_OFFSET = sys.platform != "win32"  # with os.preadv, from several threads at once

_M_MMAP_THRESHOLD = -3  # a parameter of glibc's mallopt
_REQUEST_TILE_DATA = (158, 0x1023, 18)  # arch_prctl, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
_HUGE_PAGE = 2 << 20
_LIBRARY_NAMES = {"Linux": "lib{}.so", "Darwin": "lib{}.dylib", "Windows": "{}.dll"}
_MACHINES = {"AMD64": "x86_64", "ARM64": "aarch64", "arm64": "aarch64"}
# Windows' own numbers and rules.
_TILE_STATE = 3 << 17  # AMX's, among the processor's states that the system saves
_SHARE_ALL = 7  # reading, writing, and deleting or renaming
_READ_AND_WRITE = 3 << 30
_CREATE_NEW = 1
_OPEN_EXISTING = 3
_LOCKED_BYTE = 1 << 40  # past the end of a file, since a locked byte cannot be read
_RESERVED_NAME = re.compile(r'(?i)[<>:"|?*]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)')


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


def machine() -> str:
    """Name the kind of processor, as Linux does."""
    return _MACHINES.get(platform.machine(), platform.machine())


def unsupported() -> str:
    """Say why sdrt cannot run here. Empty if it can."""
    system = platform.system()
    is_64_bit = sys.maxsize > 2**32
    if is_64_bit and system in _LIBRARY_NAMES and (system != "Windows" or machine() == "x86_64"):
        return ""
    return (
        f"sdrt does not run on {system} for {machine()} with a {64 if is_64_bit else 32}-bit Python. "
        "It needs a 64-bit one on Linux, on macOS, or on Windows for x86-64."
    )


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
    if sys.platform == "win32":
        return ctypes.windll.kernel32.GetEnabledXStateFeatures() & _TILE_STATE == _TILE_STATE
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILE_DATA)) == 0


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Ask for pages of 2 MiB where whole ones fit in this memory, which has not been touched yet."""
    start = address + -address % _HUGE_PAGE
    length = (address + nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def cache_folder() -> Path:
    """Return the folder of sdrt's caches for this user."""
    return platformdirs.user_cache_path("sdrt")


def library_file(name: str, system: str = "") -> str:
    """Return the file name of a shared library, as in `libggml.so` for `ggml`. By default, on this system."""
    return _LIBRARY_NAMES[system or platform.system()].format(name)


def file_of_function(function: Any) -> Path:
    """Return the shared library that a function of ctypes was loaded from."""
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(ctypes.cast(function, ctypes.c_void_p), info)
    return Path(os.fsdecode(info[0] or b""))


def drop_pages(mapping: mmap.mmap, start: int, length: int) -> None:
    """Take a mapped file's pages out of the resident set.

    They are read again when they are next touched.
    """
    if sys.platform == "win32":
        import numpy as np

        address = np.frombuffer(mapping, np.uint8).ctypes.data + start
        ctypes.windll.kernel32.VirtualUnlock(ctypes.c_void_p(address), ctypes.c_size_t(length))
    else:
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
    _call_in_glibc("mallopt", _M_MMAP_THRESHOLD, nbytes)


def trim_heap() -> None:
    """Give freed memory back to the system, which glibc would otherwise keep."""
    _call_in_glibc("malloc_trim", 0)


def _call_in_glibc(name: str, *arguments: int) -> None:
    """Other systems, and musl, have no such function and no need of it."""
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def open_movable(path: Path, is_new: bool) -> IO[bytes]:
    """Open a file for writing, so that it can be renamed or deleted while it is open."""
    if sys.platform != "win32":
        return open(path, "xb" if is_new else "r+b")
    import msvcrt

    create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    create_file.restype = ctypes.c_ssize_t
    disposition = _CREATE_NEW if is_new else _OPEN_EXISTING
    handle = create_file(str(path), ctypes.c_uint32(_READ_AND_WRITE), _SHARE_ALL, None, disposition, 0, None)
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return open(msvcrt.open_osfhandle(handle, os.O_RDWR), "r+b")


def is_reserved_name(name: str) -> bool:
    """Whether the system would take a file's name for something else, or refuse it."""
    return sys.platform == "win32" and bool(_RESERVED_NAME.search(name))


def lock_file(file: IO[Any], blocking: bool = True) -> None:
    """Lock an open file until it is closed or the process ends.

    Raises BlockingIOError if the file is locked and `blocking` is off, and OSError if the file system has no locks.
    """
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
        return
    import msvcrt

    position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
    os.lseek(file.fileno(), _LOCKED_BYTE, os.SEEK_SET)
    try:
        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if blocking else msvcrt.LK_NBLCK, 1)
    except PermissionError as error:
        raise BlockingIOError(*error.args) from None
    finally:
        os.lseek(file.fileno(), position, os.SEEK_SET)


def block_ctrl_c() -> None:
    """Keep Ctrl-C from this thread, and so from the programs that it starts. Windows gives it a thread of its own."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def copy_owner(path: Path, source: os.stat_result) -> None:
    """Give a file the owner and the group of another, if that is allowed."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # only root gives files away
            os.chown(path, source.st_uid, source.st_gid)


def on_fork(before: Callable[[], None], after_in_child: Callable[[], None]) -> None:
    """Register functions to call whenever this process forks."""
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_child=after_in_child)
