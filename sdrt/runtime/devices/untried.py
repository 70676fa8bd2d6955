"""Cards that sdrt's kernels have never run on. There, each kernel is checked before its first use.

The checks stand on the runtime, so `sdrt/__init__.py` registers them here.
`import sdrt` therefore imports this module, which must load neither NumPy nor ggml.
"""

import functools
from collections.abc import Callable
from typing import Any

_TRIED_ARCHITECTURES = ("sm_90",)

_check: Callable[[Any, Any], bool]
check_products: Callable[[Any], str | None]


def set_checks(of_kernel: Callable[[Any, Any], bool], of_products: Callable[[Any], str | None]) -> None:
    """The first says whether a kernel is right on a device. The second says so if ggml's products are not."""
    global _check, check_products
    _check, check_products = of_kernel, of_products


def check_kernels_if_untried(card: Any) -> None:
    """Make a `Device` check each kernel before using it, unless its architecture has been tried."""
    if card.info.architecture not in _TRIED_ARCHITECTURES:
        card.is_kernel_sound = functools.partial(_check, card)
