"""Linear layers, in a kernel generated with whatever follows them.

The epilogue may be a bias, an activation, a gate from a second layer, a low-rank term, a gated
residual, or RMS norm and RoPE on each head. Products are in F32, 16 bits, INT8 or FP8. Other
quantised weights are dequantised: in the tile for few rows, and for many, once into scratch memory.
"""

import functools
from typing import Any, NamedTuple

import triton

from sdrt.graph.dtypes import F32, I8
from sdrt.graph.scaled import INT8, ScaledWeight
from sdrt.kernels import fusion
from sdrt.kernels.call import Call, Execute
from sdrt.kernels.formats import FP8_ROWS, INT8_ROWS, Format
from sdrt.kernels.gpu import blaslt, common, expressions, hopper, product_loops, q8_vector, rows
from sdrt.kernels.gpu.common import formats_of, lossless_types
from sdrt.kernels.gpu.configs import FEW_ROWS, Config, ProductShape, one_row_configs, product_configs
from sdrt.kernels.gpu.hopper import product as hopper_product
from sdrt.kernels.gpu.linear_problem import (
    LinearProblem,
    advanced,
    compute_type,
    has_plain_epilogue,
    is_requantised,
    stays_quantised,
)
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.registry import Formats
from sdrt.kernels.shared_patterns import MAX_INT8_DEPTH, is_packed
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate, size_class

_LARGE_K = 8192  # from here on, a launch of its own for the epilogue costs little
_LARGE_WEIGHT = 2**20  # values; from here on, converting the input first costs less than reading it in F32


class _LibraryEpilogue(NamedTuple):
    """An epilogue that cuBLASLt or hipBLASLt does itself."""

    bias: Pointer | None
    gelu: bool


def _preferred(match: Match) -> bool:
    """Turn down the other quantised types, whose weights would be dequantised and kept so."""
    weights = [match[name] for name in fusion.names(match, "w")]
    is_known = all(stays_quantised(weight) or not is_packed(weight) for weight in weights)
    region = match.detail.region
    is_idle = region.head_size and region.rows == 1  # a program would have a whole head, so there would be few
    return match.needs({"a type of weight that it can keep quantised": is_known, "more rows for heads": not is_idle})


def formats(match: Match) -> Formats:
    expression = match.detail
    region = expression.region
    compute = compute_type(match)
    weights = {name: match[name] for name in fusion.names(match, "w")}

    inputs = rows.input_formats(match, expression, compute)
    if has_plain_epilogue(match) and region.rows > FEW_ROWS:
        # The vendor's library can add a bias only in the product's type.
        inputs |= {name: Format(compute) for name in expression.inputs if match.is_weight(name)}
    for name, weight in weights.items():
        dtype = weight.dtype if stays_quantised(weight) else common.weight_type(weight, compute)
        inputs[name] = Format(dtype)
    is_large = region.rows > FEW_ROWS and match["w0"].size >= _LARGE_WEIGHT
    for name in fusion.names(match, "x"):
        inputs[name] = formats_of([compute] if is_large else [compute, *lossless_types(match[name])])

    x_is_slice_or_join = region.inner(region.products[0].present_inputs[0])
    all_8_bit = all(isinstance(weight, ScaledWeight) and stays_quantised(weight) for weight in weights.values())
    requantised = [name for name, weight in weights.items() if is_requantised(weight)]
    if requantised and all(name in requantised or weight.dtype is INT8 for name, weight in weights.items()):
        inputs |= dict.fromkeys(["x0", *requantised], INT8_ROWS)
    elif all_8_bit and not x_is_slice_or_join:
        is_int8 = [weight.dtype is INT8 for weight in weights.values()]
        if all(is_int8) and match["w0"].shape[1] <= MAX_INT8_DEPTH:
            inputs["x0"].append(INT8_ROWS)
        elif not any(is_int8):
            inputs["x0"].append(FP8_ROWS)
    return {**inputs, 0: rows.output_formats(match, expression, compute)}


