"""A catalogue model at its published size with random weights, so that timing it needs no download."""

import functools
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.families import FAMILIES
from sdrt.graph.dtypes import F32, DType, Shape
from sdrt.graph.scaled import Codes, ScaledWeight
from sdrt.graph.weight import Weight, derived_weight, lazy_weight, stored_bytes
from sdrt.weights.catalogue import Card
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.retype import retyped, storage_type

_LARGE = 1 << 20  # a matrix of this many values repeats rows from a pool, which is drawn and quantised once
_POOL_ROWS = 509
# The depth of a language model, and of T5, has no bearing on a step.
_SHALLOW = {"text_encoder": {"layers": 4}, "text_encoder_2": {"num_layers": 1}}
_SPECIAL = ("<pad>", "</s>", "<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>")


def random_checkpoint(card: Card, type: str | None = None, shallow: bool = True) -> Checkpoint:
    """Activations stay of an ordinary size. Without a `type`, weights are stored as the card says.

    With `shallow`, T5 has one layer and a language model four.
    """
    family, dtype = FAMILIES[card.family], storage_type(type or card.stored)
    parts = {name: Part(config) for name, config in card.parts.items()}
    if encoder := getattr(family, "encoder", None):
        parts[encoder] = Part(parts[encoder].config | (_SHALLOW[encoder] if shallow else {}))
        parts[encoder.replace("text_encoder", "tokenizer")] = Part(_letters())
    checkpoint = Checkpoint(card.name, parts, card.defaults)
    for part, network in family.build(checkpoint).items():
        parts[part].tensors.update(
            {name: random_weight(name, x.shape, dtype) for name, x in network.named_weights().items()}
        )
    return checkpoint


def _letters() -> dict[str, Any]:
    """A vocabulary of both kinds with one token for each byte."""
    from tokenizers.pre_tokenizers import ByteLevel

    ids = {token: i for i, token in enumerate([*_SPECIAL, *sorted(ByteLevel.alphabet())])}
    return {"vocab": ids, "merges": [], "pieces": [(x, 0.0) for x in ids], "added": {x: ids[x] for x in _SPECIAL}}


def _draw(name: str, shape: Shape) -> NDArray[np.uint8]:
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(math.prod(shape), np.float32)
    values *= math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
    values += len(shape) == 1 and name.endswith(("weight", "running_var"))  # a norm's
    return values.view(np.uint8)


def random_weight(name: str, shape: Shape, dtype: DType) -> Weight:
    whole = retyped(name, lazy_weight(name, shape, F32, functools.partial(_draw, name, shape)), dtype)
    if math.prod(shape) < _LARGE:
        return whole
    return _picked(whole, np.random.default_rng(zlib.crc32(name.encode())).integers(0, _POOL_ROWS, shape[0]))


def _picked(like: Weight, picks: NDArray[Any]) -> Weight:
    shape, pool = (len(picks), *like.shape[1:]), functools.partial(_pool, like.shape[1:], like.dtype)
    if isinstance(like, ScaledWeight):
        dtype = like.codes.dtype
        codes = Codes(dtype, lambda rows: pool()[0][picks[rows]].view(dtype.numpy), lambda rows: pool()[1][picks[rows]])
        return ScaledWeight(like, shape, codes, like.group)
    return derived_weight(like, shape, like.dtype, lambda: pool()[0][picks], lambda a, b: _picked(like, picks[a:b]))


@functools.cache
def _pool(row: Shape, dtype: DType) -> tuple[NDArray[np.uint8], Any]:
    """The bytes of each row, and their scales if they have any."""
    shape = (_POOL_ROWS, *row)
    pool = retyped("layers.0.weight", lazy_weight("pool", shape, F32, functools.partial(_draw, "pool", shape)), dtype)
    return stored_bytes(pool).reshape(_POOL_ROWS, -1), pool.scales().numpy() if isinstance(pool, ScaledWeight) else None
