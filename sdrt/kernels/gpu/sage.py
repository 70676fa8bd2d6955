"""SageAttention (Zhang and others, 2024 and 2025): q and k in INT8, and from mode 2 on, p and v in FP8.

It is lossy, and runs only when asked for. The keys' mean over tokens, which softmax ignores, is
taken out first. Each query has a scale. Keys share one for each tile, as a scale for each key would
cost more than INT8 saves.
"""

import functools

import triton

from sdrt.graph.dtypes import F16, F32
from sdrt.kernels.gpu import attention, common
from sdrt.kernels.gpu.attention import AttentionConfig, stride_arguments
from sdrt.kernels.gpu.sage_kernels import attend, kv_statistics, quantise_kv
from sdrt.kernels.match import SAGE_PAYS_FROM, Match
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate, size_class

_BLOCK = 128  # tokens that are quantised together; the copies are padded to a multiple
_CHUNKS = 16  # of the tokens, for statistics
_MAX_V_CODE = {"sage1": 1024.0, "sage2": 448.0, "sage2++": 2.25}  # 448 * 2.25 * 64 keys fits in F16
_CONFIGS = {
    "sage1": [AttentionConfig(64, 64, 4, 3), AttentionConfig(128, 128, 8, 3)],
    "sage2": [AttentionConfig(64, 128, 4, 3), AttentionConfig(64, 64, 4, 3)],
    "sage2++": [AttentionConfig(64, 64, 4, 3), AttentionConfig(128, 64, 8, 3)],
}
_MIN_BLOCK_M = 64  # of those


def _mode(match: Match) -> str:
    """Return the mode that was asked for, where `sage` means the best that the card has."""
    if match.attention == "auto" and match["k"].shape[2] < SAGE_PAYS_FROM:
        return "exact"
    if match.attention not in ("sage", "auto"):
        return match.attention
    capability = common.capability(match.device)
    if capability < 89:
        return "sage1"
    return "sage2" if capability == 90 else "sage2++"  # F16 sums pay except on sm_90


def _supports(match: Match) -> bool:
    mode = _mode(match)
    if mode not in _CONFIGS:
        return False
    card_has_mode = mode == "sage1" or common.capability(match.device) >= 89
    is_unmasked = match.inputs["mask"] is None and not match.attrs()["causal"]
    head_size = match["q"].shape[-1]
    head_fits = head_size in (64, 128) and match["v"].shape[-1] == head_size
    return card_has_mode and is_unmasked and head_fits and match.attrs()["scale"] > 0


class _Sage:
    """The sizes and scratch memory of one match."""

    def __init__(self, match: Match) -> None:
        self.match = match
        self.mode = _mode(match)
        self.batch, self.heads, self.queries, self.head_size = match["q"].shape
        _, self.kv_heads, self.keys, _ = match["k"].shape
        self.padded_keys = triton.cdiv(self.keys, _BLOCK) * _BLOCK

        tokens = self.batch * self.kv_heads * self.padded_keys
        self.stats = match.scratch(4 * self.batch * self.kv_heads * _CHUNKS * 2 * self.head_size)
        self.k_codes = match.scratch(tokens * self.head_size, "i8")
        self.k_scales = match.scratch(4 * tokens, F32)
        if self.mode == "sage1":
            self.v_codes = match.scratch(2 * tokens * self.head_size, F16)
        else:
            self.v_codes = match.scratch(tokens * self.head_size, "f8_e4m3")
        max_programs = self.batch * self.heads * triton.cdiv(self.queries, _MIN_BLOCK_M)
        self.descriptors = match.scratch(2 * common.TMA_DESCRIPTOR_BYTES * max_programs)

    def launches(self, config: AttentionConfig) -> list[TritonLaunch]:
        """Compile one config: measure k and v, quantise them, and attend."""
        match = self.match
        kv_arguments = {
            "k": match.pointer("k"),
            "v": match.pointer("v"),
            "stats": self.stats,
            "heads": self.kv_heads,
            "keys": self.keys,
            "D": self.head_size,
            **stride_arguments(match, "k", "v"),
        }
        measuring = TritonLaunch(match, kv_statistics, (self.batch * self.kv_heads, _CHUNKS), **kv_arguments)
        quantising = TritonLaunch(
            match,
            quantise_kv,
            (self.batch * self.kv_heads, self.padded_keys // _BLOCK),
            **kv_arguments,
            k_codes=self.k_codes,
            k_scales=self.k_scales,
            v_codes=self.v_codes,
            padded_keys=self.padded_keys,
            MAX_V_CODE=_MAX_V_CODE[self.mode],
            CHUNKS=_CHUNKS,
            KEYS_PER_SCALE=_BLOCK if self.mode == "sage1" else config.block_n,
            BLOCK=_BLOCK,
            num_warps=8,
        )
        attending = TritonLaunch(
            match,
            attend,
            [self.batch * self.heads * triton.cdiv(self.queries, config.block_m)],
            q=match.pointer("q"),
            stats=self.stats,
            k_codes=self.k_codes,
            k_scales=self.k_scales,
            v_codes=self.v_codes,
            out=match.pointer(0),
            scale=match.attrs()["scale"],
            heads=self.heads,
            queries=self.queries,
            keys=self.keys,
            padded_keys=self.padded_keys,
            **stride_arguments(match, "q", 0),
            HEADS_PER_KV=self.heads // self.kv_heads,
            F16_SUMS=self.mode == "sage2++",
            D=self.head_size,
            MAX_V_CODE=_MAX_V_CODE[self.mode],
            CHUNKS=_CHUNKS,
            TMA=common.capability(match.device) == 90,
            scratch=self.descriptors,
            **config.launch_options(),
        )
        return [measuring, quantising, attending]


@common.gpu_kernel(
    "sage_attention", "attention", kinds=["cuda"], priority=20, supports=_supports, formats=attention.formats
)
def sage(match: Match) -> Autotuner:
    """Prepare SageAttention for autotuning."""
    problem = _Sage(match)
    configs = _CONFIGS[problem.mode]
    candidates = [Candidate(str(config), functools.partial(problem.launches, config)) for config in configs]
    counts = map(size_class, (problem.batch * problem.heads, problem.queries, problem.keys))
    return Autotuner(match, (problem.mode, *counts, problem.head_size), candidates, tolerance=0.1)
