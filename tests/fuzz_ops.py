"""Calls every op with arbitrary arguments, and prints how many calls ran: fuzz_ops.py [SEED]."""

import inspect
import random
import sys

import ml_dtypes
import numpy as np

import sdrt
from sdrt import ops

pick = random.Random(int(sys.argv[1]) if sys.argv[1:] else 0)
NUMBERS = [0, 1, 1, 2, 2, 3, -1, -7, 2**31 - 1, 2**70, 0.5, float("nan"), float("inf"), True]
OTHERS = [
    None,
    "f16",
    "silu",
    "wrap",
    "bicubic",
    "ij->i",
    (),
    (1, 2),
    (2, 2),
    (0, 1),
    [(1, 1), (0, 2)],
    (2**31 - 1, 1),
    [],
    slice(None),
    ...,
]
SHAPES = [(), (1,), (2,), (2, 2), (4, 2), (1, 2, 2), (2, 2, 2, 2), (2, 2, 1, 1), (1, 2, 3, 2, 2)]
TYPES = [np.float32] * 4 + [np.float16, ml_dtypes.bfloat16, np.int8, bool]


def argument(parameter):
    if "Any" in str(parameter.annotation) and pick.random() < 0.9:
        return np.full(pick.choice(SHAPES), pick.choice([1, 1, 0, -9, np.nan, np.inf])).astype(pick.choice(TYPES))
    return pick.choice(NUMBERS + OTHERS)


def call(op, values):
    return op(*values.values()) if op is ops.einsum else op(**values)


def attempt(op, parameters):
    values = {item.name: argument(item) for item in parameters if item.default is item.empty or pick.random() < 0.3}
    arrays = {key: value for key, value in values.items() if isinstance(value, np.ndarray) and pick.random() < 0.7}
    jitted = sdrt.jit(lambda **given: call(op, {**values, **given}), "cpu", stock=pick.random() < 0.5)
    try:
        return jitted.explain(**arrays).workspace_bytes < 1 << 26 and jitted(**arrays) is not None
    except (sdrt.GraphError, MemoryError):
        return False


np.seterr(all="ignore")
signatures = {op: inspect.signature(op).parameters.values() for op in (getattr(ops, name) for name in ops.__all__)}
print(sum(attempt(op, parameters) for op, parameters in signatures.items() for _ in range(60 * len(parameters))))
