"""Variants of kernels for sm_90 alone, written in Gluon, which is Triton with layouts and barriers made explicit.

In products and attention, warps are specialised. One warp, the producer, copies tiles into shared
memory by TMA. Groups of four warps, the consumers, multiply them by the asynchronous instruction
wgmma. A program stays on its SM, and takes tile after tile.
"""

from sdrt.kernels.gpu import common
from sdrt.kernels.match import DeviceInfo


def available(device: DeviceInfo) -> bool:
    return common.capability(device) == 90
