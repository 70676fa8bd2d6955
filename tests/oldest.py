"""Print each lower bound of pyproject.toml as an exact requirement, for `make test-oldest`."""

import re
import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
groups = [
    settings["build-system"]["requires"],
    settings["project"]["dependencies"],
    *settings["project"]["optional-dependencies"].values(),
]
bounds = (re.match(r"([\w.-]+)>=([\w.]+)", requirement) for group in groups for requirement in group)
print(*sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound}), sep="\n")
