"""Attention: its formats and configs, and its launches by Triton or cuDNN."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton

from sdrt.graph.dtypes import F32
from sdrt.kernels.compiling import wave_size
from sdrt.kernels.gpu import common, cudnn
from sdrt.kernels.gpu.attention_kernels import attend, combine
from sdrt.kernels.gpu.common import formats_of
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.pattern import Pattern
from sdrt.kernels.registry import Formats
from sdrt.kernels.shared_patterns import TOKENS_BEFORE_HEADS, mask_strides, shape_of, token_strides
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate, size_class

_MAX_HEAD_SIZE = 512
_MAX_F32_HEAD_SIZE = 128
# Channels of v that one program sums. A wider head's scores are computed again for each block.
_MAX_BLOCK_E = 256
# A thread of AMD's RDNA cards has 256 registers. To stay within them, a wide head is taken in these chunks.
_RDNA_WIDE_BLOCK_D = 64
_RDNA_WIDE_BLOCK_E = 128
_MIN_KEYS_PER_SPLIT = 256
_MAX_SPLITS = 64


class AttentionConfig(NamedTuple):
    """One choice of block sizes and launch options."""

    block_m: int  # queries in a program
    block_n: int  # keys in each step of its loop
    num_warps: int
    num_stages: int

    def launch_options(self) -> dict[str, Any]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }

    def __str__(self) -> str:
        return f"{self.block_m}x{self.block_n}/{self.num_warps}w{self.num_stages}s"


_NVIDIA_CONFIGS = [
    AttentionConfig(128, 128, 8, 3),
    AttentionConfig(128, 64, 8, 3),
    AttentionConfig(64, 64, 4, 3),
]
_NVIDIA_WIDE_HEAD_CONFIGS = [AttentionConfig(64, 64, 8, 2), AttentionConfig(64, 32, 8, 2)]
_AMD_CONFIGS_BY_WAVE_SIZE = {  # the first of each is for heads of up to 128
    32: [AttentionConfig(128, 32, 8, 1), AttentionConfig(64, 32, 4, 1), AttentionConfig(32, 16, 2, 1)],
    64: [AttentionConfig(128, 64, 4, 1), AttentionConfig(64, 32, 4, 1), AttentionConfig(32, 16, 2, 1)],
}
_SMALL_CONFIGS = [
    AttentionConfig(16, 64, 4, 2),
    AttentionConfig(32, 32, 4, 2),
    AttentionConfig(16, 32, 4, 1),
    AttentionConfig(16, 16, 4, 1),
]


def formats(match: Match) -> Formats:
    """Take q, k and v in the product's type, with tokens before heads or after them."""
    compute = match.product_type("q", "k", "v")
    read = formats_of([compute], TOKENS_BEFORE_HEADS, None)
    written = formats_of([compute, F32], TOKENS_BEFORE_HEADS, None)
    return {"q": read, "k": read, "v": read, 0: written}


def stride_arguments(match: Match, *operands: str | int) -> dict[str, Any]:
    """Name the operands' strides as the kernels do: `q_batch_stride` and so on.

    The output is `out`.
    """
    arguments = {}
    for operand in operands:
        name = "out" if operand == 0 else operand
        for axis, stride in zip(("batch", "head", "token"), token_strides(match, operand), strict=True):
            arguments[f"{name}_{axis}_stride"] = stride
    return arguments


