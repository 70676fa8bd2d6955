"""Patterns of ops, held as data, and the matcher that finds them in a graph."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sdrt.errors import KernelError
from sdrt.graph.graph import Graph
from sdrt.graph.node import OPS, Node
from sdrt.graph.tensor import Tensor, key_of, producer

_OPT_IN_OPERANDS = ("down", "up", "slopes", "sinks")  # a kernel that ignored these would be wrong in silence
_OPT_IN_ATTRIBUTES = {"attention": ("cap",)}  # likewise


class Pattern:
    """An op, and for each operand a name to bind or the pattern that must produce it.

    Operands left out must be absent; with none given, all are bound under the op's own names. Using one Pattern object
    twice makes a branch. An `optional` op may be missing, its first operand standing in its place.
    `where` is given the op's operands, and can turn it down before any more is matched.
    `takes` names the attributes that only some calls of the op have, and that the kernel obeys: attention's "cap".
    """

    def __init__(
        self,
        op: str,
        *operands: "str | Pattern",
        optional: bool = False,
        label: str | None = None,
        where: Callable[..., Any] | None = None,
        takes: Collection[str] = (),
    ) -> None:
        import sdrt.ops  # noqa: F401  (declares the built-in ops)

        if op not in OPS:
            raise KernelError(
                f"there is no op named {op!r}; define it with sdrt.define_op, or use one of {sorted(OPS)}"
            )
        if not all(isinstance(operand, str | Pattern) for operand in operands) or (optional and not operands):
            raise KernelError(f"the operands of the pattern for {op} must be names or patterns, got {operands}")
        self.op, self.optional, self.label, self.where = op, optional, label or op, where
        self.operands = operands or tuple(name for name in OPS[op].operands if name not in _OPT_IN_OPERANDS)
        self.takes = {takes} if isinstance(takes, str) else set(takes)

    def __repr__(self) -> str:
        inner = ", ".join(map(repr, (item for item in self.operands if isinstance(item, Pattern))))
        return self.op + "?" * self.optional + (f"({inner})" if inner else "")


class Found(NamedTuple):
    nodes: Collection[Node]
    inputs: Mapping[str, Tensor]
    detail: Any  # for the kernel


class Grown(Pattern):
    """Internal: a pattern whose extent is worked out by `grow`, from a node whose op is among `ends`."""

    def __init__(
        self, label: str, ends: Collection[str], grow: Callable[[Node, Graph, Collection[Node]], Found | None]
    ) -> None:
        self.op = self.label = label
        self.optional, self.operands, self.ends, self.grow = False, (), set(ends), grow


@dataclass(frozen=True, eq=False)
class _Part:
    label: str


@dataclass(frozen=True)
class Binding:
    names: Mapping[str, Tensor | None] = field(default_factory=dict)
    nodes: Mapping["Pattern | _Part", Node] = field(default_factory=dict)
    roots: tuple[Node, ...] = ()
    detail: Any = None


def unrequested_attributes(binding: Binding) -> set[str]:
    """The opt-in attributes of the matched ops that their patterns do not take."""
    return {
        name
        for pattern, node in binding.nodes.items()
        for name in _OPT_IN_ATTRIBUTES.get(node.op.name, ())
        if name in node.attrs and name not in getattr(pattern, "takes", ())
    }


def operand_names(patterns: Sequence["str | Pattern"]) -> list[str]:
    """In order of first appearance."""
    nested = ([item] if isinstance(item, str) else operand_names(item.operands) for item in patterns)
    return list(dict.fromkeys(name for names in nested for name in names))


def root_ops(pattern: "str | Pattern") -> set[str]:
    """The ops that a match can end in."""
    if isinstance(pattern, str):
        return set()
    if isinstance(pattern, Grown):
        return pattern.ends
    return {pattern.op} | (root_ops(pattern.operands[0]) if pattern.optional else set())


def find(roots: Sequence[Pattern], node: Node, graph: Graph, free: Collection[Node]) -> Iterator[Binding]:
    """Every way that the first root ends at `node` and the others anywhere, using only `free` nodes; largest first."""
    if isinstance(roots[0], Grown):
        if found := roots[0].grow(node, graph, free):
            yield Binding(found.inputs, {_Part(part.op.name): part for part in found.nodes}, (node,), found.detail)
        return
    for bound in _root(roots[0], node, Binding(), free):
        yield from _other_roots(roots[1:], bound, free)


def _other_roots(patterns: Sequence[Pattern], bound: Binding, free: Collection[Node]) -> Iterator[Binding]:
    if not patterns:
        yield bound
        return
    ops = root_ops(patterns[0])
    for node in (node for node in free if node.op.name in ops and node not in bound.roots):
        for more in _root(patterns[0], node, bound, free):
            yield from _other_roots(patterns[1:], more, free)


def _root(pattern: Pattern, node: Node, bound: Binding, free: Collection[Node]) -> Iterator[Binding]:
    end = Tensor(*node.results[0], node)
    for more in _tensor(pattern, end, bound, free):
        if node in more.nodes.values():
            yield replace(more, roots=(*more.roots, node))


def _tensor(
    pattern: "str | Pattern", tensor: Tensor | None, bound: Binding, free: Collection[Node]
) -> Iterator[Binding]:
    if isinstance(pattern, str):
        before = bound.names.get(pattern, tensor)
        if before is tensor or (before is not None and tensor is not None and key_of(before) == key_of(tensor)):
            yield replace(bound, names={**bound.names, pattern: tensor})
        return
    node = None if tensor is None else producer(tensor)
    if pattern in bound.nodes:
        if bound.nodes[pattern] is node:
            yield bound
        return
    if node is not None and node.op.name == pattern.op and node in free and node not in bound.nodes.values():
        operands = pattern.operands or tuple(str(i) for i in range(len(node.inputs)))
        fits = all(extra is None for extra in node.inputs[len(operands) :]) and len(operands) <= len(node.inputs)
        if fits and (not pattern.where or pattern.where(*node.inputs[: len(operands)])):
            taken = replace(bound, nodes={**bound.nodes, pattern: node})
            for inputs in (node.inputs, node.inputs[::-1])[: 1 + node.op.commutative]:
                yield from _all(operands, inputs, taken, free)
    if pattern.optional:
        yield from _tensor(pattern.operands[0], tensor, bound, free)


def _all(
    patterns: Sequence["str | Pattern"], tensors: Sequence[Tensor | None], bound: Binding, free: Collection[Node]
) -> Iterator[Binding]:
    if not patterns:
        yield bound
        return
    for more in _tensor(patterns[0], tensors[0], bound, free):
        yield from _all(patterns[1:], tensors[1:], more, free)
