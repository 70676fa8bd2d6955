"""CLIP's tokenizer, and the cutting of a prompt into rows of its length."""

import functools
import gzip
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError, SettingError
from sdrt.text.emphasis import Learned, Span, spans_for

START = "<|startoftext|>"
END = "<|endoftext|>"
_WORDS = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
MAX_ROWS = 256
_MERGES = 48894  # the file has more, which CLIP does not use


@functools.cache
def standard_vocabulary() -> dict[str, Any]:
    """Build CLIP's vocabulary from the bundled list of merges.

    It has every byte, every byte that ends a word, each merge's result, and the two marks.
    """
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
        """Keep only the first row."""
        learned = {(row, position): vector for (row, position), vector in self.learned.items() if row == 0}
        return Rows(self.ids[:1], self.weights[:1], learned, self.end)


class _Token(NamedTuple):
    value: int | NDArray[Any]  # its id, or an embedding's vector
    weight: float = 1.0


class ClipTokenizer:
    """CLIP's byte-pair encoding.

    `config` has `vocab`, `merges` and `pad_token`, and may have `added`, the ids of added tokens.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

        pad = config.get("pad_token", END)
        special = [START, END, pad]
        added = {token: token_id for token, token_id in config.get("added", {}).items() if token not in special}
        vocabulary = {**config["vocab"], **added}
        self.start = vocabulary[START]
        self.end = vocabulary[END]
        self.pad = vocabulary[pad]
        self.size = max(vocabulary.values()) + 1

        merges = [tuple(pair.split(" ")) for pair in config["merges"]]
        _check_merges(merges, vocabulary)
        words = pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True)
        letters = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self._tokenizer = Tokenizer(models.BPE(vocabulary, merges, end_of_word_suffix="</w>", unk_token=END))
        self._tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
        self._tokenizer.add_special_tokens(special)
        self._tokenizer.add_tokens(list(added))
        self._expansions = {token_id: _expansion(token, added) for token, token_id in added.items()}

    def encode(self, text: str) -> list[int]:
        """Cut text into token ids, without the start and end marks."""
        ids = []
        for token_id in self._tokenizer.encode(text).ids:
            ids += self._expansions.get(token_id, [token_id])
        return ids

    def last_token(self, word: str) -> str:
        """Spell the end of a word that is its last token."""
        return str(self._tokenizer.id_to_token(self.encode(word)[-1])).removesuffix("</w>")

    def rows(self, spans: Sequence[Span], length: int, encoder: str = "clip_l") -> Rows:
        """Tokenize a prompt into padded rows of `length`. Embeddings give their vectors for `encoder`."""
        rows = self._fill_rows(spans, length - 2, encoder)
        ids = np.full((len(rows), length), self.pad, np.int32)
        weights = np.ones((len(rows), length), np.float32)
        learned = {}
        for row, tokens in enumerate(rows):
            for position, token in enumerate([_Token(self.start), *tokens, _Token(self.end)]):
                weights[row, position] = token.weight
                if isinstance(token.value, int):
                    ids[row, position] = token.value
                else:
                    learned[row, position] = token.value
        return Rows(ids, weights, learned, end=len(rows[0]) + 1)

    def _fill_rows(self, spans: Sequence[Span], room: int, encoder: str) -> list[list[_Token]]:
        """Deal the tokens into rows of at most `room`. An embedding is never split between two."""
        rows: list[list[_Token]] = [[]]

        def add_together(tokens: list[_Token]) -> None:
            if len(rows[-1]) + len(tokens) > room:
                rows.append([])
            rows[-1] += tokens

        for text, weight in spans_for(encoder, spans):
            if text is None:  # BREAK
                rows.append([])
            elif isinstance(text, Learned):
                vectors = text.vectors[encoder]
                if len(vectors) > room:
                    raise ModelError(
                        f"the embedding {text.name!r} has {len(vectors)} vectors, and CLIP takes {room}. Use another."
                    )
                add_together([_Token(vector, weight) for vector in vectors])
            else:
                for token_id in self.encode(text):
                    add_together([_Token(token_id, weight)])

        if len(rows) > 1 and not rows[-1]:
            rows.pop()
        if len(rows) > MAX_ROWS:
            raise SettingError(
                f"the prompt takes {len(rows):,} runs of {room} tokens, and the limit is {MAX_ROWS}. Shorten it."
            )
        return rows


def _check_merges(merges: Sequence[tuple[str, ...]], vocabulary: Mapping[str, int]) -> None:
    """Refuse merges of unknown tokens, on which the library can panic."""
    are_pairs = set(map(len, merges)) <= {2}
    if not are_pairs or not all(a in vocabulary and b in vocabulary and a + b in vocabulary for a, b in merges):
        raise ModelError("the tokenizer's merges do not fit its vocabulary. Download it again.")


def _expansion(token: str, added: Mapping[str, int]) -> list[int]:
    """List the ids that an added token stands for: as in diffusers, also token_1, token_2 and so on."""
    ids = [added[token]]
    while f"{token}_{len(ids)}" in added:
        ids.append(added[f"{token}_{len(ids)}"])
    return ids
