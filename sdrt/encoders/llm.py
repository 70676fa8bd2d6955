"""Encoding a weighted prompt with a causal language model."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sdrt.encoders.subword import BUCKET, SubwordEncoder, key_mask
from sdrt.nets.decoder import Decoder
from sdrt.nets.running import Compile
from sdrt.sampling.noise import Array
from sdrt.text.emphasis import Span, has_explicit_weight
from sdrt.text.subwords import Tokens

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class LlmEncoder(SubwordEncoder):
    network: Decoder
    skipped = 0  # tokens at the start whose states the denoiser does not get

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
        pad, turn = ("<pad>", "[INST]") if self.kind == "llama" else ("<|endoftext|>", "<|im_start|>")
        self.pad = self.tokenizer.id_of(pad)
        if turn in template:
            self.tokenizer.id_of(turn)  # which a tokenizer that is not for chat lacks

    def tokens(self, spans: Sequence[Span]) -> Tokens:
        return self.tokenizer.encode(spans, self.template, self.name, strip=self.kind == "qwen3_5")

    def encode(self, spans: Sequence[Span], depths: Sequence[int], length: int = 0) -> Array:
        """Return the states after each of these numbers of layers, side by side.

        A prompt shorter than `length` is padded to it. The padding sees the prompt, and not itself.
        """
        self.warn_of_weights(spans)
        return self.cached(spans, (*depths, length), lambda: self._states(self.tokens(spans), depths, length))

    def encode_left_padded(self, spans: Sequence[Span], depths: Sequence[int], length: int) -> Array:
        """Do as `encode` does, with the padding before the prompt."""
        tokens = self.tokens(spans)
        return self.cached(spans, ("left", *depths, length), lambda: self._left_padded(tokens, depths, length))

    def warn_of_weights(self, spans: Sequence[Span]) -> None:
        if not self.weighted and _has_weights(spans):
            logging.getLogger("sdrt").warning("weights such as (words:1.3) have no effect on this model")

    def _states(self, tokens: Tokens, depths: Sequence[int], length: int) -> Array:
        count = len(tokens.ids)
        if count > length:
            padding = [self.pad] * (-count % BUCKET)
            return self.weighted_states(tokens, padding, None, *depths)[:, :count]
        return self.weighted_states(tokens, [self.pad] * (length - count), key_mask(count, length), *depths)

    def _left_padded(self, tokens: Tokens, depths: Sequence[int], length: int) -> Array:
        """The padding attends to nothing, so one token of it stands for all."""
        count = len(tokens.ids)
        learned = {position + 1: vector for position, vector in tokens.learned.items()}
        shifted = Tokens([self.pad, *tokens.ids], [1, *tokens.weights], learned)
        padding = [self.pad] * (-(count + 1) % BUCKET)
        mask = np.zeros(1 + count + len(padding), np.float32)
        mask[0] = -np.inf
        states = self.weighted_states(shifted, padding, mask, *depths)
        return np.concatenate([states[:, :1].repeat(max(length - count, 0), 1), states[:, 1 : count + 1]], 1)


def _has_weights(spans: Sequence[Span]) -> bool:
    """Whether any were read, or were left as text."""
    if any(span.weight != 1 for span in spans):
        return True
    return any(has_explicit_weight(span.text) for span in spans if isinstance(span.text, str))
