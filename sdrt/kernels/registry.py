"""The registry of kernels, and the decorators that add to it."""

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
_revisions = itertools.count(1)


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
    serial: int = field(default_factory=_revisions.__next__, repr=False)

    @property
    def full_name(self) -> str:
        return f"{self.name}.v{self.version}"

    def untaken_attributes(self, match: Match) -> set[str]:
        """Return the attributes of the matched ops that this kernel would ignore or cannot be given."""
        function = getattr(self.prepare, "numpy_function", None)
        if not function:
            return match.unrequested_attributes()
        return _numpy_arguments(function, match)[1]

    def stated_formats(self, match: Match) -> Formats:
        return self.formats(match) if callable(self.formats) else self.formats

    def unregister(self) -> None:
        if _registry.kernels.get(self.full_name) is self:
            del _registry.kernels[self.full_name]
            _registry.revision = next(_revisions)


def is_built_in(prepare: Callable[..., object]) -> bool:
    """Say whether a kernel's `prepare` is one of sdrt's own."""
    module = getattr(prepare, "__module__", None) or ""  # what `exec` has made may have none
    return module.startswith("sdrt.kernels.")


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
    """Register the decorated function as a kernel's `prepare`.

    That is given a Match, and returns what is to run.

    op: an op or its name, a Pattern, or several Patterns for as many outputs.
    priority: higher goes first; sdrt's own kernels stay below 100.
    supports: whether the kernel is right for a match.
    preferred: whether it is faster there than stock ggml.
    formats: what it can read and write, best first; F32 or I32 in C order for operands left out.
    workspace: the bytes of scratch memory that it needs.
    capture_safe: it does only replayable device work.
    replay_reusable: and that work needs nothing of one plan's.
    """
    if device not in _KINDS:
        raise KernelError(f"kernel {name}: device must be a kind ({', '.join(_KINDS)}), got {device!r}")
    roots: list[Any] = list(op) if isinstance(op, tuple | list) else [op]
    patterns = tuple(_as_pattern(root) for root in roots)
    if not patterns or not isinstance(priority, int):
        raise KernelError(f"kernel {name}: it needs an op or pattern, and a whole number as its priority")

    def register(prepare: Callable[[Match], Prepared]) -> Kernel:
        if not is_built_in(prepare) and name.startswith(f"{device}."):
            _load_built_in(device)  # so that a clash with one of ours is reported here
        new = Kernel(
            name=name,
            version=version,
            patterns=patterns,
            device=device,
            priority=priority,
            prepare=prepare,
            supports=supports,
            preferred=preferred,
            formats=formats or {},
            workspace=workspace,
            capture_safe=capture_safe or replay_reusable,
            replay_reusable=replay_reusable,
        )
        if new.full_name in _registry.kernels:
            raise KernelError(f"a kernel named {new.full_name} exists already; rename it or raise its version")
        _registry.kernels[new.full_name] = new
        _registry.revision = next(_revisions)
        return new

    return register


def _as_pattern(op: Any) -> Pattern:
    """Return the Pattern for an op, an op's name or a Pattern."""
    if isinstance(op, Pattern):
        return op
    return Pattern(getattr(op, "__name__", op))


def numpy_kernel(name: str, op: Any, **options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Register a NumPy function as a CPU kernel. `options` are those of `sdrt.kernel`.

    The function takes the inputs in order (None for an absent one) and the matched ops' attributes
    by name, and returns an array for each output. It is not used where an op has an attribute that
    it has no parameter for. Where two ops have an attribute of one name, give each a label, and the
    function a parameter of that label for its attributes.
    """
    is_captured = options.get("capture_safe") or options.get("replay_reusable")
    if options.get("device", "cpu") != "cpu" or is_captured:
        raise KernelError(
            f"kernel {name}: a NumPy function runs on the host, so it is for the CPU and not capture-safe"
        )

    def register(function: Callable[..., Any]) -> Kernel:
        @functools.wraps(function)
        def prepare(match: Match) -> Execute:
            return functools.partial(_run_numpy, name, function, _numpy_arguments(function, match)[0])

        vars(prepare)["numpy_function"] = function
        return kernel(name, op, **options)(prepare)

    return register


def _numpy_arguments(function: Callable[..., Any], match: Match) -> tuple[dict[str, Any], set[str]]:
    """Return the attributes to pass to a NumPy function, and the names of those that it would lose.

    A parameter that has an op's label gets all of that op's. Others go by their own names, if only one op has them.
    """
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # some functions written in C do not say
        return {}, match.attribute_names()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    by_name = list(parameters)[len(match.inputs) :]
    labels = [pattern.label for pattern in match.binding.nodes]
    passed: dict[str, Any] = {}
    lost = set()
    for pattern, node in match.binding.nodes.items():
        if (
            pattern.label in by_name
            and pattern.label not in match.attribute_names()
            and labels.count(pattern.label) == 1
        ):
            passed[pattern.label] = node.attrs
            continue
        for name, value in node.attrs.items():
            is_taken = name in parameters or (takes_any and name not in match.unrequested_attributes())
            if not is_taken or passed.setdefault(name, value) != value:
                lost.add(name)
    return passed, lost


def _run_numpy(name: str, function: Callable[..., Any], attrs: Mapping[str, Any], call: Call) -> None:
    """Call a NumPy kernel's function, and copy what it returns into the outputs."""
    inputs = [call.array(operand) if address else None for operand, address in call.inputs.items()]
    returned = function(*inputs, **attrs)
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    shapes = [np.shape(result) for result in results]
    wanted = [tensor.shape for tensor in call.match.outputs]
    if returned is None or shapes != wanted:
        raise KernelError(f"kernel {name} returned {'None' if returned is None else shapes} instead of shapes {wanted}")
    for number, result in enumerate(results):
        call.array(number)[...] = result


def registered_kernels(device: str | None = None) -> list[Kernel]:
    """Return the kernels for one kind of device, or for all: by priority, and of one name the newest first."""
    for kind in [device] if device else _BUILT_IN:
        _load_built_in(kind)
    plugins.load("sdrt.kernels")
    kernels = [kernel for kernel in _registry.kernels.values() if device in (None, kernel.device)]
    first_places = {kernel.name: place for place, kernel in reversed(list(enumerate(kernels)))}
    return sorted(kernels, key=lambda kernel: (-kernel.priority, first_places[kernel.name], -kernel.version))


def revision(*kinds: str) -> int:
    """Return a number that rises with each change to the registry, so that older plans are dropped."""
    for kind in kinds:
        _load_built_in(kind)
    plugins.load("sdrt.kernels")
    return _registry.revision


@functools.cache
def _load_built_in(kind: str) -> None:
    """Register sdrt's own kernels for a kind of device, by importing them."""
    if kind not in _BUILT_IN:
        return
    if kind != "cpu" and not importlib.util.find_spec("triton"):
        logging.getLogger("sdrt").warning("sdrt's %s kernels are off; `pip install triton==3.6.0` turns them on", kind)
    else:
        importlib.import_module(_BUILT_IN[kind])
