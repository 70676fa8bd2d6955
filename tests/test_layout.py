"""Which way the package's imports point, and that modules keep to one another's public names."""

import ast
import graphlib
from pathlib import Path

import sdrt

ROOT = Path(sdrt.__file__).parent
# A module imports only from its own layer and from later ones. The longest name that fits is its layer.
LAYERS = """
    __main__ cli server batch cluster diagnostics extend pipeline pipeline.memory families addons denoisers
    encoders codecs pictures declarations sampling nets lora text weights
    runtime runtime.compiler runtime.devices kernels nn ops graph ggml
    atomic printing plugins cancelling mappings host errors
""".split()  # noqa: SIM905
OTHERS_PRIVATE_NAMES = {"_replace", "_asdict", "_fields", "_exit", "_CFuncPtr"}  # Python's
OTHERS_PRIVATE_NAMES |= {"_actions", "_group_actions", "_option_string_actions"}  # argparse's
OTHERS_PRIVATE_NAMES |= {"_reinterpret", "_runtime"}  # Gluon's


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


# The package's own __init__ names the public API, which it imports on first use.
FILES = [path for path in ROOT.rglob("*.py") if "_native" not in path.parts and path != ROOT / "__init__.py"]
TREES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in FILES}


def imported_names(tree):
    """Those inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(tree):
    names = (name.removeprefix("sdrt.") for name in imported_names(tree) if name.startswith("sdrt."))
    return {name if name in TREES else name.rpartition(".")[0] for name in names} - {""}


def layer_of(module):
    fitting = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    assert fitting, f"give {module} a place in LAYERS"
    return LAYERS.index(max(fitting, key=len))


def test_imports_point_down():
    upward = [
        (module, other)
        for module, tree in TREES.items()
        for other in {module, *imported_modules(tree)}
        if layer_of(other) < layer_of(module)
    ]
    assert not upward


def test_there_is_no_circle_of_imports():
    imports = {module: imported_modules(tree) - {module} for module, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(TREES)


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in OTHERS_PRIVATE_NAMES


def foreign_private_names(tree):
    """The private names that a module imports, or uses as attributes without defining them."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            sets_its_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (defined if sets_its_own else used).add(node.attr)
    imported = {name.rpartition(".")[2] for name in imported_names(tree)}
    return set(filter(is_private, imported | (used - defined)))


def test_no_module_uses_anothers_private_name():
    assert not {module: names for module, tree in TREES.items() if (names := foreign_private_names(tree))}
    assert foreign_private_names(ast.parse("from a import _b\ndevice._arena.x\nself._own = 1")) == {"_b", "_arena"}
