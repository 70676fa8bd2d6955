"""What it takes to build one of ggml's backends beside the CPU's."""

import re
from dataclasses import dataclass, field

# The types of flash attention to compile, in the three backends made of ggml's CUDA sources.
FLASH_TYPES = {"GGML_CUDA_FA_QUANTS": "f16-f16;bf16-bf16"}
# pip shows a build's output only if it fails, so a missing toolkit is an error that offers this way out.
OR_THE_CPU = "To use the CPU alone, build with `--backend cpu`, or give pip -Ccmake.define.SDRT_BACKEND=cpu."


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
    # The cards that it has code for. Empty where it runs on any.
    architectures: list[str] = field(default_factory=list)
    # The extra of pyproject.toml with the packages that it and sdrt's kernels need.
    extra: str | None = None

    def facts(self) -> dict[str, object]:
        """Return what sdrt/ggml/build_facts.py reads."""
        return {
            "architectures": self.architectures,
            "release": "".join(re.findall(r"(\d+)\.", self.name)),
            "is_lean": "SDRT_LEAN" in self.options,
            "extra": self.extra,
        }
