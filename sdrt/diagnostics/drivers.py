"""Checking a GPU that only ggml drives. Vulkan's drivers are many, and some get its products wrong."""

import numpy as np

from sdrt.runtime.devices.device import Device
from sdrt.runtime.jit import jit

_SIDES = (33, 300)  # which leave parts of tiles, small and large
_DEPTH = 64


def check_products(device: Device) -> str | None:
    """Say what is wrong, unless it multiplies small whole numbers to within 1."""
    random = np.random.default_rng(0)
    for side in _SIDES:
        x, y = random.integers(-3, 4, (2, side, _DEPTH)).astype(np.float32)
        if not np.allclose(jit(lambda x, y: x @ y.T, device)(x, y), x @ y.T, rtol=0, atol=1):
            without_matrix_units = " set GGML_VK_DISABLE_COOPMAT=1," if device.kind == "vulkan" else ""
            return (
                f"{device.name} ({device.description}) gives wrong products, and so would give wrong pictures. "
                f"Update its driver,{without_matrix_units} or use --device cpu."
            )
    return None
