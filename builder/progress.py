"""How far a build is, and how long it will still take."""

import json
import re
import time
from collections.abc import Sequence
from pathlib import Path

# The seconds that a core takes for a file, roughly. Only their ratios matter, and the first match counts.
_COSTS = {
    r"fattn-mma-.*\.cu": 60,
    r"(mmvq|mmvf|argsort|binbcast)\.cu": 40,
    r"(fattn-tile|fattn-vec|mmq|mmf)-instance-.*\.cu": 25,
    r"(mul_mm|mul_mat_vec|flash_attn)\w*\.comp\.cpp$": 25,
    r".*\.comp\.cpp": 1,
    r"ggml-vulkan\.cpp": 100,
    r"": 4,
}
_SECONDS_BETWEEN_LINES = 20
_LEAST_SHARE = 0.05  # that is done before an estimate is worth printing


class Progress:
    """Follows the files that a configured CMake folder has yet to make for these targets."""

    def __init__(self, folder: Path, targets: Sequence[str]) -> None:
        commands = json.loads((folder / "compile_commands.json").read_text())
        objects = [Path(each["directory"], re.findall(r" -o (\S+)", each["command"])[-1]) for each in commands]
        target_folders = {f"{target}.dir" for target in targets}
        self._files = [path for path in objects if target_folders & set(path.parts) and not path.exists()]
        self._started = time.monotonic()
        self._last_line = self._started
        # Vulkan's shaders are first made into sources, which takes longer than compiling those.
        sources = (Path(each["file"]) for each in commands)
        self._files += [path for path in sources if self._files and path.is_relative_to(folder) and not path.exists()]

    def report(self) -> None:
        """Print a line, unless the last one is recent."""
        now = time.monotonic()
        done = [path for path in self._files if path.exists()]
        share = sum(map(_cost, done)) / max(sum(map(_cost, self._files)), 1)
        if now - self._last_line < _SECONDS_BETWEEN_LINES or not _LEAST_SHARE <= share < 1:
            return
        self._last_line = now
        minutes_left = max(1, round((now - self._started) * (1 - share) / share / 60))
        print(f"  compiled {len(done)} of {len(self._files)} files, about {minutes_left} min left", flush=True)


def _cost(file: Path) -> int:
    return next(cost for pattern, cost in _COSTS.items() if re.match(pattern, file.name))
