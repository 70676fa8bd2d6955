"""A model's networks, built and placed: the family, its refiner, their LoRAs, and the planner of their memory."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sdrt.errors import ModelError
from sdrt.families.base import Family
from sdrt.graph.dtypes import F32, DType
from sdrt.graph.scaled import INT8
from sdrt.graph.weight import alias
from sdrt.lora.adapters import Adapters
from sdrt.pipeline.add_ons import AddOns, AddOnSources
from sdrt.pipeline.identify import blaming, identify
from sdrt.pipeline.memory.budget import Budget
from sdrt.pipeline.memory.planner import Planner
from sdrt.pipeline.placement import Compiler, KernelOptions
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.loader import DERIVE_WEIGHT
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.parts import Component
from sdrt.weights.retype import retyped


class Identified(NamedTuple):
    family: type[Family]
    checkpoint: Checkpoint  # in the family's parts and names


@dataclass(frozen=True)
class Blueprint:
    """All that a `LoadedModel` is built from, but for the type of its weights."""

    base: Identified
    refiner: Identified | None
    devices: Mapping[str, Sequence[Device]]  # by role
    budget: Budget
    options: KernelOptions
    add_ons: AddOnSources

    @property
    def all_devices(self) -> list[Device]:
        return list(dict.fromkeys(device for devices in self.devices.values() for device in devices))

    def with_checkpoints(self, change: Callable[[Checkpoint], Checkpoint]) -> "Blueprint":
        base = self.base._replace(checkpoint=change(self.base.checkpoint))
        refiner = self.refiner and self.refiner._replace(checkpoint=change(self.refiner.checkpoint))
        return replace(self, base=base, refiner=refiner)

    @property
    def quantises_on_device(self) -> bool:
        """Whether the denoiser's devices quantise weights by themselves, which is quick."""
        if self.options.stock or DERIVE_WEIGHT in self.options.disable:
            return False
        return all(device.loader.can_derive for device in self.devices["diffusion"])

    def retyped(self, stored: DType | None) -> "Blueprint":
        """Convert the weights to a type, as they are read."""
        if stored is None:
            return self
        return self.with_checkpoints(lambda each: each.map_weights(lambda name, x: retyped(name, x, stored)))


class LoadedModel:
    def __init__(self, blueprint: Blueprint, stored: DType | None) -> None:
        """`stored` is the type to convert the weights to. F32 and INT8 also say what to multiply in."""
        self.planner = Planner(blueprint.budget, blueprint.all_devices)
        options = replace(blueprint.options, convolution="int8") if stored is INT8 else blueprint.options
        self.compiler = Compiler(blueprint.devices, self.planner, options, exact=stored is F32)
        typed = blueprint.retyped(stored)
        self.model = _build(typed.base, self.compiler)
        self.refiner = typed.refiner and _build(typed.refiner, replace(self.compiler, owner="refiner's "))
        self.add_ons = AddOns(blueprint.add_ons, self.compiler, self.model, stored)
        aliases = functools.partial(_lora_aliases, self.model)
        self.adapters = Adapters(self.model.networks, aliases, self.model.name, blueprint.quantises_on_device)
        # Other handles, because a device keeps its copy of a weight for as long as the handle lives.
        self.blueprint = blueprint.with_checkpoints(lambda each: each.map_weights(lambda _, x: alias(x)))


def _build(identified: Identified, compiler: Compiler) -> Family:
    with blaming(identified.checkpoint.name):
        return identified.family(identified.checkpoint, compiler)


def _lora_aliases(model: Family, part: str, paths: Collection[str]) -> dict[str, list[str]]:
    return model.components.get(part, Component()).aliases(model.networks[part], paths)


def identify_refiner(opened: Checkpoint, base: Identified) -> Identified:
    """Identify a refiner, and check that it suits the base model. That lends it the VAE or encoder that it lacks."""
    family, checkpoint = identify(opened)
    if not family.latent_space or family.latent_space != base.family.latent_space:
        raise ModelError(
            f"{opened.name} is of the family {family.name}, and cannot refine {base.family.name}. "
            "Give SDXL its refiner or another SDXL model, or Stable Diffusion 1 or 2 one of those."
        )
    parts = dict(checkpoint.parts)
    for name, component in family.components.items():
        if component.flag and not checkpoint.part(name).tensors:
            parts[name] = base.checkpoint.part(name)
    return Identified(family, replace(checkpoint, parts=parts))
