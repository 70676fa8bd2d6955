"""What it takes to build one of ggml's backends beside the CPU's."""

from dataclasses import dataclass, field

FLASH_TYPES = {"GGML_CUDA_FA_QUANTS": "f16-f16;bf16-bf16"}  # for the three backends made of ggml's CUDA sources


@dataclass(frozen=True)
class Backend:
    name: str  # with the toolchain's release, since it names the cached build
    target: str
    options: dict[str, str]  # for ggml. They are part of the cache's key
    paths: dict[str, str] = field(default_factory=dict)  # where things are on this machine, for ggml and the bridge
    bridge: dict[str, str] = field(default_factory=dict)  # for sdrt's getter of the stream, where there is one
