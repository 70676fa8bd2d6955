"""How many threads to compute with, unless told."""

import math
import os
from pathlib import Path


def default_threads() -> int:
    """The physical cores that this process may run on, within its container's quota."""
    allowed = os.sched_getaffinity(0)
    cores = {_read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    return max(1, int(min(len(cores), _quota())))


def _quota() -> float:
    old = f"{_read('/sys/fs/cgroup/cpu/cpu.cfs_quota_us')} {_read('/sys/fs/cgroup/cpu/cpu.cfs_period_us')}"
    fields = (_read("/sys/fs/cgroup/cpu.max") or old).split()
    return int(fields[0]) / int(fields[1]) if len(fields) == 2 and all(map(str.isdigit, fields)) else math.inf


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
