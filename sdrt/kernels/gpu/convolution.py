"""Channels-last convolution as an implicit GEMM, with upsampling, bias and an addend folded in.

Doubling the size and then convolving by 3x3 is done as four 2x2 convolutions, one for each parity
of the result's pixels, which takes 4/9 of the multiplications. A video VAE's convolution over three frames
reads each where it lies.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import triton

from sdrt.graph.dtypes import BF16, F16, F32
from sdrt.graph.tensor import producer
from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import Execute
from sdrt.kernels.formats import CHANNELS_LAST, Format
from sdrt.kernels.gpu import common, cudnn, f16_range
from sdrt.kernels.gpu.common import formats_of, lossless_types
from sdrt.kernels.gpu.configs import FEW_ROWS, Config, ProductShape, product_configs
from sdrt.kernels.gpu.convolution_kernels import epilogue, fold_taps, implicit_gemm
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.pattern import Pattern
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate, size_class

_MAX_SPLITS = 16
_MIN_STEPS_PER_SPLIT = 8
_FOLD_BLOCK = 1024
_FRAMES = ("earliest", "earlier", "x")
_OF_FRAMES = Pattern("add", Pattern("conv2d", Pattern("concat", *_FRAMES), "weight", "bias"), "addend", optional=True)
_PERSISTENT_CONFIGS = (
    Config(128, 128, 64, 4, 3, programs_per_sm=2),
    Config(256, 128, 64, 8, 3, programs_per_sm=1),
    Config(128, 64, 64, 4, 4, programs_per_sm=2),
)


def _needs_scaling(match: Match) -> bool:
    """Say whether x may lie past F16's range, as a VAE's residual stream does.

    A norm's result never does, nor what is F16 already.
    """
    source = producer(match["x"])
    while source and source.op.name in ("silu", "transpose"):
        source = producer(source.present_inputs[0])
    is_normed = match["x"].dtype is F16 or (source is not None and source.op.name in ("group_norm", "rms_norm"))
    return match.precise and match.product_type("x", "weight") is F16 and not is_normed


def _formats(match: Match) -> Formats:
    compute = match.product_type("x", "weight")
    x_types = [F32] if _needs_scaling(match) else [compute, *lossless_types(match["x"])]
    if match.has("concat"):
        x_types = [compute]
    addend_types = lossless_types(match.inputs["addend"])
    if compute is BF16 and not match.precise:
        addend_types.append(BF16)
    return {
        **{name: formats_of(x_types, CHANNELS_LAST) for name in _FRAMES if name in match.inputs},
        "weight": Format(common.weight_type(match["weight"], compute), CHANNELS_LAST),
        "addend": formats_of(addend_types, CHANNELS_LAST),
        0: formats_of([compute, F32], CHANNELS_LAST),
    }


class _Convolution:
    """The sizes and operands of one match, and the variants that can run it."""

    def __init__(self, match: Match) -> None:
        self.match = match
        self.attrs = match.attrs("conv2d")
        self.compute = match.product_type("x", "weight")
        self.batch, self.in_channels, self.height, self.width = match["x"].shape
        _, self.out_channels, self.out_height, self.out_width = match.outputs[0].shape
        self.pixels = self.batch * self.out_height * self.out_width
        self.taps = match["weight"].shape[2:]
        self.addend_sample_stride, self.addend_pixel_stride = shared.convolution_addend(match) or (0, 0)

        self.has_unit_steps = self.attrs["stride"] == self.attrs["dilation"] == (1, 1)
        is_padded_3x3 = self.taps == (3, 3) and self.attrs["padding"] == ((1, 1), (1, 1))
        self.folds_taps = match.has("upsample") and self.has_unit_steps and is_padded_3x3
        self.parities = 4 if self.folds_taps else 1
        self.upsamples_on_load = match.has("upsample") and not self.folds_taps

        self.weight: Any = match.pointer("weight")
        if self.folds_taps:
            folded_shape = (4, self.out_channels, 2, 2, self.in_channels)
            self.weight = match.scratch(self.compute.nbytes(folded_shape), self.compute)
        self.frames: dict[str, Any] = {
            name: match.pointer(name) if match.has("concat") else None for name in _FRAMES[:2]
        }
        self.descriptors = match.scratch(8 * common.TMA_DESCRIPTOR_BYTES * match.device.processors)
        self.x: Any = match.pointer("x")
        self.maxima: Pointer | None = None
        if _needs_scaling(match):
            self.maxima = match.scratch(4 * f16_range.MAXIMA)
            if math.prod(self.taps) > 1:  # each value is read many times, so narrow it once
                self.x = match.scratch(F16.nbytes(match["x"].shape), F16)

    def tiling(self, config: Config) -> tuple[tuple[int, int, int], int]:
        """Return the patch of (samples, y, x) that a tile's rows cover, and the number of tiles in all parities."""
        height, width = (self.height, self.width) if self.folds_taps else (self.out_height, self.out_width)
        patch_width = min(triton.next_power_of_2(width), 16)
        patch_height = min(triton.next_power_of_2(height), config.block_m // patch_width)
        patch_samples = config.block_m // (patch_height * patch_width)
        patch = (patch_samples, patch_height, patch_width)
        patches = math.prod(map(triton.cdiv, (self.batch, height, width), patch))
        return patch, patches * triton.cdiv(self.out_channels, config.block_n) * self.parities

    def candidates(self) -> Iterator[Candidate]:
        """Yield the variants to autotune, the default first, and claim their scratch memory."""
        match = self.match
        aligned_16_bit = self.x.dtype is not F32 and self.compute is not F32 and self.in_channels % 16 == 0
        reads_whole_patches = self.has_unit_steps and not self.upsamples_on_load
        use_tma = aligned_16_bit and reads_whole_patches and common.capability(match.device) >= 90
        for config in self.configs(use_tma):
            yield Candidate(str(config), functools.partial(self.triton_launches, config))
        if not aligned_16_bit:
            return

        config = Config(128, 128, 64, 8, 3, programs_per_sm=1 if use_tma else 0)
        _, tiles = self.tiling(config)
        k_steps = math.prod(self.taps) * self.in_channels // config.block_k
        splits = min(match.device.processors // tiles, k_steps // _MIN_STEPS_PER_SPLIT, _MAX_SPLITS)
        if splits > 1:
            partials = match.scratch(4 * splits * self.pixels * self.out_channels)
            make = functools.partial(self.triton_launches, config, splits, partials)
            yield Candidate(f"{config} in parts", make)

        is_plain = not match.has("upsample") and not match.has("concat")
        suits_cudnn = is_plain and not self.maxima and self.out_channels % 8 == 0
        if suits_cudnn and cudnn.available(match.device):
            target = match.pointer(0)
            if match.format(0).dtype is not self.compute and not match.precise:
                target = match.scratch(2 * self.pixels * self.out_channels, self.compute)
            workspace = match.scratch(cudnn.WORKSPACE)
            yield Candidate("cuDNN", functools.partial(self.cudnn_launches, target, workspace))

    def configs(self, use_tma: bool) -> list[Config]:
        """List the persistent configs that keep the card busy and one other, or else those of a plain product."""
        device = self.match.device
        k = 32 if self.in_channels % 64 == 32 else self.in_channels  # so that no step is half empty
        value_bytes = 4 if self.compute is F32 else 2
        shape = ProductShape(max(self.pixels, FEW_ROWS + 1), self.out_channels, k, value_bytes)
        plain = product_configs(device, shape)
        if not use_tma:
            return plain

        persistent = []
        for config in _PERSISTENT_CONFIGS:
            _, tiles = self.tiling(config)
            if self.out_channels > config.block_n / 4 and tiles >= device.processors / 2:
                persistent.append(config._replace(block_k=32) if k == 32 else config)
        return [*persistent, plain[0]] if persistent else plain

    def triton_launches(
        self,
        config: Config,
        splits: int = 1,
        partials: Pointer | None = None,
    ) -> list[TritonLaunch]:
        """Compile one config.

        With split-K the splits write `partials`, and the epilogue is a launch of its own.
        """
        match = self.match
        launches = []
        if self.maxima:
            launches += f16_range.launches(match, "x", self.maxima, self.x)
        if self.folds_taps:
            launches.append(self.fold_launch())

        patch, tiles = self.tiling(config)
        programs = tiles * splits
        if config.persistent:
            programs = min(programs, config.programs_per_sm * match.device.processors)
        is_split = splits > 1
        product = TritonLaunch(
            match,
            implicit_gemm,
            [programs],
            x=self.x,
            **self.frames,
            maxima=self.maxima,
            w=self.weight,
            bias=None if is_split else match.pointer("bias"),
            addend=None if is_split else match.pointer("addend"),
            out=partials if is_split else match.pointer(0),
            N=self.out_channels,
            C=self.in_channels,
            batch=self.batch,
            height=self.height,
            width=self.width,
            out_height=self.out_height,
            out_width=self.out_width,
            addend_sample_stride=self.addend_sample_stride,
            addend_pixel_stride=self.addend_pixel_stride,
            splits=splits,
            programs=programs,
            TAPS=(2, 2) if self.folds_taps else self.taps,
            STRIDE=self.attrs["stride"],
            DILATION=self.attrs["dilation"],
            PAD=tuple(before for before, _ in self.attrs["padding"]),
            UPSAMPLE=int(self.upsamples_on_load),
            PARITIES=self.parities,
            COMPUTE=common.TRITON_TYPES[self.compute],
            TMA=config.persistent,
            PATCH=patch,
            scratch=self.descriptors,
            **config.launch_options(),
        )
        launches.append(product)
        if is_split:
            launches.append(self.epilogue_launch(partials, splits))
        return launches

    def fold_launch(self) -> TritonLaunch:
        """Compile the launch that folds the upsampling into the filter."""
        return TritonLaunch(
            self.match,
            fold_taps,
            (triton.cdiv(self.out_channels * self.in_channels, _FOLD_BLOCK), 16),
            w=self.match.pointer("weight"),
            out=self.weight,
            N=self.out_channels,
            C=self.in_channels,
            BLOCK=_FOLD_BLOCK,
        )

    def epilogue_launch(self, partials: Pointer | None, splits: int) -> TritonLaunch:
        """Compile the launch that sums `partials`, the bias and the addend into the result."""
        match = self.match
        return TritonLaunch(
            match,
            epilogue,
            [triton.cdiv(self.pixels, 16) * triton.cdiv(self.out_channels, 64)],
            partials=partials,
            bias=match.pointer("bias"),
            addend=match.pointer("addend"),
            out=match.pointer(0),
            N=self.out_channels,
            pixels=self.pixels,
            pixels_per_sample=self.out_height * self.out_width,
            addend_sample_stride=self.addend_sample_stride,
            addend_pixel_stride=self.addend_pixel_stride,
            SPLITS=splits,
        )

    def cudnn_launches(self, target: Any, workspace: Pointer) -> list[Execute]:
        """Convolve by cuDNN into `target`, which is the result or scratch memory, and then do the epilogue."""
        match = self.match

        def operand(pointer: Pointer, shape: tuple[int, ...]) -> tuple[Pointer, cudnn.Descriptor]:
            strides = Format(F32, CHANNELS_LAST).strides(shape)
            return pointer, cudnn.Descriptor(shape, strides, pointer.dtype)

        operands = [
            operand(self.x, match["x"].shape),
            operand(self.weight, match["weight"].shape),
            operand(target, match.outputs[0].shape),
        ]
        geometry = (self.attrs["padding"], self.attrs["stride"], self.attrs["dilation"])
        convolving = cudnn.Launch(cudnn.convolution, operands, workspace, *geometry)
        return [convolving, self.epilogue_launch(target, splits=1)]


@common.gpu_kernel("conv2d", shared.CONVOLUTION, supports=shared.supports_convolution, formats=_formats)
def conv2d(match: Match) -> Autotuner:
    """Prepare a convolution for autotuning."""
    problem = _Convolution(match)
    shape_class = ("conv2d", size_class(problem.pixels), match["weight"].shape, problem.attrs["stride"])
    return Autotuner(match, shape_class, list(problem.candidates()))


def _supports_frames(match: Match) -> bool:
    compute = match.product_type("x", "weight")
    are_alike = all((match[name].shape, match[name].dtype) == (match["x"].shape, compute) for name in _FRAMES)
    needed = {"frames of one shape in 16 bits": are_alike and compute is not F32}
    needed["frames side by side in the channels"] = match.attrs("concat")["axis"] == 1
    return match.needs(needed) and shared.supports_convolution(match)


@common.gpu_kernel("conv2d_of_frames", _OF_FRAMES, priority=11, supports=_supports_frames, formats=_formats)
def conv2d_of_frames(match: Match) -> Autotuner:
    """Prepare a convolution of three frames for autotuning."""
    problem = _Convolution(match)
    shape_class = ("conv2d_of_frames", size_class(problem.pixels), match["weight"].shape)
    return Autotuner(match, shape_class, list(problem.candidates()))
