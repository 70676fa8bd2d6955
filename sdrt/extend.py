"""What a family of models is written with, in sdrt or outside it. docs/extending.md describes it."""

from sdrt.codecs.base import Codec
from sdrt.codecs.vae import VaeCodec, VaeComponent
from sdrt.declarations.settings import Settings
from sdrt.denoisers.steering import Steering
from sdrt.encoders.base import Encoder, PromptEmbeds
from sdrt.encoders.clip import ClipEncoder
from sdrt.encoders.clip_files import ClipComponent, ClipVocabulary
from sdrt.encoders.llm import LlmEncoder
from sdrt.encoders.llm_files import LlmComponent
from sdrt.encoders.subword import SubwordVocabulary
from sdrt.encoders.t5 import T5Component, T5Encoder
from sdrt.families.base import Family, register_family
from sdrt.nets.compiled_stages import CompiledStages
from sdrt.nets.staged import StagedNetwork, StagedTransformer
from sdrt.pictures.references import Reference, ReferenceRule
from sdrt.pipeline import identify  # noqa: F401  # which registers sdrt's own families, whose names are then taken
from sdrt.sampling.defaults import Default
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.levels import flow_levels, trained_levels
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.parts import Component, recognised_parts, sorted_parts

__all__ = [
    "Checkpoint",
    "ClipComponent",
    "ClipEncoder",
    "ClipVocabulary",
    "Codec",
    "CompiledStages",
    "Component",
    "Default",
    "Denoiser",
    "Encoder",
    "Family",
    "LlmComponent",
    "LlmEncoder",
    "Part",
    "PromptEmbeds",
    "Reference",
    "ReferenceRule",
    "Settings",
    "StagedNetwork",
    "StagedTransformer",
    "Steering",
    "SubwordVocabulary",
    "T5Component",
    "T5Encoder",
    "VaeCodec",
    "VaeComponent",
    "flow_levels",
    "recognised_parts",
    "register_family",
    "sorted_parts",
    "trained_levels",
]
