"""SageAttention (Zhang and others, 2024 and 2025): q and k in INT8, and from mode 2 on, p and v in FP8.

It is lossy, and runs only when asked for. The keys' mean over tokens, which softmax ignores, is
taken out first. Each query has a scale. Keys share one for each tile, as a scale for each key would
cost more than INT8 saves.
"""

import functools
from typing import Any

import triton
from triton.experimental.gluon import language as gl

from sdrt.graph.dtypes import F16, F32
from sdrt.kernels.gpu import attention, common, hopper
from sdrt.kernels.gpu.attention import AttentionConfig, stride_arguments
from sdrt.kernels.gpu.hopper import launching
from sdrt.kernels.gpu.hopper import sage_kernels as hopper_kernels
from sdrt.kernels.gpu.hopper.folded_rows import FoldedRows
from sdrt.kernels.gpu.sage_kernels import SCALE_STEP, V_CHANNELS, attend, quantise_kv
from sdrt.kernels.match import SAGE_PAYS_FROM, Match
from sdrt.kernels.tensor_maps import TensorMap
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate, size_class

_BLOCK = 128  # tokens that are quantised together; the copies are padded to a multiple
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


def supports(match: Match) -> bool:
    mode = _mode(match)
    if mode not in _CONFIGS:
        return match.refuse('it needs attention="sage", or "auto" and many keys')
    card_has_mode = mode == "sage1" or common.capability(match.device) >= 89
    is_unmasked = match.inputs["mask"] is None and not match.attrs()["causal"]
    head_size = match["q"].shape[-1]
    head_fits = head_size in (64, 128) and match["v"].shape[-1] == head_size
    needed = {"sm_89 for this mode": card_has_mode, "no mask": is_unmasked, "heads of 64 or 128": head_fits}
    return match.needs(needed | {"a positive scale": match.attrs()["scale"] > 0})


def suits_hopper(match: Match) -> bool:
    """Say whether the kernel for sm_90 can attend."""
    return _mode(match) == "sage2" and match.product_type("q", "k", "v") is not F32 and hopper.available(match.device)


