"""Checking the weights that a card computes as it loads them, against the host's."""

from collections.abc import Iterator

import numpy as np

from sdrt.diagnostics.selftest import Outcome
from sdrt.graph.dtypes import F32
from sdrt.graph.scaled import ScaledWeight
from sdrt.graph.weight import Derivation, Weight
from sdrt.kernels.formats import Format, aligned
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.lock import LOCK
from sdrt.weights.retype import quantise, retyped, storage_type

_SHAPE = (203, 1344)  # large enough for the card to take it, with a part of a tile left over each way
# The type of the source and of the copy, and the rank of a LoRA.
CASES = [("bf16", "int8", 0), ("q8_0", "int8", 20), ("f16", "fp8", 0), ("f16", "bf16", 0), ("bf16", "bf16", 20)]
_LIMIT = 1e-3  # a few values lie so near the middle of two codes that they round the other way


def check_deriving(device: Device) -> Iterator[Outcome]:
    """Yield an outcome for each case."""
    for source_type, copy_type, rank in CASES:
        yield check_case(device, source_type, copy_type, rank)


def check_case(device: Device, source_type: str, copy_type: str, rank: int, shape: tuple[int, int] = _SHAPE) -> Outcome:
    """Have the device compute a copy of a random weight, and compare it."""
    name = f"{source_type} to {copy_type}" + " with a LoRA" * bool(rank)
    layout = Format(storage_type(copy_type))
    weight = _random_weight(source_type, rank, shape)
    if layout.has_scales:
        weight = retyped("layers.0.weight", weight, layout.dtype)
    if not device.loader.derivation(weight, layout):
        return Outcome(name, 0.0, 0.0, refusal="the host does this")

    with LOCK:
        device.activate()
        device.weights.load([(weight, layout)], may_derive=True)
        raw = device.download(device.weights.get(weight, layout))
    if isinstance(weight, ScaledWeight):
        codes = raw[: weight.size].view(weight.codes.dtype.numpy).reshape(shape)
        got = codes.astype(np.float32) * raw[aligned(weight.size) :].view(np.float32)[:, None]
        want = weight.in_rotated_basis().numpy()
    else:
        got = raw.view(layout.dtype.numpy).reshape(shape).astype(np.float32)
        want = weight.numpy().astype(layout.dtype.numpy).astype(np.float32)
    return Outcome(name, float(np.linalg.norm(got - want) / np.linalg.norm(want)), _LIMIT, got)


def _random_weight(stored: str, rank: int, shape: tuple[int, int]) -> Weight:
    """Make a weight of the type `stored`. With a `rank`, return its sum with a LoRA, in F32."""
    random = np.random.default_rng(0)
    height, width = shape
    columns = np.ones(width, np.float32)
    if rank:
        columns[[1, -2]] = 1e-3  # for INT8 to balance
    values = random.standard_normal(shape) * random.uniform(0.1, 10, (height, 1)) * columns
    source = quantise(values, stored)
    if not rank:
        return source
    down = random.standard_normal((rank, width), np.float32) * columns
    up = random.standard_normal((height, rank), np.float32)
    merged = Weight(source.numpy().astype(F32.numpy) + up @ down)
    merged.derivation = Derivation(source, lambda: (down, up), rank)
    return merged