def combining_launch(match: Match, parts: Pointer, log_sum_exp: Pointer | None, splits: int) -> TritonLaunch:
    """Compile the launch that merges the results of splits of the keys into the match's."""
    value_size = match.outputs[0].shape[-1]
    return TritonLaunch(
        match,
        combine,
        [match.outputs[0].size // value_size],
        parts=parts,
        log_sum_exp=log_sum_exp,
        out=match.pointer(0),
        count=splits,
        E=value_size,
        BLOCK_E=triton.next_power_of_2(value_size),
        PARTS=triton.next_power_of_2(splits),
    )


class _Attention:
    """The sizes of one match, and the variants that can run it."""

    def __init__(self, match: Match) -> None:
        self.match = match
        self.attrs = match.attrs()
        self.batch, self.heads, self.queries, self.head_size = match["q"].shape
        _, self.kv_heads, self.keys, self.value_size = match["v"].shape
        self.block_d = common.padded_size(self.head_size)
        self.block_e = min(common.padded_size(self.value_size), _MAX_BLOCK_E)
        is_rdna = match.device.kind == "rocm" and wave_size(match.device.architecture) == 32
        if is_rdna and max(self.block_d, self.block_e) > _RDNA_WIDE_BLOCK_E:
            self.block_d = min(self.block_d, _RDNA_WIDE_BLOCK_D)
            self.block_e = min(self.block_e, _RDNA_WIDE_BLOCK_E)

    def shape_class(self) -> tuple[Any, ...]:
        """Return what matches must have in common to share a tuning result."""
        counts = map(size_class, (self.batch * self.heads, self.queries, self.keys))
        return "attention", *counts, self.head_size, self.value_size, self.attrs["causal"]

    def candidates(self) -> Iterator[Candidate]:
        """Yield the variants to autotune, the default first, and claim their scratch memory."""
        match = self.match
        configs = self.configs()
        splits_to_fill_card = match.device.processors // self.query_blocks(configs[0])
        splits = min(splits_to_fill_card, self.keys // _MIN_KEYS_PER_SPLIT, _MAX_SPLITS)
        if splits > 1 and not self.attrs["causal"]:
            partial_bytes = 4 * splits * match.outputs[0].size
            partials = match.scratch(partial_bytes)
            log_sum_exp = match.scratch(partial_bytes // self.value_size)
            make = functools.partial(self.triton_launches, configs[0], splits, partials, log_sum_exp)
            yield Candidate("keys in parts", make)
        for config in configs:
            yield Candidate(str(config), functools.partial(self.triton_launches, config))
        if self.suits_cudnn() and cudnn.available(match.device):
            workspace = match.scratch(cudnn.WORKSPACE)
            yield Candidate("cuDNN", functools.partial(self.cudnn_launches, workspace))

    def configs(self) -> list[AttentionConfig]:
        """List the large configs that keep the card busy, or else small ones."""
        device = self.match.device
        value_bytes = self.match.format("q").dtype.block_bytes
        is_f32 = value_bytes == 4
        is_wide = self.block_d > 128
        if is_f32:
            large = []
        elif device.kind == "rocm":
            large = _AMD_CONFIGS_BY_WAVE_SIZE[wave_size(device.architecture)]
            if is_wide:
                large = large[1:]
        else:
            large = _NVIDIA_WIDE_HEAD_CONFIGS if is_wide else _NVIDIA_CONFIGS

        def fills_card(config: AttentionConfig) -> bool:
            return self.query_blocks(config) >= device.processors / 2 and config.block_n < 2 * self.keys

        def fits_shared_memory(config: AttentionConfig) -> bool:
            q_values = config.block_m * self.block_d
            kv_values = config.num_stages * config.block_n * (self.block_d + self.block_e)
            copies = 3 if is_f32 else 1
            return (q_values + kv_values) * value_bytes * copies <= device.shared_memory

        large = [config for config in large if fills_card(config) and fits_shared_memory(config)]
        small = [config for config in _SMALL_CONFIGS if fits_shared_memory(config)]
        configs = large or small[:2]
        if not configs or device.kind == "rocm":  # there, a mask can make all the others spill registers
            configs = [*configs, _SMALL_CONFIGS[-1]]
        return list(dict.fromkeys(configs))

    def query_blocks(self, config: AttentionConfig) -> int:
        """Count the blocks of queries in all heads and samples."""
        return self.batch * self.heads * triton.cdiv(self.queries, config.block_m)

    def triton_launches(
        self,
        config: AttentionConfig,
        splits: int = 1,
        partials: Pointer | None = None,
        log_sum_exp: Pointer | None = None,
    ) -> list[TritonLaunch]:
        """Compile one config.

        Splits of the keys (flash decoding) write `partials`, which a second launch merges.
        """
        match = self.match
        out_size = match.outputs[0].size
        keys_per_split = triton.cdiv(self.keys, splits * config.block_n) * config.block_n
        used_splits = triton.cdiv(self.keys, keys_per_split)
        grid = self.query_blocks(config), triton.cdiv(self.value_size, self.block_e), used_splits
        mask_batch_stride, mask_head_stride, mask_token_stride, mask_key_stride = mask_strides(match)
        attending = TritonLaunch(
            match,
            attend,
            grid,
            q=match.pointer("q"),
            k=match.pointer("k"),
            v=match.pointer("v"),
            attn_mask=match.pointer("mask"),
            slopes=match.pointer("slopes"),
            sinks=match.pointer("sinks"),
            out=partials or match.pointer(0),
            log_sum_exp=log_sum_exp,
            scale=self.attrs["scale"],
            heads=self.heads,
            queries=self.queries,
            keys=self.keys,
            keys_per_split=keys_per_split,
            **stride_arguments(match, "q", "k", "v", 0),
            mask_batch_stride=mask_batch_stride,
            mask_head_stride=mask_head_stride,
            mask_token_stride=mask_token_stride,
            mask_key_stride=mask_key_stride,
            out_split_stride=out_size,
            HEADS_PER_KV=self.heads // self.kv_heads,
            D=self.head_size,
            E=self.value_size,
            BLOCK_D=self.block_d,
            BLOCK_E=self.block_e,
            CAP=self.attrs.get("cap"),
            CAUSAL=self.attrs["causal"],
            **config.launch_options(),
        )
        return [attending, combining_launch(match, partials, log_sum_exp, used_splits)] if partials else [attending]

    def suits_cudnn(self) -> bool:
        """Say whether this is plain 16-bit attention, of sizes that cuDNN takes and may win at."""
        match = self.match
        has_extra_inputs = any(match.inputs[name] is not None for name in ("mask", "slopes", "sinks"))
        if has_extra_inputs or "cap" in self.attrs:
            return False
        head_fits = self.head_size == self.value_size <= 256 and self.head_size % 8 == 0
        is_long = min(self.queries, self.keys) >= 256
        dtype = match.format("q").dtype
        return head_fits and is_long and dtype is not F32 and match.format(0).dtype is dtype

    def cudnn_launches(self, workspace: Pointer) -> list[cudnn.Launch]:
        match = self.match
        operands = []
        for name in ("q", "k", "v", 0):
            strides = (*token_strides(match, name), 1)
            descriptor = cudnn.Descriptor(shape_of(match, name), strides, match.format(name).dtype)
            operands.append((match.pointer(name), descriptor))
        return [cudnn.Launch(cudnn.attention, operands, workspace, self.attrs["scale"], self.attrs["causal"])]


def _supports(match: Match) -> bool:
    head_size = max(match["q"].shape[-1], match["v"].shape[-1])
    limit = _MAX_F32_HEAD_SIZE if match.product_type("q", "k", "v") is F32 else _MAX_HEAD_SIZE
    return match.needs(
        {f"heads of at most {limit}": head_size <= limit, "a positive scale": match.attrs()["scale"] > 0}
    )


_PATTERN = Pattern("attention", "q", "k", "v", "mask", "slopes", "sinks", takes=["cap"])


@common.gpu_kernel("attention", _PATTERN, supports=_supports, formats=formats)
def attention(match: Match) -> Autotuner:
    """Prepare attention for autotuning."""
    problem = _Attention(match)
    return Autotuner(match, problem.shape_class(), list(problem.candidates()))
