"""The lines of a generated product: loops that leave a tile's sums in total0 (and total1), and what follows them.

They take the input's `parts` x0 (and x1) of depths K0 (and K1), the weights w0 (and w1), and the tile's corner m, n.
"""

from collections.abc import Sequence
from typing import NamedTuple

MAX_STRIDE = 2**40  # in bytes, for the copy engine


class Loop(NamedTuple):
    head: list[str]  # once for each program
    body: list[str]  # once for each tile


def _along_depth(parts: int, lines: Sequence[str]) -> Loop:
    """`lines` get the input's tile in `a`, and the weight's column in `k`."""
    loop = Loop([], [])
    for j in range(parts):
        loop.head.append(f"a{j} = matrices.opened(x{j}, M, K{j}, BM, BK, TMA)")
        loop.body.append(f"for k{j} in range(0, K{j}, BK):")
        fetch = f"a = matrices.fetch(a{j}, m, k{j}, M, K{j}, BM, BK, TMA, EVEN, None)"
        loop.body.extend(f"    {line}" for line in (fetch, f"k = {'K0 + ' * j}k{j}", *lines))
    return loop


def apart(parts: int, kinds: Sequence[str | None], sums: str) -> Loop:
    """A product for each weight. One that has a kind is decoded in the tile."""
    each, head, body = [], [], []
    for i, kind in enumerate(kinds):
        head.append(f"b{i} = matrices.opened(w{i}, height{i}, K, BN, BK, TMA)")
        body.append(f"total{i} = tl.zeros((BM, BN), {sums})")
        fetch = f"matrices.fetch(b{i}, first{i} + n, k, height{i}, K, BN, BK, TMA, EVEN, {kind!r})"
        each.append(f"total{i} = matrices.accumulate(a, {fetch}, total{i}, COMPUTE)")
    loop = _along_depth(parts, each)
    return Loop(head + loop.head, body + loop.body)


def stacked(parts: int, sums: str) -> Loop:
    """Two weights in one product of twice the width, which reads the input from shared memory half as often."""
    loop = _along_depth(parts, ["both = matrices.accumulate(a, b.load([0, n, k]).reshape(2 * BN, BK), both, COMPUTE)"])
    head = "b, in_order = matrices.stacked(w0 + first0 * K, w1 + first1 * K, N, K, BN, BK)"
    sorting = "total0, total1 = tl.where(in_order, left, right), tl.where(in_order, right, left)"
    body = [f"both = tl.zeros((BM, 2 * BN), {sums})", *loop.body, "left, right = matrices.halves(both)", sorting]
    return Loop([head, *loop.head], body)


def q8_row(parts: int, weights: int) -> Loop:
    bounds = ["0, K0", "K0, K"][:parts]
    call = "q8_vector.sums(x{0}, w{1}, first{1} + n, height{1}, K, {2}, BN, BK)"
    sums = (" + ".join(call.format(j, i, ends) for j, ends in enumerate(bounds)) for i in range(weights))
    return Loop([], [f"total{i} = {each}" for i, each in enumerate(sums)])


def ended(ending: Sequence[str], in_halves: bool) -> list[str]:
    """The `ending` with its rows and columns: of the whole tile, or of the left and right halves of a single total."""
    place = "rows, columns = (m + tl.arange(0, BM))[:, None], (n + {} + tl.arange(0, BN))[None, :]"
    if not in_halves:
        return [place.format(0), *ending]
    lines = (x.replace("BN", "(BN // 2)").replace("total0", "half") for x in (place.format("side * BN"), *ending))
    start = ["sides = matrices.halves(total0)", "for side in tl.static_range(2):", "    half = sides[side]"]
    return [*start, *(f"    {line}" for line in lines)]
