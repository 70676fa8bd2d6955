"""`sdrt.jit`: tracing a function once for each kind of call, and running its plans."""

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, overload

from cachetools import LRUCache

from sdrt.errors import GraphError, SettingError
from sdrt.graph import module
from sdrt.graph.dtypes import BF16, F16, F32, as_dtype
from sdrt.graph.padding import circular_axes
from sdrt.kernels import registry
from sdrt.runtime.calls import Call
from sdrt.runtime.compiler.options import ATTENTIONS, CONVOLUTIONS, Options
from sdrt.runtime.compiler.report import PlanReport, StepReport
from sdrt.runtime.cutting import DeviceSplit
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.loader import DERIVE_WEIGHT
from sdrt.runtime.devices.lock import LOCK, gc_paused
from sdrt.runtime.devices.streaming import StreamingConfig
from sdrt.runtime.folding import folded
from sdrt.runtime.plan import Argument, ExecutionPlan
from sdrt.runtime.state import state_uses
from sdrt.runtime.traced import BlockKey, PlanCallback, StreamedBlocks, Traced, with_new_outputs
from sdrt.runtime.tracing import apart_from_other_traces, trace


class Jitted:
    """A function that is traced, compiled and run on a device. `sdrt.jit` returns one."""

    def __init__(
        self,
        function: Callable[..., Any],
        device: str | Device | None,
        options: Options,
        cut: bool,
        max_plans: int,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._device = device
        self._options = options
        self._cut = cut
        self.device_split: DeviceSplit = ()  # the devices that a cut function's blocks are spread over

        self._traces: LRUCache[Hashable, Traced] = LRUCache(maxsize=max_plans)
        self._revisions: tuple[int, int] | None = None  # of the kernels and modules that were traced

        self._streaming: dict[Device, StreamingConfig] = {}
        self._streamed_blocks: StreamedBlocks = {}
        self._streaming_traces: weakref.WeakSet[Traced] = weakref.WeakSet()  # those set up for it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._name, args, kwargs)
        if call.is_traced:
            return self._function(*args, **kwargs)
        with LOCK:
            traced, arrays = self._prepare(call)
            if state_uses.get() is not None and (traced.results.read or traced.results.writes):
                return self._function(*args, **kwargs)  # it belongs to each call of the function that is traced
            return self._run(traced, arrays)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Bind `self`, so that `sdrt.jit` can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def explain(self, *args: Any, **kwargs: Any) -> PlanReport:
        """Report the plan for these arguments: its kernels, refusals, fallbacks and workspace.

        Nothing is allocated or run.
        """
        with LOCK:
            traced, _ = self._prepare(Call(self._name, args, kwargs))
            return traced.report

    def profile(self, *args: Any, **kwargs: Any) -> list[tuple[StepReport, float]]:
        """Time each step apart from the others, in seconds, after one ordinary run. No state is written."""
        timings: list[tuple[StepReport, float]] = []

        def time_steps(plan: ExecutionPlan, arguments: list[Argument]) -> None:
            timings.extend(plan.profile(arguments))

        with LOCK:
            traced, arrays = self._prepare(Call(self._name, args, kwargs))
            self._run(traced, arrays, after_plan=time_steps)
        return timings

    @property
    def options(self) -> Options:
        """The compiler's switches. Setting them drops every trace."""
        return self._options

    @options.setter
    def options(self, options: Options) -> None:
        with LOCK:
            self._options = options
            self._traces.clear()
            self._streamed_blocks = {}

    def traced_for(self, args: tuple[Any, ...]) -> Traced:
        """Trace and compile for these arguments, without reading their values or running anything."""
        traced, _ = self._prepare(Call(self._name, args, {}), shapes_only=True)
        return traced

    def set_streaming(self, configs: dict[Device, StreamingConfig]) -> None:
        """Choose which weights later calls stream, and free the staging buffers of the others."""
        if configs == self._streaming:
            return
        self._streaming = configs
        for traced in self._streaming_traces:
            traced.set_streaming({}, {})
        self._streaming_traces.clear()
        self._streamed_blocks = {
            key: block for key, block in self._streamed_blocks.items() if _is_streamed(key, configs)
        }

    def _run(self, traced: Traced, arrays: list[Argument], after_plan: PlanCallback | None = None) -> Any:
        if self._streaming and traced not in self._streaming_traces:
            self._streamed_blocks |= traced.set_streaming(self._streaming, self._streamed_blocks)
            self._streaming_traces.add(traced)
        return traced.run(arrays, after_plan)

    def _prepare(self, call: Call, shapes_only: bool = False) -> tuple[Traced, list[Argument]]:
        """Find or make the trace for a call, and return it with the call's arrays."""
        device = discovery.device(self._device or call.device)
        described, arrays = call.describe(device, shapes_only)
        self._drop_stale_traces()
        threads = discovery.device("cpu").info.processors  # which the CPU's kernels are prepared for
        key = (described, device, threads, circular_axes.get())
        try:
            return self._traces[key], arrays
        except KeyError:
            pass  # tracing here would chain its errors to this one
        self._drop_stale_traces(device.kind, "cpu", *(split_device.kind for split_device, _ in self.device_split))
        with gc_paused(), apart_from_other_traces():
            traced = self._traces[key] = self._trace(call.signature(arrays), device)
        return traced, arrays

    def _drop_stale_traces(self, *kinds: str) -> None:
        """Load these kinds of device's kernels. Drop every trace if kernels or any module's weights have changed."""
        revisions = (registry.revision(*kinds), module.revision())
        if revisions != self._revisions:
            self._traces.clear()
            self._revisions = revisions

    def _trace(self, signature: Any, device: Device) -> Traced:
        if self._options.disable:
            _check_kernel_names(self._options.disable)
        graph, results = trace(self._name, self._function, signature)
        for state in (*results.read, *(write.state for write in results.writes)):
            state.check_device(device)
        if self._options.fold:
            graph, results = with_new_outputs(folded(graph, device, self._options), graph, results)
        split = self.device_split if self.device_split and not results.read else ((device, 1),)  # states stay put
        return Traced(graph, results, split, self._options, self._cut)


def _check_kernel_names(names: frozenset[str]) -> None:
    known = {DERIVE_WEIGHT}
    for kernel in registry.registered_kernels():
        known |= {kernel.name, kernel.full_name}
    if unknown := names - known:
        raise SettingError(f"cannot disable {', '.join(sorted(unknown))}: `sdrt kernels` lists the kernels")


def _is_streamed(block: BlockKey, configs: dict[Device, StreamingConfig]) -> bool:
    """Say whether these configs stream all of a block, and stage it as it is staged now."""
    config = configs.get(block.device, StreamingConfig())
    return config.staged == block.staged and all(weight_id in config.weights for weight_id, _ in block.weights)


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
    convolution: str = "exact",
    stock: bool = False,
    disable: Iterable[str] = (),
    capture: bool = True,
    fold: bool = True,
    cut: bool = False,
    max_plans: int = 8,
) -> Any:
    """Run a function of tensors on a device. It takes NumPy or device arrays, and returns device arrays.

    The function is traced once for each combination of shapes, types and other arguments.

    device: by default, where the device arrays are; or else the first GPU; or else the CPU.
    precision: "f16" or "bf16" lets a GPU multiply in that type. By default it keeps the types
        that it is given. A processor with AMX or AVX-512 BF16 takes "bf16" too.
    precise: on a GPU, keep what norms and sums read in F32, round no activation to 8 bits, and
        scale what a convolution reads into F16's range.
    attention: "sage" lets a GPU attend in 8 bits, in the best of the modes "sage1", "sage2" and
        "sage2++" that it has. "auto" does so only for long sequences, where it pays.
    convolution: "int8" lets a processor that multiplies in BF16 convolve in 8 bits after a norm and a SiLU.
    stock: use kernels only where stock ggml has nothing.
    disable: names of kernels to leave out.
    capture: record a GPU's work as a CUDA graph on the second run, and replay it from then on.
    fold: compute expressions of weights alone once, and give products with weights to `linear`.
    cut: run each `sdrt.block` as a plan of its own.
    max_plans: how many traces to keep.
    """
    dtype = None if precision is None else as_dtype(precision)
    if dtype not in (None, F32, F16, BF16):
        raise SettingError(f"precision must be f32, f16 or bf16, got {precision!r}")
    for name, value, choices in (("attention", attention, ATTENTIONS), ("convolution", convolution, CONVOLUTIONS)):
        if value not in choices:
            raise SettingError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    if not isinstance(max_plans, int) or max_plans < 1:
        raise SettingError(f"max_plans must be at least 1, got {max_plans!r}")
    options = Options(
        stock=stock,
        disable=frozenset([disable] if isinstance(disable, str) else disable),
        capture=capture,
        fold=fold,
        precision=dtype,
        attention=attention,
        convolution=convolution,
        precise=precise,
    )

    def wrap(function: Callable[..., Any]) -> Jitted:
        if not callable(function):
            raise GraphError(f"sdrt.jit takes a function, got {function!r}; name a device with device=")
        return Jitted(function, device, options, cut, max_plans)

    return wrap if function is None else wrap(function)
