"""`sdrt.jit`: tracing a function once for each kind of call, and running its plans."""

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, overload

from sdrt.errors import GraphError, SettingError
from sdrt.graph import module
from sdrt.graph.dtypes import BF16, F16, F32, activation_type, as_dtype, as_host_array
from sdrt.graph.ops import checks
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight
from sdrt.kernels import registry
from sdrt.runtime.compiler.options import ATTENTIONS, Options
from sdrt.runtime.compiler.report import PlanReport, StepReport
from sdrt.runtime.cutting import Shares
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.array import DeviceArray, native
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.lock import LOCK, collector_paused
from sdrt.runtime.devices.store import Key
from sdrt.runtime.devices.streaming import Streaming
from sdrt.runtime.lru import Lru
from sdrt.runtime.plan import Argument
from sdrt.runtime.traced import Parcels, Traced
from sdrt.runtime.tracing import ArrayArgument, FixedArgument, trace
from sdrt.runtime.trees import frozen, leaves, map_leaves


class Jitted:
    """What `sdrt.jit` returns."""

    def __init__(
        self, function: Callable[..., Any], device: str | Device | None, options: Options, cut: bool, max_plans: int
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._device, self._options, self._cut = function, device, options, cut
        self._traced: Lru[Traced] = Lru(max_plans)
        self.shares: Shares = ()  # over which a cut function is spread
        self._streaming: dict[Device, Streaming] = {}
        self._parcels: Parcels = {}
        self._ticketed: weakref.WeakSet[Traced] = weakref.WeakSet()
        self._revisions: tuple[int, int] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, Tensor) and not isinstance(leaf, Weight) for leaf in leaves((args, kwargs))):
            return self._function(*args, **kwargs)  # called while another function is traced
        with LOCK:
            traced, arrays = self._prepare(args, kwargs)
            return self._run(traced, arrays)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def explain(self, *args: Any, **kwargs: Any) -> PlanReport:
        """The plan for these arguments: its kernels, refusals, fallbacks and workspace. Nothing is allocated or run."""
        with LOCK:
            return self._prepare(args, kwargs)[0].report

    def profile(self, *args: Any, **kwargs: Any) -> list[tuple[StepReport, float]]:
        """Each step with its seconds, timed apart from the others after one ordinary run."""
        timings: list[tuple[StepReport, float]] = []
        with LOCK:
            traced, arrays = self._prepare(args, kwargs)
            self._run(traced, arrays, lambda plan, given: timings.extend(plan.profile(given)))
        return timings

    @property
    def options(self) -> Options:
        return self._options

    @options.setter
    def options(self, options: Options) -> None:
        with LOCK:
            self._options = options
            self._traced.clear()
            self._parcels = {}

    def traced_for(self, args: tuple[Any, ...]) -> Traced:
        """Arrays are not read."""
        return self._prepare(args, {}, shapes_only=True)[0]

    def set_streaming(self, wanted: dict[Device, Streaming]) -> None:
        if wanted != self._streaming:
            self._streaming = wanted
            for traced in self._traced.values():
                traced.stream({}, {})
            self._ticketed.clear()
            self._parcels = {key: x for key, x in self._parcels.items() if _is_wanted(key, wanted)}

    def _run(self, traced: Traced, arrays: list[Argument], visit: Any = None) -> Any:
        if self._streaming and traced not in self._ticketed:
            self._parcels |= traced.stream(self._streaming, self._parcels)
            self._ticketed.add(traced)
        return traced.run(arrays, visit)

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], shapes_only: bool = False
    ) -> tuple[Traced, list[Argument]]:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        args, kwargs = map_leaves(native, (args, kwargs))
        on_device = (leaf.device for leaf in leaves((args, kwargs)) if isinstance(leaf, DeviceArray))
        device = discovery.device(self._device or next(on_device, None))
        arrays: list[Argument] = []

        def describe(leaf: Any) -> ArrayArgument | FixedArgument:
            if isinstance(leaf, Weight) or not hasattr(leaf, "__array__"):
                return _fixed(name, leaf)
            as_it_is = shapes_only or (isinstance(leaf, DeviceArray) and leaf.device is device)
            arrays.append(array := leaf if as_it_is else as_host_array(leaf, name))
            return ArrayArgument(checks.check_shape(name, array.shape), activation_type(as_dtype(array.dtype)))

        call = map_leaves(describe, (args, kwargs))
        if self._revisions != (
            revisions := (registry.revision(device.kind, "cpu", *(x.kind for x, _ in self.shares)), module.revision())
        ):
            self._traced.clear()
            self._revisions = revisions
        key = (frozen(call), device, discovery.device("cpu").info)  # kernels are prepared for a number of threads
        if not (traced := self._traced.get(key)):
            with collector_paused():
                traced = self._traced.put(key, self._trace(name, call, device))
        return traced, arrays

    def _trace(self, name: str, call: Any, device: Device) -> Traced:
        if self._options.disable:
            known = {label for item in registry.registered_kernels() for label in (item.name, item.full_name)}
            if unknown := self._options.disable - known:
                raise SettingError(f"cannot disable {', '.join(sorted(unknown))}: `sdrt kernels` lists the kernels")
        graph, results = trace(name, self._function, call)
        return Traced(graph, results, self.shares or ((device, 1),), self._options, self._cut)


