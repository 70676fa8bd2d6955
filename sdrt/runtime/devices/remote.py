"""Devices of other processes, through ggml's RPC backend."""

import socket

from sdrt.errors import DeviceError
from sdrt.ggml import gpu_backends
from sdrt.ggml.library import CData, ffi, lib


def connect(hostname: str, port: int) -> CData:
    """Connect to an rpc-server, and return its registry of devices."""
    backend = gpu_backends.registry("rpc")
    address = lib.ggml_backend_reg_get_proc_address(backend, b"ggml_backend_rpc_add_server")
    add_server = ffi.cast("ggml_backend_reg_t (*)(const char *)", address)

    endpoint = f"{hostname}:{port}"
    try:
        socket.create_connection((hostname, port), timeout=5).close()  # ggml would abort
    except (OSError, OverflowError) as error:
        raise DeviceError(f"nothing answers at {endpoint} ({error}). Start ggml's rpc-server there.") from None
    registry = add_server(endpoint.encode())
    if not registry:
        raise DeviceError(f"the server at {endpoint} has no device. It must be an rpc-server of ggml 1.0.")
    return registry
