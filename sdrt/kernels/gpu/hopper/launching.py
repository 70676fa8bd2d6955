"""Launching a Gluon function whose arguments are tuples, named or not, within one another."""

import sys
from typing import Any

from triton.experimental.gluon import language as gl

from sdrt.kernels.gpu import expressions
from sdrt.kernels.match import Match
from sdrt.kernels.tensor_maps import TensorMap
from sdrt.kernels.triton_launch import TritonLaunch


class RowCount(int):
    """An argument that the compiler assumes nothing of, so that one kernel serves every count."""


def launch(
    match: Match, function: Any, programs: int, *arguments: Any, num_warps: int = 4, **named: Any
) -> TritonLaunch:
    """Generate and compile a kernel of flat arguments that calls `function`.

    A constant is given as a `gl.constexpr`, and an absent pointer as False.
    """
    values: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    modules = {}

    def reference(member: Any) -> str:
        modules[member.__module__] = sys.modules[member.__module__]
        return f"{member.__module__.rpartition('.')[2]}.{member.__name__}"

    def spelled(value: Any, label: str) -> str:
        number = len(values) + len(constants)
        if isinstance(value, gl.constexpr):
            constants[name := f"{label}_{number}".upper()] = value.value
            return name
        if type(value) is tuple:
            return f"({''.join(f'{spelled(each, label)}, ' for each in value)})"
        if isinstance(value, tuple) and not isinstance(value, TensorMap):
            fields = (spelled(each, field) for field, each in value._asdict().items())  # type: ignore[attr-defined]
            return f"{reference(type(value))}({', '.join(fields)})"
        values[name := f"{'M' if isinstance(value, RowCount) else label}_{number}"] = value
        return name

    keywords = "".join(f", {name}={spelled(value, name)}" for name, value in named.items())
    body = (f"{reference(function)}(*{spelled(arguments, 'argument')}{keywords})",)
    kernel = expressions.generate(
        function.__name__, tuple(values), tuple(constants), body, tuple(modules.values()), is_gluon=True
    )
    return TritonLaunch(match, kernel, [programs], **values, **constants, num_warps=num_warps)
