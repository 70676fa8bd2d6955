"""UMT5, Wan's text encoder: a T5 with a position bias in every layer, and a vocabulary for many languages."""

import html
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sdrt.encoders import t5
from sdrt.encoders.subword import SubwordVocabulary
from sdrt.nets.t5 import T5
from sdrt.text.emphasis import Span
from sdrt.text.subwords import Tokens
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.vetting import Keys

UMT5_VOCABULARY = SubwordVocabulary(repository="google/umt5-xxl")
_KEYS = replace(t5.KEYS, harmless=f"{t5.KEYS.harmless} scalable_attention")
_MAKERS_LAYER = {
    **{"attn.q": "q", "attn.k": "k", "attn.v": "v", "attn.o": "out", "norm1": "norm1", "norm2": "norm2"},
    **{"ffn.gate.0": "mlp.gate", "ffn.fc1": "mlp.up", "ffn.fc2": "mlp.down"},
}
_BIASES = ("encoder.block.#.layer.0.SelfAttention.relative_attention_bias", "enc.blk.#.attn_rel_b")
_LAYOUTS: Layouts = t5.LAYOUTS.extended(
    {
        **dict.fromkeys([*_BIASES, "blocks.#.pos_embedding.embedding"], "layers.#.position_bias"),
        "blocks.0.pos_embedding.embedding": "position_bias",
        "token_embedding": "embed_tokens",
        **within("blocks.#.", "layers.#.", _MAKERS_LAYER),
    }
)


class Umt5Encoder(t5.T5Encoder):
    tokenizer_kind = "umt5"

    def tokens(self, spans: Sequence[Span]) -> Tokens:
        """Tidy the text as in Wan's training, where wide punctuation and curly quotes became ASCII."""
        import ftfy

        def tidied(span: Span) -> Span:
            is_text = isinstance(span.text, str)
            return span._replace(text=html.unescape(html.unescape(ftfy.fix_text(str(span.text))))) if is_text else span

        return super().tokens([tidied(span) for span in spans])


@dataclass(frozen=True, kw_only=True)
class Umt5Component(t5.T5Component):
    prefixes: Sequence[str] = ("text_encoders.umt5xxl.transformer.",)
    keys: Keys | None = field(default_factory=lambda: _KEYS)

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        return t5.t5_part(checkpoint.part(name), _LAYOUTS)

    def build(self, config: Mapping[str, Any]) -> T5:
        return T5(config, bias_in_every_layer=True)

    def aliases(self, network: Any, paths: Collection[str]) -> dict[str, list[str]]:
        return _LAYOUTS.aliases(paths)


def umt5_part(part: Part) -> Part:
    """Bring a part into our names, and size it. Its configuration is empty if it is not a UMT5."""
    named = t5.t5_part(part, _LAYOUTS)
    return named if "layers.1.position_bias.weight" in named.tensors else Part({}, named.tensors)
