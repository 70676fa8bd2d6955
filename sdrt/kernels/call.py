"""The two things that `prepare` can return: a C function, or Python that is handed a Call."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import KernelError
from sdrt.kernels.formats import Format
from sdrt.kernels.match import Match, Pointer

if TYPE_CHECKING:
    from sdrt.ggml.driver import Driver


@dataclass(frozen=True)
class Call:
    """One run of a kernel. The addresses are on its device, and hold only during the call."""

    match: Match
    inputs: dict[str, int]  # 0 for an absent input
    outputs: list[int]
    workspace: int
    stream: int
    driver: "Driver | None"  # None on the CPU
    _owners: object = None  # of the memory at those addresses

    def address(self, pointer: Pointer) -> int:
        """Return the address that a Pointer stands for in this run."""
        if pointer.target is None:
            return self.workspace + pointer.offset
        if isinstance(pointer.target, str):
            return self.inputs[pointer.target] + pointer.offset
        return self.outputs[pointer.target] + pointer.offset

    def array(self, operand: str | int) -> NDArray[Any]:
        """Return a view of an input (by name, read-only) or an output (by number), on the CPU.

        A view that is kept stays readable, but later runs write over it: copy what you need.
        """
        form = self.match.format(operand)
        if self.driver or not isinstance(form, Format) or form.dtype.quantised or form.has_scales:
            raise KernelError(f"{operand!r} is on a GPU or in {form}, which NumPy cannot view; use its address")
        tensor = self.match[operand] if isinstance(operand, str) else self.match.outputs[operand]
        shape = tensor.shape

        address = self.address(Pointer(operand, form.dtype))
        memory = (ctypes.c_char * form.nbytes(shape)).from_address(address)
        vars(memory)["owners"] = self._owners  # so that the view keeps the memory alive
        flat = np.frombuffer(memoryview(memory), form.dtype.numpy)
        view = flat.reshape(form.stored_shape(shape)).transpose(np.argsort(form.axes(shape)))
        view.flags.writeable = not isinstance(operand, str)
        return view


def include_folder() -> Path:
    """Return the folder of sdrt_kernel.h, for a compiler's -I."""
    return Path(__file__).resolve().parents[1] / "ggml/bridge"


class CFunction:
    """A C function of type `sdrt_kernel_fn` (see sdrt_kernel.h): ctypes, cffi or an address.

    It is handed a copy of `state`. On the CPU it runs on every thread of ggml's pool; on a GPU,
    once.
    """

    def __init__(self, function: Any, state: Any = b"") -> None:
        from sdrt.ggml.library import address_of, ffi

        if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            self.address = ctypes.cast(function, ctypes.c_void_p).value or 0
        elif isinstance(function, int | ffi.CData):
            self.address = address_of(function)
        else:
            self.address = 0
        if not self.address:
            raise KernelError(f"expected a C function from ctypes or cffi, or its address; got {function!r}")
        self.state = bytes(memoryview(state))
        self._keep_alive = function


Execute: TypeAlias = Callable[[Call], None]
Prepared: TypeAlias = CFunction | Execute | Sequence[Execute]
