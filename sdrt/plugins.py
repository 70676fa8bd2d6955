"""Other packages' kernels and families. Each entry point names a module that registers them when it is imported."""

import logging

_loaded: set[str] = set()


def load(group: str) -> None:
    if group in _loaded:
        return
    _loaded.add(group)
    from importlib.metadata import entry_points

    for entry in entry_points(group=group):
        try:
            entry.load()
        except Exception as error:  # one broken package must not stop every model
            logging.getLogger("sdrt").warning(
                "%s of %s is left out: %r. Mend or uninstall it.", entry.name, group, error
            )