class SageProblem:
    """The sizes and scratch memory of one match."""

    def __init__(self, match: Match, is_projected: bool = False) -> None:
        """With `is_projected`, the products of q, k and v quantise them, and v has a scale for each tile."""
        self.match = match
        self.is_projected = is_projected
        self.mode = _mode(match)
        self.batch, self.heads, self.queries, self.head_size = match["q"].shape
        _, self.kv_heads, self.keys, _ = match["k"].shape
        self.padded_keys = triton.cdiv(self.keys, _BLOCK) * _BLOCK

        tokens = self.batch * self.kv_heads * self.padded_keys
        self.k_codes = match.scratch(tokens * self.head_size, "i8")
        scales = tokens // SCALE_STEP.value
        self.k_scales = match.scratch(4 * scales)
        self.v_scales = match.scratch(4 * (scales if is_projected else self.batch * self.kv_heads * self.head_size))
        if self.mode == "sage1":
            self.v_codes = match.scratch(2 * tokens * self.head_size, F16)
        else:
            self.v_codes = match.scratch(tokens * self.head_size, "f8_e4m3")
        if is_projected:
            self.padded_queries = triton.cdiv(self.queries, _BLOCK) * _BLOCK
            self.q_codes = match.scratch(self.heads * self.padded_queries * self.head_size, "i8")
            self.q_scales = match.scratch(4 * self.heads * self.padded_queries)
        max_programs = self.batch * self.heads * triton.cdiv(self.queries, _MIN_BLOCK_M)
        self.descriptors = match.scratch(2 * common.TMA_DESCRIPTOR_BYTES * max_programs)

    def _quantising(self, keys_per_scale: int) -> TritonLaunch:
        match = self.match
        programs_per_head = self.head_size // V_CHANNELS.value + self.padded_keys // _BLOCK
        return TritonLaunch(
            match,
            quantise_kv,
            [self.batch * self.kv_heads * programs_per_head],
            k=match.pointer("k"),
            v=match.pointer("v"),
            k_codes=self.k_codes,
            k_scales=self.k_scales,
            v_codes=self.v_codes,
            v_scales=self.v_scales,
            batch=self.batch,
            heads=self.kv_heads,
            keys=self.keys,
            padded_keys=self.padded_keys,
            **stride_arguments(match, "k", "v"),
            D=self.head_size,
            MAX_V_CODE=_MAX_V_CODE[self.mode],
            KEYS_PER_SCALE=keys_per_scale,
            BLOCK=_BLOCK,
            num_warps=8,
        )

    def _queries(self) -> dict[str, Any]:
        if not self.is_projected:
            return {"q": self.match.pointer("q"), **stride_arguments(self.match, "q")}
        head_stride = self.padded_queries * self.head_size
        return {"q": self.q_codes, "q_batch_stride": 0, "q_head_stride": head_stride, "q_token_stride": self.head_size}

    def _attending_arguments(self) -> dict[str, Any]:
        match = self.match
        return {
            "k_scales": self.k_scales,
            "v_scales": self.v_scales,
            "out": match.pointer(0),
            "scale": match.attrs()["scale"],
            "heads": self.heads,
            "queries": self.queries,
            "keys": self.keys,
            **stride_arguments(match, 0),
            "HEADS_PER_KV": self.heads // self.kv_heads,
        }

    def launches(self, config: AttentionConfig) -> list[TritonLaunch]:
        """Compile one config of the portable kernel."""
        attending = TritonLaunch(
            self.match,
            attend,
            [self.batch * self.heads * triton.cdiv(self.queries, config.block_m)],
            **self._queries(),
            **self._attending_arguments(),
            k_codes=self.k_codes,
            v_codes=self.v_codes,
            padded_keys=self.padded_keys,
            F16_SUMS=self.mode == "sage2++",
            D=self.head_size,
            TMA=common.capability(self.match.device) == 90,
            scratch=self.descriptors,
            **config.launch_options(),
        )
        return [self._quantising(_BLOCK if self.mode == "sage1" else config.block_n), attending]

    def hopper_launches(self) -> list[TritonLaunch]:
        """Compile the variant for sm_90."""
        return [self._quantising(_BLOCK), self.hopper_launch()]

    def hopper_launch(self, folded: FoldedRows | None = None) -> TritonLaunch:
        """Compile its last kernel, which needs k and v to have been quantised."""
        kv_heads = self.batch * self.kv_heads
        tasks = self.batch * self.heads * triton.cdiv(self.queries, hopper_kernels.QUERIES_PER_TASK)
        programs = min(tasks, self.match.device.processors)
        early_tasks = tasks - tasks % programs  # all but those of a last wave that leaves SMs idle
        early_rows = early_tasks // self.heads * hopper_kernels.QUERIES_PER_TASK

        arguments = {**self._queries(), **self._attending_arguments(), "batch": self.batch}
        arguments |= {name: launching.RowCount(arguments[name]) for name in ("batch", "heads", "queries", "keys")}
        arguments["HEADS_PER_KV"] = gl.constexpr(arguments["HEADS_PER_KV"])
        return launching.launch(
            self.match,
            hopper_kernels.attend,
            programs,
            **arguments,
            k_codes=TensorMap(self.k_codes, (kv_heads * self.padded_keys, self.head_size), (_BLOCK, self.head_size)),
            v_codes=TensorMap(self.v_codes, (kv_heads * self.head_size, self.padded_keys), (self.head_size, _BLOCK)),
            q_scales=self.q_scales if self.is_projected else False,
            queue=folded.queue(early_tasks, early_rows) if folded else False,
        )


@common.gpu_kernel(
    "sage_attention", "attention", kinds=["cuda"], priority=20, supports=supports, formats=attention.formats
)
def sage(match: Match) -> Autotuner:
    """Prepare SageAttention for autotuning."""
    problem = SageProblem(match)
    configs = _CONFIGS[problem.mode]
    candidates = [Candidate(str(config), functools.partial(problem.launches, config)) for config in configs]
    if suits_hopper(match):
        candidates = [Candidate("Hopper", problem.hopper_launches), candidates[0]]
    counts = map(size_class, (problem.batch * problem.heads, problem.queries, problem.keys))
    return Autotuner(match, (problem.mode, *counts, problem.head_size), candidates, tolerance=0.1)
