"""Textual inversions: where a prompt names them, and their vectors."""

import contextlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight
from sdrt.weights.files import open_tensors
from sdrt.weights.named_files import NamedFile, NamedFiles, folded, without_suffix

# Where a name can begin, which is not within a weight.
_STARTS = re.compile(r":\s*+[+-]?[\d.]++\s*+\)|\w+|\S")
_EXPLICIT = re.compile(r"""embedding:(?![+-]?[\d.]++\))(?P<name>[^\s,:;()[\]|"]+)""", re.IGNORECASE)
_WORD = re.compile(r"\w")
_ENCODERS = {  # by the names that files give to their vectors
    "clip_l": "clip_l",
    "clip_g": "clip_g",
    "t5": "t5xxl",
    "t5xxl": "t5xxl",
    "llm": "llm",
    "qwen": "llm",
    "qwen3_4b": "llm",
    "qwen3_8b": "llm",
}
# Names of tensors that are not the token which the embedding was trained as.
_NO_TOKEN = re.compile(rf"emb_params|weights?|emb|embeds?|embeddings?|vectors?|({'|'.join(_ENCODERS)})(_out)?|.*\.\S+")


class Source(NamedTuple):
    """Where an embedding's vectors are."""

    file: NamedFile
    token: str | None = None  # the tensor that is meant, where the prompt uses that name and not the file's


class Mention(NamedTuple):
    """An embedding in a prompt. diffusers keeps a token's vectors for SDXL's two encoders in two files."""

    name: str
    sources: list[Source]

    def vectors(self, widths: Mapping[str, int]) -> dict[str, NDArray[np.float32]]:
        """Read its (count, width) for each of a model's encoders that it serves.

        `widths` are the encoders', by flag.
        """
        entries = []
        for source in self.sources:
            entries += _entries(source)

        chosen: dict[str, _Entry] = {}
        for entry in entries:
            encoder = _encoder_for(entry, widths)
            if encoder is None:
                raise self._mismatch(widths, entries)
            if encoder in chosen:
                options = f"{chosen[encoder].description} or {entry.description}"
                raise ModelError(f"the embedding {self.name!r} may be {options}. Rename one.")
            chosen[encoder] = entry
        needs_all = "clip_g" in widths  # SDXL joins its two encoders' states token by token
        if not chosen or (needs_all and len(chosen) < len(widths)):
            raise self._mismatch(widths, entries)
        vectors = {name: np.atleast_2d(entry.tensor.numpy()).astype(np.float32) for name, entry in chosen.items()}
        if not all(np.isfinite(values).all() for values in vectors.values()):
            raise ModelError(f"the embedding {self.name!r} has values that are not finite. Download it again.")
        return vectors

    def _mismatch(self, widths: Mapping[str, int], entries: list["_Entry"]) -> ModelError:
        needs = ", ".join(f"{name} needs vectors of width {width}" for name, width in widths.items())
        has = ", ".join(f"{entry.key} {entry.tensor.shape}" for entry in entries[:4]) or "none"
        return ModelError(f"{self.name!r} is not an embedding for this model: {needs}, and it has {has}. Use another.")


class _Entry(NamedTuple):
    """A tensor of vectors in a file."""

    file: NamedFile
    key: str
    tensor: Weight

    @property
    def description(self) -> str:
        return f"{self.key!r} in {self.file.name!r}"


class _Name(NamedTuple):
    """One way to name an embedding."""

    spelling: str  # in a prompt
    name: str
    sources: list[Source]  # of a token; empty for a file's name


