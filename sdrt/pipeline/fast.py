"""What `--fast` chooses: the 8-bit arithmetic that pays on these devices, and that loses little."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from sdrt.graph.dtypes import BF16, F16, F32, DType, as_dtype
from sdrt.graph.scaled import INT8, RequantisedWeight
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import Format
from sdrt.kernels.match import SAGE_PAYS_FROM
from sdrt.kernels.regions import MAX_WIDTH
from sdrt.nets.staged import StagedTransformer
from sdrt.pipeline.loaded import Blueprint
from sdrt.pipeline.placement import cpu_precision
from sdrt.runtime.devices.device import Device
from sdrt.weights.balancing import balance_of
from sdrt.weights.checkpoint import Part
from sdrt.weights.retype import is_quantisable, retyped

# INT8 takes no more memory than these.
_TYPES_TO_REPLACE = (F32, F16, BF16, as_dtype("q8_0"))
# These were chosen for their size, so they stay as they are between products.
_TYPES_TO_REQUANTISE = [as_dtype(name) for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q4_K", "q5_K", "q6_K")]


def made_fast(blueprint: Blueprint, stored: DType | None) -> Blueprint:
    """Make the choices, and log them. An attention that the user chose stays, as does a type, `stored`."""
    devices = blueprint.devices["diffusion"]
    if all(device.kind == "cpu" for device in devices):
        return _made_fast_on_cpu(blueprint, stored)
    family, checkpoint = blueprint.base
    networks = family.build(checkpoint)
    transformers = [name for name, network in networks.items() if isinstance(network, StagedTransformer)]
    if not blueprint.quantises_on_device:
        return _unchanged(blueprint, "it needs sdrt's kernels on a CUDA or ROCm card")
    if not transformers:
        return _unchanged(blueprint, "8 bits would cost a UNet more than they save")

    parts = dict(checkpoint.parts)
    for name in [] if stored else transformers:
        parts[name] = _in_int8(parts[name], devices)
    weights = [weight for name in transformers for weight in parts[name].tensors.values()]
    is_int8 = any(weight.dtype is INT8 or isinstance(weight, RequantisedWeight) for weight in weights)
    choices = ["INT8 products in the denoiser" if is_int8 and not stored else "weights in their own type"]

    options = blueprint.options
    if options.attention == "exact" and all(device.kind == "cuda" for device in devices):
        options = replace(options, attention="auto")
        choices.append(f"8-bit attention from {SAGE_PAYS_FROM:,} tokens on")
    logging.getLogger("sdrt").info("fast: %s", "; ".join(choices))
    base = blueprint.base._replace(checkpoint=replace(checkpoint, parts=parts))
    return replace(blueprint, base=base, options=options)


def _made_fast_on_cpu(blueprint: Blueprint, stored: DType | None) -> Blueprint:
    """The CPU takes too long to quantise a linear layer's weight for that to be done unasked."""
    parts = blueprint.base.checkpoint.parts.values()
    weight_types = {stored or weight.dtype for part in parts for weight in part.tensors.values()}
    if blueprint.options.stock or cpu_precision(weight_types) is F32:
        return _unchanged(blueprint, "a CPU needs sdrt's kernels, weights of 16 bits or less, and AMX or AVX-512 BF16")
    logging.getLogger("sdrt").info("fast: INT8 convolutions")
    return replace(blueprint, options=replace(blueprint.options, convolution="int8"))


def _unchanged(blueprint: Blueprint, reason: str) -> Blueprint:
    logging.getLogger("sdrt").info("fast: nothing changes, since %s", reason)
    return blueprint


def _in_int8(part: Part, devices: Sequence[Device]) -> Part:
    """Replace each weight that the devices can quantise by themselves."""

    def chosen(name: str, weight: Weight) -> Weight:
        if weight.dtype in _TYPES_TO_REQUANTISE and is_quantisable(name, weight, INT8):
            suits = weight.shape[1] <= MAX_WIDTH and balance_of(weight) is None
            return RequantisedWeight(weight) if suits else weight
        if weight.dtype not in _TYPES_TO_REPLACE:
            return weight
        quantised = retyped(name, weight, INT8)
        is_quick = all(device.loader.derivation(quantised, Format(INT8)) for device in devices)
        return quantised if quantised.dtype is INT8 and is_quick else weight

    return replace(part, tensors={name: chosen(name, weight) for name, weight in part.tensors.items()})
