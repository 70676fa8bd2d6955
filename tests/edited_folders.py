"""Copies of a miniature's folder that state something else."""

import json
import os
import shutil

INDEX = "model_index.json"
SCHEDULER = "scheduler/scheduler_config.json"
REMOVED = object()


def edited(folder, copy, changes=None):
    """`changes` gives, for each JSON file, the keys to set. The other files are links to the originals."""
    shutil.copytree(folder, copy, copy_function=os.symlink)
    for name, keys in (changes or {}).items():
        config = json.loads((copy / name).read_text()) | keys
        (copy / name).unlink()
        (copy / name).write_text(json.dumps({key: x for key, x in config.items() if x is not REMOVED}))
    return copy
