"""The GPU driver's calls, in one table. A vendor joins by adding its own `DriverNames`."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt.errors import DeviceError
from sdrt.ggml.library import CData, ffi, text

_RELAXED = 2  # a mode of capture

SIGNATURES = {
    "initialise": "unsigned",
    "error_text": "int, const char **",
    "get_device": "int *, int",
    "get_attribute": "int *, int, int",
    "retain_context": "void **, int",
    "set_context": "void *",
    # load
    "load_module": "void **, const void *",
    "get_function": "void **, void *, const char *",
    "set_function_attribute": "void *, int, int",
    # launch: function, grid, block, shared bytes, stream, arguments, extra
    "launch": "void *, " + "unsigned, " * 7 + "void *, void **, void **",
    # capture
    "begin_capture": "void *, int",
    "end_capture": "void *, void **",
    "instantiate": "void **, void *, unsigned long long",
    "launch_graph": "void *, void *",
    "destroy_graph": "void *",
    "destroy_executable": "void *",
    # copy: to, from, bytes, stream
    "copy": "uintptr_t, uintptr_t, size_t, void *",
    "download": "void *, uintptr_t, size_t, void *",
    "fill": "uintptr_t, unsigned char, size_t, void *",
    "synchronise": "void *",
}


@dataclass(frozen=True)
class DriverNames:
    """What one vendor calls each entry of SIGNATURES, and how it numbers the attributes that we ask for."""

    library: str
    functions: dict[str, str]
    attributes: dict[str, int]
    dynamic_shared_memory: int  # a function's attribute


CUDA = DriverNames(
    library="libcuda.so.1",
    functions={
        "initialise": "cuInit",
        "error_text": "cuGetErrorString",
        "get_device": "cuDeviceGet",
        "get_attribute": "cuDeviceGetAttribute",
        "retain_context": "cuDevicePrimaryCtxRetain",
        "set_context": "cuCtxSetCurrent",
        "load_module": "cuModuleLoadData",
        "get_function": "cuModuleGetFunction",
        "set_function_attribute": "cuFuncSetAttribute",
        "launch": "cuLaunchKernel",
        "begin_capture": "cuStreamBeginCapture_v2",
        "end_capture": "cuStreamEndCapture",
        "instantiate": "cuGraphInstantiateWithFlags",
        "launch_graph": "cuGraphLaunch",
        "destroy_graph": "cuGraphDestroy",
        "destroy_executable": "cuGraphExecDestroy",
        "copy": "cuMemcpyDtoDAsync_v2",
        "download": "cuMemcpyDtoHAsync_v2",
        "fill": "cuMemsetD8Async",
        "synchronise": "cuStreamSynchronize",
    },
    attributes={"major": 75, "minor": 76, "processors": 16, "shared_memory": 97},
    dynamic_shared_memory=8,
)


class Driver:
    """One card, through the context that ggml also uses."""

    def __init__(self, names: DriverNames, index: int) -> None:
        self._names = names
        self._library = ctypes.CDLL(names.library)
        self._functions = {
            role: ffi.cast(f"int (*)({arguments})", self._address(names.functions[role]))
            for role, arguments in SIGNATURES.items()
        }
        roles = [role for role, _ in ffi.typeof("sdrt_capture_calls").fields]
        self.capture_calls = ffi.new("sdrt_capture_calls *", {role: self._functions[role] for role in roles})
        self._call("initialise", 0)
        self._device = self._ask("get_device", "int", index)
        self._context = self._ask("retain_context", "void *", self._device)
        self._loaded: dict[tuple[bytes, str], CData] = {}

    def attribute(self, name: str) -> int:
        return int(self._ask("get_attribute", "int", self._names.attributes[name], self._device))

    def activate(self) -> None:
        """Make this card the calling thread's."""
        self._call("set_context", self._context)

    def load(self, binary: bytes, name: str, shared_bytes: int = 0) -> CData:
        """A function of a compiled module. It stays loaded, so a capture that uses it outlives any plan."""
        if (binary, name) not in self._loaded:
            module = self._ask("load_module", "void *", binary)
            function = self._ask("get_function", "void *", module, name.encode())
            self._call("set_function_attribute", function, self._names.dynamic_shared_memory, shared_bytes)
            self._loaded[binary, name] = function
        return self._loaded[binary, name]

    def launch(
        self,
        function: CData,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        stream: int,
        arguments: Sequence[CData],
    ) -> None:
        """`arguments` are pointers to the values."""
        blocks = (*grid, 1, 1)[:3]
        pointers = ffi.new("void *[]", list(arguments))
        self._call(
            "launch", function, *blocks, threads, 1, 1, shared_bytes, ffi.cast("void *", stream), pointers, ffi.NULL
        )

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self._call("copy", to, source, nbytes, ffi.cast("void *", stream))

    def download(self, source: int, nbytes: int, stream: int) -> bytes:
        """Waits for the stream."""
        room = ffi.new("char[]", nbytes)
        self._call("download", room, source, nbytes, ffi.cast("void *", stream))
        self._call("synchronise", ffi.cast("void *", stream))
        return bytes(ffi.buffer(room))

    def fill(self, to: int, byte: int, nbytes: int, stream: int) -> None:
        self._call("fill", to, byte, nbytes, ffi.cast("void *", stream))

    @contextlib.contextmanager
    def recorded(self, stream: int, enqueue: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Captures what `enqueue` does, and gives a function that replays it and waits."""
        queue, graph = ffi.cast("void *", stream), ffi.new("void **")
        self._call("begin_capture", queue, _RELAXED)
        try:
            enqueue()
        finally:
            self._call("end_capture", queue, graph)
        executable = self._ask("instantiate", "void *", graph[0], 0)
        self._call("destroy_graph", graph[0])

        def replay() -> None:
            self._call("launch_graph", executable, queue)
            self._call("synchronise", queue)

        try:
            yield replay
        finally:
            self._call("destroy_executable", executable)

    def _address(self, name: str) -> int | None:
        try:
            return ctypes.cast(getattr(self._library, name), ctypes.c_void_p).value
        except AttributeError:
            raise DeviceError(f"{self._names.library} has no {name}. Update the GPU driver.") from None

    def _ask(self, role: str, result_type: str, *arguments: Any) -> Any:
        result = ffi.new(f"{result_type} *")
        self._call(role, result, *arguments)
        return result[0]

    def _call(self, role: str, *arguments: Any) -> None:
        if status := self._functions[role](*arguments):
            cause = ffi.new("const char **")
            self._functions["error_text"](status, cause)
            raise DeviceError(f"{self._names.functions[role]}: {text(cause[0]) if cause[0] else 'failed'} ({status})")