def _triton_launches(problem: LinearProblem, config: Config) -> list[Execute]:
    """Compile one config, with the main loop that suits it."""
    x_parts = len(problem.x_parts)
    weights = problem.weights
    if config.block_m == 1 and problem.is_q8_gemv():
        return [_product_launch(problem, config, product_loops.q8_one_row(x_parts, len(weights)))]

    acc_type = "tl.int32" if problem.x_parts[0].pointer.dtype is I8 else "tl.float32"
    separate_loop = product_loops.separate(x_parts, [weight.kind for weight in weights], acc_type)
    starts = [advanced(weight.pointer, weight.first_row * problem.k) for weight in weights]
    may_stack = config.persistent and len(starts) == 2 and starts[0].dtype is starts[1].dtype
    if not may_stack:
        return [*problem.dequantise_launches(), _product_launch(problem, config, separate_loop)]

    # TMA takes two weights as one tensor only if they lie near enough, which is not known until the
    # run.
    stacked = _product_launch(problem, config, product_loops.stacked(x_parts, acc_type))
    compile_separate = functools.cache(lambda: _product_launch(problem, config, separate_loop))

    def run(call: Call) -> None:
        gap = abs(call.address(starts[0]) - call.address(starts[1]))
        launch = stacked if 0 < gap < product_loops.MAX_STRIDE else compile_separate()
        launch(call)

    return [*problem.dequantise_launches(), run]


def _subtiles_epilogue(problem: LinearProblem, config: Config) -> bool:
    """Say whether to run the epilogue on half tiles, which take fewer registers, and less shared memory to store."""
    if config.block_n == 256:
        return True
    expression = problem.expression
    is_crowded = config.programs_per_sm == 2 and config.block_n == 128 and len(expression.inputs) > 1
    return is_crowded and len(problem.weights) == 1 and not expression.region.head_size


def _product_launch(
    problem: LinearProblem,
    config: Config,
    loop: product_loops.MainLoop,
) -> TritonLaunch:
    """Generate and compile the kernel.

    A program has one tile of the result, or tile after tile if it is persistent.
    """
    epilogue, arguments = problem.epilogue()
    arguments["K"] = problem.k
    for i, weight in enumerate(problem.weights):
        arguments[f"w{i}"] = weight.pointer
        arguments[f"height{i}"] = weight.height
        arguments[f"first_row{i}"] = weight.first_row
    for j, part in enumerate(problem.x_parts):
        arguments[f"x{j}"] = part.pointer
        arguments[f"K{j}"] = part.k

    tile_lines = ["m, n = common.tile_origin(tile, M, N, BLOCK_M, BLOCK_N)", *loop.body]
    if _subtiles_epilogue(problem, config):
        tile_lines += product_loops.subtiled_epilogue(epilogue)
    else:
        tile_lines += product_loops.whole_epilogue(epilogue)

    programs = config.tile_count(problem.m, problem.n)
    if config.persistent:
        programs = min(programs, config.programs_per_sm * problem.match.device.processors)
        arguments["programs"] = programs
        tiles = "tl.program_id(0), tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), programs"
        for_each_tile = f"for tile in tl.range({tiles}, flatten={config.programs_per_sm == 1}):"
        body = [*loop.prologue, for_each_tile, *product_loops.indented(tile_lines)]
    else:
        body = [*loop.prologue, "tile = tl.program_id(0)", *tile_lines]

    ks = [problem.k, *(part.k for part in problem.x_parts)]
    return expressions.launch(
        problem.match,
        "linear",
        body,
        [programs],
        arguments,
        **problem.constants(),
        **config.launch_options(),
        TMA=config.persistent,
        EVEN_K=all(k % config.block_k == 0 for k in ks),
        scratch=problem.descriptors,
    )


def _library_epilogue(problem: LinearProblem) -> _LibraryEpilogue | None:
    """Return the epilogue if the vendor's library can do it, and so write the result itself."""
    inputs = [problem.pointer(name) for name in problem.expression.inputs]
    same_type = all(pointer.dtype is problem.compute for pointer in (*inputs, problem.pointer(0)))
    if not (has_plain_epilogue(problem.match) and same_type):
        return None
    return _LibraryEpilogue(bias=inputs[0] if inputs else None, gelu=problem.match.has("gelu_tanh"))


