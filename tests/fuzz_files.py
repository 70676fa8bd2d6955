"""Damaged model files. Each must work or be refused with one of sdrt's errors, and quickly.

python tests/fuzz_files.py MODEL SEED COUNT
"""

import json
import logging
import random
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import sdrt

VALUES = [
    None,
    -1,
    0,
    1,
    3,
    10**5,
    10**9,
    10**30,
    0.5,
    1e300,
    float("nan"),
    "",
    "x",
    "../x",
    True,
    [],
    {},
    [[1]],
    ["x"],
]
BYTES = [0, 1, 2, 9, 127, 128, 255, *b'9-.[]{}",:']


def changed_json(value, pick):
    """With one item, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or pick.random() < 0.1:
        return pick.choice(VALUES)
    key = pick.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if pick.random() < 0.15:
        del value[key]
    else:
        value[key] = changed_json(value[key], pick)
    return value


def damaged(path, pick):
    content = bytearray(path.read_bytes())
    if path.suffix == ".json":
        return json.dumps(changed_json(json.loads(content), pick)).encode()
    if path.suffix == ".safetensors" and pick.random() < 0.7:
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(changed_json(json.loads(content[8:end]), pick)).encode()
        return len(header).to_bytes(8, "little") + header + content[end:]
    for _ in range(pick.randint(1, 3)):
        place = pick.randrange(min(len(content), pick.choice([64, 2000, 20000])))
        content[place if pick.random() < 0.9 else -place] = pick.choice(BYTES)
    return content


def fuzz(model, seed, count):
    """Returns how many were refused. `model` is a file or a folder, and is left as it is."""
    pick, refused = random.Random(seed), 0
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        copy = Path((shutil.copytree if model.is_dir() else shutil.copy)(model, Path(scratch) / model.name))
        files = sorted(path for path in copy.rglob("*") if path.is_file()) or [copy]
        for _ in range(count):
            content = damaged(path := pick.choice(files), pick)
            kept = path.rename(Path(scratch) / "kept")  # it may still be mapped
            path.write_bytes(content)
            try:
                sdrt.load(copy, "cpu").generate("a kite", steps=2, width=16, height=16)
            except sdrt.SdrtError:
                refused += 1
            except BaseException as error:
                error.add_note(f"with a damaged {path.relative_to(scratch)}")
                raise
            finally:
                kept.replace(path)
    return refused


if __name__ == "__main__":
    logging.disable()
    for number in range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3])):
        try:
            fuzz(Path(sys.argv[1]), number, 10)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            place = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in place if "/sdrt/" in frame.filename][-1]
            print(f"seed {number}: {error!r:.120} at {place.filename}:{place.lineno}", *error.__notes__, flush=True)
