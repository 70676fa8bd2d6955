"""A transformer's stages, compiled apart, so that the host can choose between them at each step."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from sdrt import ops
from sdrt.graph.tensor import Tensor
from sdrt.nets.running import Compile
from sdrt.nets.staged import StagedTransformer

Network: TypeAlias = StagedTransformer[Any]


class CompiledStages:
    """States and residuals stay on the device. Each stage is a plan of its own, and is captured like any other."""

    def __init__(self, network: Network, compile: Compile, wide: bool = False, label: str = "") -> None:
        def run_stage(stage: Callable[..., Any], *arguments: Any) -> Any:
            return stage(network, *arguments)

        # As traces of one function, the stages are planned together, and do not evict one another.
        self._run = compile("diffusion", network, run_stage, wide, label)

    @property
    def rehearsing(self) -> bool:
        return self._run.rehearsing

    def first_block(self, *arguments: Any) -> tuple[Any, Any]:
        """Run `embed` and the first block. Return the state, and what that block added to its stream."""
        return self._run(_first_block, *arguments)

    def change(self, new: Any, old: Any) -> float:
        """Return mean |new - old| / mean |old|. This waits for the device."""
        difference, size = np.asarray(self._run(_mean_magnitudes, new, old)).tolist()
        return difference / size if size else np.inf

    def other_blocks(self, state: Any) -> tuple[Any, Any]:
        """Run the rest of the network. Return its output, and what the other blocks added."""
        return self._run(_other_blocks, state)

    def finish_with(self, state: Any, residual: Any) -> Any:
        """Add a `residual` in place of running the other blocks, and return the output."""
        return self._run(_finish_with, state, residual)

    def rehearse(self, state: Any, residual: Any, kept_residuals: int) -> None:
        """Show the planner the stages that depend on values, and the arrays that are kept between stages."""
        state_bytes = sum(field.nbytes for field in state if isinstance(field, np.ndarray))
        with self._run.holding(device_bytes=state_bytes + (kept_residuals + 1) * residual.nbytes):
            self.change(residual, residual)
            self.finish_with(state, residual)


def _first_block(network: Network, *arguments: Any) -> tuple[Any, Tensor]:
    before = network.embed(*arguments)
    after = network.run_first_block(before)
    return after, after.x - before.x


def _mean_magnitudes(network: Network, new: Tensor, old: Tensor) -> Tensor:
    """Each token's mean comes first, since one long sum would leave most of a GPU idle."""
    by_token = [ops.mean(ops.abs(values), -1) for values in (new - old, old)]
    return ops.mean(ops.stack(by_token).reshape(2, -1), -1)


def _other_blocks(network: Network, state: Any) -> tuple[Tensor, Tensor]:
    after = network.run_other_blocks(state)
    return network.finish(after), after.x - state.x


def _finish_with(network: Network, state: Any, residual: Tensor) -> Tensor:
    return network.finish(state._replace(x=state.x + residual))
