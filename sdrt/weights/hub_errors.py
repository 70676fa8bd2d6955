"""Turning whatever stops a download into one message with its cause and its remedy."""

import contextlib
import errno
from collections.abc import Iterator

from sdrt.errors import ModelError, SdrtError
from sdrt.weights.hub_cache import MAIN, cache_root, is_local_only

MAKE_ROOM = "Make room, or set HF_HOME to a folder on another disk."
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_RESUME = "run the command again, which keeps the files that are finished."


@contextlib.contextmanager
def explaining_download(repository: str, revision: str = MAIN) -> Iterator[None]:
    """Turn any failure within the block into a ModelError that says what to do. Refuse if downloads are off."""
    wanted = repository if revision == MAIN else f"{repository} at {revision}"
    if is_local_only():
        raise ModelError(
            f"cannot download {wanted}: it is not whole in {cache_root()}, and local_files_only is on. "
            "Fetch it beforehand with `sdrt download`."
        )
    try:
        yield
    except SdrtError:
        raise
    except Exception as error:  # the library passes on the errors of whichever HTTP client it uses
        raise ModelError(f"cannot download {wanted}: {_explanation(repository, error)}") from None


def _explanation(repository: str, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError | ValueError) and error.__cause__:
        # The library wraps the cause in "not in the cache" and "force download failed".
        error = error.__cause__
    page = f"{constants.ENDPOINT}/{repository}"
    cache = cache_root()
    status = getattr(getattr(error, "response", None), "status_code", None)
    error_number = getattr(error, "errno", None)
    lines = str(error).strip().splitlines()
    summary = lines[0].rstrip(".") if lines else type(error).__name__

    if isinstance(error, errors.GatedRepoError):
        return f"it is gated. Accept its licence at {page}, and {_LOG_IN} for that account."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no such branch, tag or commit. See {page}/commits."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"it is no path here, and the hub shows no such model. Check the name; if it is private, {_LOG_IN}."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not whole in the cache, and HF_HUB_OFFLINE is set. Unset that, or run `sdrt download` first."
    if status in (401, 403):
        return (
            f"the hub refused access (HTTP {status}). Accept its licence at {page} if it has one, and {_LOG_IN}, "
            "with a token that may read gated repositories."
        )
    if status:
        return f"the hub answered HTTP {status}. Wait a while and {_RESUME}"
    says_disk_full = "No space left" in str(error)  # Xet gives only text
    if says_disk_full or error_number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full at {cache}. {MAKE_ROOM} Then {_RESUME}"
    if error_number in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
        return f"the cache at {cache} cannot be written ({summary}). Give one that can, as --cache-dir or HF_HOME."
    return f"the connection to {constants.ENDPOINT} failed ({summary}). Check the network and {_RESUME}"
