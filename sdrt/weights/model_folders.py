"""The folders of ComfyUI or A1111, in which models and their parts are found by name."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cachetools
import platformdirs

from sdrt.errors import ModelError, SettingError
from sdrt.weights.file_kinds import MODEL, FileKind, kind_of
from sdrt.weights.files import open_tensors
from sdrt.weights.folders import read_index, whole_weights
from sdrt.weights.named_files import NamedFile, NamedFiles, stamp_of
from sdrt.weights.opened import unrecorded


class Shelf(NamedTuple):
    """Where one kind of file is kept."""

    label: str
    folders: str  # in lower case, below a tool's folder `models` or beside it


SHELVES = {
    "model": Shelf("model", "checkpoints stable-diffusion diffusion_models unet diffusers"),
    "text_encoder": Shelf("text encoder", "text_encoders text_encoder clip"),
    "vae": Shelf("VAE", "vae"),
    "taesd": Shelf("tiny VAE", "vae_approx vae-taesd"),
    "lora": Shelf("LoRA", "loras lora lycoris"),
    "embedding": Shelf("embedding", "embeddings"),
    "control_net": Shelf("ControlNet", "controlnet model_patches"),
    "ip_adapter": Shelf("IP-Adapter", "ipadapter controlnet"),
    "clip_vision": Shelf("image encoder", "clip_vision"),
    "upscale_model": Shelf("upscaler", "upscale_models esrgan realesrgan"),
    "ad_model": Shelf("detector", "adetailer ultralytics"),
    "photo_maker": Shelf("PhotoMaker", "photomaker"),
    "pm_id_embed_path": Shelf("embedding of faces", "photomaker"),
    "pulid_weights": Shelf("PuLID", "pulid"),
    "pulid_id_embedding": Shelf("embedding of a face", "pulid"),
}


def shelf_of(argument: str) -> str:
    """Name the kind of file that an argument of `sdrt.load` takes."""
    if argument in ("refiner", "high_noise_diffusion_model"):
        return "model"
    return argument if argument in SHELVES else "text_encoder"


def config_file() -> Path:
    return platformdirs.user_config_path("sdrt", appauthor=False) / "config.toml"


def configured_roots() -> list[Path]:
    """Read `models_dir` from the configuration file, if there is one. A relative path starts at that file."""
    path = config_file()
    if not os.path.exists(path):
        return []
    remedy = "It holds one line, such as: models_dir = ['~/ComfyUI']"
    try:
        config = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingError(f"cannot read {path}: {error}. {remedy}") from None
    given = config.pop("models_dir", [])
    roots = given if isinstance(given, list) else [given]
    if config or not all(isinstance(root, str) for root in roots):
        raise SettingError(f"{path} cannot have {config or given!r:.80}. {remedy}")
    return [path.parent / os.path.expanduser(root) for root in roots]


class ModelFolders:
    def __init__(self, given: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None) -> None:
        """Each root is a tool's own folder, its `models`, or any folder with models in it.

        With none, they are those of the configuration file. One of those may be absent, as on a disk that is out.
        """
        roots = [given] if isinstance(given, str | os.PathLike) else given
        for root in roots or ():
            if not os.path.isdir(os.path.expanduser(root)):
                raise SettingError(f"there is no folder {root}. Check the path of --models-dir.")
        self.roots = configured_roots() if roots is None else [Path(root).expanduser().absolute() for root in roots]
        self.shelves = {}
        for kind, shelf in SHELVES.items():
            folders = [folder for root in self.roots for folder in _folders_of(root, kind)]
            self.shelves[kind] = NamedFiles(folders, shelf.label, "--models-dir", whole_folders=True)

    def locate(self, kind: str, given: str | os.PathLike[str]) -> str | os.PathLike[str]:
        """Return the path that a name stands for. A path that exists, or a name that is not there, stays as it is."""
        if not self.roots or os.path.lexists(os.path.expanduser(given)):
            return given
        file = self.shelves[kind].look_up(os.fspath(given))
        return file.path if file else given

    def listed(self, kind: str) -> list[NamedFile]:
        """List the files of one kind, without those whose contents show them to be of another."""
        return [file for file in self.shelves[kind].files().values() if holds(file, kind)]


def holds(file: NamedFile, kind: str) -> bool:
    """Whether a file is of this kind. One that sdrt cannot tell counts as a model."""
    return (_kind_in(file.path) or MODEL).name == kind


def _folders_of(root: Path, kind: str) -> list[Path]:
    """Find the folders for one kind of file. A root that has none of the usual ones holds models of every kind."""
    known = {name for shelf in SHELVES.values() for name in shelf.folders.split()}
    parents = [root / "models", root]
    if root.name == "models":  # A1111 keeps its embeddings beside that
        parents.append(root.parent)
    found = [child for parent in parents if parent.is_dir() for child in sorted(parent.iterdir())]
    usual = [child for child in found if child.name.lower() in known and child.is_dir()]
    is_tree = any(child.name.lower() in ("checkpoints", "stable-diffusion", "diffusion_models") for child in usual)
    if not is_tree and kind not in ("lora", "embedding"):  # which prompts name, and so need folders of their own
        return [root]
    return [child for child in usual if child.name.lower() in SHELVES[kind].folders.split()]


@cachetools.cached(cachetools.LRUCache(100_000), key=lambda path: (path, stamp_of(path)))
def _kind_in(path: Path) -> FileKind | None:
    with unrecorded():
        try:
            if path.is_dir() and read_index(path) is not None:
                return MODEL
            return kind_of(open_tensors(whole_weights(path) or path).tensors)
        except ModelError:  # it says so when it is used
            return None
