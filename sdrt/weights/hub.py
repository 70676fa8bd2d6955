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
        raise ModelError(
            f"{repository} is not a path here, and the hub did not serve it: {_cause(error)} "
            "Check the name and the network; for a gated model, log in with `hf auth login`."
        ) from None
    raise ModelError(f"{repository} is not a diffusers repository: it has no {INDEX}. Download a model file from it.")


def fetch_tokenizer(repository: str, name: str) -> Path:
    """Fetched once, and then found without the network."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
        return Path(cached)
    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:
        raise ModelError(
            f"it has no vocabulary, and the hub did not serve {name} of {repository}: {_cause(error)} "
            "Give that file with --tokenizer."
        ) from None


def _cause(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
