"""A catalogue model at its published size with random weights, so that timing it needs no download."""

import functools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.encoders.llm_files import LlmComponent
from sdrt.encoders.subword import SubwordVocabulary
from sdrt.encoders.t5 import T5Component
from sdrt.encoders.umt5 import Umt5Component
from sdrt.graph.dtypes import F32, DType, Shape
from sdrt.graph.scaled import Codes, ScaledWeight
from sdrt.graph.weight import Weight, derived_weight, lazy_weight, stored_bytes
from sdrt.pipeline.identify import known_families
from sdrt.weights.catalogue import Card
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.retype import retyped, storage_type

_LARGE = 1 << 20  # a matrix of this many values repeats rows from a pool, which is drawn and quantised once
_POOL_ROWS = 509
# The depth of a language model, and of T5, has no bearing on a step.
_SHALLOW: dict[type, dict[str, int]] = {LlmComponent: {"layers": 4}, T5Component: {"num_layers": 1}}
_SHALLOW[Umt5Component] = _SHALLOW[T5Component]
_SPECIAL = ("<pad>", "</s>", "<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>", "[INST]")


class _Pool(NamedTuple):
    rows: NDArray[np.uint8]  # the bytes of each
    scales: Any  # of each, if they have any


def random_checkpoint(card: Card, type: str | None = None, shallow: bool = True) -> Checkpoint:
    """Make a model whose activations stay of an ordinary size. Without a `type`, weights are stored as the card says.

    With `shallow`, T5 has one layer and a language model other than Qwen3-VL four.
    """
    family = known_families()[card.family]
    dtype = storage_type(type or card.stored)
    parts = {name: Part(config) for name, config in card.parts.items()}
    for name, component in family.components.items():
        if isinstance(component, SubwordVocabulary):
            parts[name] = Part(_vocabulary_of_bytes())
        elif shallow and component.__class__ in _SHALLOW:
            reads_deep_states = isinstance(component, LlmComponent) and component.sees
            parts[name] = Part(parts[name].config | ({} if reads_deep_states else _SHALLOW[component.__class__]))

    checkpoint = Checkpoint(card.name, parts, card.defaults)
    for part, network in family.build(checkpoint).items():
        for name, weight in network.named_weights().items():
            parts[part].tensors[name] = random_weight(name, weight.shape, dtype)
    return checkpoint


def _vocabulary_of_bytes() -> dict[str, Any]:
    """Make a vocabulary, for T5 and Qwen alike, with one token for each byte."""
    from tokenizers.pre_tokenizers import ByteLevel

    ids = {token: i for i, token in enumerate([*_SPECIAL, *sorted(ByteLevel.alphabet())])}
    pieces = [(token, 0.0) for token in ids]
    return {"vocab": ids, "merges": [], "pieces": pieces, "added": {token: ids[token] for token in _SPECIAL}}


def random_weight(name: str, shape: Shape, dtype: DType) -> Weight:
    """Make a weight that is drawn when it is read, from a seed that its name gives."""
    drawn = _drawn_weight(name, shape)
    if math.prod(shape) < _LARGE:
        return retyped(name, drawn, dtype)
    picks = _generator(name).integers(0, _POOL_ROWS, shape[0])
    return _from_pool(retyped(name, _from_pool(drawn, picks), dtype), picks)


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def _drawn_weight(name: str, shape: Shape) -> Weight:
    def draw() -> NDArray[np.uint8]:
        values = _generator(name).standard_normal(math.prod(shape), np.float32)
        values *= math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        if len(shape) == 1 and name.endswith(("weight", "running_var")):  # a norm's
            values += 1
        return values.view(np.uint8)

    return lazy_weight(name, shape, F32, draw)


def _from_pool(like: Weight, picks: NDArray[Any]) -> Weight:
    """Make a weight of these rows of the pool, in the type of another."""
    shape = (len(picks), *like.shape[1:])
    pool = functools.partial(_pool, like.shape[1:], like.dtype)
    if isinstance(like, ScaledWeight):
        dtype = like.codes.dtype
        codes = Codes(
            dtype,
            lambda rows: pool().rows[picks[rows]].view(dtype.numpy),
            lambda rows: pool().scales[picks[rows]],
        )
        return ScaledWeight(like, shape, codes, like.group)

    def some_rows(start: int, stop: int) -> Weight:
        return _from_pool(like, picks[start:stop])

    return derived_weight(like, shape, like.dtype, lambda: pool().rows[picks], some_rows)


@functools.cache
def _pool(row_shape: Shape, dtype: DType) -> _Pool:
    weight = retyped("layers.0.weight", _drawn_weight("pool", (_POOL_ROWS, *row_shape)), dtype)
    rows = stored_bytes(weight).reshape(_POOL_ROWS, -1)
    return _Pool(rows, weight.scales().numpy() if isinstance(weight, ScaledWeight) else None)


def weight_bytes(card: Card) -> int:
    """Count the bytes of the weights that a card describes, in its published type."""
    checkpoint = Checkpoint(card.name, {name: Part(config) for name, config in card.parts.items()})
    networks = known_families()[card.family].build(checkpoint).values()
    values = sum(weight.size for network in networks for weight in network.named_weights().values())
    return storage_type(card.stored).nbytes((values,))
