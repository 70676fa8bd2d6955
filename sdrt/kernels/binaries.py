"""Compiled kernels, and the folder that holds them and the tuner's winners.

That folder may be moved and made read-only. Triton's own cache may not: it holds absolute paths. It is also slower to
read, as its keys take a hash of Triton's 400 MB library.
"""

import contextlib
import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sdrt import host
from sdrt.atomic import written_atomically
from sdrt.errors import SdrtError

VARIABLE = "SDRT_KERNEL_CACHE"
_ABSENT_OR_DAMAGED = (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, and what launching it takes."""

    image: bytes  # a cubin, or AMD's code object
    name: str
    threads: int
    shared_memory: int
    scratch_per_program: int = 0
    has_matrix_instructions: bool = False
    spilled_registers: int = 0  # vector ones, on AMD's cards


def folder() -> Path:
    given = os.environ.get(VARIABLE)
    return Path(given).expanduser() if given else host.cache_folder()


def kept(facts: tuple[Any, ...], compile: Callable[[], Binary]) -> Binary:
    """Read the kernel that these `facts` identify. If it is absent or damaged, compile it, and keep it if possible."""
    path = folder() / "binaries" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.zip"
    with (
        contextlib.suppress(*_ABSENT_OR_DAMAGED),
        zipfile.ZipFile(path) as file,
    ):
        return Binary(image=file.read("image"), **json.loads(file.read("launch.json")))

    binary = compile()
    fields = asdict(binary)
    with (
        contextlib.suppress(OSError, SdrtError),
        written_atomically(path) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as file,
    ):
        file.writestr("image", fields.pop("image"))
        file.writestr("launch.json", json.dumps(fields))
    return binary
