"""The tokenizers of T5 (unigram) and Qwen (byte pairs), with a weight for each token."""

import base64
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError
from sdrt.text.emphasis import Learned, Span, spans_for

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|\p{N}"
    r"| ?[^\sLETTER\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Tokens(NamedTuple):
    ids: list[int]
    weights: list[float]
    learned: dict[int, NDArray[Any]]  # vectors that replace the token at a position


class SubwordTokenizer:
    def __init__(self, vocabulary: Mapping[str, Any], kind: str) -> None:
        """`kind` is t5, qwen3 or qwen3_5. weights/vocabularies.py makes the vocabulary."""
        try:
            self._tokenizer = _unigram(vocabulary) if kind == "t5" else _byte_pairs(vocabulary, kind == "qwen3_5")
        except Exception as error:  # the library raises no narrower kind
            raise ModelError(
                f"its tokenizer is not one for {kind} ({error!r:.80}); give the model's own with --tokenizer"
            ) from None
        self.size: int = self._tokenizer.get_vocab_size()

    def id_of(self, token: str) -> int:
        if (number := self._tokenizer.token_to_id(token)) is None:
            raise ModelError(f"its tokenizer lacks {token}; give the model's own with --tokenizer")
        return int(number)

    def encode(self, spans: Sequence[Span], template: str = "{}", encoder: str = "", strip: bool = False) -> Tokens:
        """Put a prompt in its template, and cut it into tokens. Embeddings give their vectors for `encoder`."""
        before, _, after = template.partition("{}")
        spans = _without_breaks(spans_for(encoder, spans))
        if strip:
            spans = _strip_end(_strip_start(spans))
        tokens = Tokens([], [], {})
        whole = [Span(before), *spans, Span(after)]
        for is_text, run in itertools.groupby(whole, lambda span: isinstance(span.text, str)):
            if is_text:
                self._add_text(tokens, list(run))
                continue
            for learned, weight in run:
                assert isinstance(learned, Learned)
                for vector in learned.vectors[encoder]:
                    tokens.learned[len(tokens.ids)] = vector
                    tokens.ids.append(0)
                    tokens.weights.append(weight)
        return tokens

    def _add_text(self, tokens: Tokens, spans: Sequence[Span]) -> None:
        """The text is cut as a whole, so that weights never change its tokens. Each has its last character's weight."""
        texts = [str(span.text) for span in spans]
        weights = np.repeat([span.weight for span in spans], [len(text) for text in texts])
        encoding = self._tokenizer.encode("".join(texts))
        tokens.ids.extend(encoding.ids)
        tokens.weights.extend(float(weights[max(end - 1, 0)]) for _, end in encoding.offsets)


def _without_breaks(spans: Sequence[Span]) -> list[Span]:
    """BREAK means nothing here, so it and the space around it become one space."""
    runs: list[list[Span]] = [[]]
    for span in spans:
        if span.text is None:
            runs.append([])
        else:
            runs[-1].append(span)
    result = runs[0]
    for run in runs[1:]:
        _strip_end(result)
        result += [Span(" "), *_strip_start(run)]
    return result


def _strip_start(spans: list[Span]) -> list[Span]:
    spans = list(itertools.dropwhile(lambda span: isinstance(span.text, str) and span.text.isspace(), spans))
    if spans and isinstance(text := spans[0].text, str):
        spans[0] = Span(text.lstrip(), spans[0].weight)
    return spans


def _strip_end(spans: list[Span]) -> list[Span]:
    """In place."""
    while spans and isinstance(text := spans[-1].text, str):
        weight = spans.pop().weight
        if text.strip():
            spans.append(Span(text.rstrip(), weight))
            break
    return spans


def _unigram(vocabulary: Mapping[str, Any]) -> Any:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    tokenizer = Tokenizer(models.Unigram([tuple(pair) for pair in vocabulary["pieces"]], unk_id=2))
    table = vocabulary.get("charsmap")
    tokenizer.normalizer = normalizers.Precompiled(base64.b64decode(table)) if table else normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    added = vocabulary.get("added", {})
    tokenizer.add_special_tokens(sorted(added, key=added.get))  # those that are no piece take the next ids
    return tokenizer


def _byte_pairs(vocabulary: Mapping[str, Any], marks_are_letters: bool) -> Any:
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

    added, merges = vocabulary.get("added", {}), [tuple(pair.split(" ")) for pair in vocabulary["merges"]]
    tokenizer = Tokenizer(models.BPE({**vocabulary["vocab"], **added}, merges))
    tokenizer.normalizer = normalizers.NFC()
    words = Regex(_QWEN_WORDS.replace("LETTER", r"\p{L}\p{M}" if marks_are_letters else r"\p{L}"))
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), letters])
    tokenizer.add_special_tokens(list(added))
    return tokenizer
