"""Devices of other processes, through ggml's RPC backend."""

import socket

from sdrt.errors import DeviceError
from sdrt.ggml import gpu_backends
from sdrt.ggml.library import CData, ffi, lib


def server(host: str, port: int) -> CData:
    """Its registry of devices."""
    add = lib.ggml_backend_reg_get_proc_address(gpu_backends.registry("rpc"), b"ggml_backend_rpc_add_server")
    try:
        socket.create_connection((host, port), timeout=5).close()  # ggml would abort
    except (OSError, OverflowError) as error:
        raise DeviceError(f"nothing answers at {host}:{port} ({error}). Start ggml's rpc-server there.") from None
    if found := ffi.cast("ggml_backend_reg_t (*)(const char *)", add)(f"{host}:{port}".encode()):
        return found
    raise DeviceError(f"the server at {host}:{port} has no device. It must be an rpc-server of ggml 1.0.")
