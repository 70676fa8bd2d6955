"""Fetching, verifying and unpacking what vendor/ pins."""

import hashlib
import shutil
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from builder.tools import ROOT, BuildError, run, sha256


@dataclass(frozen=True)
class Pin:
    """A .toml file of vendor/: the archive on pip's index that carries the files that we need."""

    package: str
    version: str
    sha256: str
    kind: str  # "sdist" or "wheel"
    files: dict[str, str]  # a file or folder in the archive, and where it goes


@dataclass(frozen=True)
class Source:
    """An unpacked tree, and the digest that names its builds."""

    path: Path
    digest: str


def read_pin(name: str) -> Pin:
    return Pin(**tomllib.loads((ROOT / f"vendor/{name}.toml").read_text()))


def pinned_source(name: str, cache: Path) -> Source:
    """Fetch and unpack a pin into vendor/NAME, unless it is there already."""
    pin = read_pin(name)
    tree = ROOT / "vendor" / name
    stamp = tree / "PIN"
    if not stamp.exists() or stamp.read_text() != pin.sha256:
        unpack(download(pin, cache / "downloads"), pin, tree)
    return Source(tree, pin.sha256)


def local_source(tree: Path) -> Source:
    """Take a ggml tree of the user's, and hash its files."""
    if not (tree / "include/ggml.h").exists():
        raise BuildError(f"{tree} is not a ggml tree. Give --source the folder that holds include/ggml.h.")
    digest = hashlib.sha256()
    files = [tree / "CMakeLists.txt", *tree.glob("include/**/*"), *tree.glob("src/**/*")]
    for file in sorted(files):
        if file.is_file():
            digest.update(str(file.relative_to(tree)).encode() + file.read_bytes())
    return Source(tree.resolve(), digest.hexdigest())


def download(pin: Pin, folder: Path) -> Path:
    """Fetch a pin's archive with pip, unless `folder` has it, and return its path."""
    archive = folder / pin.sha256
    if archive.exists() and sha256(archive) == pin.sha256:
        return archive
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Fetching {pin.package} {pin.version}", flush=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        kind_flag = "--no-binary" if pin.kind == "sdist" else "--only-binary"
        flags = ["--no-deps", kind_flag, pin.package, "-d", scratch]
        try:
            run([sys.executable, "-m", "pip", "download", *flags, f"{pin.package}=={pin.version}"])
        except BuildError as error:
            raise BuildError(f"{error}\nCheck pip's index, or give a local ggml tree with --source.") from None
        next(Path(scratch).iterdir()).replace(archive)
    return archive


def unpack(archive: Path, pin: Pin, tree: Path) -> None:
    """Verify an archive, and then replace `tree` by the files that the pin names."""
    digest = sha256(archive)
    if digest != pin.sha256:
        raise BuildError(
            f"{pin.package} {pin.version} has SHA-256 {digest}, but vendor/ pins {pin.sha256}. "
            "Nothing was unpacked. Check pip's index, or give a local ggml tree with --source."
        )
    shutil.rmtree(tree, ignore_errors=True)
    for name, content in _members(archive, pin.kind):
        for wanted, destination in pin.files.items():
            if name.is_relative_to(wanted):
                target = tree / destination / name.relative_to(wanted)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content.read())
    (tree / "PIN").write_text(pin.sha256)


def _members(archive: Path, kind: str) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    """Yield the path and the content of each file in an archive."""
    if kind == "wheel":
        with zipfile.ZipFile(archive) as wheel:
            for name in wheel.namelist():
                yield PurePosixPath(name), wheel.open(name)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            content = tar.extractfile(member) if member.isfile() else None
            if content:
                yield PurePosixPath(member.name), content
