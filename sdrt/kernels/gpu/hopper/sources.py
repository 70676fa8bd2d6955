"""Writing an expression as a Gluon function, for a hand-written kernel to call on its tiles."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from triton.experimental.gluon import language as gl

from sdrt.kernels.expression import Instruction
from sdrt.kernels.gpu import expressions
from sdrt.kernels.gpu.hopper import launching, tile_ops


class GluonSource(expressions.Source):
    """An expression's code, with layouts where Gluon needs them."""

    def low_rank(self, value: str, x: str, up: str, offset: int, rank: int) -> str:
        return value  # the term is in the sums already

    def table_offsets(self, pairs: int) -> tuple[str, str]:
        [interleaved] = {step.attrs["interleaved"] for step in self.expression.instructions if step.op == "rope"}
        self.lines.append(f"table_rows, table_columns = tile_ops.table_offsets(rows, {pairs}, {interleaved})")
        return "table_rows", "table_columns"

    def edge(self, axis: str, position: int) -> str:
        """Make an edge between columns a constant, so that each value is loaded from its own side alone."""
        return str(position) if axis == "columns" else super().edge(axis, position)

    def code(self, instruction: Instruction) -> str:
        """Join columns by choosing. A sum would wait for its loads, which are then of no use as a prefetch."""
        first = self.expression.instructions[instruction.operands[0]] if instruction.op == "add" else None
        window = first and first.op == "load" and first.attrs["load"].window
        if window and window.along == "columns":
            before, after = instruction.operands
            return f"tl.where(columns < {window.edge}, v{before}, v{after})"
        return super().code(instruction)

    def function(
        self, tiles: Sequence[str], operands: Mapping[str, Any], constants: Mapping[str, Any]
    ) -> tuple[gl.constexpr, tuple[Any, ...]]:
        """Generate f(*tiles, rows, columns, *arguments), and return it with those arguments."""
        sizes = ("BLOCK_M: tl.constexpr = rows.shape[0]", "BLOCK_N: tl.constexpr = columns.shape[1]")
        body = (*sizes, *self.lines, "return result")
        name = f"expression_{zlib.crc32(repr(body).encode())}"  # Triton takes two functions of one name for the same
        parameters = (*tiles, "rows", "columns", *operands)
        function = expressions.generate(name, parameters, tuple(constants), body, (tile_ops,), is_gluon=True)
        operands = {**operands, "M": launching.RowCount(operands["M"])}
        return gl.constexpr(function), (*operands.values(), *map(gl.constexpr, constants.values()))
