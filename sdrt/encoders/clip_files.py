"""Finding CLIP's text encoder and its vocabulary in a model's files."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sdrt.nets.clip import Clip, ClipConfig
from sdrt.text.clip_tokenizer import END, standard_vocabulary
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.known_keys import fields_of
from sdrt.weights.names import Tensors, clip_names, count
from sdrt.weights.parts import HEAD_SIZE, Component, completed
from sdrt.weights.vetting import Keys

UNUSED = r".*position_ids|logit_scale|vis(ion_model|ual\w*)\..*"
KEYS = Keys(
    obeyed=fields_of(ClipConfig),
    harmless=f"{known_keys.TRANSFORMERS_HARMLESS} is_decoder logit_scale_init_value",
    only={**known_keys.TRANSFORMERS_ONLY, "is_causal": (True,)},
    library=known_keys.TRANSFORMERS,
)


@dataclass(frozen=True, kw_only=True)
class ClipComponent(Component):
    """By default, CLIP-L as Stable Diffusion 1 and FLUX.1 use it."""

    flag: str = "clip_l"
    keys: Keys | None = field(default_factory=lambda: KEYS)
    unused: str = rf"{UNUSED}|text_projection\..*"
    open_clip: bool = False  # without a configuration, its activation is GELU and not quick GELU
    normed: bool = True  # its states pass through the final norm
    projected: bool = False  # its pooled vector is projected
    drops_last_layer: bool = False  # the model never runs that layer, and diffusers' files lack it

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        given = _text_tower(checkpoint.part(name))
        clip = completed(given, clip_names, lambda tensors: clip_config(tensors, self.open_clip))
        layers = clip.config.get("num_hidden_layers", count(clip.tensors, "encoder.layers"))

        config = dict(clip.config)
        if self.drops_last_layer:
            has_last_layer = "ln_final.weight" in given.tensors or layers == 24
            if has_last_layer:
                layers -= 1
                config["num_hidden_layers"] = layers
            config["pruned_layers"] = 1
        elif not self.normed and (config.get("hidden_size"), layers) == (768, 11):  # some SDXL files, of CLIP-L's 12
            config["pruned_layers"] = 1
        return Part(config, _first_layers(clip.tensors, layers))

    def build(self, config: Mapping[str, Any]) -> Clip:
        return Clip(config, normed=self.normed, projected=self.projected)

    def aliases(self, network: Any, paths: Collection[str]) -> dict[str, list[str]]:
        return {f"text_model.{path}": [path] for path in paths}


@dataclass(frozen=True, kw_only=True)
class ClipVocabulary(Component):
    """The model's own, or else the one that sdrt bundles."""

    pad_token: str = END  # unless the model's own says
    replaceable: bool = True  # by --tokenizer

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        own = checkpoint.part(name).config or standard_vocabulary()
        given = checkpoint.replacements.get("tokenizer") if self.replaceable else None
        vocabulary = given.config if given else own
        return Part(vocabulary | {"pad_token": own.get("pad_token", self.pad_token)})


def _text_tower(part: Part) -> Part:
    """Take the text encoder's configuration out of that of a whole CLIP, which also has a vision tower."""
    if "text_config" not in part.config:
        return part
    config = dict(part.config["text_config"])
    if "projection_dim" in part.config:
        config["projection_dim"] = part.config["projection_dim"]
    return replace(part, config=config)


def _first_layers(tensors: Tensors, layers: int) -> Tensors:
    """Leave out the layers after the first so many."""
    spare = tuple(f"encoder.layers.{i}." for i in range(max(layers, 0), count(tensors, "encoder.layers")))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(spare)}


def clip_config(tensors: Tensors, open_clip: bool = False) -> dict[str, Any]:
    """Infer CLIP's configuration from its tensors. Empty if they are not CLIP's."""
    if "embeddings.token_embedding.weight" not in tensors:
        return {}
    vocabulary_size, width = tensors["embeddings.token_embedding.weight"].shape
    projection = tensors.get("text_projection.weight")
    return {
        "vocab_size": vocabulary_size,
        "max_position_embeddings": len(tensors["embeddings.position_embedding.weight"]),
        "hidden_size": width,
        "intermediate_size": len(tensors["encoder.layers.0.mlp.fc1.weight"]),
        "num_hidden_layers": count(tensors, "encoder.layers"),
        "num_attention_heads": max(width // HEAD_SIZE, 1),
        "hidden_act": "gelu" if open_clip else "quick_gelu",
        "projection_dim": width if projection is None else len(projection),
    }
