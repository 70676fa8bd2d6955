"""What T5 and the language models share: a vocabulary of subwords, whose vectors are looked up on the host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.encoders.base import Encoder
from sdrt.errors import SettingError
from sdrt.graph.weight import gathered
from sdrt.nets.decoder import Decoder
from sdrt.nets.running import Compile
from sdrt.nets.t5 import T5
from sdrt.sampling.noise import Array
from sdrt.text.emphasis import Span
from sdrt.text.subwords import SubwordTokenizer, Tokens
from sdrt.weights import hub
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.parts import Component
from sdrt.weights.vocabularies import embedded_vocabulary, header_of

BUCKET = 64  # an input of no fixed length is padded to a multiple of this, so that prompts share plans
MAX_TOKENS = 2048
_MAX_QWEN3_5_TOKENS = 4096


def key_mask(count: int, length: int) -> Array:
    """Make the mask under which attention sees only the first `count` of so many tokens."""
    return np.where(np.arange(length) < count, 0, -np.inf).astype(np.float32)


class SubwordEncoder(Encoder):
    def __init__(
        self,
        name: str,
        kind: str,
        network: T5 | Decoder,
        vocabulary: Mapping[str, Any],
        compile: Compile,
        function: Callable[..., Any] | None = None,
    ) -> None:
        """It runs the network, or else this `function` of it."""
        run = compile("te", network, function or network, wide=True, label=name)
        super().__init__(name, network.embed_tokens.weight.shape[1], run)
        self.kind = kind
        self.network = network
        self.tokenizer = SubwordTokenizer(vocabulary, kind)
        self.check_vocabulary(self.tokenizer.size, network.config.vocab_size)

    def tokens(self, spans: Sequence[Span]) -> Tokens:
        """Tokenise a prompt, with the special tokens around it."""
        raise NotImplementedError

    def check(self, spans: Sequence[Span], settings: Settings) -> None:
        count = len(self.tokens(spans).ids)
        limit = _MAX_QWEN3_5_TOKENS if self.kind == "qwen3_5" else MAX_TOKENS
        if count > limit:
            raise SettingError(f"the prompt has {count:,} tokens, and this model reads up to {limit:,}. Shorten it.")

    def weighted_states(self, tokens: Tokens, padding: Sequence[int], *arguments: Any) -> Array:
        """Run the network, with these further `arguments`, and scale its states (1, tokens, width) by their weights."""
        if self.run.rehearsing:
            count = len(tokens.ids) + len(padding)
            return np.asarray(self.run(np.broadcast_to(np.float32(0), (count, self.width)), *arguments))[None]
        vectors = gathered(self.network.embed_tokens.weight, [*tokens.ids, *padding])
        for position, vector in tokens.learned.items():
            vectors[position] = vector
        states = np.asarray(self.run(vectors, *arguments))
        self.check_finite(states)
        states[: len(tokens.weights)] *= np.array(tokens.weights, np.float32)[:, None]
        return states[None]


@dataclass(frozen=True, kw_only=True)
class SubwordVocabulary(Component):
    """That of --tokenizer, or else the one in its encoder's file, or the model's own, or else one from the hub."""

    repository: str
    file: str = "tokenizer.json"
    only_with: str = ""  # a key that --tokenizer's must have, where a model has two kinds

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        encoder = checkpoint.part(name.replace("tokenizer", "text_encoder"))
        given = checkpoint.replacements.get("tokenizer", Part()).config
        if given and (not self.only_with or self.only_with in given):
            return Part(given)
        return Part(embedded_vocabulary(header_of(encoder)) or checkpoint.part(name).config)

    def fetch(self) -> dict[str, Any]:
        return hub.read_tokenizer(self.repository, self.file)
