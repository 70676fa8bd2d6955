"""Weights in a prompt.

Under the syntax `a1111` they are (more), [less] and (weighted:1.3), with \\( for a bracket itself,
and BREAK. Under `prose`, only (weighted:1.3) and \\( are read, and under `literal` nothing is.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sdrt.errors import SettingError

SYNTAXES = ("a1111", "prose", "literal")
MAX_DEPTH = 64
MAX_WEIGHT = 1000
MAX_PROSE_WEIGHT = 2
NUMBER = r"[+-]?(?:\d++\.?+\d*+|\.\d++)"

_A1111 = re.compile(rf"\\(?P<escaped>[][()\\])|:\s*+(?P<weight>{NUMBER})\s*+\)|\bBREAK\b|\w+|.", re.DOTALL)
_PROSE = re.compile(r"\\\\|\\(?P<escaped>[][()])|(?<![\s(]):(?P<weight>\d(?:\.\d++)?|\.\d++)\)|\w+|.", re.DOTALL)
_LAST_NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d+)?$")


@dataclass(frozen=True, eq=False)
class Learned:
    """A textual inversion, where a prompt names it."""

    name: str
    vectors: Mapping[str, NDArray[Any]]  # (count, width) for each encoder; one that has none reads the name


class Span(NamedTuple):
    """A run of a prompt that has one weight."""

    text: str | Learned | None  # None for BREAK
    weight: float = 1.0


def parse_emphasis(pieces: Sequence[str | Learned], syntax: str, weighted: bool = True) -> list[Span]:
    """Cut a prompt into runs of one weight.

    Unless it is `weighted`, prose keeps (words:1.3) as text too.
    """
    if syntax == "a1111":
        spans = _read_a1111(pieces)
    elif syntax == "prose":
        spans = _read_prose(pieces, weighted)
    else:
        spans = [Span(piece) for piece in pieces]
    if not all(abs(span.weight) <= MAX_WEIGHT for span in spans):
        raise SettingError(f"a weight in the prompt is beyond {MAX_WEIGHT}. Lower it: most are from 0.5 to 1.5.")
    return merge_spans(spans)


def merge_spans(spans: Sequence[Span]) -> list[Span]:
    """Join neighbouring text of equal weight."""

    def run_key(span: Span) -> tuple[bool, float]:
        return isinstance(span.text, str), span.weight

    merged: list[Span] = []
    not_empty = (span for span in spans if span.text != "")
    for (is_text, weight), run in itertools.groupby(not_empty, run_key):
        if is_text:
            merged.append(Span("".join(str(span.text) for span in run), weight))
        else:
            merged += run
    return merged


def has_explicit_weight(text: str) -> bool:
    """Say whether prose has a weight such as (words:1.3) in it."""
    return any(_is_weight(token) for token in _PROSE.finditer(text))


def spans_for(encoder: str, spans: Sequence[Span]) -> list[Span]:
    """Replace each embedding that has no vectors for this encoder by its name."""
    result = []
    for text, weight in spans:
        if isinstance(text, Learned) and encoder not in text.vectors:
            text = text.name
        result.append(Span(text, weight))
    return merge_spans(result)


def check_depth(depth: int) -> None:
    """Refuse brackets that are nested too deeply."""
    if depth > MAX_DEPTH:
        raise SettingError(
            f"the prompt's brackets are more than {MAX_DEPTH} deep. Close them, write a weight as (words:1.3), "
            "or use --prompt-syntax literal."
        )


class _Brackets:
    """The pairs of one kind of bracket, numbered as they open. Pair 0 is the whole prompt."""

    def __init__(self, default_factor: float) -> None:
        self._default_factor = default_factor
        self._open_pairs = [0]  # outermost first
        self._factors = [1.0]  # for each pair
        self._parents = [0]  # for each pair, the one around it

    @property
    def depth(self) -> int:
        return len(self._open_pairs) - 1

    @property
    def innermost(self) -> int:
        return self._open_pairs[-1]

    def open(self) -> None:
        self._parents.append(self.innermost)
        self._open_pairs.append(len(self._factors))
        self._factors.append(self._default_factor)

    def close(self, factor: float | None = None) -> None:
        pair = self._open_pairs.pop()
        if factor is not None:
            self._factors[pair] = factor

    def weights(self) -> list[float]:
        """Multiply each pair's factor by those of the pairs around it."""
        weights = [1.0]
        for parent, factor in zip(self._parents[1:], self._factors[1:], strict=True):
            weights.append(weights[parent] * factor)
        return weights


