"""Making Triton's hash of a function the same in every process, so that its compiled kernel is found again.

That hash takes in the constants of a called function only if that one has been hashed before, which
would depend on the order in which kernels are compiled.
"""

import ast
import inspect
from collections.abc import Iterator
from typing import Any


def settle(function: Any, callers: tuple[int, ...] = ()) -> None:
    """Hash a Triton function after all that it calls. Anything else is left alone."""
    from triton.runtime.jit import JITCallable

    if not isinstance(function, JITCallable) or id(function) in callers:
        return
    if function.hash is None:
        for value in _globals_named_in(function):
            settle(value, (*callers, id(function)))
    hash(function)  # which also waits for another thread that is at it


def _globals_named_in(function: Any) -> Iterator[Any]:
    """Yield the global values that a function names, by themselves or as members of a module."""
    for node in ast.walk(function.parse()):
        if isinstance(node, ast.Name):
            yield function.__globals__.get(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = function.__globals__.get(node.value.id)
            yield vars(owner).get(node.attr) if inspect.ismodule(owner) else None
