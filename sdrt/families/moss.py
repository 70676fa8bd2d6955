"""MOSS-Image, Base and SFT."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.llm import CHAT, LlmEncoder
from sdrt.encoders.llm_files import LlmComponent
from sdrt.encoders.subword import SubwordVocabulary
from sdrt.families.base import Family, register_family
from sdrt.nets.moss import Moss, MossConfig
from sdrt.nets.running import Compile
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.scheduler_keys import FLOW_SCHEDULER
from sdrt.sampling.shifts import constant_shift
from sdrt.text.emphasis import Span
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.known_keys import OFF, fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count
from sdrt.weights.parts import Component
from sdrt.weights.vetting import Keys

TEMPLATE = CHAT + "<think>\n"
_SKIPPED_BLOCK = 22  # for the negative prompt

_ENDS = {
    "video_embedder": "image_in",
    "time_embedding.0": "time_in.linear_1",
    "time_embedding.2": "time_in.linear_2",
    "shared_block_modulation": "modulation",
    "text_embedder.proj": "text_in",
    "video_head_modulation": "final_modulation",
    "final_norm_video": "final_norm",
    "final_linear_video": "image_out",
}
_NORMS = {"norm1": "norm1", "norm2": "norm2", "q_norm": "attn.q_norm", "k_norm": "attn.k_norm"}
_PRODUCTS = {
    **within("", "attn.", {"qkv": "q k v", "q": "q", "k": "k", "v": "v", "o": "out", "proj": "out"}),
    **within("ffn_", "mlp.", {"up_gate": "up gate", "up": "up", "gate": "gate", "down": "down"}),
}
_LAYOUTS = Layouts(
    _ENDS,
    within("text_embedder.blocks.#.", "text_layers.#.", _NORMS | _PRODUCTS),
    within("layers.#.", "layers.#.", _NORMS),
    within("layers.#.proj.", "layers.#.", _PRODUCTS),
)
KEYS = Keys(  # its class is its makers' own, so diffusers' version says nothing of its keys
    obeyed=f"{fields_of(MossConfig)} dim ffn_dim freq_dim latent_channels num_heads text_dim",
    only={"rope_base": (10000,)},
    counted={"num_layers": "layers"},
)
_SCHEDULER_KEYS = replace(FLOW_SCHEDULER, only={**FLOW_SCHEDULER.only, "use_dynamic_shifting": OFF})


def _sizes(tensors: Tensors) -> dict[str, Any]:
    return {
        "width": len(tensors["image_in.weight"]),
        "inner": len(tensors["layers.0.mlp.up.weight"]),
        "head_size": len(tensors["layers.0.attn.q_norm.weight"]),
        "layers": count(tensors, "layers"),
        "text_layers": count(tensors, "text_layers"),
        "text_width": tensors["text_in.weight"].shape[1],
        "channels": len(tensors["image_out.weight"]),
        "frequencies": tensors["time_in.linear_1.weight"].shape[1],
    }


@register_family
class MossImage(Family):
    name = "moss-image"
    components: ClassVar = {
        "transformer": flow.TransformerComponent(
            network=Moss,
            layouts=_LAYOUTS,
            signatures=[{"shared_block_modulation", "layers.0.proj.ffn_up_gate"}, {"modulation", "final_modulation"}],
            sizes=_sizes,
            keys=KEYS,
            unused=r"rope\.bands",
        ),
        "vae": flow.FLUX2_VAE,
        "text_encoder": LlmComponent(normed=True),
        "tokenizer": SubwordVocabulary(repository="OpenMOSS-Team/MOSS-Image-Base", file="tokenizer/tokenizer.json"),
        "scheduler": Component(keys=_SCHEDULER_KEYS),
    }

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return flow.recognise(checkpoint, cls.components)

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        self.llm = LlmEncoder(self.networks["text_encoder"], self.configs["tokenizer"], compile, TEMPLATE)
        self.encoders = [self.llm]
        self.prompt_widths = [self.llm.width]
        self.size_multiple = self.codec.reduction * self.transformer.patch
        self.defaults = flow.DEFAULTS | {"steps": 50, "cfg_scale": 3, "scheduler": "moss"}
        self.stated_defaults = flow.stated_defaults(self.configs["scheduler"])

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        return flow.llm_mismatches(self.networks, present, "qwen3_5", depths=1)

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip", "guidance"}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        return PromptEmbeds(self.llm.encode(spans, [self.networks["text_encoder"].config.layers]))

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        branches = [self.transformer.branch(prompt) for prompt in embeddings]
        if len(branches) > 1:
            branches[1] += (_SKIPPED_BLOCK,)
        shift = settings.flow_shift or constant_shift(self.configs["scheduler"]) or 5
        return self.transformer.denoiser(branches, shift)
