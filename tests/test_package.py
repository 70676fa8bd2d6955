"""What importing sdrt costs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import sdrt

ROOT = Path(sdrt.__file__).parent


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_import_loads_nothing_heavy():
    assert not modules_after("import sdrt") & {"numpy", "cffi", "_cffi_backend", "PIL", "triton", "sdrt.ggml"}


_OPEN_A_MISSING_CARD = """
import contextlib, sdrt
from sdrt.ggml import gpu_backends

def no_driver(kind):
    raise sdrt.DeviceError("no driver")

gpu_backends.is_built, gpu_backends.registry = lambda kind: kind == "cuda", no_driver
with contextlib.suppress(sdrt.DeviceError):
    sdrt.device("cuda:0")
"""


def test_triton_is_imported_whole_while_a_card_opens_and_its_library_is_hashed_once():
    modules_after(f"""{_OPEN_A_MISSING_CARD}
key = sys.modules["triton"].runtime.cache.triton_key
assert key.cache_info().misses == 0
assert sys.modules["triton"].next_power_of_2(3) == 4
from sdrt.kernels import triton_start
triton_start.hash_library()
triton_start.hash_library()
assert key.cache_info().misses == 1
""")


def test_a_card_opens_without_triton_and_the_cpu_does_not_start_it():
    assert "triton.runtime" not in modules_after(f"sys.modules['triton'] = None{_OPEN_A_MISSING_CARD}")
    assert "triton" not in modules_after("import sdrt; sdrt.device('cpu')")


def test_no_oracle_is_imported(tiny_ddpm):
    oracles = {"torch", "diffusers", "transformers"}
    assert not {name.split(".")[0] for path in ROOT.rglob("*.py") for name in imports_of(path)} & oracles
    assert (
        not modules_after(f"import sdrt; sdrt.registered_kernels(); sdrt.load({str(tiny_ddpm)!r}).generate(steps=1)")
        & oracles
    )


def test_every_public_name_exists():
    assert all(hasattr(sdrt, name) for name in sdrt.__all__)


@pytest.mark.parametrize("name", ["Tensor", "Weight", "Pattern", "define_op", "jit", "nn"])
def test_import_order_does_not_matter(name):
    assert "sdrt.graph.tensor" in modules_after(f"from sdrt import {name}")
