"""The prompt syntax of A1111: (more), [less], (weighted:1.3), \\( for a bracket itself, and BREAK."""

import re
from typing import NamedTuple

_PIECES = re.compile(r"\\([][()\\])|:\s*([+-]?(?:\d+\.?\d*|\.\d+))\s*\)|\bBREAK\b|.", re.DOTALL)
_FACTORS = {"(": 1.1, "[": 1 / 1.1}
_OPENERS = {")": "(", "]": "["}


class Span(NamedTuple):
    text: str | None  # None for BREAK
    weight: float


def parse_emphasis(prompt: str) -> list[Span]:
    """A bracket left open runs to the end, and one that closes nothing is text."""
    spans: list[Span] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}

    def close(bracket: str, factor: float) -> None:
        start = opened[bracket].pop()
        spans[start:] = [Span(text, weight * factor) for text, weight in spans[start:]]

    for found in _PIECES.finditer(prompt):
        piece, escaped, number = found[0], found[1], found[2]
        if piece in opened:
            opened[piece].append(len(spans))
        elif number and opened["("]:
            close("(", float(number))
        elif piece in _OPENERS and opened[_OPENERS[piece]]:
            close(_OPENERS[piece], _FACTORS[_OPENERS[piece]])
        else:
            spans.append(Span(None if piece == "BREAK" else escaped or piece, 1.0))
    for bracket, starts in opened.items():
        while starts:
            close(bracket, _FACTORS[bracket])

    merged: list[Span] = []
    for span in spans:
        if merged and merged[-1].text is not None and span.text is not None and merged[-1].weight == span.weight:
            merged[-1] = Span(merged[-1].text + span.text, span.weight)
        else:
            merged.append(span)
    return merged
