"""Fetching a repository from the Hugging Face hub, into that library's own cache."""

from pathlib import Path

from sdrt.errors import ModelError
from sdrt.weights.folders import INDEX, files_to_fetch


def fetch(repository: str, variant: str = "") -> Path:
    """The repository's folder. One that was fetched before is used when the hub cannot be reached."""
    import huggingface_hub as hub

    try:
        files = hub.HfApi().list_repo_files(repository)
        if INDEX in files:
            return Path(hub.snapshot_download(repository, allow_patterns=files_to_fetch(files, variant)))
    except Exception as error:  # the library passes on the errors of whichever HTTP client it uses
        if isinstance(cached := hub.try_to_load_from_cache(repository, INDEX), str):
            return Path(cached).parent
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(
            f"{repository} is not a path here, and the hub did not serve it: {cause} "
            "Check the name and the network; for a gated model, log in with `hf auth login`."
        ) from None
    raise ModelError(f"{repository} is not a diffusers repository: it has no {INDEX}. Download a model file from it.")
