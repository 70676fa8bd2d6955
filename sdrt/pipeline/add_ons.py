"""A pipeline's add-ons: which files they are, and their networks once they are loaded."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache

from sdrt.addons import image_prompt
from sdrt.addons.detector import Detector, detector_network
from sdrt.addons.photo_maker import PhotoMakerFile, face_embeddings, photo_maker_file
from sdrt.addons.pulid import face_tokens, pulid_network
from sdrt.addons.tiny_vae import tiny_decoder
from sdrt.addons.upscaler import Upscaler, upscaler_network
from sdrt.codecs.strips import StripRunner
from sdrt.declarations.parts import ADD_ON_FILES, ADD_ONS
from sdrt.errors import ModelError, SettingError
from sdrt.families.base import Family, latent_space_of
from sdrt.graph.dtypes import DType
from sdrt.graph.module import Module
from sdrt.nets.photo_maker import PhotoMaker
from sdrt.nets.pulid import Pulid
from sdrt.nets.running import Compile, Runnable
from sdrt.nets.yolo import Yolo
from sdrt.pictures.references import listed
from sdrt.pipeline.identify import blaming
from sdrt.pipeline.recording import name_of
from sdrt.sampling.noise import Array
from sdrt.weights.checkpoint import Part
from sdrt.weights.file_kinds import kind_of
from sdrt.weights.locate import read_apart
from sdrt.weights.model_folders import SHELVES, ModelFolders
from sdrt.weights.named_files import NamedFiles, folded, without_suffix
from sdrt.weights.opened import OpenedFile, recording_opened_files
from sdrt.weights.retype import retyped

_KEPT = 16  # networks that stay loaded
_A1111_UPSCALERS = {"R-ESRGAN 4x+": "RealESRGAN_x4plus", "R-ESRGAN 4x+ Anime6B": "RealESRGAN_x4plus_anime_6B"}


@dataclass(frozen=True)
class AddOnSources:
    """The add-ons that a pipeline was loaded with, and the folders in which a request may name others."""

    given: Mapping[str, Sequence[Path]] = field(default_factory=dict)  # by argument
    folders: Mapping[str, NamedFiles] = field(default_factory=dict)  # likewise
    taesd_preview_only: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any], folders: ModelFolders) -> "AddOnSources":
        """Read the arguments of `sdrt.load`."""
        given = {}
        for kind in ADD_ON_FILES:
            paths = [Path(folders.locate(kind, each)).expanduser().absolute() for each in listed(options.get(kind))]
            if len(paths) > 1 and not ADD_ONS[kind].repeated:
                raise SettingError(f"{kind} takes one file, and got {len(paths)}")
            given[kind] = paths
        if bool(given["ip_adapter"]) != bool(given["clip_vision"]):
            raise SettingError("an IP-Adapter reads CLIP's image encoder, so give both --ip-adapter and --clip_vision")
        if bool(given["pulid_weights"]) != bool(given["pulid_id_embedding"]):
            raise SettingError(
                "PuLID draws a face from its embedding; give both --pulid-weights and --pulid-id-embedding"
            )
        if given["pm_id_embed_path"] and not given["photo_maker"]:
            raise SettingError("pm_id_embed_path is for PhotoMaker; give that with --photo-maker")
        if options.get("taesd_preview_only") and not given["taesd"]:
            raise SettingError("taesd_preview_only needs a tiny VAE; give one with --taesd")
        upscalers = [*listed(options.get("hires_upscalers_dir")), *folders.shelves["upscale_model"].folders]
        named = {**folders.shelves, "upscale_model": NamedFiles(upscalers, "upscaler", "--hires-upscalers-dir")}
        return cls(given, named, bool(options.get("taesd_preview_only")))

    def one(self, kind: str) -> Path | None:
        return next(iter(self.given.get(kind, ())), None)

    def named(self, kind: str, name: str) -> Path | None:
        """Find an add-on by its name, which may have a suffix or A1111's hash, among those given or in the folders."""
        stem = _A1111_UPSCALERS.get(name, without_suffix(name.partition(" [")[0]))
        for path in self.given.get(kind, ()):
            if folded(without_suffix(path.name)) == folded(stem):
                return path
        file = self.folders[kind].look_up(stem) if kind in self.folders else None
        return file and file.path


class _Loaded(NamedTuple):
    network: Any
    files: Sequence[OpenedFile]


