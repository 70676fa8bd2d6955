"""Patterns of ops, held as data, and the backtracking matcher that finds them in a graph.

`free` is always the set of nodes that no kernel has taken yet.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sdrt.errors import KernelError
from sdrt.graph.graph import Graph
from sdrt.graph.op_registry import OPS
from sdrt.graph.tensor import Node, Tensor, key_of, producer

# A kernel that ignored these would be wrong in silence, so its pattern must ask for them.
_OPT_IN_OPERANDS = ("down", "up", "slopes", "sinks")
_OPT_IN_ATTRIBUTES = {"attention": ("cap",)}


class Pattern:
    """An op, and for each operand a name to bind or the pattern that must produce it.

    Operands left out must be absent; with none given, all are bound under the op's own names.
    Using one Pattern object twice makes a branch.

    optional: the op may be missing, its first operand standing in its place.
    label: what a Match calls this op; by default its name.
    where: is given the op's operands, and can turn it down before any more is matched.
    takes: the attributes that only some calls of the op have, and that the kernel obeys, such as
        attention's "cap".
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
        well_typed = all(isinstance(operand, str | Pattern) for operand in operands)
        if not well_typed or (optional and not operands):
            raise KernelError(f"the operands of the pattern for {op} must be names or patterns, got {operands}")
        if not operands:
            operands = tuple(name for name in OPS[op].operands if name not in _OPT_IN_OPERANDS)
        self.op = op
        self.operands = operands
        self.optional = optional
        self.label = label or op
        self.where = where
        self.takes = {takes} if isinstance(takes, str) else set(takes)

    def __repr__(self) -> str:
        name = f"{self.op}?" if self.optional else self.op
        nested = [repr(operand) for operand in self.operands if isinstance(operand, Pattern)]
        return f"{name}({', '.join(nested)})" if nested else name


class Fusion(NamedTuple):
    """What a FusionPattern has matched."""

    nodes: Collection[Node]
    inputs: Mapping[str, Tensor]
    detail: Any  # for the kernel
    roots: tuple[Node, ...] = ()  # whose results are the outputs, if that is not the node that it was found from


class FusionPattern(Pattern):
    """Internal: a pattern of no fixed extent. `fuse` finds it, from a node of one of `root_ops`."""

    def __init__(
        self,
        label: str,
        root_ops: Collection[str],
        fuse: Callable[[Node, Graph, Collection[Node]], Fusion | None],
    ) -> None:
        self.op = label
        self.label = label
        self.operands = ()
        self.optional = False
        self.root_ops = set(root_ops)
        self.fuse = fuse


@dataclass(frozen=True, eq=False)
class _FusedOp:
    """Stands in a Binding for the pattern of one node of a Fusion."""

    label: str


@dataclass(frozen=True)
class Binding:
    """The tensors that a pattern's names stand for, and the nodes that its ops have matched."""

    names: Mapping[str, Tensor | None] = field(default_factory=dict)
    nodes: Mapping["Pattern | _FusedOp", Node] = field(default_factory=dict)
    roots: tuple[Node, ...] = ()  # the nodes whose results are the kernel's outputs
    detail: Any = None


def unrequested_attributes(binding: Binding) -> set[str]:
    """Return the opt-in attributes of the matched ops that their patterns do not take."""
    unrequested = set()
    for pattern, node in binding.nodes.items():
        for name in _OPT_IN_ATTRIBUTES.get(node.op.name, ()):
            if name in node.attrs and name not in getattr(pattern, "takes", ()):
                unrequested.add(name)
    return unrequested


def operand_names(patterns: Sequence["str | Pattern"]) -> list[str]:
    """Return the names that these patterns bind, in order of first appearance."""
    names = []
    for pattern in patterns:
        if isinstance(pattern, str):
            names.append(pattern)
        else:
            names.extend(operand_names(pattern.operands))
    return list(dict.fromkeys(names))


def root_ops(pattern: "str | Pattern") -> set[str]:
    """Return the ops that a match can end in."""
    if isinstance(pattern, str):
        return set()
    if isinstance(pattern, FusionPattern):
        return pattern.root_ops
    if pattern.optional:
        return {pattern.op} | root_ops(pattern.operands[0])
    return {pattern.op}


