"""A kernel step as the record that the bridge runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sdrt.errors import KernelError
from sdrt.ggml.library import CData, address_of, ffi
from sdrt.kernels.call import Call, CFunction
from sdrt.runtime.compiler.program import KernelStep
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.memory import Span

NO_SOURCE = -1


class Operand(NamedTuple):
    """Where the bridge finds an input: among the ggml node's sources, or else `beside` the node."""

    source: int  # an index, or NO_SOURCE
    beside: CData  # a tensor; NULL for a source, and for an input that is absent


class _PythonKernel:
    """Calls a kernel that is written in Python, with the addresses that the bridge gives."""

    def __init__(self, step: KernelStep, device: Device, weights: Sequence[Span]) -> None:
        assert not isinstance(step.prepared, CFunction)
        self._functions = step.prepared if isinstance(step.prepared, Sequence) else [step.prepared]
        self._match = step.choice.match
        self._driver = device.driver
        self._arena = device.arena
        self._weights = weights

    def run(self, c_call: CData) -> None:
        match = self._match
        inputs = {name: address_of(c_call.inputs[index]) for index, name in enumerate(match.inputs)}
        outputs = [address_of(c_call.outputs[index]) for index in range(len(match.outputs))]
        workspace = address_of(c_call.workspace)
        stream = address_of(c_call.stream)
        owners = (self._arena.spans, self._weights)  # of the memory at those addresses
        call = Call(match, inputs, outputs, workspace, stream, self._driver, owners)
        for function in self._functions:
            function(call)


_pending_errors: list[BaseException] = []  # guarded by the device lock


def _keep_error(kind: Any, error: BaseException, traceback: Any) -> None:
    """Keep an exception for later, since it cannot pass through C."""
    _pending_errors.append(error.with_traceback(traceback))


@ffi.callback("sdrt_kernel_fn", error=1, onerror=_keep_error)  # type: ignore[untyped-decorator]
def _run_python_kernel(c_call: CData) -> int:
    ffi.from_handle(c_call.state).run(c_call)
    return 0


class KernelNode:
    """Owns the C memory that one custom node points at."""

    def __init__(
        self,
        step: KernelStep,
        device: Device,
        operands: list[Operand],
        output_offsets: list[int],
        workspace_source: int,
        weights: Sequence[Span],
    ) -> None:
        self._kernel = step.choice.kernel
        if isinstance(step.prepared, CFunction):
            function = step.prepared.address
            state = ffi.new("char[]", step.prepared.state)
        else:
            function = _run_python_kernel
            state = ffi.new_handle(_PythonKernel(step, device, weights))

        # The record holds only pointers to these, which would not keep them alive.
        self._pointed_at = {
            "state": state,
            "inputs": ffi.new("sdrt_operand[]", operands),
            "output_offsets": ffi.new("size_t[]", output_offsets),
            "addresses": ffi.new("void *[]", len(operands) + len(output_offsets)),
        }
        fields = {
            **self._pointed_at,
            "function": ffi.cast("sdrt_kernel_fn", function),
            "on_pool": isinstance(step.prepared, CFunction) and device.kind == "cpu",
            "capture_safe": self._kernel.capture_safe,
            "replay_reusable": self._kernel.replay_reusable,
            "n_inputs": len(operands),
            "n_outputs": len(output_offsets),
            "workspace_source": workspace_source,
        }
        self.record = ffi.new("sdrt_kernel_node *", fields)

    def raise_if_failed(self) -> None:
        """Raise the error of this kernel's latest run, if it had one, and clear it."""
        status = self.record.status
        self.record.status = 0
        if not status:
            return
        if _pending_errors:
            _pending_errors[-1].add_note(f"raised in kernel {self._kernel.full_name}")
            raise _pending_errors.pop()  # a variable would put the error in a cycle with its traceback
        raise KernelError(f"kernel {self._kernel.full_name} failed with status {status}")
