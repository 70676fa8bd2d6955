"""The system and the processor that are built for: this machine's, or another's through a cross compiler."""

import platform
from dataclasses import dataclass
from pathlib import Path

from builder.tools import BuildError, compiler, find_program, run
from sdrt import host

# What each of ggml's variants needs, as /proc/cpuinfo names it, from the oldest variant to the newest.
_HASWELL = {"sse4_2", "avx", "f16c", "fma", "avx2", "bmi2"}
_SKYLAKEX = _HASWELL | {"avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw"}
_X86_VARIANTS = {
    "x64": set(),
    "haswell": _HASWELL,
    "skylakex": _SKYLAKEX,
    "icelake": _SKYLAKEX | {"avx512vbmi", "avx512_vnni"},
}
_ARM_VARIANTS = {
    "armv8.0_1": set(),
    "armv8.2_2": {"asimddp", "asimdhp"},
    "armv8.6_1": {"asimddp", "asimdhp", "sve", "i8mm"},
}
_APPLE_VARIANTS: dict[str, set[str]] = {"apple_m1": set(), "apple_m2_m3": set()}
_MINGW_RUNTIME = ("libgcc_s_seh-1.dll", "libstdc++-6.dll", "libwinpthread-1.dll", "libgomp-1.dll")


@dataclass(frozen=True)
class Target:
    system: str = platform.system()
    machine: str = host.machine()
    prefix: str = ""  # of a cross compiler's programs
    suffix: str = ""  # of its compilers alone
    package: str = ""  # Debian's, which has them

    def library_file(self, name: str) -> str:
        return host.library_file(name, self.system)

    def compilers(self) -> tuple[str, str]:
        """Find the compilers for C and for C++."""
        if not self.prefix:
            return compiler("CC", "cc"), compiler("CXX", "c++")
        c, cpp = (find_program(f"{self.prefix}{name}{self.suffix}") for name in ("gcc", "g++"))
        if not c or not cpp:
            raise BuildError(f"there is no compiler for {self.system} on {self.machine}: `apt install {self.package}`.")
        return c, cpp

    def cmake_options(self) -> dict[str, str]:
        if not self.prefix:
            return {}
        c, cpp = self.compilers()
        system = {"CMAKE_SYSTEM_NAME": self.system, "CMAKE_SYSTEM_PROCESSOR": self.machine}
        return {**system, "CMAKE_C_COMPILER": c, "CMAKE_CXX_COMPILER": cpp}

    def cpu_variants(self, choice: str) -> list[str]:
        """Return the variants for `native`, `all` or a comma-separated list. Only Linux tells which is native."""
        arm_variants = _APPLE_VARIANTS if self.system == "Darwin" else _ARM_VARIANTS
        known = {"x86_64": _X86_VARIANTS, "aarch64": arm_variants}.get(self.machine, {"generic": set()})
        if choice == "native" and self.system == "Linux" and not self.prefix:
            flags = set(Path("/proc/cpuinfo").read_text().split())
            return [name for name, needs in known.items() if needs <= flags][-1:]
        chosen = list(known) if choice in ("native", "all") else choice.split(",")
        if not known.keys() >= set(chosen):
            raise BuildError(f"--cpu-variants takes native, all or a list of {','.join(known)}")
        return chosen

    def runtime_libraries(self, folder: Path) -> list[Path]:
        """Copy those that the system itself lacks into a folder, without their symbols for debugging."""
        if self.system != "Windows":
            return []
        for name in _MINGW_RUNTIME:
            source = run([self.compilers()[1], f"-print-file-name={name}"]).strip()
            run([f"{self.prefix}strip", "-o", folder / name, source])
        return [folder / name for name in _MINGW_RUNTIME]


CROSS_TARGETS = {
    "windows": Target("Windows", "x86_64", "x86_64-w64-mingw32-", "-posix", "g++-mingw-w64-x86-64-posix"),
    "arm": Target("Linux", "aarch64", "aarch64-linux-gnu-", "", "g++-aarch64-linux-gnu"),
}
