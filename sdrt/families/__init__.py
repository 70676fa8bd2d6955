"""Families of models: how to recognise one, condition it and call it."""

import contextlib
import re
from collections.abc import Iterator

from sdrt import plugins
from sdrt.errors import ModelError, SettingError
from sdrt.families.base import Family
from sdrt.families.ddpm import Ddpm
from sdrt.families.defaults import with_matching_card
from sdrt.families.flux import Flux1
from sdrt.families.klein import Klein
from sdrt.families.moss import MossImage
from sdrt.families.parts import replacing, with_scheduler_keys
from sdrt.families.sd import Sd1, Sd2
from sdrt.families.sd_schedulers import PREDICTION_SOURCE
from sdrt.families.sdxl import Sdxl
from sdrt.families.z_image import ZImageFamily
from sdrt.graph.weight import at_most
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.vetting import check_config

MAX_WEIGHTS = 50_000
_ALL = (Ddpm, Sd1, Sd2, Sdxl, MossImage, Flux1, Klein, ZImageFamily)
FAMILIES: dict[str, type[Family]] = {family.name: family for family in _ALL}

# What a file that is no model may be instead, by the name of one of its tensors.
_NOT_MODELS = {
    r"lora|lokr_|hada_": "is a LoRA, not a model. Name it in the prompt as <lora:name:1>, with --lora-model-dir.",
    r"^(emb_params|string_to_param\..*|clip_g)$": "is an embedding, not a model. Give its folder with --embd-dir.",
    r"^decoder\.conv_in\.": "is a VAE, not a whole model. Give it with --vae.",
    r"^(text_model\.)?(embeddings\.)?token_embedding\.": "is a text encoder. Give it with --clip_l or --clip_g.",
    r"^(encoder\.block|enc\.blk)\.0\.": "is a T5 text encoder. Give it with --t5xxl.",
    r"embed_tokens\.|^token_embd\.": "is a language model. Give it with --llm, as a text encoder.",
    r"^mid_block\.attentions\.0\.group_norm\.": "is a UNet without its settings. Give its whole diffusers folder.",
}


def register_family(family: type[Family]) -> type[Family]:
    """A class decorator. Such families are asked before sdrt's own whether they know a checkpoint."""
    if FAMILIES.setdefault(family.name, family) is not family:
        raise ModelError(f"a family named {family.name} exists already; choose another name")
    return family


def identify(checkpoint: Checkpoint) -> tuple[type[Family], Checkpoint]:
    """The checkpoint's family, and the checkpoint in the parts and names that the family uses."""
    plugins.load("sdrt.families")
    for family in sorted(FAMILIES.values(), key=_ALL.__contains__):
        with blaming(checkpoint):
            recognised = family.recognise(checkpoint)
        if not recognised:
            continue
        if unused := checkpoint.replacements.keys() - {*family.flags.values(), *["tokenizer"] * bool(family.flags)}:
            raise SettingError(
                f"{checkpoint.name} is of the family {family.name}, which has no use for --{min(unused)}"
            )
        with blaming(checkpoint):
            _check_configs(family, checkpoint, recognised)
        if checkpoint.prediction and "scheduler" in recognised.parts:
            chosen = {"prediction_type": checkpoint.prediction, PREDICTION_SOURCE: None}
            recognised = with_scheduler_keys(recognised, chosen)
        if facts := {key: checkpoint.index[key] for key in known_keys.INDEX_FACTS if key in checkpoint.index}:
            recognised = with_scheduler_keys(recognised, facts)
        return family, with_matching_card(family, checkpoint, recognised)
    names = [name for part in checkpoint.parts.values() if not part.config for name in part.tensors]
    for pattern, verdict in _NOT_MODELS.items():
        if any(re.search(pattern, name) for name in names):
            raise ModelError(f"{checkpoint.name} {verdict}")
    raise ModelError(
        f"{checkpoint.name} is not of a family that sdrt runs ({', '.join(FAMILIES)}). See `sdrt inspect`."
    )


def _check_configs(family: type[Family], opened: Checkpoint, recognised: Checkpoint) -> None:
    """Vet the configurations as the files have them, since `recognise` may have kept only some of their keys."""
    if not family.config_keys:
        return
    check_config("model_index.json", opened.index, known_keys.INDEX, {})
    for name, keys in family.config_keys.items():
        part = opened.parts.get(name, Part())
        if given := opened.replacements.get(family.flags.get(name, "")):
            part = replacing(part, given)
        counted = recognised.parts.get(name, Part()).config
        check_config(f"{name}'s configuration", part.config, keys, counted, opened.converted and not given)
    if isinstance(listed := opened.index.get("scheduler"), list) and any(listed):  # the class that diffusers makes
        check_config("scheduler", {"_class_name": listed[-1]}, family.config_keys["scheduler"], {})


@contextlib.contextmanager
def blaming(checkpoint: Checkpoint) -> Iterator[None]:
    """Whatever goes wrong while networks are sized from a file is a fault of that file."""
    try:
        with at_most(MAX_WEIGHTS):
            yield
    except ModelError as error:
        raise ModelError(f"cannot load {checkpoint.name}: {error}") from None
    except KeyError as error:
        raise ModelError(f"cannot load {checkpoint.name}: it lacks {error}. Download it again.") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ModelError(
            f"the configuration of {checkpoint.name} is not valid ({error}). Download it again."
        ) from error
