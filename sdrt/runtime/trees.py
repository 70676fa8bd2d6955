"""Arguments and results nested in tuples, lists and dicts, which JAX and PyTorch call pytrees."""

from collections.abc import Callable, Iterator
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to each leaf, and return the results in a tree of the same structure."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        is_named_tuple = hasattr(tree, "_fields")
        return type(tree)(*items) if is_named_tuple else type(tree)(items)
    return function(tree)


def cache_key(tree: Any) -> Any:
    """Turn a tree whose leaves are hashable into a hashable key."""
    if isinstance(tree, dict):
        return dict, tuple((key, cache_key(item)) for key, item in tree.items())
    if isinstance(tree, tuple | list):
        return type(tree), tuple(map(cache_key, tree))
    return tree


def leaves(tree: Any) -> Iterator[Any]:
    """Yield the leaves, in the order in which `map_leaves` visits them."""
    if isinstance(tree, dict | tuple | list):
        items = tree.values() if isinstance(tree, dict) else tree
        for item in items:
            yield from leaves(item)
    else:
        yield tree
