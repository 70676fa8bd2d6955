"""A kernel step as the record that the bridge runs."""

from collections.abc import Sequence
from typing import Any

from sdrt.errors import KernelError
from sdrt.ggml.library import CData, address_of, ffi
from sdrt.kernels.call import Call, CFunction
from sdrt.runtime.compiler.program import KernelStep
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.memory import Span


class _PythonKernel:
    def __init__(self, step: KernelStep, device: Device, weights: Sequence[Span]) -> None:
        assert not isinstance(step.prepared, CFunction)
        self.executes = step.prepared if isinstance(step.prepared, Sequence) else [step.prepared]
        self.match, self.driver = step.choice.match, device.driver
        self.arena = device.arena
        self.weights = weights

    def run(self, raw: CData) -> None:
        inputs = {name: address_of(raw.inputs[i]) for i, name in enumerate(self.match.inputs)}
        outputs = [address_of(raw.outputs[i]) for i in range(len(self.match.outputs))]
        owners = (self.arena.span, self.weights)
        call = Call(self.match, inputs, outputs, address_of(raw.workspace), address_of(raw.stream), self.driver, owners)
        for execute in self.executes:
            execute(call)


_raised: list[BaseException] = []  # guarded by the device lock


def _keep_error(kind: Any, error: BaseException, traceback: Any) -> None:
    _raised.append(error.with_traceback(traceback))


@ffi.callback("sdrt_kernel_fn", error=1, onerror=_keep_error)  # type: ignore[untyped-decorator]
def _run_python(raw: CData) -> int:
    ffi.from_handle(raw.state).run(raw)
    return 0


class KernelNode:
    """Owns the C memory that one custom node points at."""

    def __init__(
        self,
        step: KernelStep,
        device: Device,
        operands: list[tuple[int, CData]],
        offsets: list[int],
        workspace_source: int,
        weights: Sequence[Span],
    ) -> None:
        self._kernel = step.choice.kernel
        if isinstance(step.prepared, CFunction):
            function, state = step.prepared.address, ffi.new("char[]", step.prepared.state)
        else:
            function, state = _run_python, ffi.new_handle(_PythonKernel(step, device, weights))
        self._owned = {
            "state": state,
            "inputs": ffi.new("sdrt_operand[]", operands),
            "output_offsets": ffi.new("size_t[]", offsets),
            "addresses": ffi.new("void *[]", len(operands) + len(offsets)),
        }
        facts = {
            "function": ffi.cast("sdrt_kernel_fn", function),
            "on_pool": isinstance(step.prepared, CFunction) and device.kind == "cpu",
            "capture_safe": self._kernel.capture_safe,
            "replay_reusable": self._kernel.replay_reusable,
            "n_inputs": len(operands),
            "n_outputs": len(offsets),
            "workspace_source": workspace_source,
        }
        self.record = ffi.new("sdrt_kernel_node *", {**self._owned, **facts})

    def raise_if_failed(self) -> None:
        status, self.record.status = self.record.status, 0
        if status and _raised:
            _raised[-1].add_note(f"raised in kernel {self._kernel.full_name}")
            raise _raised.pop()
        if status:
            raise KernelError(f"kernel {self._kernel.full_name} failed with status {status}")
