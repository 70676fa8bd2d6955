"""Encoding a weighted prompt with T5 or a causal language model."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.encoders.checks import check_states, check_vocabulary
from sdrt.errors import SettingError
from sdrt.graph.weight import gathered
from sdrt.nets.decoder import Decoder
from sdrt.nets.running import Compile
from sdrt.nets.t5 import T5
from sdrt.sampling.noise import Array
from sdrt.text.emphasis import Span, has_explicit_weight
from sdrt.text.subwords import SubwordTokenizer, Tokens

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_BUCKET = 64  # a causal model's input is padded to a multiple of this, so that prompts share plans
_MAX_TOKENS = {"t5": 2048, "qwen3": 2048, "qwen3_5": 4096}


class _Encoder:
    weighted = True

    def __init__(
        self,
        name: str,
        kind: str,
        template: str,
        network: T5 | Decoder,
        vocabulary: Mapping[str, Any],
        compile: Compile,
    ) -> None:
        self.name = name
        self.width = network.embed_tokens.weight.shape[1]
        self._kind = kind
        self._template = template
        self._network = network
        self._tokenizer = SubwordTokenizer(vocabulary, kind)
        check_vocabulary(name, self._tokenizer.size, network.config.vocab_size)
        self._run = compile("te", network, network, wide=True, label=name)

    def tokens(self, spans: Sequence[Span]) -> Tokens:
        return self._tokenizer.encode(spans, self._template, self.name, strip=self._kind == "qwen3_5")

    def check(self, spans: Sequence[Span], settings: Settings) -> None:
        if (count := len(self.tokens(spans).ids)) > (limit := _MAX_TOKENS[self._kind]):
            raise SettingError(f"the prompt has {count:,} tokens, and this model reads up to {limit:,}. Shorten it.")

    def _states(self, tokens: Tokens, padding: Sequence[int], *arguments: Any) -> Array:
        vectors = gathered(self._network.embed_tokens.weight, [*tokens.ids, *padding])
        for position, vector in tokens.learned.items():
            vectors[position] = vector
        states = np.asarray(self._run(vectors, *arguments))
        check_states(self.name, states)
        states[: len(tokens.weights)] *= np.array(tokens.weights, np.float32)[:, None]
        return states


class T5Encoder(_Encoder):
    def __init__(self, network: T5, vocabulary: Mapping[str, Any], compile: Compile) -> None:
        super().__init__("t5xxl", "t5", "{}", network, vocabulary, compile)
        self._end = self._tokenizer.id_of("</s>")
        self._pad = self._tokenizer.id_of("<pad>")

    def tokens(self, spans: Sequence[Span]) -> Tokens:
        ids, weights, learned = super().tokens(spans)
        return Tokens([*ids, self._end], [*weights, 1], learned)

    def __call__(self, spans: Sequence[Span], length: int) -> Array:
        """A prompt shorter than `length` is padded to it, and the padding is attended to like any token."""
        tokens = self.tokens(spans)
        return self._states(tokens, [self._pad] * (length - len(tokens.ids)))


class LlmEncoder(_Encoder):
    def __init__(
        self, network: Decoder, vocabulary: Mapping[str, Any], compile: Compile, template: str, weighted: bool = True
    ) -> None:
        """The prompt takes the place of {} in `template`. It is not `weighted` if its denoiser norms each state."""
        super().__init__("llm", network.config.kind, template, network, vocabulary, compile)
        self.weighted = weighted
        self._pad = self._tokenizer.id_of("<|endoftext|>")
        self._tokenizer.id_of("<|im_start|>")  # which a tokenizer that is not for chat lacks

    def __call__(self, spans: Sequence[Span], depths: Sequence[int], length: int = 0) -> Array:
        """A prompt shorter than `length` is padded to it. The padding sees the prompt, and not itself."""
        if not self.weighted and _has_weights(spans):
            logging.getLogger("sdrt").warning("weights such as (words:1.3) have no effect on this model")
        tokens = self.tokens(spans)
        count = len(tokens.ids)
        if count > length:
            return self._states(tokens, [self._pad] * (-count % _BUCKET), None, *depths)[:count]
        mask = np.where(np.arange(length) < count, 0, -np.inf)
        return self._states(tokens, [self._pad] * (length - count), mask, *depths)


def _has_weights(spans: Sequence[Span]) -> bool:
    """Whether any were read, or were left as text."""
    return any(span.weight != 1 for span in spans) or any(
        has_explicit_weight(span.text) for span in spans if isinstance(span.text, str)
    )
