"""The base class of denoisers, which run in three stages: embed, blocks, finish."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar

from sdrt import nn
from sdrt.graph.tensor import Tensor

State = TypeVar("State")


class StagedNetwork(nn.Module, ABC, Generic[State]):
    """A denoiser whose stages can be called, and compiled, one by one.

    The stages pass on a state: a NamedTuple of tensors and hashable values, which can therefore
    leave one `sdrt.jit` function and enter the next. Its field `x` is the residual stream.
    `run_blocks` keeps the shape of `x`, and changes nothing else that `finish` reads. So a caller
    may skip that stage and add what it added at an earlier step.
    """

    @abstractmethod
    def embed(self, *arguments: Any, **keywords: Any) -> State:
        """Project the noisy sample into the residual stream, and embed the time and conditions."""

    @abstractmethod
    def run_blocks(self, state: State) -> State:
        """Run the repeated blocks, which are nearly all of the work."""

    @abstractmethod
    def finish(self, state: State) -> Tensor:
        """Project the residual stream to the network's prediction."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        """Run the three stages in a row. The arguments are those of `embed`."""
        state = self.embed(*arguments, **keywords)
        state = self.run_blocks(state)
        return self.finish(state)


class StagedTransformer(StagedNetwork[State]):
    """A staged network whose first block can run apart, which is how a step cache judges a step."""

    # Its lists of repeated blocks, each with how many of a block's first arguments are the streams that it returns.
    block_lists: ClassVar[Mapping[str, int]] = {}

    @abstractmethod
    def run_first_block(self, state: State) -> State:
        """Run the first of the repeated blocks."""

    @abstractmethod
    def run_other_blocks(self, state: State) -> State:
        """Run those after it."""

    def run_blocks(self, state: State) -> State:
        return self.run_other_blocks(self.run_first_block(state))

    @property
    def block_count(self) -> int:
        return sum(len(getattr(self, name)) for name in self.block_lists)

    def without_blocks(self, numbers: Collection[int]) -> Self:
        """Make a view of the network in which these blocks, counted through all its lists, do nothing."""
        view = copy.copy(self)
        counter = itertools.count()
        for name, streams in self.block_lists.items():
            idle = (lambda x, *_: x) if streams == 1 else (lambda first, second, *_: (first, second))
            vars(view)[name] = [idle if next(counter) in numbers else each for each in getattr(self, name)]
        return view
