"""Encoding an Expression as the program that interpreter.cpp runs."""

import struct

from sdrt.kernels.expression import Expression, Instruction, Load, Term
from sdrt.kernels.match import Match

# In the order of `enum class opcode` in interpreter.h.
_OPCODE_NAMES = """
    load total norm rope
    add subtract multiply divide affine clip leaky_relu relu
    abs square sqrt rsqrt tanh sigmoid silu gelu gelu_tanh quick_gelu
    exp log sin cos softplus
"""
_OPCODES = {name: number for number, name in enumerate(_OPCODE_NAMES.split())}
_ATTRIBUTES = {
    "norm": ("eps", "centre"),
    "rope": ("interleaved",),
    "affine": ("scale", "shift"),
    "clip": ("low", "high"),
    "leaky_relu": ("slope",),
}
_INSTRUCTION = struct.Struct("4q2d15q")  # `struct instruction`
_MAX_INSTRUCTIONS = 96
_MAX_TERMS = 3
_UNUSED_TERM = Term(1, 0, 0)
_NO_END = 1 << 62


def can_run(match: Match) -> bool:
    """Say whether the interpreter has every instruction of a match's expression, and room for them."""
    expression: Expression = match.detail
    for instruction in expression.instructions:
        if instruction.op not in _OPCODES:
            return match.refuse(f"it has no {instruction.op}")
        if instruction.op == "load" and len(instruction.attrs["load"].terms) > _MAX_TERMS:
            return match.refuse("an operand is broadcast along too many axes")
    return match.needs({"a shorter chain of ops": len(expression.instructions) <= _MAX_INSTRUCTIONS})


def program(match: Match) -> bytes:
    """Encode a match's expression as a `struct program` and its instructions."""
    expression: Expression = match.detail
    input_names = list(match.inputs)
    header = struct.pack("2q", len(expression.instructions), expression.result)
    return header + b"".join(_encode(instruction, input_names) for instruction in expression.instructions)


def _encode(instruction: Instruction, input_names: list[str]) -> bytes:
    op, operands, attrs = instruction
    load: Load = attrs.get("load") or Load("")
    if op == "load":
        operands = (input_names.index(load.name),)
    elif op == "total":
        operands = (attrs["number"],)
    attributes = [attrs[name] for name in _ATTRIBUTES.get(op, ())]
    return _INSTRUCTION.pack(
        _OPCODES[op],
        *(*operands, 0, 0)[:3],
        *(*attributes, 0, 0)[:2],
        *_load_fields(load, columns=attrs.get("pairs", _NO_END)),
    )


def _load_fields(load: Load, columns: int) -> list[int]:
    """Return the fields of `struct instruction` from `terms` on, for a load of so many columns."""
    fields: list[int] = []
    for term in load.terms + (_UNUSED_TERM,) * (_MAX_TERMS - len(load.terms)):
        fields += term
    column_stride = 0 if load.columns == "none" else 1
    ranges = {"rows": (0, _NO_END), "columns": (0, columns)}
    if window := load.window:
        ranges[window.along] = (0, window.edge) if window.below else (window.edge, _NO_END)
    return [*fields, load.offset, column_stride, *ranges["rows"], *ranges["columns"]]
