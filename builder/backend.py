"""What it takes to build one of ggml's backends beside the CPU's."""

from dataclasses import dataclass, field

# The types of flash attention to compile, in the three backends made of ggml's CUDA sources.
FLASH_TYPES = {"GGML_CUDA_FA_QUANTS": "f16-f16;bf16-bf16"}


@dataclass(frozen=True)
class Backend:
    """A backend's CMake target, and the CMake definitions that build it."""

    # With the toolchain's release, since it names the cached build.
    name: str
    target: str
    # For ggml. They are part of the cache's key.
    options: dict[str, str]
    # Where things are on this machine, for ggml and the bridge.
    paths: dict[str, str] = field(default_factory=dict)
    # For bridge/stream.cu. Empty where sdrt has no use for the backend's stream.
    bridge: dict[str, str] = field(default_factory=dict)
