"""State: arrays that stay on a device between calls, and are updated in place.

A plan reads a state where it lies, and never writes to it. The rows to write are among the plan's results, and are
copied in after the call. So capturing, tuning and profiling may run a plan any number of times.
"""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt import ops
from sdrt.errors import DeviceError, DTypeError, GraphError, ShapeError
from sdrt.graph.dtypes import ACTIVATION_TYPES, as_dtype, as_host_array
from sdrt.graph.ops import checks
from sdrt.graph.tensor import BoundInput, Tensor
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.array import DeviceArray
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.devices.memory import Span


class Write(NamedTuple):
    """Rows for a state, and the first row that they replace, which may be traced."""

    state: "State"
    rows: Any
    at: Any


@dataclass
class StateUses:
    """What one trace does with states."""

    inputs: dict["State", BoundInput] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)


state_uses: ContextVar[StateUses | None] = ContextVar("state_uses", default=None)


class State:
    """An array that jitted functions `read` and `write`. It starts as zeros."""

    def __init__(self, shape: Sequence[int], dtype: Any = "f32", device: str | Device | None = None) -> None:
        self.shape = checks.check_shape("State", checks.integers("State", "shape", shape))
        self.dtype = as_dtype(dtype)
        if self.dtype not in ACTIVATION_TYPES:
            raise DTypeError(f"a State holds f32, f16, bf16 or i32, not {self.dtype}")
        self.device = discovery.device(device)

    @functools.cached_property
    def array(self) -> DeviceArray:
        """Its memory, which it takes when it is first used."""
        with LOCK:
            self.device.activate()
            array = DeviceArray(self.device, self.shape, self.dtype)
            self.device.fill_with_zeros(array.span)
        return array

    def clear(self) -> None:
        """Make it zeros again, and give its memory back until it is next used."""
        _refuse_in_a_trace("clear", "write")
        with LOCK:
            if vars(self).pop("array", None) is not None:
                for plan in self.device.plans:
                    if plan.program.bound_inputs:  # which may have its address
                        plan.unload()

    def read(self) -> Tensor:
        """Return its value in a traced function. Before any `write` of this call, that copies nothing."""
        uses = _uses("read")
        value: Tensor = uses.inputs.setdefault(self, BoundInput(self.shape, self.dtype))
        for state, rows, at in uses.writes:
            if state is self:
                value = rows if rows.shape == self.shape else ops.dynamic_update_slice(value, rows, at)
        return value

    def write(self, rows: Any, at: Any = 0) -> None:
        """Replace rows along the first axis in a traced function, from row `at`, which may be traced."""
        uses = _uses("write")
        rows = ops.cast(rows, self.dtype)
        if rows.ndim != len(self.shape) or rows.shape[1:] != self.shape[1:] or rows.shape[:1] > self.shape[:1]:
            raise ShapeError(f"write: rows of shape {rows.shape} do not fit {self}")
        if not isinstance(at, Tensor):
            at = checks.integer("write", "at", at, least=0)
        elif at.size != 1 or at.dtype != "i32":
            raise ShapeError(f"write: at must be one integer, got {at}")
        uses.writes.append(Write(self, rows, at))

    def numpy(self) -> NDArray[Any]:
        """Copy its values to the host."""
        _refuse_in_a_trace("numpy", "read")
        return self.array.numpy()

    def set(self, values: Any) -> None:
        """Replace its values from the host, by an array or a number that broadcasts to its shape."""
        _refuse_in_a_trace("set", "write")
        array = as_host_array(values, "set")
        if checks.broadcast("set", array.shape, self.shape) != self.shape:
            raise ShapeError(f"set: values of shape {array.shape} do not fit {self}")
        with LOCK:
            self.device.activate()
            self.device.upload(self.array.span, np.broadcast_to(array, self.shape).astype(self.dtype.numpy, "C"))

    def check_device(self, device: Device) -> None:
        if self.device is not device:
            raise DeviceError(f"{self} is used on {device.name}. Give the State and sdrt.jit the same device.")

    def __repr__(self) -> str:
        return f"State({self.shape}, {self.dtype}, {self.device.name})"


class KVCache:
    """The keys and values of the tokens so far, for causal attention."""

    def __init__(self, capacity: int, heads: int, size: int, device: str | Device | None = None) -> None:
        self.keys = State((capacity, heads, size), device=device)
        self.values = State((capacity, heads, size), device=device)

    def attend(self, q: Any, k: Any, v: Any, position: Any, scale: float | None = None) -> Tensor:
        """Apply `ops.cached_attention` to the first `position` rows and the new tokens, and store those after them."""
        result = ops.cached_attention(q, k, v, self.keys.read(), self.values.read(), position, scale)
        self.keys.write(k, position)
        self.values.write(v, position)
        return result


def _uses(method: str) -> StateUses:
    uses = state_uses.get()
    if uses is None:
        raise GraphError(f"a State's {method} is for functions under sdrt.jit. Outside them, use its numpy and set.")
    return uses


def _refuse_in_a_trace(method: str, instead: str) -> None:
    if state_uses.get() is not None:
        raise GraphError(f"a State's {method} would run only once, while the function is traced. Use its {instead}.")


def apply_writes(writes: Sequence[Write], rows: Sequence[Span], starts: Sequence[int]) -> None:
    """Copy a call's rows into their states: all of them, or none if any would not fit."""
    targets = []
    for (state, tensor, _), source, first in zip(writes, rows, starts, strict=True):
        count, room = (tensor.shape[0], state.shape[0]) if state.shape else (1, 1)
        if not 0 <= first <= room - count:
            raise ShapeError(
                f"write: rows {first} to {first + count - 1} are outside {state}, so no state was changed. "
                "Make it larger, or start again from row 0."
            )
        whole = state.array.span
        targets.append(Span(whole.buffer, whole.address + first * (whole.nbytes // room), source.nbytes))
    device, pairs = writes[0].state.device, list(zip(targets, rows, strict=True))
    are_apart = len({write.state for write in writes}) == len(writes)
    for together in [pairs] if are_apart else [[pair] for pair in pairs]:
        device.copy_all(together)
