"""Modules: objects whose attributes hold weights under the names that checkpoints use."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight, is_loaded, reshaped

_revision = 0


def revision() -> int:
    """Rises whenever a module's weights are replaced, so that plans traced with the old ones are not used again."""
    return _revision


class Module:
    """Weights, modules and lists of them, held as attributes, are named by their paths, as in `layers.0.weight`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if any(is_loaded(weight) for *_, weight in _walk(self, name, self.__dict__.get(name), "")):
            _changed()
        super().__setattr__(name, value)

    def named_weights(self) -> dict[str, Weight]:
        return {path: weight for _, _, path, weight in self._slots("")}

    def load(self, weights: Mapping[str, Any], prefix: str = "") -> Self:
        """Take each weight from `weights[prefix + name]`. Nothing changes unless all are there and fit."""
        found, problems = [], []
        for holder, key, path, old in self._slots(prefix):
            if path not in weights:
                problems.append(f"{path} is missing")
                continue
            new = weights[path] if isinstance(weights[path], Weight) else Weight(weights[path], path)
            # Files written through ggml lose leading axes of size one, and some gain trailing ones.
            if [size for size in new.shape if size != 1] != [size for size in old.shape if size != 1]:
                problems.append(f"{path} has shape {new.shape} instead of {old.shape}")
                continue
            found.append((holder, key, reshaped(new, old.shape)))
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise ModelError(f"the weights do not fit {type(self).__name__}: {'; '.join(problems[:5])}{more}")
        for holder, key, new in found:
            if isinstance(holder, Module):
                setattr(holder, key, new)
            else:
                holder[key] = new
                _changed()
        return self

    def _slots(self, prefix: str) -> Iterator[tuple[Any, Any, str, Weight]]:
        for name, value in vars(self).items():
            yield from _walk(self, name, value, prefix + name)


def _walk(holder: Any, key: Any, value: Any, path: str) -> Iterator[tuple[Any, Any, str, Weight]]:
    """Each weight at or below `value`, with what holds it, its key there and its path."""
    if isinstance(value, Weight):
        yield holder, key, path, value
    elif isinstance(value, Module):
        yield from value._slots(f"{path}.")
    elif isinstance(value, list | dict):
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(value, inner, item, f"{path}.{inner}")


def _changed() -> None:
    global _revision
    _revision += 1


def layers_of(module: Module) -> dict[str, Module]:
    """The modules that hold weights themselves, by path."""
    return {path.rpartition(".")[0]: holder for holder, _, path, _ in module._slots("") if isinstance(holder, Module)}
