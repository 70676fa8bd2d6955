"""Reading a byte-pair vocabulary as transformers saves it."""

from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.weights.files import read_json


def read_vocabulary(path: Path) -> dict[str, Any]:
    """`vocab`, `merges` and perhaps `pad_token`, from a tokenizer's folder or its tokenizer.json."""
    folder, whole = (path, path / "tokenizer.json") if path.is_dir() else (path.parent, path)
    try:
        if whole.exists() or whole is path:
            model = read_json(whole)["model"]
            vocab, merges = (
                model["vocab"],
                [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]],
            )
        else:
            lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
            vocab, merges = read_json(folder / "vocab.json"), [x for x in lines if x and not x.startswith("#version")]
    except (KeyError, OSError, TypeError, ValueError):
        raise ModelError(
            f"{path} is not a tokenizer. Give a folder with tokenizer.json, or vocab.json and merges.txt."
        ) from None
    config = {"vocab": vocab, "merges": merges}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if (folder / name).exists() and (pad := read_json(folder / name).get("pad_token")):
            config["pad_token"] = pad.get("content") if isinstance(pad, dict) else pad
    return config
