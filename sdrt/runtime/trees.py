"""Arguments and results nested in tuples, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def frozen(tree: Any) -> Any:
    """A hashable likeness of a tree whose leaves are hashable."""
    if isinstance(tree, dict):
        return dict, tuple((key, frozen(item)) for key, item in tree.items())
    return (type(tree), tuple(map(frozen, tree))) if isinstance(tree, tuple | list) else tree


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | tuple | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree
