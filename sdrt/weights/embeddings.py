"""Textual inversions: where a prompt names them, and their vectors."""

import contextlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight
from sdrt.weights.files import open_tensors
from sdrt.weights.named_files import NamedFile, NamedFiles, folded, without_suffix

_STARTS = re.compile(r":\s*+[+-]?[\d.]++\s*+\)|\w+|\S")  # where a name can begin, which is not within a weight
_EXPLICIT = re.compile(r"""embedding:(?![+-]?[\d.]++\))(?P<name>[^\s,:;()[\]|"]+)""", re.IGNORECASE)
_WORD = re.compile(r"\w")
_ENCODERS = {
    "clip_l": "clip_l",
    "clip_g": "clip_g",
    **dict.fromkeys(["t5", "t5xxl"], "t5xxl"),
    **dict.fromkeys(["llm", "qwen", "qwen3_4b", "qwen3_8b"], "llm"),
}
_NO_TOKEN = re.compile(rf"emb_params|weights?|emb|embeds?|embeddings?|vectors?|({'|'.join(_ENCODERS)})(_out)?|.*\.\S+")


class Source(NamedTuple):
    file: NamedFile
    token: str | None = None  # the tensor that is meant, where the prompt uses that name and not the file's


class Mention(NamedTuple):
    """An embedding in a prompt. diffusers keeps a token's vectors for SDXL's two encoders in two files."""

    name: str
    sources: list[Source]

    def vectors(self, widths: Mapping[str, int]) -> dict[str, NDArray[np.float32]]:
        """Read its (count, width) for each of a model's encoders that it serves. `widths` are theirs, by flag."""
        entries = [entry for source in self.sources for entry in _entries(source)]
        chosen: dict[str, _Entry] = {}
        for entry in entries:
            fitting = (name for name, width in widths.items() if width == entry.tensor.shape[-1])
            encoder = next((name for name in fitting if _ENCODERS.get(entry.key, name) == name), None)
            if encoder is None or entry.key.removesuffix("_out") in _ENCODERS.keys() - {entry.key}:
                raise self._misfit(widths, entries)
            if encoder in chosen:
                options = (f"{x.key!r} in {x.file.name!r}" for x in (chosen[encoder], entry))
                raise ModelError(f"the embedding {self.name!r} may be {' or '.join(options)}. Rename one.")
            chosen[encoder] = entry
        if not chosen or ("clip_g" in widths and len(chosen) < len(widths)):  # SDXL joins the two token by token
            raise self._misfit(widths, entries)
        vectors = {name: np.atleast_2d(entry.tensor.numpy()).astype(np.float32) for name, entry in chosen.items()}
        if not all(np.isfinite(each).all() for each in vectors.values()):
            raise ModelError(f"the embedding {self.name!r} has values that are not finite. Download it again.")
        return vectors

    def _misfit(self, widths: Mapping[str, int], entries: list["_Entry"]) -> ModelError:
        needs = ", ".join(f"{name} needs vectors of width {width}" for name, width in widths.items())
        has = ", ".join(f"{entry.key} {entry.tensor.shape}" for entry in entries[:4]) or "none"
        return ModelError(f"{self.name!r} is not an embedding for this model: {needs}, and it has {has}. Use another.")


class _Entry(NamedTuple):
    file: NamedFile
    key: str
    tensor: Weight


class _Name(NamedTuple):
    spelling: str  # in a prompt
    name: str
    sources: list[Source]  # of a token; empty for a file's name


class Embeddings:
    """A folder of textual inversions, each named by its file or by the token that it was trained as."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        if folder and not os.path.isdir(os.path.expanduser(folder)):
            raise ModelError(f"there is no folder {folder}. Give --embd-dir the folder that holds the embeddings.")
        self.files = NamedFiles(folder, "embedding", "--embd-dir", watch_files=True) if folder else None
        self._indexed: dict[str, NamedFile] = {}
        self._names: dict[str, list[_Name]] = {}

    def split(self, prompt: str) -> list[str | Mention]:
        """Cut a prompt at the embeddings that it names, in any letter case. After `embedding:`, one must follow."""
        if self.files and (files := self.files.files()) is not self._indexed:
            self._names = _index(files)
            self._indexed = files
        pieces: list[str | Mention] = []
        done = 0
        for word in _STARTS.finditer(prompt):
            if word.start() >= done and (found := self._mention_at(prompt, word.start())):
                pieces += [prompt[done : word.start()], found[0]]
                done = found[1]
        return [*pieces, prompt[done:]]

    def _mention_at(self, prompt: str, start: int) -> tuple[Mention, int] | None:
        """The embedding whose name starts here, and where the name ends."""
        explicit = _EXPLICIT.match(prompt, start)
        typed = explicit["name"].rstrip(".!?") if explicit else ""
        start = explicit.start("name") if explicit else start
        first = _STARTS.match(prompt, start)
        for spelling, name, sources in self._names.get(folded(first[0]), ()) if first else ():
            end = start + len(spelling)
            within_word = _WORD.match(spelling[-1]) and _WORD.match(prompt, end)
            part_of_typed = len(spelling) < len(typed)  # embedding:ink-v3 is not ink
            if folded(prompt[start:end]) == folded(spelling) and not within_word and not part_of_typed:
                return Mention(name, sources or [Source(self._find(name))]), end
        if typed:
            return Mention(typed, [Source(self._find(typed))]), start + len(typed)
        return None

    def _find(self, name: str) -> NamedFile:
        if not self.files:
            raise ModelError(f"there is no embedding {name!r:.80}. Give its folder with --embd-dir.")
        return self.files.find(name)


def _index(files: Mapping[str, NamedFile]) -> dict[str, list[_Name]]:
    """Every way to name an embedding, by its folded first word, with the longest first."""
    tokens: dict[str, list[Source]] = defaultdict(list)
    for file in files.values():
        with contextlib.suppress(ModelError):  # a damaged file is an error only for a prompt that names it
            for entry in _entries(Source(file)):
                if entry.key.strip() and not _NO_TOKEN.fullmatch(entry.key):
                    tokens[entry.key].append(Source(file, entry.key))
    names: dict[str, list[Source]] = {}
    for file in files.values():
        names |= {name: [] for name in (file.name, file.path.name, without_suffix(file.path.name))}
    for token, sources in tokens.items():
        final = [source for source in sources if "-steps-" not in source.file.name]  # diffusers' checkpoints
        names.setdefault(token, final or sources)
    index: dict[str, list[_Name]] = defaultdict(list)
    for name, sources in names.items():
        for spelling in _spellings(name):
            if first := _STARTS.match(spelling):
                index[folded(first[0])].append(_Name(spelling, name, sources))
    return {word: sorted(each, key=lambda x: -len(x.spelling)) for word, each in index.items()}


def _spellings(name: str) -> Iterator[str]:
    for form in {unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)}:
        yield from {form, re.sub(r"[][()]", r"\\\g<0>", form)}


def _entries(source: Source) -> list[_Entry]:
    with source.file.hiding_path():
        tensors = open_tensors(source.file.path).tensors
    vectors = {key: x for key, x in tensors.items() if x.ndim in (1, 2) and x.size and x.dtype.is_float}
    return [_Entry(source.file, key, x) for key, x in vectors.items() if source.token in (None, key)]