def find(roots: Sequence[Pattern], node: Node, graph: Graph, free: Collection[Node]) -> Iterator[Binding]:
    """Yield every match in which the first root ends at `node`, largest first.

    The other roots may end anywhere.
    """
    first = roots[0]
    if isinstance(first, FusionPattern):
        if fusion := first.fuse(node, graph, free):
            nodes: dict[Pattern | _FusedOp, Node] = {_FusedOp(part.op.name): part for part in fusion.nodes}
            yield Binding(fusion.inputs, nodes, fusion.roots or (node,), fusion.detail)
        return
    for binding in _match_root(first, node, Binding(), free):
        yield from _match_other_roots(roots[1:], binding, free)


def mismatch(pattern: Pattern, node: Node) -> str | None:
    """Say where a node and those before it first differ from a pattern, if its ops alone show that."""
    if node.op.name != pattern.op:
        return None
    count = len(pattern.operands or node.inputs)
    if count > len(node.inputs):
        return f"its pattern gives {pattern.op} {count} operands, and that has {len(node.inputs)}"
    for position, tensor in enumerate(node.inputs[count:], count):
        if tensor is not None:
            return f"its pattern has no place for operand {position} of {pattern.op}"
    for wanted, tensor in zip(pattern.operands, node.inputs, strict=False):
        if isinstance(wanted, Pattern) and not wanted.optional:
            source = None if tensor is None else producer(tensor)
            if source is None or source.op.name != wanted.op:
                found = source.op.name if source else "no op"
                return f"its pattern has {wanted.op} before {pattern.op}, and the graph {found}"
            if deeper := mismatch(wanted, source):
                return deeper
    return None


# Each of the functions below yields every extension of `binding` under which its patterns match.


def _match_other_roots(patterns: Sequence[Pattern], binding: Binding, free: Collection[Node]) -> Iterator[Binding]:
    if not patterns:
        yield binding
        return
    ops = root_ops(patterns[0])
    for node in free:
        if node.op.name in ops and node not in binding.roots:
            for extended in _match_root(patterns[0], node, binding, free):
                yield from _match_other_roots(patterns[1:], extended, free)


def _match_root(pattern: Pattern, node: Node, binding: Binding, free: Collection[Node]) -> Iterator[Binding]:
    shape, dtype = node.results[0]
    for extended in _match_tensor(pattern, Tensor(shape, dtype, node), binding, free):
        if node in extended.nodes.values():  # which it is not if every op was optional and missing
            yield replace(extended, roots=(*extended.roots, node))


def _match_tensor(
    pattern: "str | Pattern", tensor: Tensor | None, binding: Binding, free: Collection[Node]
) -> Iterator[Binding]:
    if isinstance(pattern, str):
        if _is_same(binding.names.get(pattern, tensor), tensor):
            yield replace(binding, names={**binding.names, pattern: tensor})
        return

    node = None if tensor is None else producer(tensor)
    if pattern in binding.nodes:  # a branch, which must reach the same node again
        if binding.nodes[pattern] is node:
            yield binding
        return

    is_candidate = node is not None and node.op.name == pattern.op and node in free
    if node is not None and is_candidate and node not in binding.nodes.values():
        yield from _match_node(pattern, node, binding, free)
    if pattern.optional:
        yield from _match_tensor(pattern.operands[0], tensor, binding, free)


def _match_node(pattern: Pattern, node: Node, binding: Binding, free: Collection[Node]) -> Iterator[Binding]:
    operands = pattern.operands or tuple(str(i) for i in range(len(node.inputs)))
    count = len(operands)
    if count > len(node.inputs) or any(extra is not None for extra in node.inputs[count:]):
        return
    if pattern.where and not pattern.where(*node.inputs[:count]):
        return
    extended = replace(binding, nodes={**binding.nodes, pattern: node})
    yield from _match_operands(operands, node.inputs, extended, free)
    if node.op.commutative:
        yield from _match_operands(operands, node.inputs[::-1], extended, free)


def _match_operands(
    patterns: Sequence["str | Pattern"],
    tensors: Sequence[Tensor | None],
    binding: Binding,
    free: Collection[Node],
) -> Iterator[Binding]:
    if not patterns:
        yield binding
        return
    for extended in _match_tensor(patterns[0], tensors[0], binding, free):
        yield from _match_operands(patterns[1:], tensors[1:], extended, free)


def _is_same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is second:
        return True
    return first is not None and second is not None and key_of(first) == key_of(second)
