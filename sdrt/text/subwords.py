"""The tokenizers of T5 (unigram) and of Qwen and Mistral (byte pairs), with a weight for each token."""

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
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Tokens(NamedTuple):
    ids: list[int]
    weights: list[float]
    learned: dict[int, NDArray[Any]]  # vectors that replace the token at a position


class SubwordTokenizer:
    """A tokenizer of the `kind` t5 or umt5, or a language model's. `sdrt.weights.vocabularies` reads its vocabulary."""

    def __init__(self, vocabulary: Mapping[str, Any], kind: str) -> None:
        try:
            if kind in ("t5", "umt5"):
                self._tokenizer = _unigram_tokenizer(vocabulary, kind)
            else:
                self._tokenizer = _bpe_tokenizer(vocabulary, kind)
        except Exception as error:  # the library raises no narrower kind
            raise ModelError(
                f"its tokenizer is not one for {kind} ({error!r:.80}); give the model's own with --tokenizer"
            ) from None
        self.size: int = self._tokenizer.get_vocab_size()

    def id_of(self, token: str) -> int:
        """Look up a token that the model cannot do without."""
        token_id = self._tokenizer.token_to_id(token)
        if token_id is None:
            raise ModelError(f"its tokenizer lacks {token}; give the model's own with --tokenizer")
        return int(token_id)

    def encode(self, spans: Sequence[Span], template: str = "{}", encoder: str = "", strip: bool = False) -> Tokens:
        """Put a prompt in its template, and cut it into tokens.

        Embeddings give their vectors for `encoder`. `strip` removes the space around the prompt.
        """
        before, _, after = template.partition("{}")
        spans = _without_breaks(spans_for(encoder, spans))
        if strip:
            _strip_start(spans)
            _strip_end(spans)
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
        """Append the tokens of some text, each with its last character's weight.

        The text is cut as a whole, so that weights never change its tokens.
        """
        texts = [str(span.text) for span in spans]
        character_weights = np.repeat([span.weight for span in spans], [len(text) for text in texts])
        encoding = self._tokenizer.encode("".join(texts))
        tokens.ids.extend(encoding.ids)
        tokens.weights.extend(float(character_weights[max(end - 1, 0)]) for _, end in encoding.offsets)


def _without_breaks(spans: Sequence[Span]) -> list[Span]:
    """Replace each BREAK, which means nothing here, and the space around it by one space."""
    runs: list[list[Span]] = [[]]
    for span in spans:
        if span.text is None:
            runs.append([])
        else:
            runs[-1].append(span)
    result = runs[0]
    for run in runs[1:]:
        _strip_end(result)
        _strip_start(run)
        result += [Span(" "), *run]
    return result


def _is_blank(span: Span) -> bool:
    return isinstance(span.text, str) and not span.text.strip()


def _strip_start(spans: list[Span]) -> None:
    """Remove white space from the start, in place."""
    spans[:] = itertools.dropwhile(_is_blank, spans)
    if spans and isinstance(spans[0].text, str):
        spans[0] = Span(spans[0].text.lstrip(), spans[0].weight)


def _strip_end(spans: list[Span]) -> None:
    """Remove white space from the end, in place."""
    while spans and _is_blank(spans[-1]):
        spans.pop()
    if spans and isinstance(spans[-1].text, str):
        spans[-1] = Span(spans[-1].text.rstrip(), spans[-1].weight)


def _unigram_tokenizer(vocabulary: Mapping[str, Any], kind: str) -> Any:
    """Build a SentencePiece tokenizer. UMT5's does not normalise."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    pieces = [tuple(pair) for pair in vocabulary["pieces"]]
    unknown = 2 if kind == "t5" else [piece for piece, _ in pieces].index("<unk>")
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=unknown))
    if charsmap := vocabulary.get("charsmap"):
        tokenizer.normalizer = normalizers.Precompiled(base64.b64decode(charsmap))
    elif kind == "t5":
        tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    added = vocabulary.get("added", {})
    tokenizer.add_special_tokens(sorted(added, key=added.get))  # those that are no piece take the next ids
    return tokenizer


def _bpe_tokenizer(vocabulary: Mapping[str, Any], kind: str) -> Any:
    """Build a byte-level BPE tokenizer. Qwen3.5 keeps combining marks within their words.

    Mistral's does not normalise. Its tokenizer.json is published with more than one pattern for words.
    """
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

    added = vocabulary.get("added", {})
    merges = [tuple(pair.split(" ")) for pair in vocabulary["merges"]]
    is_mistral = kind == "llama"
    letter = r"\p{L}\p{M}" if kind == "qwen3_5" else r"\p{L}"
    pattern = vocabulary.get("words", _TEKKEN_WORDS) if is_mistral else _QWEN_WORDS.replace("LETTER", letter)
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    tokenizer = Tokenizer(models.BPE({**vocabulary["vocab"], **added}, merges, ignore_merges=is_mistral))
    if not is_mistral:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.add_special_tokens(list(added))
    return tokenizer