class Embeddings:
    """A folder of textual inversions, each named by its file or by the token that it was trained as."""

    def __init__(self, folder: str | os.PathLike[str] | None, usual: Sequence[Path] = ()) -> None:
        """The `usual` folders come after the one that was given."""
        if folder and not os.path.isdir(os.path.expanduser(folder)):
            raise ModelError(f"there is no folder {folder}. Give --embd-dir the folder that holds the embeddings.")
        folders = [folder, *usual] if folder else usual
        self.files = NamedFiles(folders, "embedding", "--embd-dir", watch_files=True) if folders else None
        self._indexed: dict[str, NamedFile] = {}
        self._names: dict[str, list[_Name]] = {}

    def split(self, prompt: str) -> list[str | Mention]:
        """Cut a prompt at the embeddings that it names, in any letter case.

        After `embedding:`, one must follow.
        """
        self._update_index()
        pieces: list[str | Mention] = []
        done = 0
        for word in _STARTS.finditer(prompt):
            if word.start() < done:  # within the name before
                continue
            if found := self._mention_at(prompt, word.start()):
                mention, end = found
                pieces += [prompt[done : word.start()], mention]
                done = end
        return [*pieces, prompt[done:]]

    def _update_index(self) -> None:
        if not self.files:
            return
        files = self.files.files()
        if files is not self._indexed:
            self._names = _index(files)
            self._indexed = files

    def _mention_at(self, prompt: str, start: int) -> tuple[Mention, int] | None:
        """Find the embedding whose name starts here, and where the name ends."""
        explicit_name = ""
        if explicit := _EXPLICIT.match(prompt, start):
            explicit_name = explicit["name"].rstrip(".!?")
            start = explicit.start("name")

        first_word = _STARTS.match(prompt, start)
        candidates = self._names.get(folded(first_word[0]), []) if first_word else []
        for spelling, name, sources in candidates:
            end = start + len(spelling)
            within_word = _WORD.match(spelling[-1]) and _WORD.match(prompt, end)
            within_explicit_name = len(spelling) < len(explicit_name)  # embedding:ink-v3 is not ink
            if within_word or within_explicit_name:
                continue
            if folded(prompt[start:end]) == folded(spelling):
                return Mention(name, sources or [Source(self._find(name))]), end

        if explicit_name:
            mention = Mention(explicit_name, [Source(self._find(explicit_name))])
            return mention, start + len(explicit_name)
        return None

    def _find(self, name: str) -> NamedFile:
        if not self.files:
            raise ModelError(f"there is no embedding {name!r:.80}. Give its folder with --embd-dir.")
        return self.files.find(name)


def _index(files: Mapping[str, NamedFile]) -> dict[str, list[_Name]]:
    """List every way to name an embedding, by its folded first word, with the longest first."""
    sources_by_name: dict[str, list[Source]] = {}
    for file in files.values():
        for name in (file.name, file.path.name, without_suffix(file.path.name)):
            sources_by_name[name] = []
    for token, sources in _trained_tokens(files).items():
        final = [source for source in sources if "-steps-" not in source.file.name]  # diffusers' checkpoints
        sources_by_name.setdefault(token, final or sources)

    index: dict[str, list[_Name]] = defaultdict(list)
    for name, sources in sources_by_name.items():
        for spelling in _spellings(name):
            if first_word := _STARTS.match(spelling):
                index[folded(first_word[0])].append(_Name(spelling, name, sources))
    for names in index.values():
        names.sort(key=lambda name: len(name.spelling), reverse=True)
    return dict(index)


def _trained_tokens(files: Mapping[str, NamedFile]) -> dict[str, list[Source]]:
    """Find the tokens, such as <cat-toy>, after which diffusers names an embedding's tensor."""
    tokens: dict[str, list[Source]] = defaultdict(list)
    for file in files.values():
        with contextlib.suppress(ModelError):  # a damaged file is an error only for a prompt that names it
            for entry in _entries(Source(file)):
                if entry.key.strip() and not _NO_TOKEN.fullmatch(entry.key):
                    tokens[entry.key].append(Source(file, entry.key))
    return tokens


def _spellings(name: str) -> Iterator[str]:
    """Yield a name with its accents stored either way, and its brackets escaped or not."""
    for form in {unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)}:
        escaped = re.sub(r"[][()]", r"\\\g<0>", form)
        yield from {form, escaped}


def _entries(source: Source) -> list[_Entry]:
    """List the tensors of a source that could be an embedding's vectors."""
    with source.file.hiding_path():
        tensors = open_tensors(source.file.path).tensors
    entries = []
    for key, tensor in tensors.items():
        is_vectors = tensor.ndim in (1, 2) and tensor.size and tensor.dtype.is_float
        if is_vectors and source.token in (None, key):
            entries.append(_Entry(source.file, key, tensor))
    return entries


def _encoder_for(entry: _Entry, widths: Mapping[str, int]) -> str | None:
    """Choose the encoder of an entry's width: the one that its key names, or else the first."""
    if entry.key.endswith("_out") and entry.key.removesuffix("_out") in _ENCODERS:
        return None  # these replace an encoder's output, and sdrt replaces only its input
    named = _ENCODERS.get(entry.key)
    for encoder, width in widths.items():
        if width == entry.tensor.shape[-1] and named in (None, encoder):
            return encoder
    return None
