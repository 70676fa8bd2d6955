"""Making Triton's hash of a function the same in every process, so that its compiled kernel is found again.

That hash takes in the constants of a called function only if that one has been hashed before, which
would depend on the order in which kernels are compiled.
"""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any


def settle(function: Any, callers: tuple[int, ...] = ()) -> None:
    """Hash a Triton function after all that it calls. Anything else is left alone."""
    from triton.runtime.jit import JITCallable

    if not isinstance(function, JITCallable) or id(function) in callers:
        return
    if function.hash is None:
        for value in _globals_named_in(function):
            if isinstance(value, JITCallable):
                settle(value, (*callers, id(function)))
    hash(function)  # which also waits for another thread that is at it


def _globals_named_in(function: Any) -> Iterator[Any]:
    """Yield the global values that a function names, by themselves or as members of a module."""
    names = list(_names_in(function.fn.__code__))
    for value in map(function.__globals__.get, names):
        yield from map(vars(value).get, names) if inspect.ismodule(value) else [value]


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the names of the globals and the attributes that code uses. That is far quicker than parsing it."""
    yield from code.co_names
    for comprehension in filter(inspect.iscode, code.co_consts):
        yield from _names_in(comprehension)