def _is_wanted(parcel: tuple[Device, bool, frozenset[Key]], wanted: dict[Device, Streaming]) -> bool:
    device, staged, keys = parcel
    streaming = wanted.get(device, Streaming())
    return streaming.staged == staged and all(weight in streaming.weights for weight, _ in keys)


def _fixed(name: str, value: Any) -> FixedArgument:
    if isinstance(value, Weight):
        return FixedArgument((Weight, id(value)), value)
    if not isinstance(value, Hashable):
        raise GraphError(f"{name}: an argument must be an array or hashable, got {type(value).__name__}")
    return FixedArgument((type(value), value.hex() if isinstance(value, float) else value), value)


@overload
def jit(function: Callable[..., Any], /, device: str | Device | None = None, **options: Any) -> Jitted: ...
@overload
def jit(*, device: str | Device | None = None, **options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    device: str | Device | None = None,
    *,
    precision: Any = None,
    precise: bool = False,
    attention: str = "exact",
    stock: bool = False,
    disable: Iterable[str] = (),
    capture: bool = True,
    cut: bool = False,
    max_plans: int = 8,
) -> Any:
    """Run a function of tensors on a device. It takes NumPy or device arrays, and returns device arrays.

    The function is traced once for each combination of shapes, types and other arguments.

    device: by default, where the device arrays are; or else the first GPU; or else the CPU.
    precision: "f16" or "bf16" lets a GPU multiply in that type. By default it keeps the types that it is given.
    precise: on a GPU, keep what norms and sums read in F32, round no activation to 8 bits, and scale what a
        convolution reads into F16's range.
    attention: "sage" lets a GPU attend in 8 bits, in the best of the modes "sage1", "sage2" and "sage2++" that it has.
    stock: use kernels only where stock ggml has nothing. disable: names of kernels to leave out.
    capture: record a GPU's work on the second run, and replay it from then on.
    cut: run each `sdrt.block` as a plan of its own. max_plans: how many traces to keep.
    """
    dtype = None if precision is None else as_dtype(precision)
    if dtype not in (None, F32, F16, BF16):
        raise SettingError(f"precision must be f32, f16 or bf16, got {precision!r}")
    if attention not in ATTENTIONS:
        raise SettingError(f"attention must be one of {', '.join(ATTENTIONS)}; got {attention!r}")
    if not isinstance(max_plans, int) or max_plans < 1:
        raise SettingError(f"max_plans must be at least 1, got {max_plans!r}")
    disabled = frozenset([disable] if isinstance(disable, str) else disable)
    options = Options(stock, disabled, capture, dtype, attention, precise)

    def wrap(function: Callable[..., Any]) -> Jitted:
        if not callable(function):
            raise GraphError(f"sdrt.jit takes a function, got {function!r}; name a device with device=")
        return Jitted(function, device, options, cut, max_plans)

    return wrap if function is None else wrap(function)