def _read_a1111(pieces: Sequence[str | Learned]) -> list[Span]:
    """Read A1111's syntax. A bracket left open runs to the end, and one that closes nothing is text."""
    round_brackets = _Brackets(1.1)
    square_brackets = _Brackets(1 / 1.1)
    texts: list[tuple[str | Learned | None, int, int]] = []  # each with its innermost pair of both kinds

    def add(text: str | Learned | None) -> None:
        texts.append((text, round_brackets.innermost, square_brackets.innermost))

    for token in _scan(pieces, _A1111):
        if isinstance(token, Learned):
            add(token)
            continue
        typed = token[0]
        if typed in ("(", "["):
            brackets = round_brackets if typed == "(" else square_brackets
            brackets.open()
            check_depth(round_brackets.depth + square_brackets.depth)
        elif token["weight"] and round_brackets.depth:
            round_brackets.close(float(token["weight"]))
        elif typed == ")" and round_brackets.depth:
            round_brackets.close()
        elif typed == "]" and square_brackets.depth:
            square_brackets.close()
        elif typed == "BREAK":
            add(None)
        else:
            add(token["escaped"] or typed)

    raised = round_brackets.weights()
    lowered = square_brackets.weights()
    return [Span(text, raised[round_pair] * lowered[square_pair]) for text, round_pair, square_pair in texts]


def _read_prose(pieces: Sequence[str | Learned], weighted: bool) -> list[Span]:
    """Read prose, whose brackets are text unless they turn out to hold a weight."""
    brackets = _Brackets(1)
    texts: list[tuple[str | Learned, int]] = []  # each with its innermost pair
    starts: dict[int, int] = {}  # where in `texts` each pair opens
    for token in _scan(pieces, _PROSE):
        pair = brackets.innermost
        if isinstance(token, Learned):
            texts.append((token, pair))
            continue
        if weighted and brackets.depth and _is_weight(token):
            texts[starts[pair]] = ("", pair)  # its opening bracket was not text after all
            brackets.close(float(token["weight"]))
            continue
        typed = token[0]
        if typed == "(":
            brackets.open()
            starts[brackets.innermost] = len(texts)
        elif brackets.depth and (typed == ")" or token["weight"]):
            brackets.close()
        texts.append((token["escaped"] or typed, pair))

    weights = brackets.weights()
    return [Span(text, weights[pair]) for text, pair in texts]


def _is_weight(token: re.Match[str]) -> bool:
    """Tell (a kite:1.3) and (Boeing 747:1.3) from the ratios in (a 3:2), (1:1.618) and (at 100:1)."""
    weight = token["weight"]
    if not weight or float(weight) > MAX_PROSE_WEIGHT:
        return False
    colon = token.start()
    number_before = _LAST_NUMBER.search(token.string, max(0, colon - 16), colon)
    if not number_before:
        return True
    is_long_integer = number_before[0].isdigit() and len(number_before[0]) > 2
    return is_long_integer and "." in weight


def _scan(pieces: Sequence[str | Learned], pattern: re.Pattern[str]) -> Iterator[re.Match[str] | Learned]:
    """Yield the pattern's matches in each piece of text, and the embeddings between them."""
    for piece in pieces:
        if isinstance(piece, str):
            yield from pattern.finditer(piece)
        else:
            yield piece
