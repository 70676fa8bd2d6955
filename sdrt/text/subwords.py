"""The tokenizers of T5 (unigram) and Qwen (byte pairs), with a weight for each token."""

import base64
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError
from sdrt.text.emphasis import parse_emphasis

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|\p{N}"
    r"| ?[^\sLETTER\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def plain_text(prompt: str) -> str:
    """Without its brackets and weights."""
    return _weighted(prompt)[0]


def _weighted(prompt: str) -> tuple[str, NDArray[np.float32]]:
    """The text, and each character's weight. BREAK means nothing here, and goes with the space around it."""
    text, weights, after_break = "", list[float](), False
    for words, weight in parse_emphasis(prompt):
        if words is None:
            words, weights = " ", weights[: len(text := text.rstrip())]
        else:
            words = words.lstrip() if after_break else words
        text, weights, after_break = text + words, weights + [weight] * len(words), words == " " or not words
    return text, np.array(weights, np.float32)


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

    def encode(self, prompt: str, template: str, limit: int, strip: bool = False) -> tuple[list[int], list[float]]:
        """Ids and weights. The text is cut into tokens as a whole, so that brackets never change them."""
        (before, _, after), (text, weights) = template.partition("{}"), _weighted(prompt)
        if strip:
            weights, text = weights[len(text) - len(text.lstrip()) : len(text.rstrip())], text.strip()
        encoding, weights = (
            self._tokenizer.encode(before + text + after),
            np.pad(weights, (len(before), len(after) + 1), constant_values=1),
        )
        if len(encoding.ids) > limit:
            logging.getLogger("sdrt").warning("the prompt has %d tokens; this model reads %d", len(encoding.ids), limit)
        return encoding.ids[:limit], [float(weights[max(end - 1, 0)]) for _, end in encoding.offsets[:limit]]


def _unigram(vocabulary: Mapping[str, Any]) -> Any:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    tokenizer = Tokenizer(models.Unigram([tuple(pair) for pair in vocabulary["pieces"]], unk_id=2))
    table = vocabulary.get("charsmap")
    tokenizer.normalizer = normalizers.Precompiled(base64.b64decode(table)) if table else normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.add_special_tokens(list(vocabulary.get("added", ())))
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
