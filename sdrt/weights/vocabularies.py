"""Reading vocabularies from transformers' files and llama.cpp's headers.

Byte pairs have `vocab` and `merges`, and unigrams have `pieces` and perhaps a `charsmap`. `added` gives the ids of
tokens that are never split.
"""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.weights.files import read_json, read_small_file

_CONTROL, _USER_DEFINED = 3, 4


def read_vocabulary(path: Path) -> dict[str, Any]:
    """From a tokenizer's folder or its tokenizer.json. It may also have a `pad_token`."""
    folder, whole = (path, path / "tokenizer.json") if path.is_dir() else (path.parent, path)
    names = ("tokenizer_config.json", "special_tokens_map.json")
    settings = {
        key: x for name in names if (folder / name).exists() for key, x in read_json(folder / name).items() if x
    }
    try:
        if whole.exists() or whole is path:
            config = _from_json(read_json(whole))
        elif not (folder / "merges.txt").exists():
            raise FileNotFoundError
        else:
            lines = re.split("\r?\n", read_small_file(folder / "merges.txt").decode("utf-8-sig"))
            added = read_json(folder / "added_tokens.json") if (folder / "added_tokens.json").exists() else {}
            config = {
                "merges": [line for line in lines if line and not line.startswith("#version")],
                "vocab": read_json(folder / "vocab.json"),
                "added": added | {x["content"]: int(i) for i, x in settings.get("added_tokens_decoder", {}).items()},
            }
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        raise ModelError(
            f"{path} is not a tokenizer. Give a folder with tokenizer.json, or vocab.json and merges.txt."
        ) from None
    if pad := settings.get("pad_token"):
        config["pad_token"] = pad.get("content") if isinstance(pad, dict) else pad
    return config


def _from_json(whole: Mapping[str, Any]) -> dict[str, Any]:
    model, added = whole["model"], {token["content"]: token["id"] for token in whole.get("added_tokens", ())}
    if isinstance(model["vocab"], dict):
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        return {"vocab": model["vocab"], "merges": merges, "added": added}
    normalizer = whole.get("normalizer") or {}
    tables = (step.get("precompiled_charsmap") for step in normalizer.get("normalizers", [normalizer]))
    return {"pieces": model["vocab"], "charsmap": next(filter(None, tables), None), "added": added}


def embedded_vocabulary(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if the file has none."""
    found = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if not (tokens := found.get("tokens")):
        return {}
    kinds = enumerate(found.get("token_type", ()))
    added = {tokens[i]: i for i, kind in kinds if kind in (_CONTROL, _USER_DEFINED)}
    if "merges" in found:
        return {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": found["merges"], "added": added}
    table = base64.b64encode(bytes(byte & 255 for byte in found.get("precompiled_charsmap", ()))).decode()
    return {"pieces": list(zip(tokens, found["scores"], strict=True)), "charsmap": table, "added": added}
