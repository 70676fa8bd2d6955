"""Weights in a prompt.

Under the syntax `a1111` they are (more), [less] and (weighted:1.3), with \\( for a bracket itself, and BREAK. Under
`prose`, only (weighted:1.3) and \\( are read, and under `literal` nothing is.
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
    text: str | Learned | None  # None for BREAK
    weight: float = 1.0


def parse_emphasis(pieces: Sequence[str | Learned], syntax: str, weighted: bool = True) -> list[Span]:
    """Cut a prompt into runs of one weight. Unless it is `weighted`, prose keeps (words:1.3) as text too."""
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
    merged: list[Span] = []
    filled = (span for span in spans if span.text != "")
    for (is_text, weight), run in itertools.groupby(filled, lambda span: (isinstance(span.text, str), span.weight)):
        if is_text:
            merged.append(Span("".join(str(span.text) for span in run), weight))
        else:
            merged += run
    return merged


def has_explicit_weight(text: str) -> bool:
    return any(_is_weight(found) for found in _PROSE.finditer(text))


def spans_for(encoder: str, spans: Sequence[Span]) -> list[Span]:
    """An encoder for which an embedding has no vectors reads its name."""
    return merge_spans(
        [
            Span(text.name if isinstance(text, Learned) and encoder not in text.vectors else text, weight)
            for text, weight in spans
        ]
    )


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise SettingError(
            f"the prompt's brackets are more than {MAX_DEPTH} deep. Close them, write a weight as (words:1.3), "
            "or use --prompt-syntax literal."
        )


class _Brackets:
    """The pairs of one kind of bracket, numbered as they open. Pair 0 stands for the whole prompt."""

    def __init__(self, factor: float) -> None:
        self.opened = [0]  # the pairs that are still open, outermost first
        self._usual = factor
        self._factors = [1.0]
        self._parents = [0]

    @property
    def depth(self) -> int:
        return len(self.opened) - 1

    def open(self) -> None:
        self._parents.append(self.opened[-1])
        self.opened.append(len(self._factors))
        self._factors.append(self._usual)

    def close(self, factor: float | None = None) -> None:
        self._factors[self.opened.pop()] = self._usual if factor is None else factor

    def weights(self) -> list[float]:
        """For each pair, its factor times those of the pairs around it."""
        weights = [1.0]
        for parent, factor in zip(self._parents[1:], self._factors[1:], strict=True):
            weights.append(weights[parent] * factor)
        return weights


def _read_a1111(pieces: Sequence[str | Learned]) -> list[Span]:
    """A bracket left open runs to the end, and one that closes nothing is text."""
    more = _Brackets(1.1)
    less = _Brackets(1 / 1.1)
    kinds = {"(": more, ")": more, "[": less, "]": less}
    texts: list[tuple[str | Learned | None, int, int]] = []  # each with the innermost pair of both kinds

    def add(text: str | Learned | None) -> None:
        texts.append((text, more.opened[-1], less.opened[-1]))

    for found in _scan(pieces, _A1111):
        if isinstance(found, Learned):
            add(found)
        elif found[0] in ("(", "["):
            kinds[found[0]].open()
            check_depth(more.depth + less.depth)
        elif found["weight"] and more.depth:
            more.close(float(found["weight"]))
        elif found[0] in (")", "]") and kinds[found[0]].depth:
            kinds[found[0]].close()
        else:
            add(None if found[0] == "BREAK" else found["escaped"] or found[0])
    raised = more.weights()
    lowered = less.weights()
    return [Span(text, raised[i] * lowered[j]) for text, i, j in texts]


def _read_prose(pieces: Sequence[str | Learned], weighted: bool) -> list[Span]:
    """Brackets are text, unless they turn out to hold a weight."""
    brackets = _Brackets(1)
    texts: list[tuple[str | Learned, int]] = []  # each with its innermost pair
    starts: dict[int, int] = {}  # where in `texts` each pair opens
    for found in _scan(pieces, _PROSE):
        pair = brackets.opened[-1]
        if isinstance(found, Learned):
            texts.append((found, pair))
        elif weighted and brackets.depth and _is_weight(found):
            texts[starts[pair]] = ("", pair)
            brackets.close(float(found["weight"]))
        else:
            if found[0] == "(":
                brackets.open()
                starts[brackets.opened[-1]] = len(texts)
            elif brackets.depth and (found[0] == ")" or found["weight"]):
                brackets.close()
            texts.append((found["escaped"] or found[0], pair))
    weights = brackets.weights()
    return [Span(text, weights[pair]) for text, pair in texts]


def _is_weight(found: re.Match[str]) -> bool:
    """Tell (a kite:1.3) and (Boeing 747:1.3) from the ratios in (a 3:2), (1:1.618) and (at 100:1)."""
    if not found["weight"] or float(found["weight"]) > MAX_PROSE_WEIGHT:
        return False
    number = _LAST_NUMBER.search(found.string, max(0, found.start() - 16), found.start())
    return not number or (number[0].isdigit() and len(number[0]) > 2 and "." in found["weight"])


def _scan(pieces: Sequence[str | Learned], pattern: re.Pattern[str]) -> Iterator[re.Match[str] | Learned]:
    for piece in pieces:
        yield from pattern.finditer(piece) if isinstance(piece, str) else [piece]
