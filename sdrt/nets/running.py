"""How a family's networks are run, as far as the family needs to know."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from sdrt.graph.dtypes import DType
from sdrt.graph.module import Module


class Runnable(Protocol):
    """A generation is rehearsed before it is run. Calls then cost nothing, and return zeros."""

    @property
    def rehearsing(self) -> bool: ...

    @property
    def device(self) -> Any:
        """Where the function's states belong."""

    @property
    def precision(self) -> DType:
        """The type that it multiplies in."""

    def __call__(self, *arguments: Any) -> Any: ...

    def fits(self, *arguments: Any, streamed: bool = False) -> bool:
        """Whether there is memory for this call with all its weights in place, or with some `streamed`."""

    def all_fit(self, calls: Sequence[tuple[Any, ...]]) -> bool:
        """Whether there is memory for these calls in turn, with the weights of them all in place."""

    def holding(self, host_bytes: int = 0, device_bytes: int = 0) -> AbstractContextManager[None]:
        """Count memory that the caller keeps during its calls: on the host, and where this function runs."""

    def keep(self, results: Any) -> None:
        """Count these results of a call as staying on the device until the generation ends."""


class Compile(Protocol):
    def __call__(
        self, role: str, network: Module, function: Callable[..., Any], wide: bool = False, label: str = ""
    ) -> Runnable:
        """Make a function of one network runnable. `role` is diffusion, te or vae; `wide` says that F16 overflows."""
