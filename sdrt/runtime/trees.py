"""Arguments and results nested in tuples, lists and dicts, which JAX and PyTorch call pytrees."""

from collections.abc import Callable, Hashable
from typing import Any

_BRANCHES = (tuple, list, dict)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to each leaf, and return the results in a tree of the same structure."""
    if not isinstance(tree, _BRANCHES):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    items = [map_leaves(function, item) for item in tree]
    is_named_tuple = hasattr(tree, "_fields")
    return type(tree)(*items) if is_named_tuple else type(tree)(items)


def flatten(tree: Any, found: list[Any]) -> Hashable:
    """Add the leaves to `found` in the order in which `map_leaves` visits them, and return the tree's structure."""
    if not isinstance(tree, _BRANCHES):
        found.append(tree)
        return None
    kind, items = (tuple(tree), tree.values()) if isinstance(tree, dict) else (type(tree), tree)
    structure: list[Hashable] = [kind]
    for item in items:
        structure.append(flatten(item, found))
    return tuple(structure)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    flatten(tree, found)
    return found
