"""One card, through its vendor's driver."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sdrt.errors import DeviceError
from sdrt.ggml import vendors
from sdrt.ggml.library import CData, ffi, text


class Driver:
    """It works in the context that ggml also uses."""

    def __init__(self, names: vendors.DriverNames, index: int) -> None:
        self._names, self._library = names, vendors.open_library(names)
        self._functions = {
            role: ffi.cast(f"int (*)({vendors.SIGNATURES[role]})", self._address(name))
            for role, name in names.functions.items()
        }
        fields = {**self._functions, "pool_stays": names.pool_stays}
        wanted = [name for name, _ in ffi.typeof("sdrt_capture_calls").fields]
        self.capture_calls = ffi.new("sdrt_capture_calls *", {name: fields[name] for name in wanted})
        self._call("initialise", 0)
        self._device = self._ask("get_device", "int", index)
        self._activation = "set_device", index
        if "set_context" in self._functions:
            self._activation = "set_context", self._ask("retain_context", "void *", self._device)
        self._loaded: dict[tuple[bytes, str], CData] = {}

    def attribute(self, name: str) -> int:
        return int(self._ask("get_attribute", "int", self._names.attributes[name], self._device))

    def architecture(self) -> str:
        """As in sm_90 or gfx1100."""
        if "get_properties" not in self._functions:
            return f"{self._names.architecture}{self.attribute('major')}{self.attribute('minor')}"
        self._call("get_properties", properties := ffi.new("char[]", vendors.HIP_PROPERTIES_BYTES), self._device)
        return text(properties + vendors.HIP_ARCHITECTURE_OFFSET).partition(":")[0]

    def activate(self) -> None:
        """Make this card the calling thread's."""
        self._call(*self._activation)

    def load(self, binary: bytes, name: str, shared_bytes: int = 0) -> CData:
        """A function of a compiled module. It stays loaded, so a capture that uses it outlives any plan."""
        if (binary, name) not in self._loaded:
            module = self._ask("load_module", "void *", binary)
            function = self._ask("get_function", "void *", module, name.encode())
            if "set_function_attribute" in self._functions:
                self._call("set_function_attribute", function, vendors.DYNAMIC_SHARED_MEMORY, shared_bytes)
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
        self._call("begin_capture", queue, vendors.RELAXED_CAPTURE)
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
            raise DeviceError(f"{self._library._name} has no {name}. Update the GPU driver.") from None

    def _ask(self, role: str, result_type: str, *arguments: Any) -> Any:
        result = ffi.new(f"{result_type} *")
        self._call(role, result, *arguments)
        return result[0]

    def _call(self, role: str, *arguments: Any) -> None:
        if status := self._functions[role](*arguments):
            cause = ffi.new("const char **")
            self._functions["error_text"](status, cause)
            raise DeviceError(f"{self._names.functions[role]}: {text(cause[0]) if cause[0] else 'failed'} ({status})")
