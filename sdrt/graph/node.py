"""Names that now live in blocks.py, op_registry.py and tensor.py.

Delete this once nothing imports it.
"""

from sdrt.graph.blocks import block
from sdrt.graph.op_registry import OPS, Op, declare
from sdrt.graph.tensor import Node

__all__ = ["OPS", "Node", "Op", "block", "declare"]
