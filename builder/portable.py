"""The backends that need neither an architecture nor a toolkit. sdrt reaches them through ggml alone."""

import sys

from builder.backend import Backend
from builder.tools import BuildError, find_program


def metal() -> Backend:
    if sys.platform != "darwin" or not find_program("xcrun"):
        raise BuildError("Metal needs macOS and its command line tools (`xcode-select --install`). Try vulkan here.")
    options = {"GGML_METAL": "ON", "GGML_METAL_EMBED_LIBRARY": "ON", "GGML_BLAS": "OFF"}
    return Backend("metal", "ggml-metal", options)


def rpc() -> Backend:
    return Backend("rpc", "ggml-rpc", {"GGML_RPC": "ON", "GGML_RPC_RDMA": "OFF"})
