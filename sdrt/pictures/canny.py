"""Canny's edge detector (1986), as OpenCV has it, since ControlNets were trained on its edges."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_TAN_22_5 = 13573 / 2**15


def canny(picture: Image.Image, low: float, high: float) -> Image.Image:
    """Draw the edges of an RGB picture in white on black. Strong ones, over `high`, are followed while over `low`."""
    across, down = _gradients(np.asarray(picture, np.int16))
    strength = np.abs(across) + np.abs(down)
    is_ridge = _is_ridge(strength, across, down)
    edges = _connected(is_ridge & (strength > max(low, high)), is_ridge & (strength > min(low, high)))
    return Image.fromarray(edges).convert("RGB")


def _gradients(levels: NDArray[np.int16]) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
    """Apply Sobel's filters, and take at each pixel the channel that changes most."""
    padded = np.pad(levels, [(1, 1), (1, 1), (0, 0)], "edge")
    rightwards = padded[:, 2:] - padded[:, :-2]
    downwards = padded[2:] - padded[:-2]
    across = rightwards[:-2] + 2 * rightwards[1:-1] + rightwards[2:]
    down = downwards[:, :-2] + 2 * downwards[:, 1:-1] + downwards[:, 2:]
    channel = (np.abs(across) + np.abs(down)).argmax(-1, keepdims=True)
    return np.take_along_axis(across, channel, -1)[..., 0], np.take_along_axis(down, channel, -1)[..., 0]


def _is_ridge(strength: NDArray[np.int16], across: NDArray[np.int16], down: NDArray[np.int16]) -> NDArray[np.bool_]:
    """Find the pixels that are stronger than both their neighbours along the gradient."""
    height, width = strength.shape
    padded = np.pad(strength, 1)

    def beats(rows: int, columns: int, wins_ties: bool) -> NDArray[np.bool_]:
        before = padded[1 - rows : 1 - rows + height, 1 - columns : 1 - columns + width]
        after = padded[1 + rows : 1 + rows + height, 1 + columns : 1 + columns + width]
        return (strength > before) & (strength + wins_ties > after)

    is_level = np.abs(down) < _TAN_22_5 * np.abs(across)
    is_upright = np.abs(down) > (_TAN_22_5 + 2) * np.abs(across)
    is_falling = (across < 0) == (down < 0)
    choices = [beats(0, 1, True), beats(1, 0, True), beats(1, 1, False)]
    return np.select([is_level, is_upright, is_falling], choices, beats(1, -1, False))


def _connected(strong: NDArray[np.bool_], weak: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Spread from the strong pixels through the weak ones that touch them."""
    unreached = np.pad(weak, 1)
    stride = unreached.shape[1]
    neighbours = np.add.outer([-stride, 0, stride], [-1, 0, 1]).ravel()
    front = np.flatnonzero(np.pad(strong, 1))
    while len(front):
        unreached.flat[front] = False
        around = np.add.outer(front, neighbours).ravel()
        front = np.unique(around[unreached.flat[around]])
    return weak & ~unreached[1:-1, 1:-1]