def _library_launches(
    problem: LinearProblem,
    products: list[Pointer],
    workspace: Pointer,
) -> list[Execute]:
    """Multiply by cuBLASLt or hipBLASLt.

    `products` is scratch memory for each weight's product in 16 bits, and a last launch then does
    the epilogue. It is empty where the library writes the result.
    """
    launches: list[Execute] = [*problem.dequantise_launches()]
    bias, gelu = _library_epilogue(problem) or (None, False)
    targets = products or [problem.pointer(0)]
    for weight, target in zip(problem.weights, targets, strict=True):
        k_start = 0
        for part in problem.x_parts:
            sizes = blaslt.Sizes(
                problem.m,
                problem.n,
                part.k,
                weight_stride=problem.k,
                accumulates=k_start > 0,
            )
            weight_part = advanced(weight.pointer, weight.first_row * problem.k + k_start)
            launches.append(blaslt.Launch(part.pointer, weight_part, target, sizes, workspace, bias, gelu))
            k_start += part.k
    if products:
        launches.append(_epilogue_launch(problem, products))
    return launches


def _epilogue_launch(problem: LinearProblem, products: list[Pointer]) -> TritonLaunch:
    """Generate and compile a kernel that reads finished products and does only the epilogue, a tile to a program."""
    epilogue, arguments = problem.epilogue()
    body = list(expressions.ROW_MAJOR_TILE)
    for i, product in enumerate(products):
        arguments[f"product{i}"] = product
        body.append(f"acc{i} = tl.load(product{i} + rows * N + columns, (rows < M) & (columns < N), 0.0)")
    body += epilogue

    block_m = 16 if problem.expression.region.head_size else 32
    block_n = 128
    grid = [triton.cdiv(problem.m, block_m) * triton.cdiv(problem.n, block_n)]
    options: dict[str, Any] = {**problem.constants(), "BLOCK_M": block_m, "BLOCK_N": block_n}
    return expressions.launch(problem.match, "epilogue", body, grid, arguments, **options)


def _candidates(problem: LinearProblem) -> list[Candidate]:
    """List the variants to autotune, the default first, and claim their scratch memory."""
    match = problem.match
    head_size = problem.expression.region.head_size
    dequantises_in_tile = any(weight.kind for weight in problem.weights)
    operands = [operand.pointer for operand in problem.x_parts]
    operands += [operand.pointer for operand in problem.weights]
    # TMA and the vendor's library need operands that are multiplied as they are stored, in aligned
    # rows.
    value_sizes = {pointer.dtype.block_bytes for pointer in operands}
    as_stored = len(value_sizes) == 1 and not dequantises_in_tile
    rows_aligned = all(part.k % 16 == 0 for part in problem.x_parts)
    is_regular = as_stored and rows_aligned and problem.compute is not F32

    is_gemv = problem.m == 1 and not head_size
    if not is_gemv:
        value_bytes = operands[0].dtype.block_bytes if as_stored else problem.compute.block_bytes
        shape = ProductShape(problem.m, problem.n, problem.k, value_bytes, accumulators=len(problem.weights))
        configs = product_configs(match.device, shape, allow_tma=is_regular, min_block_n=head_size)
    elif problem.is_q8_gemv():
        configs = q8_vector.configs(problem.k)
    else:
        configs = one_row_configs(problem.k, dequantises_in_tile)
    launches = functools.partial(_triton_launches, problem)
    ours = [Candidate(str(config), functools.partial(launches, config)) for config in configs]
    suits_hopper = is_regular and problem.m > FEW_ROWS and hopper.available(match.device)
    if suits_hopper and (specialised := hopper_product.candidate(problem)):
        ours = [specialised]

    suits_library = is_regular and not problem.x_scales and problem.m > FEW_ROWS and problem.n % 8 == 0
    if not (suits_library and blaslt.available(match.device)):
        return ours
    writes_result = _library_epilogue(problem) is not None
    products = []
    if not writes_result:
        for _ in problem.weights:
            products.append(match.scratch(2 * problem.m * problem.n, problem.compute))
    workspace = match.scratch(blaslt.WORKSPACE)
    title = blaslt.VENDORS[match.device.kind].title
    library = Candidate(title, functools.partial(_library_launches, problem, products, workspace))

    # Autotuning is too short to meet the card's power limit, under which cuBLAS keeps more of its
    # speed.
    if match.device.kind == "cuda" and (writes_result or problem.k >= _LARGE_K):
        return [library, *ours]
    return [*ours, library]


@common.gpu_kernel("linear", fusion.PRODUCT_WITH_EXTRAS, preferred=_preferred, formats=formats)
def linear(match: Match) -> Autotuner:
    """Prepare a linear layer and its epilogue for autotuning."""
    problem = LinearProblem(match)
    shape_class = ("linear", size_class(problem.m), problem.n, problem.k)
    return Autotuner(match, shape_class, _candidates(problem))
