"""One card, through its vendor's driver."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sdrt.errors import DeviceError
from sdrt.ggml import vendors
from sdrt.ggml.library import CData, address_of, ffi, text


class Driver:
    """Launches, copies and graph captures on one card, in the context that ggml also uses."""

    def __init__(self, names: vendors.DriverNames, index: int) -> None:
        self._names = names
        self._library = vendors.open_library(names)
        self._functions = {role: self._find_function(role) for role in names.functions}
        self._call("initialise", 0)
        self._index = index
        self._device = self._query("get_device", "int", index)
        self.capture_calls = self._capture_calls()
        self._kernels: dict[tuple[bytes, str], CData] = {}

    @functools.cached_property
    def _context(self) -> CData:
        """The card's primary context. It takes memory there, so a card that is only asked about has none."""
        return self._query("retain_context", "void *", self._device)

    def attribute(self, name: str) -> int:
        """Read one of the card's attributes, by its name in `DriverNames.attributes`."""
        return int(self._query("get_attribute", "int", self._names.attributes[name], self._device))

    def architecture(self) -> str:
        """Return the card's architecture, as in sm_90 or gfx1100."""
        if "get_properties" not in self._functions:
            return f"{self._names.architecture}{self.attribute('major')}{self.attribute('minor')}"
        properties = ffi.new("char[]", vendors.HIP_PROPERTIES_BYTES)
        self._call("get_properties", properties, self._device)
        with_features = text(properties + vendors.HIP_ARCHITECTURE_OFFSET)  # as in gfx942:xnack-
        return with_features.partition(":")[0]

    def activate(self) -> None:
        """Make this card the calling thread's."""
        if "set_context" in self._functions:
            self._call("set_context", self._context)
        else:
            self._call("set_device", self._index)

    def load(self, binary: bytes, name: str, shared_bytes: int = 0) -> CData:
        """Load a compiled module, and return its kernel of this name.

        It stays loaded, so a capture that uses it outlives any plan.
        """
        if (binary, name) not in self._kernels:
            module = self._query("load_module", "void *", binary)
            kernel = self._query("get_function", "void *", module, name.encode())
            if "set_function_attribute" in self._functions:
                self._call("set_function_attribute", kernel, vendors.DYNAMIC_SHARED_MEMORY, shared_bytes)
            self._kernels[binary, name] = kernel
        return self._kernels[binary, name]

    def launch(
        self,
        function: CData,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        stream: int,
        arguments: Sequence[CData],
    ) -> None:
        """Launch a kernel that `load` returned. `arguments` are pointers to the values."""
        grid_xyz = (*grid, 1, 1)[:3]
        block_xyz = (threads, 1, 1)
        handle = ffi.cast("void *", stream)
        pointers = ffi.new("void *[]", list(arguments))
        self._call("launch", function, *grid_xyz, *block_xyz, shared_bytes, handle, pointers, ffi.NULL)

    def tensor_map(
        self, address: int, value_bytes: int, shape: tuple[int, int], row_stride: int, tile: tuple[int, int]
    ) -> CData:
        """Make the descriptor by which TMA reads swizzled tiles of a row-major matrix."""
        size = vendors.TENSOR_MAP_BYTES
        room = ffi.new("char[]", 2 * size)
        start = -address_of(room) % size
        descriptor = ffi.from_buffer(memoryview(ffi.buffer(room))[start : start + size])  # aligned, and keeps `room`
        matrix = (vendors.TENSOR_MAP_TYPES[value_bytes], 2, address, shape[::-1], [row_stride * value_bytes])
        swizzle = vendors.TENSOR_MAP_SWIZZLES[tile[1] * value_bytes]
        tiles = (tile[::-1], [1, 1], 0, swizzle, vendors.L2_PROMOTION_128_BYTES, 0)
        self._call("encode_tensor_map", descriptor, *matrix, *tiles)
        return descriptor

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        """Enqueue a copy from device memory to device memory."""
        self._call("copy", to, source, nbytes, ffi.cast("void *", stream))

    def download(self, source: int, nbytes: int, stream: int) -> bytes:
        """Copy device memory to the host. This waits for the stream."""
        host_buffer = ffi.new("char[]", nbytes)
        handle = ffi.cast("void *", stream)
        self._call("download", host_buffer, source, nbytes, handle)
        self._call("synchronise", handle)
        return bytes(ffi.buffer(host_buffer))

    def synchronise(self, stream: int) -> None:
        """Wait for a stream."""
        self._call("synchronise", ffi.cast("void *", stream))

    def fill(self, to: int, byte: int, nbytes: int, stream: int) -> None:
        """Enqueue a memset."""
        self._call("fill", to, byte, nbytes, ffi.cast("void *", stream))

    @contextlib.contextmanager
    def recorded(self, stream: int, enqueue: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Capture what `enqueue` does as a graph, and yield a function that replays it and waits."""
        handle = ffi.cast("void *", stream)
        graph = ffi.new("void **")
        self._call("begin_capture", handle, vendors.RELAXED_CAPTURE)
        try:
            enqueue()
        finally:
            self._call("end_capture", handle, graph)
        executable = self._query("instantiate", "void *", graph[0], 0)
        self._call("destroy_graph", graph[0])

        def replay() -> None:
            self._call("launch_graph", executable, handle)
            self._call("synchronise", handle)

        try:
            yield replay
        finally:
            self._call("destroy_executable", executable)

    def _find_function(self, role: str) -> CData:
        name = self._names.functions[role]
        try:
            address = ctypes.cast(getattr(self._library, name), ctypes.c_void_p).value
        except AttributeError:
            library = " or ".join(self._names.libraries)
            raise DeviceError(f"{library} has no {name}. Update the GPU driver.") from None
        return ffi.cast(f"int (*)({vendors.SIGNATURES[role]})", address)

    def _capture_calls(self) -> CData:
        """Fill the table through which the bridge captures and replays.

        Its fields are named as our roles.
        """
        # With virtual memory, ggml's pool never frees a block, so a capture may point into it.
        pool_stays = "virtual_memory" in self._names.attributes and bool(self.attribute("virtual_memory"))
        values = {**self._functions, "pool_stays": pool_stays}
        fields = {name: values[name] for name, _ in ffi.typeof("sdrt_capture_calls").fields}
        return ffi.new("sdrt_capture_calls *", fields)

    def _query(self, role: str, result_type: str, *arguments: Any) -> Any:
        """Call a function that answers through its first argument, and return that answer."""
        result = ffi.new(f"{result_type} *")
        self._call(role, result, *arguments)
        return result[0]

    def _call(self, role: str, *arguments: Any) -> None:
        """Call a function of the driver, and raise if it fails."""
        status = self._functions[role](*arguments)
        if status:
            message = ffi.new("const char **")
            self._functions["error_text"](status, message)
            cause = text(message[0]) if message[0] else "failed"
            raise DeviceError(f"{self._names.functions[role]}: {cause} ({status})")
