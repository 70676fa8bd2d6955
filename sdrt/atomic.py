"""Writing files: never half of one, and never over one that is not sdrt's to replace.

sdrt replaces only a file that the user named outright (`written_atomically`), or one that it made
and that has not changed since (`write_own`). Any other gets a name that is free (`Output`). It
never writes a file that it is reading (`Inputs`). A link is replaced itself, and what it points to
is left alone.
"""

import contextlib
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

from sdrt import host
from sdrt.errors import SdrtError, SettingError

_PARTIAL_NAME = ".sdrt-{}.partial"  # of a file while it is written, with 16 random hex digits
_partials: set[Path] = set()  # those that are being written


class Inputs:
    """The files that a command reads.

    They are known by device and inode, so any path or link to one counts.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str] | None]) -> None:
        identities = {_identity(os.path.expanduser(path)) for path in set(paths) if path}
        self._identities = identities - {None}

    def protect(self, output: Path) -> None:
        """Refuse an output that is one of the inputs."""
        if _identity(output) in self._identities:
            raise SettingError(f"{output} is one of the inputs, and would be replaced. Choose another output.")


class Output:
    """Where a command writes its files: one that the user named outright, or a series of names."""

    def __init__(self, names: Path | Iterator[Path]) -> None:
        """Take one name, or an endless series, of which only the free names are used."""
        self._series = None if isinstance(names, Path) else names
        # The name of the file to come, or of the last one written.
        self.path = names if isinstance(names, Path) else _first_free(names)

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
            while not _claim_name(self.path, partial):  # another command took the name meanwhile
                self.path = _first_free(self._series)
                _prepare(self.path)


def numbered(path: Path, start: int = 0) -> Iterator[Path]:
    """Return an endless series of names: a_0.png, a_1.png and so on, for a.png."""
    return (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(start))


def default_output(name: str) -> Output:
    """Make the output for a name that the user did not choose: that name, or the next free one."""
    path = Path(name)
    return Output(itertools.chain([path], numbered(path, start=1)))


def check_writable(path: Path) -> None:
    """Make the folder, clear it of what killed runs left, and fail now rather than after the work."""
    _prepare(path)
    with explained(path):
        tempfile.TemporaryFile(dir=path.parent).close()
    for partial in path.parent.glob(_PARTIAL_NAME.format("[0-9a-f]" * 16)):
        with contextlib.suppress(OSError), host.open_movable(partial, is_new=False) as file:
            host.lock_file(file, blocking=False)  # fails while its writer lives
            partial.unlink()


@contextlib.contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write to.

    If the block finishes, that file takes the place and the permissions of `path`.
    """
    _prepare(path)
    with explained(path), _partial_beside(path) as partial:
        replaced = path.stat() if path.exists() else None
        if replaced:
            host.copy_owner(partial, replaced)
            _set_mode(partial, replaced.st_mode | stat.S_IRUSR | stat.S_IWUSR)
        yield partial
        _sync(partial)
        if replaced:
            _set_mode(partial, replaced.st_mode)
        try:
            partial.replace(path)
        except PermissionError:  # as on Windows, while a viewer has it open
            kept = next(name for name in numbered(path, start=1) if _claim_name(name, partial))
            raise SdrtError(f"{path} is in use or protected, so the new file is {kept.name}, beside it.") from None


def digest(path: Path) -> str:
    """Compute the SHA-256 of a file, in hex."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_own(path: Path, made: Collection[str]) -> None:
    """Refuse to replace `path` unless it is what sdrt wrote there, or empty.

    `made` holds the digests of what sdrt has written there.
    """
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
        if not _claim_name(path, partial):
            raise SettingError(f"another program has just written {path}; move it away, or choose another name")


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the system's errors into one that names `path`."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise SdrtError(f"cannot write {path}: {reason}. Choose another place, or make room.") from None


def _identity(path: str | Path) -> tuple[int, int] | None:
    """Return a file's device and inode, or None if there is no such file."""
    try:
        status = os.stat(os.path.realpath(path))  # new/../a.png is a.png, once its folder is made
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _first_free(names: Iterator[Path]) -> Path:
    return next(name for name in names if not os.path.lexists(name))


def _prepare(path: Path) -> None:
    """Check that `path` can be an ordinary file, and make its folder."""
    with explained(path):
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not an ordinary file"
            raise SdrtError(f"cannot write {path}: it is {kind}. Give a file name.")
        path.parent.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def _partial_beside(path: Path) -> Iterator[Path]:
    """Yield a hidden, empty file that is removed afterwards.

    Its lock tells other runs that it is in use.
    """
    while True:
        partial = path.with_name(_PARTIAL_NAME.format(secrets.token_hex(8)))
        with _removed_at_end(partial), host.open_movable(partial, is_new=True) as file:
            with contextlib.suppress(OSError):  # a file system without locks
                host.lock_file(file)
            if partial.exists():  # or else another run cleared it away before it was locked
                yield partial
                return


@contextlib.contextmanager
def _removed_at_end(partial: Path) -> Iterator[None]:
    """Remove a file when the block ends, or when a signal ends the process."""
    with tidy_on_signals():
        try:
            _partials.add(partial)
            yield
        finally:
            partial.unlink(missing_ok=True)
            _partials.discard(partial)


@contextlib.contextmanager
def tidy_on_signals() -> Iterator[None]:
    """Remove every thread's partial files if SIGTERM or SIGHUP ends the process, which would skip `finally`.

    Only the main thread can arrange that.
    """

    def remove_and_die(number: int, _: object) -> None:
        for partial in list(_partials):
            partial.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process survives that

    fatal_signals = _unhandled_terminating_signals()
    try:
        for number in fatal_signals:
            signal.signal(number, remove_and_die)
        yield
    finally:
        for number in fatal_signals:
            signal.signal(number, signal.SIG_DFL)


def _unhandled_terminating_signals() -> list[signal.Signals]:
    """List the signals that would end the process, and that this thread may set a handler for."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [number for number in host.TERMINATING_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]


def _set_mode(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # a file system without modes
        path.chmod(mode & 0o777)


def _sync(path: Path) -> None:
    with host.open_movable(path, is_new=False) as file:
        os.fsync(file.fileno())


def _claim_name(path: Path, partial: Path) -> bool:
    """Give `partial` the name `path`, and return False if something else has that name.

    Of several processes that try at once, one succeeds.
    """
    try:
        try:
            os.link(partial, path)
        except OSError:  # the name is taken, or there are no hard links, as on a memory card
            path.touch(exist_ok=False)
            partial.replace(path)
    except FileExistsError:
        return False
    return True
