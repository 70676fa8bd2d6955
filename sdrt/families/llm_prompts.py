"""Encoding a weighted prompt with T5 or a causal language model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sdrt.families.encoder_checks import check_states, check_vocabulary
from sdrt.families.running import Compile
from sdrt.graph.weight import gathered
from sdrt.nets.decoder import Decoder
from sdrt.nets.t5 import T5
from sdrt.sampling.noise import Array
from sdrt.text.subwords import SubwordTokenizer

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_BUCKET = 64  # a causal model's input is padded to a multiple of this, so that prompts share plans


class _Encoder:
    def __init__(
        self, flag: str, kind: str, network: T5 | Decoder, vocabulary: Mapping[str, Any], compile: Compile
    ) -> None:
        self.tokenizer, self._flag, self._network = SubwordTokenizer(vocabulary, kind), flag, network
        check_vocabulary(flag, self.tokenizer.size, network.config.vocab_size)
        self._run = compile("te", network, network, wide=True, label=flag)

    def _states(self, ids: Sequence[int], weights: Sequence[float], *arguments: Any) -> Array:
        states = np.asarray(self._run(gathered(self._network.embed_tokens.weight, ids), *arguments))
        check_states(self._flag, states)
        states[: len(weights)] *= np.array(weights, np.float32)[:, None]
        return states


class T5Encoder(_Encoder):
    def __init__(self, network: T5, vocabulary: Mapping[str, Any], compile: Compile) -> None:
        super().__init__("t5xxl", "t5", network, vocabulary, compile)
        self._end, self._pad = self.tokenizer.id_of("</s>"), self.tokenizer.id_of("<pad>")

    def __call__(self, prompt: str, length: int) -> Array:
        """Padding is attended to like any token."""
        ids, weights = self.tokenizer.encode(prompt, "{}", length - 1)
        return self._states([*ids, self._end, *[self._pad] * length][:length], weights)


class LlmEncoder(_Encoder):
    def __init__(self, network: Decoder, vocabulary: Mapping[str, Any], compile: Compile) -> None:
        super().__init__("llm", network.config.kind, network, vocabulary, compile)
        self._pad, _ = map(self.tokenizer.id_of, ["<|endoftext|>", "<|im_start|>"])

    def __call__(self, ids: Sequence[int], weights: Sequence[float], depths: Sequence[int], length: int = 0) -> Array:
        """With a `length`, the states of the padding are kept. It sees the prompt, and not itself."""
        padded = [*ids, *[self._pad] * (length - len(ids) if length else -len(ids) % _BUCKET)]
        mask = np.where(np.arange(length) < len(ids), 0, -np.inf) if length else None
        return self._states(padded, weights, mask, *depths)[: length or len(ids)]
