"""What a family of models from outside the package is written with. docs/extending.md describes it."""

from sdrt.declarations.settings import Settings
from sdrt.families import register_family
from sdrt.families.base import Family
from sdrt.sampling.levels import flow_levels, trained_levels
from sdrt.sampling.predictions import Denoiser
from sdrt.weights.checkpoint import Checkpoint, Part

__all__ = ["Checkpoint", "Denoiser", "Family", "Part", "Settings", "flow_levels", "register_family", "trained_levels"]
