"""`sdrt selftest --model`: one short generation, with each part held against a plain F32 run on the CPU.

The reference is given the very inputs that the part got, so a part is never blamed for an earlier one's error.
"""

import contextlib
import dataclasses
import importlib.metadata
import math
import platform
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import sdrt
from sdrt.errors import KernelError, ModelError, NotFiniteError
from sdrt.families.base import can_encode
from sdrt.graph.dtypes import BF16, F16, F32, DType
from sdrt.pipeline.clips import stand_in_frame
from sdrt.pipeline.loaded import LoadedModel
from sdrt.pipeline.memory.planner import Runner
from sdrt.pipeline.pipeline import Pipeline
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.devices.array import DeviceArray
from sdrt.runtime.trees import leaves, map_leaves
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.retype import storage_type

_SIDE = 256
_STEPS = 4  # a GPU replays its capture from the third
_PROMPT = "a red kite with a long tail over a stormy sea at dusk, a lighthouse on a cliff, film photograph"
_NEGATIVE_PROMPT = "a blurry drawing with a frame and a signature, pale colours"
# The relative error that rounding may explain. A wrong kernel gives several times as much.
_LIMITS: dict[DType | None, float] = {F32: 5e-3, F16: 3e-2, BF16: 1e-1}
_8_BIT_LIMIT = 0.2
_PACKAGES = ("numpy", "triton", "nvidia-cudnn-frontend")


class _Call(NamedTuple):
    arguments: tuple[Any, ...]
    result: Any


def _on_host(tree: Any) -> Any:
    return map_leaves(lambda leaf: np.array(leaf) if isinstance(leaf, DeviceArray | np.ndarray) else leaf, tree)


def _call_part(loaded: LoadedModel, runner: Runner, arguments: tuple[Any, ...], times: int = 1) -> Any:
    """Call one part by itself so many `times`, and return its last result."""
    loaded.planner.plan(lambda: runner(*arguments), 0)
    return [_on_host(runner(*arguments)) for _ in range(times)][-1]


def _short_settings(pipeline: Pipeline, width: int | None, height: int | None) -> dict[str, Any]:
    """Choose the settings of a short generation that runs every part."""
    model = pipeline.loaded.model
    width = width or min(_SIDE, pipeline.defaults["width"])
    height = height or min(_SIDE, pipeline.defaults["height"])
    settings: dict[str, Any] = {"width": width, "height": height, "steps": _STEPS, "seed": 1}
    if model.encoders:
        settings["prompt"] = _PROMPT
        if pipeline.defaults.get("cfg_scale") not in (0, 1):
            settings["negative_prompt"] = _NEGATIVE_PROMPT
    if model.makes_video:  # a later frame's call cannot be repeated by itself
        settings |= {"video_frames": 1, **stand_in_frame(model)}
    if can_encode(model):
        colours = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
        settings["init_img"] = Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)
        settings["strength"] = 0.9
    return settings


def _last_calls(pipeline: Pipeline, settings: dict[str, Any]) -> dict[Runner, _Call]:
    """Generate, and return each part's last call. After a value that is not finite, there are no further calls."""
    calls: dict[Runner, _Call] = {}

    def remember(runner: Runner, arguments: tuple[Any, ...], result: Any) -> None:
        calls[runner] = _Call(_on_host(arguments), _on_host(result))

    pipeline.loaded.planner.watch = remember
    with contextlib.suppress(NotFiniteError):
        pipeline.generate(**settings)
    pipeline.loaded.planner.watch = None
    return calls


def _weight_types(pipeline: Pipeline) -> str:
    """Count each network's tensors by type."""
    parts = []
    for name, network in pipeline.loaded.model.networks.items():
        counts = Counter(weight.dtype.name for weight in network.named_weights().values())
        parts.append(f"{name} {', '.join(f'{count} {dtype}' for dtype, count in counts.most_common())}")
    return "; ".join(parts)


def _reference(checkpoint: Checkpoint, type: str | None, max_ram: float | None) -> LoadedModel:
    """Load a model for stock ggml on the CPU. Its weights are rounded to the `type`, and then widened to F32."""
    blueprint = Pipeline(checkpoint, "cpu", stock=True, max_ram=max_ram).loaded.blueprint
    return LoadedModel(blueprint.retyped(storage_type(type) if type else None), F32)


