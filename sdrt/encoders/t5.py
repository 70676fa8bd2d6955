"""T5's encoder: finding it in transformers' files and llama.cpp's, and encoding a weighted prompt with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sdrt.encoders.subword import BUCKET, SubwordEncoder, SubwordVocabulary, key_mask
from sdrt.errors import ModelError
from sdrt.nets.running import Compile
from sdrt.nets.t5 import T5, T5Config
from sdrt.sampling.noise import Array
from sdrt.text.emphasis import Span
from sdrt.text.subwords import SubwordTokenizer, Tokens
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.known_keys import OFF, fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import count
from sdrt.weights.parts import Component
from sdrt.weights.vetting import Keys

T5_VOCABULARY = SubwordVocabulary(repository="google/flan-t5-small")  # every T5 has the same
LAYOUTS = Layouts(
    dict.fromkeys(["shared", "encoder.embed_tokens", "token_embd"], "embed_tokens"),
    dict.fromkeys(["encoder.final_layer_norm", "enc.output_norm"], "norm"),
    # transformers'
    {"encoder.block.0.layer.0.SelfAttention.relative_attention_bias": "position_bias"},
    within("encoder.block.#.layer.0.", "layers.#.", {"layer_norm": "norm1"}),
    within("encoder.block.#.layer.0.SelfAttention.", "layers.#.", {"q": "q", "k": "k", "v": "v", "o": "out"}),
    within("encoder.block.#.layer.1.", "layers.#.", {"layer_norm": "norm2"}),
    within("encoder.block.#.layer.1.DenseReluDense.", "layers.#.mlp.", {"wi_0": "gate", "wi_1": "up", "wo": "down"}),
    # llama.cpp's
    {"enc.blk.0.attn_rel_b": "position_bias"},
    within("enc.blk.#.attn_", "layers.#.", {"q": "q", "k": "k", "v": "v", "o": "out", "norm": "norm1"}),
    within("enc.blk.#.ffn_", "layers.#.", {"gate": "mlp.gate", "up": "mlp.up", "down": "mlp.down", "norm": "norm2"}),
)
KEYS = Keys(
    obeyed=fields_of(T5Config),
    harmless=f"{known_keys.TRANSFORMERS_HARMLESS} num_decoder_layers scale_decoder_outputs n_positions",
    only={
        **known_keys.TRANSFORMERS_ONLY,
        "feed_forward_proj": ("gated-gelu",),
        "dense_act_fn": ("gelu_new", "gelu_pytorch_tanh"),
        "is_gated_act": (True,),
        "is_decoder": OFF,
    },
    counted={"num_layers": "num_layers"},
    library=known_keys.TRANSFORMERS,
)


class T5Encoder(SubwordEncoder):
    tokenizer_kind = "t5"

    def __init__(self, network: T5, vocabulary: Mapping[str, Any], compile: Compile) -> None:
        super().__init__("t5xxl", self.tokenizer_kind, network, vocabulary, compile)
        self._pad = self.tokenizer.id_of("<pad>")

    def tokens(self, spans: Sequence[Span]) -> Tokens:
        return t5_tokens(self.tokenizer, spans, self.name)

    def encode(self, spans: Sequence[Span], length: int) -> Array:
        """Return the states. A prompt shorter than `length` is padded, and the padding is attended to like a token."""
        tokens = self.tokens(spans)
        padding = [self._pad] * (length - len(tokens.ids))
        return self.cached(spans, length, lambda: self.weighted_states(tokens, padding))

    def encode_masked(self, spans: Sequence[Span], padding: int) -> Array:
        """Return the states, and those of so many tokens of `padding`, which no token attends to."""
        tokens = self.tokens(spans)
        count = len(tokens.ids)
        length = count + padding + -(count + padding) % BUCKET

        def encode() -> Array:
            states = self.weighted_states(tokens, [self._pad] * (length - count), key_mask(count, length))
            return states[:, : count + padding]

        return self.cached(spans, ("masked", padding), encode)


def t5_tokens(tokenizer: SubwordTokenizer, spans: Sequence[Span], encoder: str) -> Tokens:
    ids, weights, learned = tokenizer.encode(spans, "{}", encoder)
    return Tokens([*ids, tokenizer.id_of("</s>")], [*weights, 1], learned)


@dataclass(frozen=True, kw_only=True)
class T5Component(Component):
    flag: str = "t5xxl"
    prefixes: Sequence[str] = ("text_encoders.t5xxl.transformer.",)
    keys: Keys | None = field(default_factory=lambda: KEYS)
    unused: str = r"(decoder|dec|lm_head|output)\..*|spiece_model"
    optional: bool = False

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        part = t5_part(checkpoint.part(name))
        if self.optional and part.tensors and not part.config:
            raise ModelError("its T5 is some other network; check --t5xxl")
        return part

    def build(self, config: Mapping[str, Any]) -> T5 | None:
        return T5(config) if config or not self.optional else None

    def aliases(self, network: Any, paths: Collection[str]) -> dict[str, list[str]]:
        return LAYOUTS.aliases(paths)


def t5_part(part: Part, layouts: Layouts = LAYOUTS) -> Part:
    """Bring a part into our names, and size it. Its configuration is empty if it is not a T5."""
    tensors = layouts.renamed(part.tensors)
    if not {"embed_tokens.weight", "position_bias.weight", "layers.0.mlp.up.weight"} <= tensors.keys():
        return Part({}, tensors)
    vocabulary_size, width = tensors["embed_tokens.weight"].shape
    buckets, heads = tensors["position_bias.weight"].shape
    sizes = {
        "vocab_size": vocabulary_size,
        "d_model": width,
        "d_ff": len(tensors["layers.0.mlp.up.weight"]),
        "d_kv": len(tensors["layers.0.q.weight"]) // heads,
        "num_heads": heads,
        "num_layers": count(tensors, "layers"),
        "relative_attention_num_buckets": buckets,
    }
    return Part(part.config | sizes, tensors)
