"""Launching and autotuning the Q8_0 products of few rows."""

import functools
from collections.abc import Callable
from typing import Any

from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight
from sdrt.kernels.gpu import common, q8_kernels, q8_vector
from sdrt.kernels.gpu.configs import FEW_ROWS, Config, ProductShape, product_configs
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate, size_class


def is_gemv(m: int, k: int) -> bool:
    return m == 1 and q8_vector.supports(k)


def optional_output(match: Match, number: int) -> Pointer | None:
    """Point at an output, if the match has it."""
    return match.pointer(number) if number < len(match.outputs) else None


def product_launch(
    match: Match,
    config: Config,
    function: Any,
    grid: Any,
    **arguments: Any,
) -> TritonLaunch:
    """Compile a product with a config's block sizes and the match's compute type."""
    compute = common.TRITON_TYPES[match.product_type("x")]
    return TritonLaunch(match, function, grid, **arguments, **config.launch_options(), COMPUTE=compute)


def project_launch(
    match: Match,
    config: Config,
    grid: Any,
    m: int,
    n: int,
    k: int,
    **overrides: Any,
) -> TritonLaunch:
    """Compile `project`. Without overrides, it does one whole product of x in C order."""
    arguments = {
        "x": match.pointer("x"),
        "out": match.pointer(0),
        **dict.fromkeys(["second_w", "second_out", "second_N", "third_w", "third_out", "third_N"]),
        "M": m,
        "N": n,
        "K": k,
        "k_per_split": k,
        "x_group_stride": 0,
        "x_row_stride": k,
    }
    return product_launch(match, config, q8_kernels.project, grid, **(arguments | overrides))


def autotuned(
    match: Match,
    m: int,
    weight: Tensor,
    launches: Callable[[Config], list[TritonLaunch]],
) -> Autotuner:
    """Autotune `launches` over the configs for m rows times this weight."""
    n, k = weight.shape[-2:]
    if is_gemv(m, k):
        configs = q8_vector.configs(k)
    else:
        shape = ProductShape(min(m, FEW_ROWS), n, k, match.product_type("x").block_bytes)
        configs = product_configs(match.device, shape)
    candidates = [Candidate(str(config), functools.partial(launches, config)) for config in configs]
    weight_shapes = [x.shape for x in match.inputs.values() if isinstance(x, Weight)]
    return Autotuner(match, ("q8", size_class(m), *weight_shapes), candidates)
