"""Reshaping and transposing without moving anything: the same bytes, described by another format."""

from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Node
from sdrt.kernels.formats import Format, long_axes

VIEW_OPS = ("reshape", "transpose")


def view_format(node: Node, form: Format) -> Format | None:
    """Return the format of a view op's result, given its input's.

    None means that it needs a copy.
    """
    before = node.present_inputs[0].shape
    after, _ = node.results[0]
    if form.has_scales:  # each row has a scale, so rows must stay whole and in order
        keeps_rows = node.op.name == "reshape" and before[-1:] == after[-1:]
        return form if keeps_rows else None
    if node.op.name == "transpose":
        order = tuple(node.attrs["axes"].index(axis) for axis in form.axes(before))
        return Format(form.dtype, order)
    return reshaped_format(form, before, after)


def reshaped_format(form: Format, before: Shape, after: Shape) -> Format | None:
    """Return the format in which the same bytes have the shape `after`, or None if there is none.

    There is one when each run of axes that merges or splits lies together in memory, in order.
    """
    if not form.order:
        return form
    old_position = {axis: position for position, axis in enumerate(long_axes(form, before))}
    old_axes = sorted(old_position)
    new_axes = [axis for axis, size in enumerate(after) if size > 1]
    # Where each new axis's run starts in memory. Axes of size 1 can go anywhere, and go first.
    new_position = {axis: -1 for axis, size in enumerate(after) if size == 1}

    while old_axes:
        # Take axes from both shapes until they hold equally many elements. That is one run.
        old_axis = old_axes.pop(0)
        run_start = old_position[old_axis]
        old_size = before[old_axis]
        new_size = 1
        while new_size != old_size:
            if new_size < old_size:
                new_axis = new_axes.pop(0)
                new_position[new_axis] = run_start
                new_size *= after[new_axis]
            elif old_position[old_axes[0]] == old_position[old_axis] + 1:
                old_axis = old_axes.pop(0)
                old_size *= before[old_axis]
            else:
                return None

    # The sort is stable, so the axes of a run stay in order.
    return Format(form.dtype, tuple(sorted(new_position, key=new_position.__getitem__)))
