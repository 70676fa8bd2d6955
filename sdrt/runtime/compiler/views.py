"""Reshaping and transposing without moving anything: the same bytes, described by another format."""

from sdrt.graph.dtypes import Shape
from sdrt.graph.node import Node
from sdrt.kernels.formats import Format, long_axes

VIEW_OPS = ("reshape", "transpose")


def viewed(node: Node, form: Format) -> Format | None:
    """The format of the node's result if its input is in `form` and is not copied; None if it has to be."""
    before, after = node.present_inputs[0].shape, node.results[0][0]
    if form.has_scales:
        return form if node.op.name == "reshape" and before[-1:] == after[-1:] else None
    if node.op.name == "transpose":
        return Format(form.dtype, tuple(node.attrs["axes"].index(axis) for axis in form.axes(before)))
    return reshaped(form, before, after)


def reshaped(form: Format, before: Shape, after: Shape) -> Format | None:
    """Possible when each run of axes that merges or splits lies together, in order."""
    if not form.order:
        return form
    place = {axis: position for position, axis in enumerate(long_axes(form, before))}
    old, new = sorted(place), [axis for axis, size in enumerate(after) if size > 1]
    keys = {axis: (-1, axis) for axis, size in enumerate(after) if size == 1}
    while old:
        last = old.pop(0)
        start, old_size, new_size = place[last], before[last], 1
        while new_size != old_size:
            if new_size < old_size:
                keys[new[0]] = (start, new[0])
                new_size *= after[new.pop(0)]
            elif place[old[0]] == place[last] + 1:
                last = old.pop(0)
                old_size *= before[last]
            else:
                return None
    return Format(form.dtype, tuple(sorted(keys, key=keys.__getitem__)))
