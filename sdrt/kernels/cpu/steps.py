"""An expression as the program that steps.cpp runs."""

import struct

from sdrt.kernels.expression import Load, Step
from sdrt.kernels.match import Match

_OPS = (
    *("load", "total", "norm", "rope", "add", "subtract", "multiply", "divide", "affine", "clip", "leaky_relu", "relu"),
    *("abs", "square", "sqrt", "rsqrt", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh", "quick_gelu"),
    *("exp", "log", "sin", "cos", "softplus"),
)
_NUMBERS = {
    "norm": ("eps", "centre"),
    "rope": ("interleaved",),
    "affine": ("scale", "shift"),
    "clip": ("low", "high"),
    "leaky_relu": ("slope",),
}
_STEP = struct.Struct("4q2d15q")
_MAX_STEPS, _MAX_TERMS, _NO_END = 96, 3, 1 << 62


def can_run(match: Match) -> bool:
    steps: list[Step] = match.detail.steps
    known = all(
        step.op in _OPS and (step.op != "load" or len(step.attrs["load"].terms) <= _MAX_TERMS) for step in steps
    )
    return known and len(steps) <= _MAX_STEPS


def program(match: Match) -> bytes:
    expression, inputs = match.detail, list(match.inputs)
    return struct.pack("2q", len(expression.steps), expression.result) + b"".join(
        _packed(x, inputs) for x in expression.steps
    )


def _packed(step: Step, inputs: list[str]) -> bytes:
    load: Load = step.attrs.get("load") or Load("")
    operands = (
        (inputs.index(load.name),) if load.name else (step.attrs["number"],) if step.op == "total" else step.operands
    )
    numbers = [step.attrs[name] for name in _NUMBERS.get(step.op, ())]
    terms = [number for term in load.terms for number in term] + [1, 0, 0] * (_MAX_TERMS - len(load.terms))
    limits = {"rows": (0, _NO_END), "columns": (0, step.attrs.get("pairs", _NO_END))}
    if load.window:
        along, below, edge = load.window
        limits[along] = (0, edge) if below else (edge, _NO_END)
    reading = (*terms, load.offset, load.columns != "none", *limits["rows"], *limits["columns"])
    return _STEP.pack(_OPS.index(step.op), *(*operands, 0, 0)[:3], *(*numbers, 0, 0)[:2], *reading)
