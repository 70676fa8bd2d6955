"""Registering kernels."""

import functools
import importlib
import importlib.util
import inspect
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from sdrt import plugins
from sdrt.errors import KernelError
from sdrt.kernels.call import Call, Execute, Prepared
from sdrt.kernels.formats import Format, Layout
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Pattern

Choices: TypeAlias = Format | Layout | Sequence[Format]
Formats: TypeAlias = Mapping[Any, Choices]  # by an input's name or an output's number
Test: TypeAlias = Callable[[Match], Any]

_BUILT_IN = {"cpu": "sdrt.kernels.cpu", "cuda": "sdrt.kernels.gpu", "rocm": "sdrt.kernels.gpu"}
_KINDS = (*_BUILT_IN, "musa")  # those with a stream that a kernel can run on
_changes = itertools.count(1)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A registered kernel; `sdrt.kernel` describes the fields."""

    name: str
    version: int
    patterns: tuple[Pattern, ...]
    device: str
    priority: int
    prepare: Callable[[Match], Prepared]
    supports: Test | None
    preferred: Test | None
    formats: Formats | Callable[[Match], Formats]
    workspace: int | Callable[[Match], int]
    capture_safe: bool
    replay_reusable: bool
    serial: int = field(default_factory=_changes.__next__, repr=False)

    @property
    def full_name(self) -> str:
        return f"{self.name}.v{self.version}"

    def untaken_attributes(self, match: Match) -> set[str]:
        """The attributes of the matched ops that this kernel would ignore, or that its function cannot be given."""
        if not (function := getattr(self.prepare, "numpy_function", None)):
            return match.unrequested_attributes()
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:  # some functions written in C do not say
            return match.attribute_names()
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return (match.unrequested_attributes() if takes_any else match.attribute_names()) - parameters.keys()

    def unregister(self) -> None:
        if _registry.kernels.get(self.full_name) is self:
            del _registry.kernels[self.full_name]
            _registry.revision = next(_changes)


def is_built_in(prepare: Callable[..., object]) -> bool:
    """A function that `exec` has made may belong to no module."""
    return (getattr(prepare, "__module__", None) or "").startswith("sdrt.kernels.")


@dataclass
class _Registry:
    kernels: dict[str, Kernel] = field(default_factory=dict)
    revision: int = 0


_registry = _Registry()


def kernel(
    name: str,
    op: str | Pattern | Sequence[Pattern] | Callable[..., Any],
    *,
    device: str = "cpu",
    priority: int = 100,
    supports: Test | None = None,
    preferred: Test | None = None,
    formats: Formats | Callable[[Match], Formats] | None = None,
    workspace: int | Callable[[Match], int] = 0,
    capture_safe: bool = False,
    replay_reusable: bool = False,
    version: int = 1,
) -> Callable[[Callable[[Match], Prepared]], Kernel]:
    """Register the decorated function as a kernel's `prepare`: given a Match, it returns what is to run.

    op: an op or its name, a Pattern, or several Patterns for as many outputs.
    priority: higher goes first; sdrt's own kernels stay below 100.
    supports: whether the kernel is right for a match. preferred: whether it is faster there than stock ggml.
    formats: what it can read and write, best first; F32 or I32 in C order for operands left out.
    capture_safe: it does only replayable device work. replay_reusable: and that work needs nothing of one plan's.
    """
    if device not in _KINDS:
        raise KernelError(f"kernel {name}: device must be a kind ({', '.join(_KINDS)}), got {device!r}")
    given: list[Any] = list(op) if isinstance(op, tuple | list) else [op]
    patterns = tuple(item if isinstance(item, Pattern) else Pattern(getattr(item, "__name__", item)) for item in given)
    if not patterns or not isinstance(priority, int):
        raise KernelError(f"kernel {name}: it needs an op or pattern, and a whole number as its priority")

    def register(prepare: Callable[[Match], Prepared]) -> Kernel:
        if not is_built_in(prepare) and name.startswith(f"{device}."):
            _load_built_in(device)  # so that a clash with one of ours is reported here
        flags = capture_safe or replay_reusable, replay_reusable
        new = Kernel(
            name, version, patterns, device, priority, prepare, supports, preferred, formats or {}, workspace, *flags
        )
        if new.full_name in _registry.kernels:
            raise KernelError(f"a kernel named {new.full_name} exists already; rename it or raise its version")
        _registry.kernels[new.full_name] = new
        _registry.revision = next(_changes)
        return new

    return register


def numpy_kernel(name: str, op: Any, **options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Register a NumPy function as a CPU kernel. `options` are those of `sdrt.kernel`.

    The function takes the inputs in order (None for an absent one) and the matched ops' attributes by name, and
    returns an array for each output. It is not used where an op has an attribute that it has no parameter for.
    """
    if options.get("device", "cpu") != "cpu" or options.get("capture_safe") or options.get("replay_reusable"):
        raise KernelError(
            f"kernel {name}: a NumPy function runs on the host, so it is for the CPU and not capture-safe"
        )

    def register(function: Callable[..., Any]) -> Kernel:
        @functools.wraps(function)
        def prepare(match: Match) -> Execute:
            attrs = {key: value for node in match.binding.nodes.values() for key, value in node.attrs.items()}
            return functools.partial(_run_numpy, name, function, attrs)

        vars(prepare)["numpy_function"] = function
        return kernel(name, op, **options)(prepare)

    return register


def _run_numpy(name: str, function: Callable[..., Any], attrs: Mapping[str, Any], call: Call) -> None:
    returned = function(*(call.array(key) if address else None for key, address in call.inputs.items()), **attrs)
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    shapes, wanted = [np.shape(result) for result in results], [tensor.shape for tensor in call.match.outputs]
    if returned is None or shapes != wanted:
        raise KernelError(f"kernel {name} returned {'None' if returned is None else shapes} instead of shapes {wanted}")
    for number, result in enumerate(results):
        call.array(number)[...] = result


def registered_kernels(device: str | None = None) -> list[Kernel]:
    """The kernels for one kind of device, or for all, highest priority first."""
    for kind in [device] if device else _BUILT_IN:
        _load_built_in(kind)
    plugins.load("sdrt.kernels")
    chosen = (item for item in _registry.kernels.values() if device in (None, item.device))
    return sorted(chosen, key=lambda item: -item.priority)


def revision(*kinds: str) -> int:
    """Rises with each change to the registry, so that plans made before it are not used again."""
    for kind in kinds:
        _load_built_in(kind)
    plugins.load("sdrt.kernels")
    return _registry.revision


@functools.cache
def _load_built_in(kind: str) -> None:
    if kind not in _BUILT_IN:
        return
    if kind != "cpu" and not importlib.util.find_spec("triton"):
        logging.getLogger("sdrt").warning("sdrt's %s kernels are off; `pip install triton==3.6.0` turns them on", kind)
    else:
        importlib.import_module(_BUILT_IN[kind])
