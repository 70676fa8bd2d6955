"""The configs (block sizes, warps and pipeline stages) that matrix products are autotuned over."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from sdrt.kernels.compiling import wave_size
from sdrt.kernels.gpu.common import capability, padded_size
from sdrt.kernels.match import DeviceInfo

# Up to this many rows, a product is bound by reading its weight, and 8-bit activations gain nothing.
FEW_ROWS = 16
BUSY_SHARE = 0.6  # of the SMs, that a config must give a tile each


class ProductShape(NamedTuple):
    """The sizes of (m, k) @ (k, n)."""

    m: int
    n: int
    k: int
    value_bytes: int
    accumulators: int = 1  # how many products a program keeps side by side
    batch: int = 1


class Config(NamedTuple):
    """One choice of block sizes and launch options for a product."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    programs_per_sm: int = 0  # of a persistent kernel; 0 launches a program for each tile

    @property
    def persistent(self) -> bool:
        """Whether programs stay on their SMs and take tile after tile. Such kernels load by TMA."""
        return self.programs_per_sm > 0

    def tile_count(self, m: int, n: int) -> int:
        return -(-m // self.block_m) * -(-n // self.block_n)

    def launch_options(self) -> dict[str, Any]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }

    def __str__(self) -> str:
        """Name it for the tuner's store, as in 128x256x64/8w3s+, with a plus for each persistent program."""
        blocks = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return f"{blocks}/{self.num_warps}w{self.num_stages}s" + "+" * self.programs_per_sm


# These are written for 16 bits and one product, and `_fitted` adapts them. Groups go from the
# largest tiles down.
_NVIDIA_GROUPS = [
    [Config(128, 128, 64, 4, 3), Config(128, 256, 64, 8, 3)],
    [Config(64, 128, 64, 4, 4), Config(64, 64, 128, 4, 3)],
    [Config(64, 64, 128, 4, 4), Config(64, 32, 128, 4, 4)],
    [Config(32, 32, 256, 4, 3), Config(64, 32, 128, 4, 4)],
]
# AMD's cards have 64 KiB of local memory and no asynchronous copies.
_AMD_GROUPS_BY_WAVE_SIZE = {
    32: [
        [Config(128, 128, 32, 8, 2), Config(128, 64, 32, 4, 2)],
        [Config(64, 64, 32, 4, 2), Config(64, 64, 64, 4, 2)],
    ],
    64: [
        [Config(128, 128, 64, 4, 2), Config(256, 128, 32, 8, 2)],
        [Config(64, 64, 64, 4, 2), Config(64, 64, 128, 4, 2)],
    ],
}
_WIDEST = Config(128, 256, 64, 8, 3, programs_per_sm=1)
_TWO_PER_SM = Config(128, 128, 64, 4, 3, programs_per_sm=2)
_DEEP_PIPELINE = Config(128, 128, 64, 8, 5, programs_per_sm=1)
_PERSISTENT_BY_VALUE_BYTES = {1: [_TWO_PER_SM, _WIDEST], 2: [_WIDEST, _DEEP_PIPELINE, _TWO_PER_SM]}
_FEW_ROW_CONFIGS = [Config(16, 64, 128, 4, 4), Config(16, 32, 256, 4, 3)]
_AMD_FEW_ROW_CONFIGS = [*_FEW_ROW_CONFIGS, Config(16, 32, 32, 4, 2)]  # which spills no registers as it dequantises
_ONE_ROW_CONFIGS = [Config(1, 4, 512, 2, 1), Config(1, 2, 2048, 4, 1), Config(1, 8, 1024, 8, 1)]
_F32_CONFIGS = [Config(64, 64, 64, 4, 3)]
_SMALLEST = Config(32, 32, 64, 4, 2)


def one_row_configs(k: int, dequantises: bool) -> list[Config]:
    """List the configs for a matrix times a vector (GEMV), which leaves the tensor cores out."""
    return limit_block_k(_ONE_ROW_CONFIGS if dequantises else _ONE_ROW_CONFIGS[:1], k)


def limit_block_k(configs: Iterable[Config], k: int) -> list[Config]:
    """Shorten each block_k to what `k` needs, and drop the configs that then repeat."""
    limited = (config._replace(block_k=min(config.block_k, padded_size(k))) for config in configs)
    return list(dict.fromkeys(limited))


@functools.lru_cache(1024)
def product_configs(
    device: DeviceInfo, shape: ProductShape, allow_tma: bool = False, min_block_n: int = 0
) -> list[Config]:
    """List the largest configs that keep the card busy and fit its shared memory, the likeliest winner first."""

    def fills_card(config: Config) -> bool:
        tiles = _fitted(config, device, shape, min_block_n).tile_count(shape.m, shape.n)
        return shape.batch * tiles >= BUSY_SHARE * device.processors

    is_f32 = shape.value_bytes == 4
    if is_f32:
        configs = _F32_CONFIGS
    elif shape.m <= FEW_ROWS:
        configs = _AMD_FEW_ROW_CONFIGS if device.kind == "rocm" else _FEW_ROW_CONFIGS
    else:
        groups = _NVIDIA_GROUPS
        if device.kind == "rocm":
            groups = _AMD_GROUPS_BY_WAVE_SIZE[wave_size(device.architecture)]
        configs = next((group for group in groups if fills_card(group[0])), groups[-1])
        if allow_tma and capability(device) >= 90:
            persistent = list(filter(fills_card, _PERSISTENT_BY_VALUE_BYTES[shape.value_bytes]))
            if persistent:
                configs = persistent if fills_card(_WIDEST) else [*persistent, _NVIDIA_GROUPS[1][0]]

    # Only the compiler knows how much shared memory a kernel takes in all, so a smaller card gets a
    # last resort.
    if device.shared_memory < 200_000 or is_f32:
        configs = [*configs, _SMALLEST]
    return list(dict.fromkeys(_fitted(config, device, shape, min_block_n) for config in configs))


def _fitted(config: Config, device: DeviceInfo, shape: ProductShape, min_block_n: int) -> Config:
    """Adapt a config to a product and a card.

    block_k keeps its size in bytes, and accumulators share block_n.
    """

    def clamped(block: int, size: int) -> int:
        return min(max(block, 16), padded_size(size))

    block_m = clamped(config.block_m, shape.m)
    block_n = clamped(config.block_n // shape.accumulators, shape.n)
    block_n = max(block_n, min_block_n)
    block_k = clamped(config.block_k * 2 // shape.value_bytes, shape.k)
    block_k = max(block_k, 32 // shape.value_bytes)

    stage_bytes = (block_m + block_n * shape.accumulators) * block_k * shape.value_bytes
    max_stages = 2 if device.kind == "rocm" else 9
    stages = min(config.num_stages, device.shared_memory // stage_bytes, max_stages)
    return Config(block_m, block_n, block_k, config.num_warps, max(stages, 1), config.programs_per_sm)