class AddOns:
    """Loads each add-on when it is first asked for, and again if its file has changed."""

    def __init__(self, sources: AddOnSources, compile: Compile, model: Any = None, stored: DType | None = None) -> None:
        """An upscaler needs no `model`. ControlNets and IP-Adapters are converted to the `stored` type."""
        self.sources = sources
        self._model: Family = model
        self._compile = compile
        self._stored = stored
        self._loaded: LRUCache[tuple[str, Path], _Loaded] = LRUCache(_KEPT)
        # So that a wrong file is reported before any work.
        for kind, load in (("control_net", self.control_net), ("upscale_model", self.upscaler)):
            for path in sources.given.get(kind, ()):
                load(path)
        single = {
            "taesd": self.tiny_decoder,
            "ip_adapter": self.ip_adapter,
            "ad_model": self.detector,
            "photo_maker": self.photo_maker,
            "pm_id_embed_path": self.face_embeddings,
            "pulid_weights": self.pulid,
        }
        for kind in filter(sources.one, single):
            single[kind]()

    def control_net(self, path: Path) -> Any:
        def build(part: Part) -> Module:
            if not self._model.steering:
                raise ModelError(f"sdrt runs ControlNets with SD, SDXL and Z-Image, and this is {self._model.name}")
            if "shuffle" in path.name.lower():  # which its tensors do not show
                raise ModelError("sdrt does not run the shuffle ControlNet. An IP-Adapter does much the same.")
            return self._model.steering.control_net(self._retyped(part))

        return self._load("control_net", path, build)

    def ip_adapter(self) -> tuple[Any, Any]:
        """Return the image encoder and the adapter."""
        unet = self._model.networks.get("unet")
        adapter = self._load("ip_adapter", None, lambda part: image_prompt.ip_adapter(self._retyped(part), unet))
        encoder = self._load("clip_vision", None, lambda part: image_prompt.clip_vision(self._retyped(part), adapter))
        return encoder, adapter

    @functools.cached_property
    def run_image_encoder(self) -> Runnable:
        return self._compile("te", self.ip_adapter()[0], image_prompt.image_tokens, label="image encoder")

    def photo_maker(self) -> PhotoMakerFile:
        family, widths = self._model.name, self._model.prompt_widths
        return self._load("photo_maker", None, lambda part: photo_maker_file(self._retyped(part), family, widths))

    def face_embeddings(self) -> Array:
        return self._load("pm_id_embed_path", None, lambda part: face_embeddings(part, self.photo_maker().network))

    @functools.cached_property
    def run_photo_maker(self) -> Runnable:
        return self._compile("te", self.photo_maker().network, PhotoMaker.__call__, label="PhotoMaker's encoder")

    def pulid(self) -> tuple[Pulid, Array]:
        """Return PuLID's layers, and the tokens of its face."""
        transformer = self._model.networks.get("transformer")
        network = self._load("pulid_weights", None, lambda part: pulid_network(self._retyped(part), transformer))
        return network, self._load("pulid_id_embedding", None, lambda part: face_tokens(part, network))

    @functools.cached_property
    def run_pulid(self) -> Runnable:
        return self._compile("diffusion", self.pulid()[0], Pulid.embed_face, wide=True, label="PuLID's keys and values")

    def detector(self) -> Detector:
        return Detector(self._load("ad_model", None, detector_network), self._run_detector)

    @functools.cached_property
    def _run_detector(self) -> Runnable:
        return self._compile("vae", Module(), Yolo.__call__, label="detector")

    def tiny_decoder(self) -> StripRunner:
        def build(part: Part) -> StripRunner:
            path = self.sources.given["taesd"][0]
            name = path.resolve().parent.name if path.name.startswith("diffusion_pytorch_model") else path.name
            decoder = tiny_decoder(part, name, self._model.codec, latent_space_of(type(self._model)))
            return StripRunner("tiny VAE", decoder, decoder.decoding(), self._compile)

        return self._load("taesd", None, build)

    def upscaler(self, path: Path) -> Upscaler:
        return Upscaler(self._load("upscale_model", path, upscaler_network), self._run_upscaler)

    @functools.cached_property
    def _run_upscaler(self) -> Runnable:
        return self._compile("vae", Module(), lambda network, pixels: network(pixels), label="upscaler")

    def files_of(self, path: Path) -> list[Path]:
        """List the files that hold the weights of an add-on that is loaded."""
        loaded = [each for (_, source), each in self._loaded.items() if source == path]
        return [file.path for each in loaded for file in each.files if file.mapped]

    def _retyped(self, part: Part) -> Part:
        stored = self._stored
        tensors = {name: retyped(name, weight, stored) for name, weight in part.tensors.items()} if stored else {}
        return replace(part, tensors=tensors or part.tensors)

    def _load(self, kind: str, path: Path | None, build: Callable[[Part], Any]) -> Any:
        """With no `path`, it is the file of this kind that was given."""
        path = path or self.sources.given[kind][0]
        loaded = self._loaded.get((kind, path))
        if loaded and not any(file.has_changed() for file in loaded.files):
            return loaded.network

        flag = ADD_ONS[kind].flag
        with recording_opened_files() as files:
            part = read_apart(flag.removeprefix("--"), _with_configuration(path))
        found = kind_of(name for name in part.tensors if kind != "clip_vision" or not name.startswith("text_model."))
        if not found:
            raise ModelError(f"{name_of(path)} is no {SHELVES[kind].label} that sdrt knows. Check the file for {flag}.")
        if found.name != kind:
            raise ModelError(f"{name_of(path)}, which was given as {flag}, is {found}")
        with blaming(name_of(path)):
            self._loaded[kind, path] = loaded = _Loaded(build(part), files)
        return loaded.network


def _with_configuration(path: Path) -> Path:
    """A file that lies where diffusers saved it is read with the configuration beside it."""
    is_diffusers = without_suffix(path.name) in ("diffusion_pytorch_model", "model")
    return path.parent if is_diffusers and path.is_file() and os.path.exists(path.with_name("config.json")) else path
