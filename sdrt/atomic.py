"""Writing files: never half of one, and never over one that is not sdrt's to replace.

sdrt replaces only a file that the user named outright (`written_atomically`), or one that it made and that has not
changed since (`write_own`). Any other gets a name that is free (`Output`). It never writes a file that
it is reading (`Inputs`). A link is replaced itself, and what it points to is left alone.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import secrets
import signal
import stat
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from sdrt.errors import SdrtError, SettingError

_PARTIAL = ".sdrt-{}.partial"


class Inputs:
    """The files that a command reads. They are known by device and inode, so any path or link to one counts."""

    def __init__(self, paths: Iterable[str | os.PathLike[str] | None]) -> None:
        self._identities = {_identity(os.path.expanduser(path)) for path in set(paths) if path} - {None}

    def protect(self, output: Path) -> None:
        """Refuse an output that is one of them."""
        if _identity(output) in self._identities:
            raise SettingError(f"{output} is one of the inputs, and would be replaced. Choose another output.")


class Output:
    """Where a command writes its files: one that the user named outright, or a series of names."""

    def __init__(self, names: Path | Iterator[Path]) -> None:
        """Of an endless series, only names that are free are used."""
        self._series = None if isinstance(names, Path) else names
        self.path = names if isinstance(names, Path) else _first_free(names)  # of the file to come, or the last written

    @contextlib.contextmanager
    def written(self) -> Iterator[Path]:
        """Yield a path to write the next file to. Once the block finishes, `path` is its name."""
        if self._series is None:
            with written_atomically(self.path) as partial:
                yield partial
            return
        self.path = _first_free(itertools.chain([self.path], self._series))
        _prepare(self.path)
        with explained(self.path), _partial_beside(self.path) as partial:
            yield partial
            _sync(partial)
            while not _created(self.path, partial):  # another command took the name meanwhile
                self.path = _first_free(self._series)
                _prepare(self.path)


def numbered(path: Path, start: int = 0) -> Iterator[Path]:
    """a_0.png, a_1.png and so on, for a.png."""
    return (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(start))


def default_output(name: str) -> Output:
    """For a name that the user did not choose: that name if it is free, or else the next free one after it."""
    return Output(itertools.chain([Path(name)], numbered(Path(name), 1)))


def check_writable(path: Path) -> None:
    """Make the folder, clear it of what killed runs left, and fail now rather than after the work."""
    _prepare(path)
    with explained(path):
        tempfile.TemporaryFile(dir=path.parent).close()
    for partial in path.parent.glob(_PARTIAL.format("[0-9a-f]" * 16)):
        with contextlib.suppress(OSError), open(partial, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while its writer lives
            partial.unlink()


@contextlib.contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write to. If the block finishes, that file takes the place and the permissions of `path`."""
    _prepare(path)
    with explained(path), _partial_beside(path) as partial:
        old = path.stat() if path.exists() else None
        if old:
            with contextlib.suppress(OSError):  # only root gives files away
                os.chown(partial, old.st_uid, old.st_gid)
            _set_mode(partial, old.st_mode | stat.S_IRUSR | stat.S_IWUSR)
        yield partial
        _sync(partial)
        if old:
            _set_mode(partial, old.st_mode)
        partial.replace(path)


def digest(path: Path) -> str:
    """The SHA-256 of a file."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_own(path: Path, made: Collection[str]) -> None:
    """Refuse to replace `path` unless it is what sdrt wrote there, or empty. `made` are the digests of that."""
    if not os.path.lexists(path):
        return
    if not made:
        raise SettingError(f"{path} exists, and is not recorded as sdrt's; move it away, or choose another name")
    with explained(path):
        unchanged = path.is_file() and (not path.stat().st_size or digest(path) in made)
    if not unchanged:
        raise SettingError(f"{path} has changed since sdrt made it; move it away, or choose another name")


def write_own(path: Path, content: bytes, made: Collection[str]) -> None:
    """Write a file that is new, or that `check_own` lets sdrt replace."""
    check_own(path, made)
    if os.path.lexists(path):
        with written_atomically(path) as partial:
            partial.write_bytes(content)
        return
    with explained(path), _partial_beside(path) as partial:
        partial.write_bytes(content)
        _sync(partial)
        if not _created(path, partial):
            raise SettingError(f"another program has just written {path}; move it away, or choose another name")


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the system's errors into one that names `path`."""
    try:
        yield
    except OSError as error:
        raise SdrtError(
            f"cannot write {path}: {error.strerror or error}. Choose another place, or make room."
        ) from None


def _identity(path: str | Path) -> tuple[int, int] | None:
    try:
        facts = os.stat(os.path.realpath(path))  # new/../a.png is a.png, once its folder is made
    except (OSError, ValueError):
        return None
    return facts.st_dev, facts.st_ino


def _first_free(names: Iterator[Path]) -> Path:
    return next(name for name in names if not os.path.lexists(name))


def _prepare(path: Path) -> None:
    """Make the folder of a path that can be an ordinary file."""
    with explained(path):
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not an ordinary file"
            raise SdrtError(f"cannot write {path}: it is {kind}. Give a file name.")
        path.parent.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def _partial_beside(path: Path) -> Iterator[Path]:
    """Yield a hidden, empty file that is removed afterwards. Its lock tells other runs that it is in use."""
    while True:
        partial = path.with_name(_PARTIAL.format(secrets.token_hex(8)))
        with _removed_at_end(partial), open(partial, "xb") as file:
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if partial.exists():  # or else another run cleared it away before it was locked
                yield partial
                return


@contextlib.contextmanager
def _removed_at_end(partial: Path) -> Iterator[None]:
    """Remove a file when the block ends, or when SIGTERM or SIGHUP ends the process, which would skip `finally`."""

    def remove_and_die(number: int, _: object) -> None:
        partial.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process survives that

    may_handle = threading.current_thread() is threading.main_thread()
    fatal = [x for x in (signal.SIGTERM, signal.SIGHUP) if may_handle and signal.getsignal(x) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, remove_and_die)
        yield
    finally:
        partial.unlink(missing_ok=True)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _set_mode(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # a file system without modes
        path.chmod(mode & 0o777)


def _sync(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def _created(path: Path, partial: Path) -> bool:
    """Give `partial` the name `path`, unless something has it. Of several that try at once, one succeeds."""
    try:
        try:
            os.link(partial, path)
        except OSError:  # the name is taken, or there are no hard links, as on a memory card
            path.touch(exist_ok=False)
            partial.replace(path)
    except FileExistsError:
        return False
    return True
