"""Encoding a prompt for Anima: Qwen3 reads it, and the transformer's adapter gives a state for each of T5's tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sdrt.encoders.llm import LlmEncoder
from sdrt.encoders.subword import BUCKET, key_mask
from sdrt.encoders.t5 import t5_tokens
from sdrt.graph.weight import gathered
from sdrt.nets.anima import Anima
from sdrt.nets.decoder import Decoder
from sdrt.nets.running import Compile
from sdrt.sampling.noise import Array
from sdrt.text.emphasis import Span
from sdrt.text.subwords import SubwordTokenizer, Tokens

_PADDED_TOKENS = 512


class AnimaEncoder(LlmEncoder):
    def __init__(
        self,
        network: Decoder,
        vocabulary: Mapping[str, Any],
        transformer: Anima,
        t5_vocabulary: Mapping[str, Any],
        compile: Compile,
    ) -> None:
        super().__init__(network, vocabulary, compile, "{}")
        self._t5_tokenizer = SubwordTokenizer(t5_vocabulary, "t5")
        self.check_vocabulary(self._t5_tokenizer.size, transformer.config.vocab_size)
        self._t5_table = transformer.adapter.embed
        self._adapt = compile("diffusion", transformer, transformer.adapter, wide=True, label="denoiser's adapter")

    def tokens(self, spans: Sequence[Span]) -> Tokens:
        """Weights scale the adapter's states, and not these."""
        ids, weights, learned = super().tokens(spans)
        return Tokens(ids, [1] * len(weights), learned)

    def adapted(self, spans: Sequence[Span]) -> Array:
        """Return the adapter's states, padded with zeros."""
        return self.cached(spans, "adapted", lambda: self._adapted(spans))

    def _adapted(self, spans: Sequence[Span]) -> Array:
        if self.tokens(spans).ids:
            [states] = self.encode(spans, [self.network.config.layers])
        else:
            states = np.zeros((1, self.width), np.float32)
        ids, weights, _ = t5_tokens(self._t5_tokenizer, spans, "adapter")
        vectors = gathered(self._t5_table.weight, ids)

        longest = max(len(vectors), len(states))
        length = longest + -longest % BUCKET
        padded = [_padded(each, length) for each in (vectors, states)]
        masks = [key_mask(len(each), length) for each in (vectors, states)]
        adapted = np.asarray(self._adapt(*padded, *masks))[: len(ids)] * np.array(weights, np.float32)[:, None]
        return _padded(adapted, max(len(ids), _PADDED_TOKENS))[None]


def _padded(rows: Array, length: int) -> Array:
    return np.pad(rows, [(0, length - len(rows)), (0, 0)])
