"""CLIP's tokenizer, and the cutting of a prompt into rows of its length."""

import functools
import gzip
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError, SettingError
from sdrt.text.emphasis import Span, spans_for

START, END = "<|startoftext|>", "<|endoftext|>"
_WORDS = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
MAX_ROWS = 256
_MERGES = 48894  # the file has more, which CLIP does not use


@functools.cache
def standard_vocabulary() -> dict[str, Any]:
    """Every byte, every byte that ends a word, each merge's result, and the two marks."""
    from tokenizers.pre_tokenizers import ByteLevel

    path = Path(__file__).resolve().parents[1] / "_native/clip-merges.txt.gz"
    if not path.exists():
        raise ModelError("CLIP's vocabulary is not installed. Run `make setup`, or give a folder with --tokenizer.")
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        merges = [line.rstrip("\n") for line in itertools.islice(lines, 1, 1 + _MERGES)]
    letters = sorted(ByteLevel.alphabet())
    tokens = [
        *letters,
        *(f"{letter}</w>" for letter in letters),
        *(pair.replace(" ", "") for pair in merges),
        START,
        END,
    ]
    return {"vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}


@dataclass(frozen=True)
class Rows:
    """A prompt as (rows, length) arrays. Each row has its own start and end marks, and is encoded by itself."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    learned: dict[tuple[int, int], NDArray[Any]]  # vectors that replace the token at a (row, position)
    end: int  # the position of the first row's end mark

    def first(self) -> "Rows":
        learned = {place: vector for place, vector in self.learned.items() if place[0] == 0}
        return Rows(self.ids[:1], self.weights[:1], learned, self.end)


class ClipTokenizer:
    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` has `vocab`, `merges` and `pad_token`, and may have `added`, the ids of tokens that were added."""
        from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

        pad = config.get("pad_token", END)
        added = {token: number for token, number in config.get("added", {}).items() if token not in (START, END, pad)}
        vocabulary = {**config["vocab"], **added}
        self.start, self.end, self.pad = (vocabulary[token] for token in (START, END, pad))
        self.size = max(vocabulary.values()) + 1
        merges = [tuple(pair.split(" ")) for pair in config["merges"]]
        known = (a in vocabulary and b in vocabulary and a + b in vocabulary for a, b in merges)
        if set(map(len, merges)) - {2} or not all(known):  # the library can panic on these
            raise ModelError("the tokenizer's merges do not fit its vocabulary. Download it again.")
        self._tokenizer = Tokenizer(models.BPE(vocabulary, merges, end_of_word_suffix="</w>", unk_token=END))
        self._tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
        words = pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True)
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [words, pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
        self._tokenizer.add_special_tokens([START, END, pad])
        self._tokenizer.add_tokens(list(added))
        self._expansions = {number: _expansion(token, added) for token, number in added.items()}

    def encode(self, text: str) -> list[int]:
        return [each for number in self._tokenizer.encode(text).ids for each in self._expansions.get(number, [number])]

    def rows(self, spans: Sequence[Span], length: int, encoder: str = "clip_l") -> Rows:
        """Embeddings give their vectors for `encoder`, and move whole to the next row if they do not fit."""
        room = length - 2
        rows: list[list[tuple[Any, float]]] = [[]]
        for text, weight in spans_for(encoder, spans):
            groups: list[list[Any]] = []
            if text is None:
                rows.append([])
            elif isinstance(text, str):
                groups = [[token] for token in self.encode(text)]
            elif (count := len(text.vectors[encoder])) > room:
                raise ModelError(
                    f"the embedding {text.name!r} has {count} vectors, and CLIP takes {room}. Use another."
                )
            else:
                groups = [list(text.vectors[encoder])]
            for group in groups:
                if len(rows[-1]) + len(group) > room:
                    rows.append([])
                rows[-1] += [(token, weight) for token in group]
        if len(rows) > 1 and not rows[-1]:
            rows.pop()
        if len(rows) > MAX_ROWS:
            raise SettingError(
                f"the prompt takes {len(rows):,} runs of {room} tokens, and the limit is {MAX_ROWS}. Shorten it."
            )

        result = Rows(
            np.full((len(rows), length), self.pad, np.int32),
            np.ones((len(rows), length), np.float32),
            {},
            len(rows[0]) + 1,
        )
        for r, row in enumerate(rows):
            for position, (token, weight) in enumerate([(self.start, 1.0), *row, (self.end, 1.0)]):
                result.weights[r, position] = weight
                if isinstance(token, int):
                    result.ids[r, position] = token
                else:
                    result.learned[r, position] = token
        return result


def _expansion(token: str, added: Mapping[str, int]) -> list[int]:
    """As in diffusers, an added token also stands for those added as token_1, token_2 and so on."""
    numbers = [added[token]]
    while (following := f"{token}_{len(numbers)}") in added:
        numbers.append(added[following])
    return numbers
