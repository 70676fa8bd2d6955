"""PhotoMaker's trigger word, which follows the word for the person in a prompt, as in "a woman img"."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import SettingError
from sdrt.text.clip_tokenizer import ClipTokenizer
from sdrt.text.emphasis import Span, merge_spans

_TRIGGER = re.compile(r"(?<![^\W_])img\b", re.IGNORECASE)
_LAST_WORD = re.compile(r"(?<![^\W_])[a-zA-Z]+(?=\s*$)")


class Triggered(NamedTuple):
    """A prompt without its trigger, cut around the word for the person."""

    before: list[Span]
    word: Span
    after: list[Span]

    @property
    def plain(self) -> list[Span]:
        return merge_spans([*self.before, self.word, *self.after])

    def repeated(self, tokenizer: ClipTokenizer, times: int, length: int) -> tuple[list[Span], NDArray[np.intp]]:
        """Repeat the word's last token. Return that prompt, and where those tokens lie in rows of this `length`."""
        text = str(self.word.text)
        word = self.word._replace(text=" ".join([text, *[tokenizer.last_token(text)] * (times - 1)]))
        marked = [*(span._replace(weight=1) for span in self.before), word._replace(weight=0)]
        places = np.flatnonzero(tokenizer.rows(marked, length).weights == 0)
        return merge_spans([*self.before, word, *self.after]), places[-times:]


def has_trigger(spans: Sequence[Span]) -> bool:
    return any(isinstance(span.text, str) and _TRIGGER.search(span.text) for span in spans)


def split_at_trigger(spans: Sequence[Span]) -> Triggered:
    """Find the one trigger in a prompt."""
    texts = [span.text if isinstance(span.text, str) else "" for span in spans]
    found = [(number, match) for number, text in enumerate(texts) for match in _TRIGGER.finditer(text)]
    remedy = 'Write img once, after the word for the person, as in "a woman img".'
    if len(found) != 1:
        raise SettingError(f"PhotoMaker needs its trigger word, and the prompt has {len(found)}. {remedy}")
    [(number, trigger)] = found
    after = [spans[number]._replace(text=texts[number][trigger.end() :]), *spans[number + 1 :]]

    leading = texts[number][: trigger.start()]
    if number and not leading.strip():  # the word has a weight of its own
        number -= 1
        leading = texts[number]
    if not (word := _LAST_WORD.search(leading)):
        raise SettingError(f"no English word comes before PhotoMaker's trigger word. {remedy}")
    before = [*spans[:number], spans[number]._replace(text=leading[: word.start()])]
    return Triggered(before, spans[number]._replace(text=word[0]), after)
