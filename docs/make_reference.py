"""Write reference.md from the signatures and docstrings of `sdrt.ops` and `sdrt.nn`."""

import inspect
from pathlib import Path
from types import ModuleType
from typing import Any

from sdrt import nn, ops

HEAD = """# Reference of ops and layers

Look up an op's or a layer's arguments here. [Graphs](graphs.md) explains tensors and types.
`python docs/make_reference.py` writes this page from the docstrings.
"""


def row(name: str, item: Any) -> str:
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(item).parameters.values()]
    meaning = " ".join(item.__doc__.split()).replace("|", r"\|").replace("*", r"\*")
    return f"| `{name}{inspect.Signature(parameters)}` | {meaning} |\n"


def table(module: ModuleType) -> str:
    rows = "".join(row(name, getattr(module, name)) for name in module.__all__)
    return f"\n## {module.__name__}\n\n| Call | Meaning |\n|---|---|\n{rows}"


def page() -> str:
    return HEAD + table(ops) + table(nn)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), "utf-8")