def diagnose(checkpoint: Checkpoint, width: int | None, height: int | None, **options: Any) -> Iterator[str]:
    """Yield the lines of a report, which has no path in it. If a part differs, an error says what to do.

    `options` are those of `sdrt.load`.
    """
    subject = Pipeline(checkpoint, **options)
    reference = _reference(checkpoint, options.get("type"), options.get("max_ram"))
    twins = dict(zip(subject.loaded.compiler.runners, reference.compiler.runners, strict=True))
    settings = _short_settings(subject, width, height)
    yield from _header(subject, settings, options)

    calls = _last_calls(subject, settings)
    yield f"{'part':<26}{'device':<9}{'type':<6}{'error':<9}{'limit':<9}"
    first_fault = None
    for runner, call in calls.items():
        want = _call_part(reference, twins[runner], call.arguments)
        device = runner.jitted.explain(*call.arguments).device
        error = _difference(call.result, want)
        limit = _limit(runner)
        verdict = "ok" if error <= limit else "DIFFERS" if _is_finite(want) else "NOT FINITE, in F32 too"
        yield f"{runner.label:<26}{device:<9}{runner.jitted.options.precision!s:<6}{error:<9.1e}{limit:<9.0e}{verdict}"
        if not error <= limit and not first_fault:
            first_fault = runner, call, want
    if not first_fault:
        yield "Every part agrees with its F32 run."
        return

    runner, call, want = first_fault
    if not _is_finite(want):
        raise ModelError(f"the part {runner.label!r} is not finite in F32 either. Download its weights again.")
    yield f"The first part that differs is {runner.label!r}. Its kernels: {', '.join(_kernels(runner, call)) or 'none'}"
    for flag, changed in _remedies(runner, call):
        error = _difference(_with_options(subject, runner, changed, call), want)
        yield f"  with {flag:<44}{error:.1e}"
        if error <= _limit(runner):
            raise KernelError(f"the part {runner.label!r} is wrong here. Run with {flag}, and report this output.")
    raise KernelError(
        f"the part {runner.label!r} is wrong here, with stock ggml too. "
        "Run with --type f32 or --device cpu, and report this output."
    )


def _header(subject: Pipeline, settings: dict[str, Any], options: dict[str, Any]) -> Iterator[str]:
    device = subject.device
    installed = {each.name: each.version for name in _PACKAGES for each in importlib.metadata.distributions(name=name)}
    switches = {name: x for name, x in options.items() if name != "device" and bool(x) != (name == "capture")}
    yield f"sdrt {sdrt.__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield f"packages  {', '.join(f'{name} {version}' for name, version in installed.items())}"
    yield f"device    {device.name}, {device.description}, {device.info.architecture}"
    yield f"model     {subject.name} ({subject.family})"
    yield f"weights   {_weight_types(subject)}"
    yield f"run       {settings['width']}x{settings['height']}, {_STEPS} steps, options {switches or 'as by default'}"


def _is_finite(result: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in leaves(result) if leaf is not None)


def _difference(got: Any, want: Any) -> float:
    """Take the larger of the relative errors in the 2-norm and in the median, which a few huge channels cannot hide."""
    if not _is_finite(got) or not _is_finite(want):
        return math.inf
    worst = 0.0
    for ours, theirs in zip(leaves(got), leaves(want), strict=True):
        if theirs is not None:
            sizes = np.abs(theirs.astype(np.float64))
            errors = np.abs(ours.astype(np.float64) - theirs)
            for measure in (np.linalg.norm, np.median):
                worst = max(worst, float(measure(errors) / (measure(sizes) + 1e-30)))
    return worst


def _limit(runner: Runner) -> float:
    options = runner.jitted.options
    in_8_bits = runner.quantised or options.attention != "exact" or options.convolution != "exact"
    return _8_BIT_LIMIT if in_8_bits else _LIMITS[options.precision]


def _kernels(runner: Runner, call: _Call) -> list[str]:
    steps = runner.jitted.explain(*call.arguments).steps
    return sorted({step.kernel.rpartition(".v")[0] for step in steps if step.kernel})


def _remedies(runner: Runner, call: _Call) -> Iterator[tuple[str, Options]]:
    """Yield flags that may mend the part, the mildest first, each with the options that it stands for."""
    options = runner.jitted.options
    if options.capture and runner.jitted.explain(*call.arguments).device != "cpu":
        yield "--no-capture", dataclasses.replace(options, capture=False)
    for kernel in _kernels(runner, call):
        yield f"--disable-kernel {kernel}", dataclasses.replace(options, disable=options.disable | {kernel})
    if not options.stock:
        yield "--stock", dataclasses.replace(options, stock=True)


def _with_options(subject: Pipeline, runner: Runner, options: Options, call: _Call) -> Any:
    before = runner.jitted.options
    runner.set_options(options)
    try:
        return _call_part(subject.loaded, runner, call.arguments, times=1 if subject.device.kind == "cpu" else 3)
    except KernelError:  # nothing else can do that kernel's work
        return np.array(math.nan)
    finally:
        runner.set_options(before)
