"""Encoding a weighted prompt with a causal language model."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sdrt.encoders.subword import SubwordEncoder
from sdrt.nets.decoder import Decoder
from sdrt.nets.running import Compile
from sdrt.sampling.noise import Array
from sdrt.text.emphasis import Span, has_explicit_weight
from sdrt.text.subwords import Tokens

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
BUCKET = 64  # the input is padded to a multiple of this, so that prompts share plans


class LlmEncoder(SubwordEncoder):
    network: Decoder

    def __init__(
        self,
        network: Decoder,
        vocabulary: Mapping[str, Any],
        compile: Compile,
        template: str,
        weighted: bool = True,
        function: Callable[..., Any] | None = None,
    ) -> None:
        """The prompt takes the place of {} in `template`. It is not `weighted` if its denoiser norms each state."""
        super().__init__("llm", network.config.kind, network, vocabulary, compile, function)
        self.weighted = weighted
        self.template = template
        self.pad = self.tokenizer.id_of("<|endoftext|>")
        self.tokenizer.id_of("<|im_start|>")  # which a tokenizer that is not for chat lacks

    def tokens(self, spans: Sequence[Span]) -> Tokens:
        return self.tokenizer.encode(spans, self.template, self.name, strip=self.kind == "qwen3_5")

    def encode(self, spans: Sequence[Span], depths: Sequence[int], length: int = 0) -> Array:
        """Return the states after each of these numbers of layers, side by side.

        A prompt shorter than `length` is padded to it. The padding sees the prompt, and not itself.
        """
        self.warn_of_weights(spans)
        return self.cached(spans, (*depths, length), lambda: self._states(self.tokens(spans), depths, length))

    def warn_of_weights(self, spans: Sequence[Span]) -> None:
        if not self.weighted and _has_weights(spans):
            logging.getLogger("sdrt").warning("weights such as (words:1.3) have no effect on this model")

    def _states(self, tokens: Tokens, depths: Sequence[int], length: int) -> Array:
        count = len(tokens.ids)
        if count > length:
            padding = [self.pad] * (-count % BUCKET)
            return self.weighted_states(tokens, padding, None, *depths)[:, :count]
        mask = np.where(np.arange(length) < count, 0, -np.inf)
        return self.weighted_states(tokens, [self.pad] * (length - count), mask, *depths)


def _has_weights(spans: Sequence[Span]) -> bool:
    """Whether any were read, or were left as text."""
    if any(span.weight != 1 for span in spans):
        return True
    return any(has_explicit_weight(span.text) for span in spans if isinstance(span.text, str))
