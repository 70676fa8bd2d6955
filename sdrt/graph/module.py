"""Modules: objects whose attributes hold weights under the names that checkpoints use."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight, is_loaded, reshaped

_revision = 0
_BESIDE_A_WEIGHT = re.compile(r"(|.*\.)(bias|scale_weight|weight_(?:scale|zero).*)")  # these change a layer's result


def revision() -> int:
    """Rises whenever a module's weights are replaced, so that plans traced with the old ones are not used again."""
    return _revision


class _Slot(NamedTuple):
    path: str
    value: Weight | np.ndarray[Any, Any]
    holder: Any  # the module, list, dict or tuple that it is in


class Module:
    """Weights and modules held as attributes, alone or in lists, tuples and dicts, are named by their paths, as in
    `layers.0.weight`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if any(_has_values(slot.value) for slot in _slots(self, self.__dict__.get(name), name)):
            _changed()
        super().__setattr__(name, value)

    def named_weights(self) -> dict[str, Weight]:
        return {slot.path: slot.value for slot in _slots_of(self, "") if isinstance(slot.value, Weight)}

    def load(self, weights: Mapping[str, Any], prefix: str = "", strict: bool = False) -> Self:
        """Take each weight from `weights[prefix + name]`. Nothing changes unless all are there and fit.

        A weight that has several names needs only one of them. A NumPy array is replaced if `weights` has its name.
        A bias or scale that its layer has no place for is an error; with `strict`, so is any other tensor under
        `prefix` that is left over.
        """
        slots = list(_slots_of(self, prefix))
        given_as: dict[int, list[str]] = defaultdict(list)
        for slot in slots:
            given_as[id(slot.value)] += [slot.path] if slot.path in weights else []

        found: dict[str, Any] = {}
        problems = []
        taken: dict[str, Weight] = {}
        for path, old, _ in slots:
            if not (names := given_as[id(old)]):
                problems += [f"{path} is missing"] if isinstance(old, Weight) else []
                continue
            source = path if path in names else names[0]
            if source not in taken:
                new = weights[source] if isinstance(weights[source], Weight) else Weight(weights[source], source)
                # Files written through ggml lose leading axes of size one, and some gain trailing ones.
                if [size for size in new.shape if size != 1] != [size for size in old.shape if size != 1]:
                    problems.append(f"{source} has shape {new.shape} instead of {old.shape}")
                    continue
                taken[source] = reshaped(new, old.shape)
            found[path] = taken[source] if isinstance(old, Weight) else taken[source].numpy()

        unused = _unused(weights, {slot.path for slot in slots}, prefix, strict)
        problems += [f"{path} has no place in it" for path in unused]
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise ModelError(f"the weights do not fit {type(self).__name__}: {'; '.join(problems[:5])}{more}")
        _fill(self, prefix, found)
        return self


def _unused(given: Collection[str], known: Collection[str], prefix: str, strict: bool) -> list[str]:
    left = [name for name in given if name not in known and name.startswith(prefix)]
    if strict:
        return left
    return [name for name in left if (found := _BESIDE_A_WEIGHT.fullmatch(name)) and f"{found[1]}weight" in known]


def _has_values(value: Weight | np.ndarray[Any, Any]) -> bool:
    return not isinstance(value, Weight) or is_loaded(value)


def _items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, dict):
        return list(container.items())
    return list(enumerate(container)) if isinstance(container, list | tuple) else []


def _slots_of(module: Module, prefix: str) -> Iterator[_Slot]:
    for name, value in vars(module).items():
        if not (isinstance(value, tuple) and (name == "low_rank" or name.startswith("_"))):  # a LoRA is in no file
            yield from _slots(module, value, prefix + name)


def _slots(holder: Any, value: Any, path: str) -> Iterator[_Slot]:
    """Each weight and array at or below `value`."""
    if isinstance(value, Weight | np.ndarray):
        yield _Slot(path, value, holder)
    elif isinstance(value, Module):
        yield from _slots_of(value, f"{path}.")
    else:
        for key, item in _items(value):
            yield from _slots(value, item, f"{path}.{key}")


def _fill(module: Module, prefix: str, found: Mapping[str, Any]) -> None:
    for name, value in list(vars(module).items()):
        if (new := _filled(value, prefix + name, found)) is not value:
            setattr(module, name, new)


def _filled(value: Any, path: str, found: Mapping[str, Any]) -> Any:
    """`value` with what was `found` for the paths at or below it. Only a tuple has to be made anew."""
    if isinstance(value, Module):
        _fill(value, f"{path}.", found)
        return value
    changes = {key: new for key, item in _items(value) if (new := _filled(item, f"{path}.{key}", found)) is not item}
    if changes and isinstance(value, tuple):
        items = [changes.get(key, item) for key, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    for key, new in changes.items():
        value[key] = new
        _changed()
    return found.get(path, value)


def _changed() -> None:
    global _revision
    _revision += 1


def layers_of(module: Module) -> dict[str, Module]:
    """The modules that hold weights themselves, by path."""
    held = (slot for slot in _slots_of(module, "") if isinstance(slot.value, Weight))
    return {slot.path.rpartition(".")[0]: slot.holder for slot in held if isinstance(slot.holder, Module)}
