"""One test case of the kernels."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor


@dataclass(frozen=True)
class Case:
    """A function, the shapes of its random operands, and the kernels that must run it."""

    kernels: str  # those that must do all the work, in order
    function: Callable[..., Tensor]  # of the inputs, and then the weights
    inputs: list[Shape]
    weights: list[Shape] = field(default_factory=list)
    stored: str | None = None  # the type of its matrices; by default, that of the products
    stored_count: int = 9  # `stored` is for so many weights, from the first
    quantises: bool = False  # its activations are rounded to 8 bits
    gain: float = 1  # of the inputs
    offset: float = 0  # added to them
    attention: str = "exact"
    convolution: str = "exact"
    precise: bool = False  # it runs with this option of `jit`, in F16
    precision: str | None = None  # that it always runs in
    partner: str | None = None  # a kernel that can only be checked together with the subject

    @property
    def subject(self) -> str:
        """The kernel that it is about."""
        return self.kernels.split()[-1]
