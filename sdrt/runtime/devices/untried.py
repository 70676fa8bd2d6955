"""Cards that sdrt's kernels have never run on. There, each kernel is checked before its first use.

The check is the self-test's, which stands on the runtime, so `sdrt/__init__.py` registers it here.
`import sdrt` therefore imports this module, which must load neither NumPy nor ggml.
"""

import functools
from collections.abc import Callable
from typing import Any

_TRIED_ARCHITECTURES = ("sm_90",)

_check: Callable[[Any, Any], bool]


def set_kernel_check(check: Callable[[Any, Any], bool]) -> None:
    """Register `check(device, kernel)`, which says whether a kernel gives right results there."""
    global _check
    _check = check


def check_kernels_if_untried(card: Any) -> None:
    """Make a `Device` check each kernel before using it, unless its architecture has been tried."""
    if card.info.architecture not in _TRIED_ARCHITECTURES:
        card.is_kernel_sound = functools.partial(_check, card)
