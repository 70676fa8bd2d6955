"""The names and shapes of real checkpoints, as files without weights."""

import json
import math
import os
from pathlib import Path


def real_layout(family):
    shapes = {}
    for line in (Path(__file__).parent / "data/layouts.txt").read_text().splitlines():
        owners, pattern, shape, *numbers = line.split()  # in a comment, the owner is #
        if family in owners.split(","):
            for each in numbers or [""]:
                shapes[pattern.replace("#", "{}").format(*each.split("."))] = [
                    int(x) for x in shape.split("x") if x != "-"
                ]
    return shapes


def header_only(path, shapes):
    """The weights are a hole in the file."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    return path
