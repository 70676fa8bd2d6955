"""Reading a prompt once for all of a model's text encoders."""

from collections.abc import Sequence
from typing import Protocol

from sdrt.declarations.settings import Settings
from sdrt.text.emphasis import Learned, Span, parse_emphasis
from sdrt.weights.embeddings import Embeddings


class TextEncoder(Protocol):
    name: str  # that of its flag
    width: int  # of a token's vector
    weighted: bool  # weights on its states have an effect

    def check(self, spans: Sequence[Span], settings: Settings) -> None:
        """Refuse what it cannot encode, without running."""


def read_spans(prompt: str, settings: Settings, embeddings: Embeddings, encoders: Sequence[TextEncoder]) -> list[Span]:
    """Cut a prompt into weighted text and embeddings, and check that these encoders can take it."""
    widths = {encoder.name: encoder.width for encoder in encoders}
    pieces = [
        piece if isinstance(piece, str) else Learned(piece.name, piece.vectors(widths))
        for piece in ([prompt] if settings.prompt_syntax == "literal" else embeddings.split(prompt))
    ]
    spans = parse_emphasis(pieces, settings.prompt_syntax, any(encoder.weighted for encoder in encoders))
    for encoder in encoders:
        encoder.check(spans, settings)
    return spans
