"""Rotating a row on the tensor cores, and quantising it for an 8-bit product.

ConvRot's rotation of 256 values is H @ X @ H, where X holds them as a square and H is the Hadamard matrix of 16 by 16.
A warp holds a square, with eight values in each thread, and each product is two instructions. Their operands are
rounded to BF16, which errs far less than the 8 bits that follow.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdrt.kernels.gpu import tile_ops

GROUP = 256


class Pass(NamedTuple):
    """M rows of N values, which are compute(rows, columns, *operands), and the places for their codes and scales."""

    codes: Any
    scales: Any
    M: Any
    operands: Any
    # Constants, which must come last. As N is one, the compiler drops the work on a block's padding.
    compute: Any
    N: Any
    BLOCK: Any


@gluon.jit
def quantise(rows: Pass) -> None:
    """Do this program's row."""
    store(rows, gl.program_id(0), rotate(load(rows, gl.program_id(0))))


@gluon.jit
def load(rows: Pass, row: gl.tensor) -> Any:
    """Compute a row's values. One past the last reads nothing."""
    return rows.compute(*_offsets(row, rows.BLOCK), *rows.operands).to(gl.bfloat16)


@gluon.jit
def store(rows: Pass, row: gl.tensor, x: gl.tensor) -> None:
    """Store the codes and the scale of a rotated row."""
    row, columns = _offsets(row, rows.BLOCK)
    tile_ops.store_quantised(x, rows.codes + row * rows.N + columns, rows.scales + row, columns < rows.N, True)


@gluon.jit
def _offsets(row: gl.tensor, BLOCK: gl.constexpr) -> Any:
    """Return the rows and the columns of a tile that is one row."""
    LAYOUT: gl.constexpr = _squares(BLOCK, gl.num_warps())
    return gl.full((1, 1), row, gl.int32, LAYOUT), gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.constexpr_function
def _squares(width: int, warps: int) -> gl.DistributedLinearLayout:
    """Deal squares to the warps in turn. A thread has four neighbouring values in each half of one."""
    steps = [[0, 1 << bit] for bit in range(8, width.bit_length() - 1)]
    warp_bits = warps.bit_length() - 1
    registers = [[0, 1], [0, 2], [0, 128], *steps[warp_bits:]]
    lanes = [[0, 4], [0, 8], [0, 16], [0, 32], [0, 64]]
    return gl.DistributedLinearLayout(registers, lanes, steps[:warp_bits], [], [1, width])


@gluon.jit
def rotate(x: gl.tensor) -> Any:
    """Multiply each square by H from both sides.

    H is the Kronecker product of two matrices of 4 by 4. Its entries are shuffled, to undo the order of `_product`.
    """
    _, columns = _offsets(0, x.shape[1])
    across = [columns >> bit & 1 for bit in (0, 1, 2, 3)]
    down = [columns >> bit & 1 for bit in (4, 5, 6, 7)]
    first = _entry(down[0], down[3], across[0], across[1]) * _entry(down[1], down[2], across[2], across[3])
    second = _entry(down[0], down[1], across[0], across[2]) * _entry(down[2], down[3], across[3], across[1])
    return _product(second, _product(first, x))


@gluon.jit
def _entry(row_low: gl.tensor, row_high: gl.tensor, column_low: gl.tensor, column_high: gl.tensor) -> Any:
    """Give an entry of the Hadamard matrix of 4 by 4, from the bits of its row and its column."""
    return gl.where((row_low != column_low) & (row_high != column_high), -0.5, 0.5)


@gluon.jit
def _product(a: gl.tensor, b: gl.tensor) -> Any:
    """Compute a @ b.T for each square. Its columns come in the order 0, 1, 8, 9, 2, 3, 10, 11 and so on."""
    CODE: gl.constexpr = """{
        .reg .f32 zero;
        mov.f32 zero, 0.0;
        mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
            {$0, $1, $4, $5}, {$8, $10, $9, $11}, {$12, $13}, {zero, zero, zero, zero};
        mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
            {$2, $3, $6, $7}, {$8, $10, $9, $11}, {$14, $15}, {zero, zero, zero, zero};
    }"""
    CONSTRAINTS: gl.constexpr = "=f,=f,=f,=f,=f,=f,=f,=f,r,r,r,r,r,r,r,r"
    operands = [a.to(gl.bfloat16), b.to(gl.bfloat16)]
    return gl.inline_asm_elementwise(CODE, CONSTRAINTS, operands, gl.float32, is_pure=True, pack=8)
