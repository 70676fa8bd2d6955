"""What every text encoder provides, and reading a prompt for all of a model's encoders at once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import cachetools
import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.errors import ModelError, NotFiniteError
from sdrt.graph import module
from sdrt.nets.running import Runnable
from sdrt.sampling.noise import Array
from sdrt.text.emphasis import Learned, Span, parse_emphasis
from sdrt.weights.embeddings import Embeddings

T = TypeVar("T")
_CACHED_PROMPTS = 4


class PromptEmbeds(NamedTuple):
    """A prompt as a denoiser reads it. These are diffusers' `prompt_embeds` and `pooled_prompt_embeds`."""

    states: Array  # (1, tokens, width)
    pooled: Array | None = None  # (1, width), for SDXL and FLUX.1


class Encoder:
    """A text encoder with its tokenizer. It remembers its latest results."""

    weighted = True  # weights on its states have an effect

    def __init__(self, name: str, width: int, run: Runnable) -> None:
        self.name = name  # that of its flag
        self.width = width  # of a token's vector
        self.run = run
        self._results: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(_CACHED_PROMPTS)

    def check(self, spans: Sequence[Span], settings: Settings) -> None:
        """Refuse what it cannot encode, without running."""

    def cached(self, spans: Sequence[Span], variant: Hashable, encode: Callable[[], T]) -> T:
        """Return what `encode` gives for these spans. `variant` is whatever else decides that. Do not change it."""
        has_learned_vectors = any(isinstance(span.text, Learned) for span in spans)  # which are read afresh
        if self.run.rehearsing or has_learned_vectors:
            return encode()
        key = tuple(spans), variant, module.revision()  # a LoRA changes the revision
        if key not in self._results:
            self._results[key] = encode()
        return self._results[key]

    def check_vocabulary(self, tokens: int, known: int) -> None:
        if tokens > known:
            raise ModelError(
                f"its tokenizer has {tokens} tokens, but {self.name} knows {known}; "
                "give the model's own with --tokenizer"
            )

    def check_finite(self, states: Array) -> None:
        if not np.isfinite(states).all():
            message = f"the text encoder {self.name} gave values that are not finite. Its weights may be damaged."
            raise NotFiniteError(message, "te")


def read_spans(prompt: str, settings: Settings, embeddings: Embeddings, encoders: Sequence[Encoder]) -> list[Span]:
    """Cut a prompt into weighted text and textual inversions, and check that these encoders can take it."""
    widths = {encoder.name: encoder.width for encoder in encoders}
    pieces: list[str | Learned] = []
    for piece in [prompt] if settings.prompt_syntax == "literal" else embeddings.split(prompt):
        pieces.append(piece if isinstance(piece, str) else Learned(piece.name, piece.vectors(widths)))
    spans = parse_emphasis(pieces, settings.prompt_syntax, any(encoder.weighted for encoder in encoders))
    for encoder in encoders:
        encoder.check(spans, settings)
    return spans
