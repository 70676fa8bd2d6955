"""The switches that shape a plan."""

from dataclasses import dataclass

from sdrt.graph.dtypes import DType

ATTENTIONS = ("exact", "auto", "sage", "sage1", "sage2", "sage2++")
CONVOLUTIONS = ("exact", "int8")


@dataclass(frozen=True)
class Options:
    """The options of `sdrt.jit` that the compiler reads. Its docstring describes them."""

    stock: bool = False
    disable: frozenset[str] = frozenset()
    capture: bool = True
    precision: DType | None = None
    attention: str = "exact"
    convolution: str = "exact"
    precise: bool = False
    fold: bool = True
