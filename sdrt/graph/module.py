"""Modules: objects whose attributes hold weights under the names that checkpoints use."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.dtypes import Shape
from sdrt.graph.weight import Weight, is_loaded, reshaped

# The names of tensors that change a layer's result, and so must not be dropped in silence.
_BIAS_OR_SCALE = re.compile(r"(?P<layer>|.*\.)(bias|scale_weight|weight_(?:scale|zero).*)")
_PROBLEMS_SHOWN = 5

_revision = 0


def revision() -> int:
    """Return a number that rises whenever a module's weights are replaced.

    Plans traced with the old weights are then not used again.
    """
    return _revision


def _bump_revision() -> None:
    global _revision
    _revision += 1


class _Slot(NamedTuple):
    """A place in a module that holds a weight or a NumPy array."""

    path: str
    value: Weight | np.ndarray[Any, Any]
    holder: Any  # the module, list, dict or tuple that it is in


class Module:
    """The base class of layers and networks.

    Weights and modules held as attributes, alone or in lists, tuples and dicts, are named by their
    paths, as in `layers.0.weight`.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        replaced = _slots_under(self, self.__dict__.get(name), name)
        if any(_has_values(slot.value) for slot in replaced):
            _bump_revision()
        super().__setattr__(name, value)

    def named_weights(self) -> dict[str, Weight]:
        """Return the weights of this module and of those within it, by path."""
        return {slot.path: slot.value for slot in _slots_of(self, "") if isinstance(slot.value, Weight)}

    def load(self, weights: Mapping[str, Any], prefix: str = "", strict: bool = False) -> Self:
        """Take each weight from `weights[prefix + name]`.

        Nothing changes unless all are there and fit.

        A weight that has several names needs only one of them. A NumPy array is replaced if
        `weights` has its name. A bias or scale that its layer has no place for is an error; with
        `strict`, so is any other tensor under `prefix` that is left over.
        """
        slots = list(_slots_of(self, prefix))
        new_values, problems = _match(slots, weights)
        unused = _unused_names(weights, {slot.path for slot in slots}, prefix, strict)
        problems += [f"{name} has no place in it" for name in unused]
        if problems:
            summary = "; ".join(problems[:_PROBLEMS_SHOWN])
            if len(problems) > _PROBLEMS_SHOWN:
                summary += f"; and {len(problems) - _PROBLEMS_SHOWN} more"
            raise ModelError(f"the weights do not fit {type(self).__name__}: {summary}")
        _assign(self, prefix, new_values)
        return self


def layers_of(module: Module) -> dict[str, Module]:
    """Return the modules that hold weights themselves, by path."""
    return {
        slot.path.rpartition(".")[0]: slot.holder
        for slot in _slots_of(module, "")
        if isinstance(slot.value, Weight) and isinstance(slot.holder, Module)
    }


def _match(slots: list[_Slot], weights: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Find each slot's new value in `weights`.

    Return those by path, and what is missing or misshapen.
    """
    # A tied weight sits in several slots, and the name of any of them will do.
    names_by_id: dict[int, list[str]] = defaultdict(list)
    for slot in slots:
        if slot.path in weights:
            names_by_id[id(slot.value)].append(slot.path)

    new_values: dict[str, Any] = {}
    problems = []
    loaded: dict[str, Weight] = {}  # by name in `weights`, so that tied weights stay tied
    for path, old, _ in slots:
        names = names_by_id[id(old)]
        if not names:
            if isinstance(old, Weight):
                problems.append(f"{path} is missing")
            continue
        name = path if path in names else names[0]
        if name not in loaded:
            value = weights[name]
            new = value if isinstance(value, Weight) else Weight(value, name)
            # Files written through ggml lose leading axes of size one, and some gain trailing ones.
            if _squeezed(new.shape) != _squeezed(old.shape):
                problems.append(f"{name} has shape {new.shape} instead of {old.shape}")
                continue
            loaded[name] = reshaped(new, old.shape)
        new_values[path] = loaded[name] if isinstance(old, Weight) else loaded[name].numpy()
    return new_values, problems


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _unused_names(
    names: Collection[str],
    paths: Collection[str],
    prefix: str,
    strict: bool,
) -> list[str]:
    """Return those of `names` that have no slot among `paths`, and that `load` may not ignore."""
    left_over = [name for name in names if name not in paths and name.startswith(prefix)]
    if strict:
        return left_over
    unused = []
    for name in left_over:
        match = _BIAS_OR_SCALE.fullmatch(name)
        if match and f"{match['layer']}weight" in paths:
            unused.append(name)
    return unused


def _has_values(value: Weight | np.ndarray[Any, Any]) -> bool:
    return not isinstance(value, Weight) or is_loaded(value)


def _children(container: Any) -> list[tuple[Any, Any]]:
    """Return the (key, item) pairs of a dict, list or tuple. Anything else has none."""
    if isinstance(container, dict):
        return list(container.items())
    if isinstance(container, list | tuple):
        return list(enumerate(container))
    return []


def _slots_of(module: Module, prefix: str) -> Iterator[_Slot]:
    """Yield each weight and array in a module's attributes."""
    for name, value in vars(module).items():
        if isinstance(value, tuple) and (name == "low_rank" or name.startswith("_")):
            continue  # a LoRA is in no file
        yield from _slots_under(module, value, prefix + name)


def _slots_under(holder: Any, value: Any, path: str) -> Iterator[_Slot]:
    """Yield each weight and array at or below `value`."""
    if isinstance(value, Weight | np.ndarray):
        yield _Slot(path, value, holder)
    elif isinstance(value, Module):
        yield from _slots_of(value, f"{path}.")
    else:
        for key, item in _children(value):
            yield from _slots_under(value, item, f"{path}.{key}")


def _assign(module: Module, prefix: str, new_values: Mapping[str, Any]) -> None:
    """Put each of `new_values` at its path in `module`."""
    for name, value in list(vars(module).items()):
        new = _updated(value, prefix + name, new_values)
        if new is not value:
            setattr(module, name, new)


def _updated(value: Any, path: str, new_values: Mapping[str, Any]) -> Any:
    """Return `value` with the `new_values` for the paths at or below it.

    Modules, lists and dicts are changed in place. Only a tuple has to be made anew.
    """
    if isinstance(value, Module):
        _assign(value, f"{path}.", new_values)
        return value
    changes = {}
    for key, item in _children(value):
        new = _updated(item, f"{path}.{key}", new_values)
        if new is not item:
            changes[key] = new
    if changes and isinstance(value, tuple):
        items = [changes.get(index, item) for index, item in enumerate(value)]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else tuple(items)
    for key, new in changes.items():
        value[key] = new
        _bump_revision()
    return new_values.get(path, value)
