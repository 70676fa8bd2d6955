"""Giving a function that takes `**keywords` the fields of a table as its signature, for `help()` and editors."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from sdrt.declarations.table import table_of

P = ParamSpec("P")
R = TypeVar("R")


def takes(table: Callable[P, Any]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Decorate a function whose arguments are the fields of `table`."""
    return lambda function: _signed(function, table, [])


def method_takes(table: Callable[P, Any]) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """Decorate a method whose arguments are the fields of `table`."""
    self = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return lambda function: _signed(function, table, [self])


def _signed(function: Callable[..., Any], table: Any, leading: list[inspect.Parameter]) -> Any:
    declarations = table_of(table)
    parameters = []
    lines = []
    for parameter in inspect.signature(table).parameters.values():
        declaration = declarations[parameter.name]
        if declaration.usual and declaration.default not in (None, dataclasses.MISSING):  # the model decides
            parameter = parameter.replace(default=None, annotation=declaration.type | None)
        parameters.append(parameter)
        lines.append(textwrap.fill(f"{parameter.name}: {declaration.describe()}", 100, subsequent_indent="    "))

    result = inspect.signature(function).return_annotation
    cast(Any, function).__signature__ = inspect.Signature(leading + parameters, return_annotation=result)
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
    return function
