"""Serves this machine's CPU through ggml's RPC backend, on loopback: a real second device, with its own memory."""

import contextlib
import socket
import subprocess
import sys
import time


@contextlib.contextmanager
def running():
    """Yields the process and the device's name."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    child = subprocess.Popen([sys.executable, __file__, str(port)], stdout=subprocess.DEVNULL)
    try:
        while child.poll() is None:
            with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        yield child, f"rpc:127.0.0.1:{port}"
    finally:
        child.kill()
        child.wait()


if __name__ == "__main__":
    from sdrt.ggml import gpu_backends
    from sdrt.ggml.library import cpu_registry, ffi, lib

    start = lib.ggml_backend_reg_get_proc_address(gpu_backends.registry("rpc"), b"ggml_backend_rpc_start_server")
    start = ffi.cast("void (*)(const char *, const char *, size_t, size_t, ggml_backend_dev_t *)", start)
    start(f"127.0.0.1:{sys.argv[1]}".encode(), ffi.NULL, 1, 1, [lib.ggml_backend_reg_dev_get(cpu_registry, 0)])
