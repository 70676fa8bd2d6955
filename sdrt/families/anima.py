"""Anima."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from sdrt.codecs.qwen_vae import QwenVaeComponent
from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow
from sdrt.encoders.anima import AnimaEncoder
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.llm_files import QWEN3_VOCABULARY, LlmComponent
from sdrt.encoders.t5 import T5_VOCABULARY
from sdrt.families.base import Family, register_family
from sdrt.nets.anima import Anima, AnimaConfig
from sdrt.nets.running import Compile
from sdrt.sampling.denoiser import Denoiser
from sdrt.text.emphasis import Span
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.known_keys import OFF, UNSET, fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count
from sdrt.weights.parts import DENOISER_PREFIXES, Component
from sdrt.weights.vetting import Keys

_ADAPTER = "text_conditioner"  # a part of its own in diffusers' folders
_KEYS = Keys(
    obeyed=f"{fields_of(AnimaConfig)} in_channels out_channels num_attention_heads mlp_ratio text_embed_dim",
    harmless="max_size crossattn_proj_in_channels encoder_hidden_states_channels controlnet_block_every_n "
    "img_context_num_tokens img_context_dim_out",
    only={
        "patch_size": ([1, 2, 2],),
        "concat_padding_mask": (True,),
        "use_crossattn_projection": OFF,
        **dict.fromkeys(["extra_pos_embed_type", "img_context_dim_in"], UNSET),
    },
    counted={"num_layers": "layers", "attention_head_dim": "head_size", "adaln_lora_dim": "rank"},
    library=known_keys.DIFFUSERS,
)
_ADAPTER_KEYS = Keys(
    obeyed="source_dim target_dim model_dim num_layers num_attention_heads mlp_ratio target_vocab_size",
    only={"use_self_attention": (True,), "use_layer_norm": OFF, "min_sequence_length": (512,)},
    library=known_keys.DIFFUSERS,
)

_ATTENTION = {"q_proj": "q", "k_proj": "k", "v_proj": "v", "o_proj": "out", "output_proj": "out"}
_ATTENTION |= {"q_norm": "q_norm", "k_norm": "k_norm"}
_ATTENTIONS = within("self_attn.", "attn.", _ATTENTION) | within("cross_attn.", "cross.", _ATTENTION)
_ADAPTER_BLOCK = {"norm_self_attn": "norm1", "norm_cross_attn": "norm2", "norm_mlp": "norm3", **_ATTENTIONS}
_ADAPTER_LAYERS = {
    **{name: name for name in ("embed", "out_proj", "norm")},
    **within("blocks.#.", "blocks.#.", _ADAPTER_BLOCK | {"mlp.0": "mlp.up", "mlp.2": "mlp.down"}),
}
_NUMBERED = {"1": "linear_1", "2": "linear_2"}
_LINEARS = {"linear_1": "linear_1", "linear_2": "linear_2"}
_LAYOUTS = Layouts(
    # The makers'
    {"x_embedder.proj.1": "img_in", "t_embedding_norm": "time_norm", "final_layer.linear": "img_out"},
    within("t_embedder.1.", "time_in.", _LINEARS),
    within("final_layer.adaln_modulation.", "final_mod.", _NUMBERED),
    within("blocks.#.", "blocks.#.", _ATTENTIONS | {"mlp.layer1": "mlp.up", "mlp.layer2": "mlp.down"}),
    within("blocks.#.adaln_modulation_self_attn.", "blocks.#.attn_mod.", _NUMBERED),
    within("blocks.#.adaln_modulation_cross_attn.", "blocks.#.cross_mod.", _NUMBERED),
    within("blocks.#.adaln_modulation_mlp.", "blocks.#.mlp_mod.", _NUMBERED),
    within("llm_adapter.", "adapter.", _ADAPTER_LAYERS),
    # diffusers'
    {"patch_embed.proj": "img_in", "time_embed.norm": "time_norm", "proj_out": "img_out"},
    within("time_embed.t_embedder.", "time_in.", _LINEARS),
    within("norm_out.", "final_mod.", _LINEARS),
    within("transformer_blocks.#.attn1.", "blocks.#.attn.", flow.DIFFUSERS_ATTENTION),
    within("transformer_blocks.#.attn2.", "blocks.#.cross.", flow.DIFFUSERS_ATTENTION),
    within("transformer_blocks.#.ff.net.", "blocks.#.mlp.", {"0.proj": "up", "2": "down"}),
    within("transformer_blocks.#.norm1.", "blocks.#.attn_mod.", _LINEARS),
    within("transformer_blocks.#.norm2.", "blocks.#.cross_mod.", _LINEARS),
    within("transformer_blocks.#.norm3.", "blocks.#.mlp_mod.", _LINEARS),
    within(f"{_ADAPTER}.", "adapter.", _ADAPTER_LAYERS),
)


def _sizes(tensors: Tensors) -> dict[str, Any]:
    inner, width = tensors["blocks.0.mlp.up.weight"].shape
    vocabulary_size, text_width = tensors["adapter.embed.weight"].shape
    return {
        "width": width,
        "inner": inner,
        "head_size": len(tensors["blocks.0.attn.q_norm.weight"]),
        "layers": count(tensors, "blocks"),
        "rank": len(tensors["final_mod.linear_1.weight"]),
        "channels": len(tensors["img_out.weight"]),
        "text_width": text_width,
        "vocab_size": vocabulary_size,
        "llm_width": tensors["adapter.blocks.0.cross.k.weight"].shape[1],
        "adapter_inner": len(tensors["adapter.blocks.0.mlp.up.weight"]),
        "adapter_head_size": len(tensors["adapter.blocks.0.attn.q_norm.weight"]),
        "adapter_layers": count(tensors, "adapter.blocks"),
    }


@register_family
class AnimaFamily(Family):
    name = "anima"
    components: ClassVar = {
        "transformer": flow.TransformerComponent(
            prefixes=(*DENOISER_PREFIXES, "net."),
            network=Anima,
            layouts=_LAYOUTS,
            signatures=[{f"{adapter}.embed"} for adapter in ("llm_adapter", _ADAPTER, "adapter")],
            sizes=_sizes,
            keys=_KEYS,
            unused=r"pos_embedder\..*|accum_.*|.*\._extra_state",
        ),
        _ADAPTER: Component(keys=_ADAPTER_KEYS),
        "vae": QwenVaeComponent(),
        "text_encoder": LlmComponent(normed=True),
        "tokenizer": replace(QWEN3_VOCABULARY, only_with="merges"),
        "t5_tokenizer": replace(T5_VOCABULARY, only_with="pieces"),
        "scheduler": flow.SCHEDULER,
    }

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        parts = dict(checkpoint.parts)
        if _ADAPTER in parts:
            transformer = checkpoint.part("transformer")
            adapter = {f"{_ADAPTER}.{name}": weight for name, weight in parts.pop(_ADAPTER).tensors.items()}
            parts["transformer"] = Part(transformer.config, transformer.tensors | adapter)
        return flow.recognise(replace(checkpoint, parts=parts), cls.components)

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        network = self.networks["transformer"]
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(network, compile)
        self.llm = AnimaEncoder(
            self.networks["text_encoder"], self.configs["tokenizer"], network, self.configs["t5_tokenizer"], compile
        )
        self.encoders = [self.llm]
        self.prompt_widths = [network.config.text_width]
        self.size_multiple = self.codec.reduction * network.patch
        self.defaults = flow.DEFAULTS | {"steps": 30, "cfg_scale": 4}
        self.stated_defaults = flow.stated_defaults(self.configs["scheduler"])

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        config = self.networks["transformer"].config
        yield from flow.vae_mismatches(self.networks, present)
        llm = self.networks["text_encoder"].config
        if "text_encoder" in present and (llm.kind, llm.width) != ("qwen3", config.llm_width):
            yield f"its text encoder is a {llm.kind} {llm.width} wide, and not Qwen3 0.6B; check --llm"
        if len(config.rope_scale) != 3 or not config.rope_scale[1] == config.rope_scale[2] > 0:
            yield "its rope_scale differs between rows and columns, which sdrt does not run"

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip", "guidance"}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        return PromptEmbeds(self.llm.adapted(spans))

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        shift = settings.flow_shift or flow.shift_for(settings, self.size_multiple, self.configs["scheduler"])
        return self.transformer.denoiser([self.transformer.branch(prompt) for prompt in embeddings], shift)
