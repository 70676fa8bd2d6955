"""What sdrt asks of the operating system."""

import subprocess
import sys

import numpy as np
import pytest

from sdrt import host

MIB = 1 << 20


@pytest.mark.parametrize(
    ("limit", "statistics", "used_key", "no_limit"),
    [
        ("memory.max", "memory.stat", "anon", "max"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss", 2**63 - 4096),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limit_counts_and_its_cached_files_do_not(limit, statistics, used_key, no_limit, tmp_path):
    (tmp_path / "memory").mkdir()
    (tmp_path / statistics).write_text(f"{used_key} 1000\nfile 70000\n")
    (tmp_path / limit).write_text(f"{no_limit}\n")
    assert MIB < host.available_ram(tmp_path) < 2**50
    (tmp_path / limit).write_text("100000\n")
    assert host.available_ram(tmp_path) == 99000


def test_the_resident_size_is_in_bytes_and_counts_touched_pages():
    before = host.resident_bytes()
    touched = np.ones(256 * MIB, np.uint8)
    assert touched.nbytes / 2 < host.resident_bytes() - before < touched.nbytes * 2


def test_a_file_is_locked_until_it_is_closed(tmp_path):
    with open(tmp_path / "a", "wb") as first, open(tmp_path / "a", "r+b") as second:
        host.lock_file(first)
        with pytest.raises(BlockingIOError):
            host.lock_file(second, blocking=False)
        first.close()
        host.lock_file(second, blocking=False)


@pytest.mark.parametrize(("system", "machine"), [("FreeBSD", "amd64"), ("Windows", "ARM64")])
def test_an_unsupported_platform_gets_one_message(system, machine):
    pretend = f"import platform; platform.system, platform.machine = lambda: {system!r}, lambda: {machine!r}"
    script = f"{pretend}; from sdrt.cli import main; exit(main(['devices']))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith(f"sdrt: error: sdrt does not run on {system}")
