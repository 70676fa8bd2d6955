"""What a GPU backend was built for. The builder writes this beside its library, as JSON."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# The cards that AMD's generic targets run on. ggml wants other code for gfx115x.
_GENERIC_TARGETS = {"gfx11-generic": r"gfx110\d", "gfx12-generic": r"gfx120\d"}


class BuildFacts(NamedTuple):
    architectures: Sequence[str] = ()  # as for --arch; none where it runs on any card
    release: str = "*"  # the toolkit's major one
    is_lean: bool = False
    extra: str | None = None  # the one of pyproject.toml that has the packages it needs

    @classmethod
    def of(cls, library: Path) -> "BuildFacts":
        """Read a library's facts. Nothing is known of one that was built by other means."""
        path = library.with_suffix(".json")
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def runs_on(self, card: str) -> bool:
        """Say whether it has code for a card's architecture, such as sm_89 or gfx1100."""
        return not self.architectures or any(_runs_on(built, card) for built in self.architectures)


def _runs_on(built: str, card: str) -> bool:
    if card.startswith("gfx"):
        return bool(re.fullmatch(_GENERIC_TARGETS.get(built, built.partition(":")[0]), card))
    number = int(card.partition("_")[2])
    built_number = int(built.rstrip("af"))
    is_made_specific = built.isdigit() and built_number // 10 == 12  # ggml builds 120 as 120a
    if card.startswith("mp_") or built.endswith("a") or is_made_specific:
        return number == built_number
    # CUDA's other code also runs on later cards of its generation.
    return number // 10 == built_number // 10 and number >= built_number
