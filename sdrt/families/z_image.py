"""Z-Image and Z-Image Turbo."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow
from sdrt.denoisers.z_image_control import ZImageSteering
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.llm import CHAT, LlmEncoder
from sdrt.encoders.llm_files import QWEN3_VOCABULARY, LlmComponent
from sdrt.families.base import Family, register_family
from sdrt.nets.running import Compile
from sdrt.nets.z_image import ZImage, ZImageConfig
from sdrt.sampling.defaults import Default
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.shifts import constant_shift, dynamic_shift, mu_by_size
from sdrt.text.emphasis import Span
from sdrt.weights import known_keys
from sdrt.weights.catalogue import Match, match_card, noted_match
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.known_keys import fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count
from sdrt.weights.vetting import Keys

_TURBO_SHIFT = 3
_BASE_SHIFT = 6

_ENDS = {
    **dict.fromkeys(["x_embedder", "all_x_embedder.2-1"], "image_in"),
    "cap_embedder.0": "text_norm",
    "cap_embedder.1": "text_in",
    "t_embedder.mlp.0": "time_in.linear_1",
    "t_embedder.mlp.2": "time_in.linear_2",
}
_FINAL = {"linear": "image_out", "adaLN_modulation.1": "final_scale"}
_BLOCK = {
    **within("attention.", "attn.", {"qkv": "q k v", "out": "out", "q_norm": "q_norm", "k_norm": "k_norm"}),
    **within("attention.to_", "attn.", {"q": "q", "k": "k", "v": "v", "out.0": "out"}),  # diffusers'
    **within("attention.norm_", "attn.", {"q": "q_norm", "k": "k_norm"}),
    **within("feed_forward.", "mlp.", {"w1": "gate", "w2": "down", "w3": "up"}),
    "adaLN_modulation.0": "mod",
}
_LAYOUTS = Layouts(
    _ENDS,
    *(within(prefix, "", _FINAL) for prefix in ("final_layer.", "all_final_layer.2-1.")),
    *(within(f"{name}.#.", f"{name}.#.", _BLOCK) for name in ("layers", "noise_refiner", "context_refiner")),
)
KEYS = Keys(
    obeyed=f"{fields_of(ZImageConfig)} in_channels dim n_heads n_kv_heads cap_feat_dim",
    harmless="axes_lens siglip_feat_dim",
    only={"all_patch_size": ([2],), "all_f_patch_size": ([1],), "qk_norm": (True,), "t_scale": (1000,)},
    counted={"n_layers": "layers", "n_refiner_layers": "refiner_layers"},
    library=known_keys.DIFFUSERS,
)


def _sizes(tensors: Tensors) -> dict[str, Any]:
    width, text_width = tensors["text_in.weight"].shape
    time_width, time_inner = tensors["time_in.linear_2.weight"].shape
    head_size = len(tensors["layers.0.attn.q_norm.weight"])
    return {
        "width": width,
        "text_width": text_width,
        "time_width": time_width,
        "time_inner": time_inner,
        "inner": len(tensors["layers.0.mlp.up.weight"]),
        "head_size": head_size,
        "layers": count(tensors, "layers"),
        "refiner_layers": count(tensors, "noise_refiner"),
        "channels": len(tensors["image_out.weight"]),
        "axes_dims": [head_size * share // 8 for share in (2, 3, 3)],
    }


@register_family
class ZImageFamily(Family):
    name = "z-image"
    components: ClassVar = {
        "transformer": flow.TransformerComponent(
            network=ZImage,
            layouts=_LAYOUTS,
            signatures=[{"noise_refiner.0.ffn_norm2", "cap_embedder.1"}, {"noise_refiner.0.ffn_norm2", "text_in"}],
            sizes=_sizes,
            keys=KEYS,
            unused=r"norm_final\.weight",
        ),
        "vae": flow.VAE,
        "text_encoder": LlmComponent(),
        "tokenizer": QWEN3_VOCABULARY,
        "scheduler": flow.SCHEDULER,
    }

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return flow.recognise(checkpoint, cls.components)

    @classmethod
    def likely_card(cls, checkpoint: Checkpoint) -> Match | None:
        """Turbo has the base model's shapes, but another shift."""
        if checkpoint.part("scheduler").config.get("shift") == _TURBO_SHIFT:
            return match_card("z-image-turbo", "its scheduler's shift")
        return None

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        self.steering = ZImageSteering(self.networks["transformer"], self.codec, _BLOCK)
        # Weights have no effect, since the transformer's first layer norms each token's state.
        self.llm = LlmEncoder(self.networks["text_encoder"], self.configs["tokenizer"], compile, CHAT, weighted=False)
        self.encoders = [self.llm]
        self.prompt_widths = [self.llm.width]
        self.size_multiple = self.codec.reduction * self.transformer.patch
        self.defaults = flow.DEFAULTS | {"steps": 50, "cfg_scale": 5}
        self.stated_defaults = flow.stated_defaults(self.configs["scheduler"]) | self._constant_shift()

    def _constant_shift(self) -> dict[str, Default]:
        """Choose the shift, unless it follows the picture's size."""
        config = self.configs["scheduler"]
        if config.get("use_dynamic_shifting"):
            return {}
        if stated := constant_shift(config):
            return {"shift": Default(stated, "from its scheduler")}
        match = noted_match(config)
        if match and (published := constant_shift(match.card.parts.get("scheduler", {}))):
            return {"shift": Default(published, match.source)}
        return {"shift": Default(_BASE_SHIFT, f"usual for {self.name}")}

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        return flow.llm_mismatches(self.networks, present, "qwen3", depths=1)

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip", "guidance"}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        """Read the states before the last layer."""
        return PromptEmbeds(self.llm.encode(spans, [self.networks["text_encoder"].config.layers - 1]))

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        branches = [self.transformer.branch(prompt) for prompt in embeddings]
        return self.transformer.denoiser(branches, self._shift(settings))

    def _shift(self, settings: Settings) -> float:
        if settings.flow_shift:
            return settings.flow_shift
        if "shift" in self.stated_defaults:
            return float(self.stated_defaults["shift"].value)
        config = self.configs["scheduler"]
        tokens = settings.width * settings.height // self.size_multiple**2
        return dynamic_shift(config, mu_by_size(config, tokens))
