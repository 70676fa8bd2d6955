"""T5's encoder: finding it in transformers' files and llama.cpp's, and encoding a weighted prompt with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sdrt.encoders.subword import SubwordEncoder, SubwordVocabulary
from sdrt.nets.running import Compile
from sdrt.nets.t5 import T5, T5Config
from sdrt.sampling.noise import Array
from sdrt.text.emphasis import Span
from sdrt.text.subwords import Tokens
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
    def __init__(self, network: T5, vocabulary: Mapping[str, Any], compile: Compile) -> None:
        super().__init__("t5xxl", "t5", network, vocabulary, compile)
        self._end = self.tokenizer.id_of("</s>")
        self._pad = self.tokenizer.id_of("<pad>")

    def tokens(self, spans: Sequence[Span]) -> Tokens:
        ids, weights, learned = self.tokenizer.encode(spans, "{}", self.name)
        return Tokens([*ids, self._end], [*weights, 1], learned)

    def encode(self, spans: Sequence[Span], length: int) -> Array:
        """Return the states. A prompt shorter than `length` is padded, and the padding is attended to like a token."""
        tokens = self.tokens(spans)
        padding = [self._pad] * (length - len(tokens.ids))
        return self.cached(spans, length, lambda: self.weighted_states(tokens, padding))


@dataclass(frozen=True, kw_only=True)
class T5Component(Component):
    flag: str = "t5xxl"
    prefixes: Sequence[str] = ("text_encoders.t5xxl.transformer.",)
    keys: Keys | None = field(default_factory=lambda: KEYS)
    unused: str = r"(decoder|dec|lm_head|output)\..*|spiece_model"

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        return t5_part(checkpoint.part(name))

    def build(self, config: Mapping[str, Any]) -> T5:
        return T5(config)

    def aliases(self, network: Any, paths: Collection[str]) -> dict[str, list[str]]:
        return LAYOUTS.aliases(paths)


def t5_part(part: Part) -> Part:
    """Bring a part into our names, and size it. Its configuration is empty if it is not a T5."""
    tensors = LAYOUTS.renamed(part.tensors)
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
